"""Monkey patches that can be undone."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from pkgutil import resolve_name
from typing import Any

from laggard.recorder.errors import failed

Function = Callable[..., Any]


def untraced(function: Function) -> Function:
    """Keeps torch.compile from tracing one of our hooks when compiled code reaches it."""
    import torch

    hidden: Function = torch.compiler.disable(function)
    return hidden


class Patch:
    """Sends calls of `module:attribute` through `around(original, *args, **kwargs)` while applied.

    `task` is what cannot be done without the target, or None if it need not exist. `hidden` keeps the call
    from torch.compile.
    """

    def __init__(self, target: str, around: Function, task: str | None, *, hidden: bool = True) -> None:
        self._target, self._task = target, task
        self._around = untraced(around) if hidden else around
        self._active = False
        self._patched: Any = None

    def apply(self, undo: ExitStack) -> bool:
        """Whether the target exists."""
        module, _, path = self._target.partition(":")
        parents, _, name = path.rpartition(".")
        try:
            owner = resolve_name(f"{module}:{parents}")
            original = getattr(owner, name)
            stored = vars(owner).get(name, original)
        except (ImportError, AttributeError):
            if self._task:
                failed(self._task, f"this version of {module.partition('.')[0]} has no {module}.{path}")
            return False
        # A new function for each timed step would make torch.compile recompile the code that calls it.
        if self._patched is None or self._patched.__wrapped__ is not original:
            self._patched = self._wrap(original)
        patched = self._patched

        def restore() -> None:
            # If someone has patched over ours or kept a reference, the patch stays and only forwards calls.
            self._active = False
            if getattr(owner, name) is patched:
                setattr(owner, name, stored)

        self._active = True
        setattr(owner, name, patched)
        undo.callback(restore)
        return True

    def _wrap(self, original: Function) -> Function:
        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            if self._active and self._patched is patched:
                return self._around(original, *args, **kwargs)
            return original(*args, **kwargs)

        return patched
