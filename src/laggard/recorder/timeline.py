"""Where one timed step's time went."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Literal

from laggard.recorder.files import Row

if TYPE_CHECKING:
    from laggard.recorder.clocks import Clock, Mark

Spans = list[int]
"""Begin, end, begin, end... Thousands of tuples would set off a full garbage collection."""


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
        self._held: defaultdict[Activity, list[Mark]] = defaultdict(list)
        self._overlapped: defaultdict[Activity, list[Mark]] = defaultdict(list)
        self._begun: list[Mark] = []
        self._start = clock.mark()
        self._end: Mark | None = None

    @property
    def has_overlap(self) -> bool:
        return bool(self._overlapped)

    @property
    def operations(self) -> int:
        return sum(tally.count for tally in self.tallies.values())

    def begin(self) -> "Mark | None":
        """A mark for `add`. The timeline owns it, so that a forked child never drops the last reference."""
        self._begun.append(mark := self.clock.mark())
        return mark

    def add(self, activity: Activity, begin: "Mark | None") -> None:
        """Notes an activity that lasted from `begin` until now."""
        if begin is not None and (end := self.clock.mark()) is not None:
            marks = self._held if self.clock.on_compute_stream() else self._overlapped
            marks[activity].extend((begin, end))

    def close(self) -> bool:
        """Whether both ends of the step could be marked."""
        self._end = self.clock.mark()
        return self._start is not None and self._end is not None

    def ready(self) -> bool:
        ends = (end for marks in self._overlapped.values() for end in marks[1::2])
        return self.clock.reached(self._end) and all(map(self.clock.reached, ends))

    def read(self, start_ns: int) -> tuple[Row, list[Row]]:
        """The step's columns and its `collectives` rows, for a step that began at `start_ns`."""
        duration_ns = self.clock.between_ns(self._start, self._end)
        held, overlapped = self._spans(self._held), self._spans(self._overlapped)
        # Each moment counts once. A collection can interrupt anything, and a loader can wait for peers.
        gc, loading = held.pop("gc", []), held.pop("input", [])
        not_loading = list(chain(gc, *held.values()))
        not_loading_ns, idle_ns = _covered(not_loading), _covered(not_loading + loading)
        columns = {
            "duration_ns": duration_ns,
            "compute_ns": max(0, duration_ns - idle_ns),
            "input_ns": idle_ns - not_loading_ns,
            "gc_ns": _covered(gc),
        }
        timed = (tally for tally in self.tallies.values() if tally.seq and (held[tally] or overlapped[tally]))
        return columns, [_summed(tally, held[tally], overlapped[tally], start_ns) for tally in timed]

    def _spans(self, marked: "dict[Activity, list[Mark]]") -> defaultdict[Activity, Spans]:
        offset_ns = partial(self.clock.between_ns, self._start)
        return defaultdict(
            list, {activity: list(map(offset_ns, marks)) for activity, marks in marked.items()}
        )


def _summed(tally: Tally, held: Spans, overlapped: Spans, start_ns: int) -> Row:
    spans = held + overlapped
    return {
        "group": tally.group,
        "seq": tally.seq,
        "peer": tally.peer,
        "op": tally.op,
        "count": tally.count,
        "bytes": tally.bytes,
        "start_ns": start_ns + min(spans),
        "end_ns": start_ns + max(spans),
        "duration_ns": _covered(spans),
        "blocked_ns": _covered(held),
    }


def _covered(spans: Spans) -> int:
    """The length of the union, which does not depend on which end belongs to which beginning."""
    begins, ends = sorted(spans[::2]), sorted(spans[1::2])
    return sum(ends) - sum(map(max, begins, begins[:1] + ends))
