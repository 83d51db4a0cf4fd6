"""Step numbers, tokens, phases and settings from training frameworks. None of these files imports its own."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from laggard.recorder.errors import guarded
from laggard.recorder.frameworks import accelerate, deepspeed, lightning, trainer
from laggard.recorder.frameworks.hooks import Hooks
from laggard.recorder.imports import when_imported

_INTEGRATIONS: dict[str, Callable[[Hooks], None]] = {
    "transformers.trainer": trainer.attach,
    "accelerate.accelerator": accelerate.attach,
    "lightning.pytorch.trainer.trainer": partial(lightning.attach, "lightning.pytorch"),
    "pytorch_lightning.trainer.trainer": partial(lightning.attach, "pytorch_lightning"),
    "deepspeed.runtime.engine": deepspeed.attach,
}


def watch(hooks: Hooks, undo: ExitStack) -> None:
    for module, attach in _INTEGRATIONS.items():
        when_imported(module, guarded(f"follow {module}")(partial(attach, hooks)), undo)
