"""Times the steps, and writes a row for each."""

import threading
from collections import deque
from collections.abc import Callable

from laggard.recorder.clocks import current_clock, now_ns
from laggard.recorder.errors import guarded
from laggard.recorder.files import Row
from laggard.recorder.phases import Phases
from laggard.recorder.probes import Probes
from laggard.recorder.sampling import StepSampler
from laggard.recorder.timeline import Timeline

# The first step builds the model, and in the second DDP rebuilds its buckets.
WARMUP_STEPS = 2
# Stacks are sampled densely at first, to show a rank that has been different from the start.
FIRST_STEPS = 32
# A GPU is a step or two behind the host. A timeline further back than this will never be read.
MAX_UNREAD_STEPS = 64
# A step is overdue when it has taken twice as long as usual, and at least this long.
OVERDUE_NS = 1_000_000_000


class Steps:
    def __init__(self, probes: Probes, sampler: StepSampler, send: Callable[[str, list[Row]], None]) -> None:
        self._probes, self._sampler, self._send = probes, sampler, send
        self.thread_id = threading.get_ident()
        self.number = 0
        """Of the step under way. A framework sets it when it resumes from a checkpoint."""
        self.count = 0
        """Steps that have ended."""
        self.phases = Phases()
        self.first_timed: Row | None = None
        self._start_ns = now_ns()
        self._timeline: Timeline | None = None
        self._unread: deque[tuple[Row, Timeline | None]] = deque()

    @property
    def usual_ns(self) -> int:
        return self._sampler.usual_ns

    @property
    def is_alert(self) -> bool:
        return self._sampler.is_alert or WARMUP_STEPS <= self.count < FIRST_STEPS

    @property
    def overdue_ns(self) -> int:
        """Positive while the rank seems to stand still."""
        return now_ns() - self._start_ns - max(OVERDUE_NS, 2 * self.usual_ns)

    def end(self, tokens: int | None, has_peers: bool, tell: Callable[[int, int, bool], None]) -> None:
        """Calls `tell(step, end_ns, is_training)` before the row goes, for what must be written before it."""
        end_ns, timeline, label = now_ns(), self._timeline, self.phases.end_step()
        row: Row = {"step": self.number, "start_ns": self._start_ns, "end_ns": end_ns, "tokens": tokens}
        row["phase"] = "warmup" if self.count < WARMUP_STEPS else label
        is_training = row["phase"] in (None, "train")
        if is_training or (timeline and not self.usual_ns):
            self._sampler.note_step(end_ns - self._start_ns, was_timed=timeline is not None)
        usable = timeline is not None and self._close(timeline, has_peers)
        self._unread.append((row, timeline if usable else None))
        tell(self.number, end_ns, is_training)
        self.number += 1
        self.count += 1
        self._send_readable(MAX_UNREAD_STEPS)
        self._start_ns = now_ns()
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
        timed = self.count >= WARMUP_STEPS and self._sampler.times(self.number)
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
        self.first_timed = self.first_timed or row
        self._send("collectives", [collective | {"step": row["step"]} for collective in collectives])
        return True
