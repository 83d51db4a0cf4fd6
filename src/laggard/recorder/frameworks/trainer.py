"""Hugging Face Transformers' `Trainer`. Steps are numbered by `state.global_step`."""

from typing import Any

from laggard.recorder.frameworks.hooks import Hooks
from laggard.recorder.marks import StepSource

_TRAINER = "transformers.trainer:Trainer"
_SETTINGS = """
    per_device_train_batch_size gradient_accumulation_steps gradient_checkpointing bf16 fp16 tf32
    torch_compile dataloader_num_workers dataloader_pin_memory dataloader_prefetch_factor
    dataloader_persistent_workers ddp_bucket_cap_mb ddp_find_unused_parameters logging_steps eval_steps
    save_steps
"""


def attach(hooks: Hooks) -> None:
    marks, source = hooks.marks, StepSource.TRAINER

    def on_event(handler: Any, event: str, args: Any, state: Any, /, *_: Any, **__: Any) -> None:
        if event in ("on_train_begin", "on_step_end"):
            marks.counter_reads(source, state.global_step)
        if event == "on_train_begin":
            hooks.record_settings("trainer", args, _SETTINGS)
        elif event == "on_train_end":
            marks.release(source)

    hooks.watch("transformers.trainer_callback:CallbackHandler.call_event", on_event)
    # It is called once for each batch, also where a subclass replaces `training_step`.
    hooks.watch(f"{_TRAINER}.floating_point_ops", lambda trainer, inputs: marks.add_batch(source, inputs))
    hooks.label("eval", f"{_TRAINER}.evaluate", f"{_TRAINER}.evaluation_loop")
    hooks.label("checkpoint", f"{_TRAINER}._save_checkpoint", f"{_TRAINER}.save_model")
