"""The recorder's own failures: each kind is logged once and counted, and none reaches the training."""

import functools
import logging
from collections import Counter
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_log = logging.getLogger("laggard.recorder")
_counts: Counter[str] = Counter()


def failed(task: str, cause: object) -> None:
    """`task` completes the words "could not"."""
    _counts[task] += 1
    if _counts[task] == 1:
        reason = f"{type(cause).__name__}: {cause}" if isinstance(cause, Exception) else cause
        _log.warning("laggard.recorder could not %s (%s). Training goes on.", task, reason)


def guarded(task: str) -> Callable[[Callable[P, R]], Callable[P, R | None]]:
    """Makes a function return None where it would raise. Never put the training's own calls inside one."""

    def decorate(function: Callable[P, R]) -> Callable[P, R | None]:
        @functools.wraps(function)
        def attempt(*args: P.args, **kwargs: P.kwargs) -> R | None:
            try:
                return function(*args, **kwargs)
            except Exception as error:
                failed(task, error)
                return None

        return attempt

    return decorate


def count(task: str) -> int:
    return _counts[task]


def summary() -> str | None:
    counts = "; ".join(f"{task} ({times}x)" for task, times in list(_counts.items()))
    return f"laggard.recorder could not: {counts}" if counts else None


def log_summary() -> None:
    if _counts.total() > len(_counts):
        _log.warning("%s", summary())
