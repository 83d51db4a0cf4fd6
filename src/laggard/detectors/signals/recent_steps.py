"""The latest steps of a job, kept to describe and cost what the trackers find."""

from dataclasses import dataclass, field

import numpy as np

from laggard.detectors.signals.own_time import OwnTime
from laggard.detectors.signals.step_sample import StepSample
from laggard.detectors.stats.arrays import Floats, Ints, Mask, grown, median
from laggard.detectors.stats.history import DEPTH


def _ring() -> Floats:
    return np.full((DEPTH, 0), np.nan, np.float16)


@dataclass
class RecentSteps:
    """Rings of steps by ranks. Times are shares of the step, which 16 bits hold well enough."""

    length: int = 0
    steps: Ints = field(default_factory=lambda: np.zeros(DEPTH, np.int64))
    step_ns: Floats = field(default_factory=lambda: np.full(DEPTH, np.nan))
    end_ns: Ints = field(default_factory=lambda: np.zeros(DEPTH, np.int64))
    timed: Mask = field(default_factory=lambda: np.zeros(0, bool))
    own: Floats = field(default_factory=_ring)
    input: Floats = field(default_factory=_ring)
    gc: Floats = field(default_factory=_ring)
    dp_wait: Floats = field(default_factory=_ring)

    def append(self, sample: StepSample, own: OwnTime) -> None:
        step_ns = sample.duration if np.isfinite(sample.duration) else median(own.actual)
        # Where steps are sampled, the untimed ones would push the timed ones out of the rings.
        if not step_ns > 0 or (self.timed.any() and np.isnan(own.fair).all()):
            return
        slot = self.length % DEPTH
        self.steps[slot], self.step_ns[slot], self.end_ns[slot] = sample.step, step_ns, sample.end_ns or 0
        rows = {"own": own.fair, "input": sample.input, "gc": sample.gc, "dp_wait": sample.dp_wait}
        for name, row in rows.items():
            ring = grown(getattr(self, name), row.size, np.nan)
            ring[slot] = np.minimum(row / step_ns, 1e4) if np.isfinite(row).any() else np.nan
            setattr(self, name, ring)
        self.timed = self.reporting(own.fair.size) | np.isfinite(own.fair)
        self.length += 1

    def slots(self, since: int | None = None, before: int | None = None, latest: int = DEPTH) -> Ints:
        """Places in the rings, oldest first, for the steps in [since, before)."""
        slots = np.arange(max(self.length - DEPTH, 0), self.length) % DEPTH
        if since is not None:
            slots = slots[self.steps[slots] >= since]
        if before is not None:
            slots = slots[self.steps[slots] < before]
        return slots[-latest:]

    def times(self, ring: Floats, slots: Ints, ranks: Ints | Mask | list[int] | slice) -> Floats:
        """Nanoseconds, steps by ranks."""
        times: Floats = ring[:, ranks][slots].astype(np.float64) * self.step_ns[slots, None]
        return times

    def reporting(self, size: int) -> Mask:
        """The ranks whose own time has been known."""
        return grown(self.timed, size, False)

    def start_of(self, step: int) -> int | None:
        slots = self.slots(since=step)
        if not slots.size or not self.end_ns[slots[0]]:
            return None
        untimed = int(self.steps[slots[0]]) - step if slots.size < min(self.length, DEPTH) else 0
        return int(self.end_ns[slots[0]]) - (untimed + 1) * int(self.step_ns[slots[0]])
