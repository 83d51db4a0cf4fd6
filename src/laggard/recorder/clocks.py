"""Marks in time, on the host or on the GPU's compute stream."""

import time
from typing import Any, Protocol

import torch

Mark = Any

EPOCH_NS = time.time_ns() - time.monotonic_ns()


def now_ns() -> int:
    """Unix time that never steps back."""
    return EPOCH_NS + time.monotonic_ns()


class Clock(Protocol):
    cost_per_operation_ns: int
    """About what timing one collective costs the host."""
    marks_any_thread: bool
    on_gpu: bool

    def mark(self) -> Mark | None:
        """This point in the work, or None where it cannot be marked."""

    def on_compute_stream(self) -> bool:
        """Whether a wait here holds up the step."""

    def reached(self, mark: Mark) -> bool: ...

    def between_ns(self, first: Mark, second: Mark) -> int: ...


class HostClock:
    cost_per_operation_ns = 60_000
    marks_any_thread = True
    on_gpu = False

    def mark(self) -> Mark:
        return time.perf_counter_ns()

    def on_compute_stream(self) -> bool:
        return True

    def reached(self, mark: Mark) -> bool:
        return True

    def between_ns(self, first: int, second: int) -> int:
        return second - first


class CudaClock:
    """The host runs ahead of the GPU, so its times show only when work was enqueued.

    An event is stamped when its stream gets there. Two events around a wait therefore measure how long the
    stream stood still, whether for a peer or for the host. Nothing here synchronises.
    """

    # An estimate: the host's cost, and two events to make, record and read.
    cost_per_operation_ns = 100_000
    # Another thread has its own current device, on which an event would make a CUDA context.
    marks_any_thread = False
    on_gpu = True

    def __init__(self, cuda: Any) -> None:
        self._cuda = cuda
        self._compute_stream = cuda.current_stream()

    def mark(self) -> Mark | None:
        if self._cuda.is_current_stream_capturing():
            return None
        event = self._cuda.Event(enable_timing=True)
        event.record(self._cuda.current_stream())
        return event

    def on_compute_stream(self) -> bool:
        return bool(self._cuda.current_stream() == self._compute_stream)

    def reached(self, mark: Mark) -> bool:
        # A query during the capture of a CUDA graph would ruin the capture.
        return not self._cuda.is_current_stream_capturing() and bool(mark.query())

    def between_ns(self, first: Mark, second: Mark) -> int:
        return round(float(first.elapsed_time(second)) * 1e6)


def current_clock() -> Clock:
    return CudaClock(torch.cuda) if torch.cuda.is_initialized() else HostClock()
