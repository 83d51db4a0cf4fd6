"""PyTorch Lightning's `Trainer`, under either of its package names. Steps are numbered by `global_step`."""

from typing import Any

from laggard.recorder.frameworks.hooks import Hooks
from laggard.recorder.marks import StepSource

_SETTINGS = "accumulate_grad_batches precision log_every_n_steps val_check_interval"


def attach(package: str, hooks: Hooks) -> None:
    marks, source = hooks.marks, StepSource.TRAINER

    def on_hook(trainer: Any, name: str, /, *args: Any, **_: Any) -> None:
        if name in ("on_train_batch_start", "on_train_batch_end"):
            marks.counter_reads(source, _steps_taken(trainer))
        if name == "on_train_batch_start":
            marks.add_batch(source, args[0])
        elif name == "on_train_start":
            hooks.record_settings("lightning", trainer, _SETTINGS)
        elif name == "on_train_end":
            marks.release(source)

    hooks.watch(f"{package}.trainer.call:_call_callback_hooks", on_hook)
    # Lightning handles SIGTERM itself, and then exits with status 0.
    hooks.watch(
        f"{package}.trainer.connectors.signal_connector:_SignalConnector._sigterm_notifier_fn",
        lambda *_: marks.attempt().terminated("Signal: SIGTERM"),
    )
    hooks.label("eval", f"{package}.loops.evaluation_loop:_EvaluationLoop.run")
    hooks.label("checkpoint", f"{package}.trainer.trainer:Trainer.save_checkpoint")


def _steps_taken(trainer: Any) -> int:
    if trainer.lightning_module.automatic_optimization:
        return int(trainer.global_step)
    # With manual optimization, `global_step` rises once for each optimizer in each batch.
    return int(trainer.fit_loop.epoch_loop.batch_progress.total.processed)
