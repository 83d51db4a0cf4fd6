"""Hugging Face Accelerate. It counts no steps, so optimizers mark them, from where a checkpoint left off."""

from functools import partial
from typing import Any

from laggard.recorder.frameworks.hooks import Hooks
from laggard.recorder.marks import StepSource

_ACCELERATOR = "accelerate.accelerator:Accelerator"
_SETTINGS = "gradient_accumulation_steps mixed_precision split_batches"


def attach(hooks: Hooks) -> None:
    marks, source = hooks.marks, StepSource.OPTIMIZER
    is_in_use = False

    def on_prepare(accelerator: Any, /, *_: Any, **__: Any) -> None:
        nonlocal is_in_use
        is_in_use = True
        hooks.record_settings("accelerate", accelerator, _SETTINGS)

    def on_load(accelerator: Any, /, *_: Any, **__: Any) -> None:
        if steps := _steps_taken(accelerator):
            marks.resume_at(source, steps)

    def on_eval(model: Any) -> None:
        if is_in_use:
            marks.evaluating(source)

    hooks.watch(f"{_ACCELERATOR}.prepare", after=on_prepare)
    hooks.watch(f"{_ACCELERATOR}.load_state", after=on_load)
    hooks.watch("torch.nn:Module.eval", on_eval)
    for loader in ("DataLoaderShard", "DataLoaderDispatcher"):
        hooks.watch_items(f"accelerate.data_loader:{loader}.__iter__", partial(marks.add_batch, source))
    hooks.label("checkpoint", f"{_ACCELERATOR}.save_state", f"{_ACCELERATOR}.save_model")


def _steps_taken(accelerator: Any) -> int:
    """By the optimizer's own count, or else the scheduler's, or else the batches of this epoch."""
    for optimizer in accelerator._optimizers[:1]:
        states = getattr(optimizer.optimizer, "state", {}).values()
        if counts := [int(state["step"]) for state in states if "step" in state]:
            return max(counts)
    for scheduler in accelerator._schedulers[:1]:
        if scheduler.step_with_optimizer and hasattr(scheduler.scheduler, "last_epoch"):
            calls_per_step = 1 if scheduler.split_batches else accelerator.num_processes
            return int(scheduler.scheduler.last_epoch // calls_per_step)
    return int(accelerator.step // accelerator.gradient_accumulation_steps)
