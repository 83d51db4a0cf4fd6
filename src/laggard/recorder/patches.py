"""Monkey patches of torch that can be undone."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from pkgutil import resolve_name
from typing import Any

import torch

from laggard.recorder.errors import failed

Function = Callable[..., Any]


def untraced(function: Function) -> Function:
    """Keeps torch.compile from tracing one of our hooks when compiled code reaches it."""
    hidden: Function = torch.compiler.disable(function)
    return hidden


class Patch:
    """Sends calls of `module:attribute` through `around(original, *args, **kwargs)` while applied."""

    def __init__(self, target: str, around: Function, task: str) -> None:
        self._target, self._task = target, task
        self._around = untraced(around)

    def apply(self, undo: ExitStack) -> bool:
        """Whether this version of torch has the target."""
        module, _, path = self._target.partition(":")
        parents, _, name = path.rpartition(".")
        try:
            owner = resolve_name(f"{module}:{parents}")
            original = getattr(owner, name)
            stored = vars(owner).get(name, original)
        except (ImportError, AttributeError):
            failed(self._task, f"torch {torch.__version__} has no {module}.{path}")
            return False
        active = True

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return self._around(original, *args, **kwargs) if active else original(*args, **kwargs)

        def restore() -> None:
            # If someone has patched over ours or kept a reference, the patch stays and only forwards calls.
            nonlocal active
            active = False
            if getattr(owner, name) is patched:
                setattr(owner, name, stored)

        setattr(owner, name, patched)
        undo.callback(restore)
        return True
