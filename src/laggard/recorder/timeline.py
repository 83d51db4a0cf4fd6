"""Where one timed step's time went."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from laggard.recorder.files import Row

if TYPE_CHECKING:
    from laggard.recorder.clocks import Clock, Mark

Interval = tuple[int, int]


@dataclass(eq=False, slots=True)
class Tally:
    """One step's operations in one group, or with one peer."""

    group: str
    peer: int | None
    seq: int | None
    op: str
    count: int = 0
    bytes: int = 0


Activity = Tally | Literal["input", "gc", "peers"]
"""`peers` is a wait that belongs to no known operation."""


class Timeline:
    """Collects marks while the step runs. They are read later, once the clock has reached them."""

    def __init__(self, clock: "Clock") -> None:
        self.clock = clock
        self.tallies: dict[tuple[str, int | None], Tally] = {}
        self._held: list[tuple[Activity, Mark, Mark]] = []
        self._overlapped: list[tuple[Activity, Mark, Mark]] = []
        self._start = clock.mark()
        self._end: Mark | None = None

    @property
    def has_overlap(self) -> bool:
        return bool(self._overlapped)

    @property
    def operations(self) -> int:
        return sum(tally.count for tally in self.tallies.values())

    def add(self, activity: Activity, begin: "Mark | None") -> None:
        """Notes an activity that lasted from `begin` until now."""
        if begin is not None and (end := self.clock.mark()) is not None:
            spans = self._held if self.clock.on_compute_stream() else self._overlapped
            spans.append((activity, begin, end))

    def close(self) -> bool:
        """Whether both ends of the step could be marked."""
        self._end = self.clock.mark()
        return self._start is not None and self._end is not None

    def ready(self) -> bool:
        ends = (self._end, *(end for _, _, end in self._overlapped))
        return all(self.clock.reached(end) for end in ends)

    def read(self, start_ns: int) -> tuple[Row, list[Row]]:
        """The step's columns and its `collectives` rows, for a step that began at `start_ns`."""
        duration_ns = self.clock.between_ns(self._start, self._end)
        held, overlapped = self._intervals(self._held), self._intervals(self._overlapped)
        # Each moment counts once. A collection can interrupt anything, and a loader can wait for peers.
        gc, loading = held.pop("gc", []), held.pop("input", [])
        not_loading = gc + [interval for intervals in held.values() for interval in intervals]
        gc_ns, not_loading_ns, idle_ns = _covered(gc), _covered(not_loading), _covered(not_loading + loading)
        columns = {
            "duration_ns": duration_ns,
            "compute_ns": max(0, duration_ns - idle_ns),
            "input_ns": idle_ns - not_loading_ns,
            "gc_ns": gc_ns,
        }
        timed = (tally for tally in self.tallies.values() if tally.seq and (held[tally] or overlapped[tally]))
        return columns, [_summed(tally, held[tally], overlapped[tally], start_ns) for tally in timed]

    def _intervals(self, spans: "list[tuple[Activity, Mark, Mark]]") -> defaultdict[Activity, list[Interval]]:
        between_ns, start = self.clock.between_ns, self._start
        found: defaultdict[Activity, list[Interval]] = defaultdict(list)
        for activity, begin, end in spans:
            found[activity].append((between_ns(start, begin), between_ns(start, end)))
        return found


def _summed(tally: Tally, held: list[Interval], overlapped: list[Interval], start_ns: int) -> Row:
    intervals = held + overlapped
    return {
        "group": tally.group,
        "seq": tally.seq,
        "peer": tally.peer,
        "op": tally.op,
        "count": tally.count,
        "bytes": tally.bytes,
        "start_ns": start_ns + min(begin for begin, _ in intervals),
        "end_ns": start_ns + max(end for _, end in intervals),
        "duration_ns": _covered(intervals),
        "blocked_ns": _covered(held),
    }


def _covered(intervals: Iterable[Interval]) -> int:
    """The length of the union."""
    total, reach = 0, None
    for begin, end in sorted(intervals):
        if reach is None or begin > reach:
            reach = begin
        if end > reach:
            total, reach = total + end - reach, end
    return total
