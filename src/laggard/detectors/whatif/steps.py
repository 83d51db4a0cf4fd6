"""Replays each timed step as it was, and keeps the latest ones to be replayed in other ways."""

from dataclasses import dataclass, field

import numpy as np

from laggard.detectors.signals.layout import Layout
from laggard.detectors.signals.own_time import OwnTime
from laggard.detectors.signals.step_sample import StepSample
from laggard.detectors.stats.arrays import (
    Floats,
    Ints,
    Mask,
    grown,
    largest,
    mean,
    median,
    medians_by,
    row_maxima,
)
from laggard.detectors.whatif.schedule import PipelineGrid, fill_unknown, pipeline_times
from laggard.detectors.whatif.waits import CollectiveTimes

KEPT_STEPS = 64
# Where no sends are counted: enough to keep the bubbles to a fifth of the step, as most jobs do.
_MICROBATCHES_PER_STAGE = 4
# Time that neither own time nor waits account for is the rank's only in a job where there is little of it.
_ACCOUNTED_FOR = 0.1
# A step this much longer than those around it holds a checkpoint or an evaluation that nobody labelled.
LONG_STEP = 2.0


@dataclass
class ReplayedStep:
    """What the replay of one step shows, in nanoseconds."""

    ideal_ns: float
    """The step, if every rank had taken the mean time."""
    idle_ns: float
    """How long the mean rank had to wait for slower ranks and in bubbles."""
    spare_ns: float
    """The part of the step in which even the busiest rank did no work of its own."""


def _ring() -> Floats:
    return np.full((KEPT_STEPS, 0), np.nan, np.float16)


def _by_step() -> Floats:
    return np.full(KEPT_STEPS, np.nan)


@dataclass
class TimedSteps:
    """Rings of the latest steps that have own times. A job that has none keeps all its steps here.

    Times by rank and by pipeline are shares of the step, which 16 bits hold well enough.
    """

    length: int = 0
    steps: Ints = field(default_factory=lambda: np.zeros(KEPT_STEPS, np.int64))
    step_ns: Floats = field(default_factory=_by_step)
    spanned_ns: Floats = field(default_factory=_by_step)
    """The mean length of the step and of those just before it that were not timed."""
    untimed_ns: list[float] = field(default_factory=list)
    own: Floats = field(default_factory=_ring)
    fair: Floats = field(default_factory=_ring)
    """Own time at the peers' share of the tokens."""
    stretch: Floats = field(default_factory=_ring)
    """Each pipeline's measured time over its replayed one. Uneven microbatches and messages add to it."""
    microbatches: Floats = field(default_factory=_by_step)
    layer_wire_ns: Floats = field(default_factory=_by_step)
    longest_ns: Floats = field(default_factory=_by_step)
    """The slowest pipeline's time. The rest of the step holds the gradient exchange and the optimizer."""
    exposed_ns: Floats = field(default_factory=_by_step)
    """What is left of the step after a replay with no time on the wire."""
    _grid: PipelineGrid | None = field(default=None, init=False, repr=False)

    def grid(self, layout: Layout) -> PipelineGrid:
        if self._grid is None or self._grid.layout is not layout:
            self._grid = PipelineGrid(layout)
            self.own, self.fair = (grown(ring, layout.size, np.nan) for ring in (self.own, self.fair))
            if self.stretch.shape[1] != self._grid.pipelines:
                self.stretch = np.ones((KEPT_STEPS, self._grid.pipelines), np.float16)
        return self._grid

    def append(
        self, sample: StepSample, own: OwnTime, waits: CollectiveTimes, layout: Layout
    ) -> ReplayedStep | None:
        """Returns None for a step with no own times."""
        timed, was_timed = bool(np.isfinite(own.actual).any()), self.own.shape[1] > 0
        step_ns = sample.period if sample.period > 0 else largest(own.actual)
        if not step_ns > 0:
            return None
        if was_timed and not timed:
            self.untimed_ns = [*self.untimed_ns[1 - KEPT_STEPS :], step_ns]
            return None
        if timed and not was_timed:
            self.length = 0
        slot = self.length % KEPT_STEPS
        self.length += 1
        self.steps[slot], self.step_ns[slot], self.exposed_ns[slot] = sample.step, step_ns, step_ns
        spanned_ns = np.array([*self.untimed_ns, step_ns])
        self.spanned_ns[slot], self.untimed_ns = mean(spanned_ns[not_long(spanned_ns)]), []
        if not timed:
            return None
        grid, on_host = self.grid(layout), _host_time(sample, own, layout)
        self.own[slot] = np.minimum((own.actual + on_host) / step_ns, 1e4)
        self.fair[slot] = np.minimum((own.fair + on_host) / step_ns, 1e4)
        return self._replay(slot, grid, own.actual + on_host, waits)

    def _replay(self, slot: int, grid: PipelineGrid, own_ns: Floats, waits: CollectiveTimes) -> ReplayedStep:
        step_ns, microbatches = self.step_ns[slot], _microbatches(grid, waits)
        layer_wire_ns = np.fmax(median(waits.layer_wire), 0.0)
        own_blocks = fill_unknown(grid.by_block(own_ns))
        blocks = own_blocks + layer_wire_ns
        replayed, without_wire = pipeline_times(np.array([blocks, own_blocks]), microbatches)

        # The first stage begins a pipeline's work and ends it, so its time is the pipeline's.
        busy_ns = own_ns + np.where(np.isnan(waits.layer_wire), layer_wire_ns, waits.layer_wire)
        if grid.stages > 1:
            busy_ns = busy_ns + waits.pipeline
        measured = grid.by_block(busy_ns)[:, 0]
        measured = np.maximum(measured, own_blocks.max(axis=1))
        spans = np.minimum(np.where(np.isnan(measured), replayed, measured), step_ns)
        stretch = spans / replayed

        self.stretch[slot], self.longest_ns[slot] = np.minimum(stretch, 1e4), spans.max()
        self.microbatches[slot], self.layer_wire_ns[slot] = microbatches, layer_wire_ns
        self.exposed_ns[slot] = step_ns - without_wire.max()

        work_ns = mean(own_ns) + layer_wire_ns
        # A schedule with fewer bubbles than 1F1B would have fewer in the ideal step too.
        bubbles = max((1 + (grid.stages - 1) / microbatches) * min(median(stretch), 1), 1)
        ideal_ns = min(work_ns * bubbles + step_ns - spans.max(), step_ns)
        # One rank of many shows nothing of how the others differ.
        comparable = np.isfinite(own_ns).sum() >= min(own_ns.size, 2)
        return ReplayedStep(
            ideal_ns=ideal_ns if comparable else np.nan,
            idle_ns=max(spans.max() - work_ns, 0),
            spare_ns=max(step_ns - own_blocks.max(), 0),
        )

    def gain_in_latest(self, layout: Layout, saved_ns: Floats) -> float:
        """How much shorter the latest step would be, if each rank's own time were less by `saved_ns`."""
        grid, slots = self.grid(layout), self.slots()[-1:]
        own_ns = self.times(self.own, slots)
        as_it_was, shortened = (
            self.spans(self.blocks(grid, times_ns, slots), self.stretch[slots], slots).max()
            for times_ns in (own_ns, np.maximum(own_ns - saved_ns, 0))
        )
        return float(as_it_was - shortened)

    def slots(self, since: int | None = None) -> Ints:
        """Places in the rings, oldest first."""
        slots = np.arange(max(self.length - KEPT_STEPS, 0), self.length) % KEPT_STEPS
        return slots if since is None else slots[self.steps[slots] >= since]

    def times(self, ring: Floats, slots: Ints) -> Floats:
        """Nanoseconds, steps by ranks."""
        return ring[slots].astype(np.float32) * self.step_ns[slots, None].astype(np.float32)

    def blocks(self, grid: PipelineGrid, own_ns: Floats, slots: Ints) -> Floats:
        """From steps x ranks of own time to steps x pipelines x stages of the time that each block takes."""
        return fill_unknown(grid.by_block(own_ns)) + self.layer_wire_ns[slots, None, None]

    def spans(self, blocks: Floats, stretch: Floats, slots: Ints) -> Floats:
        """Steps x pipelines: how long each would take."""
        return pipeline_times(blocks, self.microbatches[slots, None, None]) * stretch

    def step_times(self, spans: Floats, slots: Ints) -> Floats:
        """How long the steps would take, if their pipelines took `spans`."""
        return row_maxima(spans) + self.step_ns[slots] - self.longest_ns[slots]


def not_long(step_ns: Floats) -> Mask:
    return step_ns < LONG_STEP * median(step_ns)


def _host_time(sample: StepSample, own: OwnTime, layout: Layout) -> Floats | float:
    """What a rank spends outside its measured own time and its collectives, beyond what its peers do."""
    if not (own.measured and sample.exact):
        return 0.0
    unexplained = sample.unblocked - own.actual
    if not abs(mean(unexplained)) < _ACCOUNTED_FOR * sample.period:
        return 0.0
    return np.fmax(unexplained - medians_by(unexplained, layout.role)[layout.role], 0)


def _microbatches(grid: PipelineGrid, waits: CollectiveTimes) -> float:
    """The first stage sends each microbatch once, and gets it back once."""
    if grid.stages == 1:
        return 1.0
    counted = median(waits.messages[grid.stage == 0]) / 2
    # One row each way may be a sum that does not say of how many.
    return counted if counted > 1 else float(_MICROBATCHES_PER_STAGE * grid.stages)
