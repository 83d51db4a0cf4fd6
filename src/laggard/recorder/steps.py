"""Splits training into steps, and writes a row for each."""

import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from laggard.recorder.clocks import current_clock, now_ns
from laggard.recorder.errors import failed, guarded
from laggard.recorder.files import Row
from laggard.recorder.probes import Probes
from laggard.recorder.sampling import StepSampler, is_timed
from laggard.recorder.timeline import Timeline

PHASES = ("train", "warmup", "checkpoint", "eval")
# The first step builds the model, and in the second DDP rebuilds its buckets.
WARMUP_STEPS = 2
# A GPU is a step or two behind the host. A timeline further back than this will never be read.
MAX_UNREAD_STEPS = 64
# More than a GAN's critic takes between two steps of its generator.
TAKEOVER_STEPS = 10


class LeadOptimizer:
    """Of several optimizers, the first to step marks the steps, until it falls out of use."""

    def __init__(self) -> None:
        self._lead: weakref.ref[Any] | None = None
        self._steps_since: Counter[int] = Counter()

    def leads(self, optimizer: Any) -> bool:
        lead = self._lead and self._lead()
        self._steps_since[id(optimizer)] += 1
        if lead is not None and lead is not optimizer and self._steps_since[id(optimizer)] <= TAKEOVER_STEPS:
            return False
        self._lead = weakref.ref(optimizer)
        self._steps_since.clear()
        return True


class Steps:
    def __init__(self, probes: Probes, sampler: StepSampler, send: Callable[[str, list[Row]], None]) -> None:
        self._probes, self._sampler, self._send = probes, sampler, send
        self.number = 0
        self.phase: str | None = None
        """None until the job labels a phase: only then does `train` rule out a checkpoint."""
        self._label: str | None = None
        self._start_ns = now_ns()
        self._timeline: Timeline | None = None
        self._unread: deque[tuple[Row, Timeline | None]] = deque()

    @contextmanager
    def labelled(self, name: str) -> Iterator[None]:
        if name not in PHASES:
            failed("label a phase", f"{name!r} is not one of {', '.join(PHASES)}")
            yield
            return
        outer, self.phase = self.phase or "train", name
        if self._label in (None, "train"):
            self._label = name
        try:
            yield
        finally:
            self.phase = outer

    def end(self, tokens: int | None, has_peers: bool) -> None:
        end_ns, timeline = now_ns(), self._timeline
        warming_up = self.number < WARMUP_STEPS
        row: Row = {"step": self.number, "start_ns": self._start_ns, "end_ns": end_ns, "tokens": tokens}
        row["phase"] = "warmup" if warming_up else self._label
        if not warming_up:
            self._sampler.note_step(end_ns - self._start_ns)
        usable = timeline is not None and self._close(timeline, has_peers)
        self._unread.append((row, timeline if usable else None))
        self.number += 1
        self._send_readable(MAX_UNREAD_STEPS)
        self._label, self._start_ns = self.phase, now_ns()
        self._timeline = self._next_timeline()
        self._probes.follow(self._timeline)

    def finish(self) -> None:
        self.abandon()
        self._send_readable(0)

    def abandon(self) -> None:
        self._timeline = None
        self._probes.follow(None)

    @guarded("time a step")
    def _next_timeline(self) -> Timeline | None:
        timed = self.number >= WARMUP_STEPS and is_timed(self.number, self._sampler.every)
        return Timeline(current_clock()) if timed else None

    @guarded("time a step")
    def _close(self, timeline: Timeline, has_peers: bool) -> bool:
        self._sampler.note_timed_step(timeline.operations, timeline.clock.cost_per_operation_ns)
        # If no operation was seen, as in a CUDA graph, waiting for peers would be counted as compute.
        return timeline.close() and self._probes.saw_all_waits and (timeline.operations > 0 or not has_peers)

    def _send_readable(self, max_unread: int) -> None:
        """In order, because a reader closes a step once it has seen a later one."""
        while self._unread:
            row, timeline = self._unread[0]
            ready = timeline is None or self._read(row, timeline)
            if ready is False and len(self._unread) <= max_unread:
                return
            self._unread.popleft()
            self._send("steps", [row])

    @guarded("time a step")
    def _read(self, row: Row, timeline: Timeline) -> bool:
        if not timeline.ready():
            return False
        columns, collectives = timeline.read(row["start_ns"])
        row |= columns
        self._send("collectives", [collective | {"step": row["step"]} for collective in collectives])
        return True
