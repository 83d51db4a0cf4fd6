"""Records a PyTorch job's telemetry from inside each training process.

Run a script unchanged with `torchrun -m laggard.recorder train.py`, or call `start()` in it. This package
imports only the standard library and torch, and none of its functions raises.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from laggard.recorder import options as _options
from laggard.recorder.errors import guarded as _guarded

if TYPE_CHECKING:
    from laggard.recorder.recording import Recorder

__all__ = ["phase", "start", "step", "stop"]

_recorder: "Recorder | None" = None


def _running() -> "Recorder | None":
    return _recorder if _recorder and _recorder.running else None


@_guarded("start, so nothing is recorded")
def start(directory: str | os.PathLike[str] | None = None) -> None:
    """Starts recording into `directory` (default: `LAGGARD_DIR`, or else `laggard-recording`).

    Call it on every rank, from the thread that trains, before or after `init_process_group`.
    It does nothing if the recorder is running already, or if `LAGGARD_DISABLE` is set.
    """
    global _recorder
    if _running() or _options.disabled():
        return
    from laggard.recorder.recording import Recorder

    _recorder = Recorder(_options.Options.read(directory))


@_guarded("record a step")
def step(tokens: int | None = None) -> None:
    """Ends a training step, in which this rank worked on `tokens` tokens.

    Until the first call, optimizer steps mark the steps.
    """
    if recorder := _running():
        recorder.step(tokens)


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Labels the work inside as `train`, `warmup`, `checkpoint` or `eval`."""
    recorder = _running()
    if recorder is None:
        yield
        return
    with recorder.phase(name):
        yield


@_guarded("stop cleanly")
def stop() -> None:
    """Writes what is left and says that this rank has ended. It runs by itself when the process exits."""
    if recorder := _running():
        recorder.stop()
