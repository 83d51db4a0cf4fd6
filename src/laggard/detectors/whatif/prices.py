"""What slow ranks and slow links cost the job: the step as it was, against its replay without them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from laggard.detectors.signals.layout import Layout
from laggard.detectors.stats.arrays import Floats, Ints, Mask, mean, median, row_maxima
from laggard.detectors.whatif.steps import TimedSteps
from laggard.detectors.whatif.typical import typical_times

_STEPS_BEFORE = 16
_MIN_LATEST_STEPS = 8
_TREND_SIGMAS = 3.0


@dataclass
class Loss:
    """The job's time lost to one finding. Steps that were not timed count like the next one that was."""

    counted_to: int
    total_ns: float = 0.0
    slowdown: float | None = None
    """The step time with this fault alone, over that with none."""
    exposed_before_ns: float | None = None
    """For a fault on the wire: the part of a step that own times did not explain, before it began."""

    def add(self, steps: Ints, lost_ns: Floats) -> float:
        """Counts the steps that are new, and returns the time that they lost."""
        new = steps > self.counted_to
        if not new.any():
            return 0.0
        spanned = np.diff(steps[new], prepend=self.counted_to)
        added_ns = max(float(np.nan_to_num(lost_ns[new]) @ spanned), 0.0)
        self.counted_to, self.total_ns = int(steps[-1]), self.total_ns + added_ns
        return added_ns


@dataclass(kw_only=True)
class Slowed:
    """Something that was slow from `first_step` to `last_step`. Pricing it updates its `loss`."""

    ranks: Sequence[int]
    first_step: int
    last_step: int
    loss: Loss
    in_bursts: bool = False


@dataclass(kw_only=True)
class SlowedRanks(Slowed):
    factor: float | None = None
    """Their own time over the healthy one. It is used only where they have no healthy peers."""


@dataclass(kw_only=True)
class SlowedWire(Slowed):
    """`ranks` are those that wait for the slow transfers in every layer: none, if it is other traffic."""

    extra_ns: float
    """In each step, on the slowest connection or group. Some of it may run beside compute."""
    chronic: bool


@dataclass
class WhatIf:
    """A job's timed steps, and the time that it has lost."""

    timed: TimedSteps = field(default_factory=TimedSteps)
    culprits_ns: float = 0.0
    """Lost to slow ranks and links, over all findings."""

    def price_ranks(self, layout: Layout, culprits: Sequence[SlowedRanks]) -> None:
        """Give all the open ones at once: a step waits only for the slowest, so they share what it loses."""
        timed = self.timed
        slots = timed.slots(since=min((culprit.first_step for culprit in culprits), default=None))
        if not (culprits and slots.size and timed.own.shape[1]):
            return
        grid, steps = timed.grid(layout), timed.steps[slots]
        own_ns, fair_ns = timed.times(timed.own, slots), timed.times(timed.fair, slots)
        blamed = np.zeros(layout.size, bool)
        blamed[[rank for culprit in culprits for rank in culprit.ranks]] = True
        ordinary = timed.ordinary(slots)

        healthy_ns = own_ns.copy()
        for culprit in culprits:
            since, ranks = np.flatnonzero(steps >= culprit.first_step), np.array(culprit.ranks)
            slow = _while_slow(culprit, steps) & ordinary
            typical_ns = typical_times(layout, own_ns, fair_ns, ranks, blamed, slow, culprit.factor)
            healthy_ns[np.ix_(since, ranks)] = typical_ns[since]

        stretch = timed.stretch[slots].astype(np.float64)
        actual = timed.blocks(grid, own_ns, slots)
        healthy = timed.blocks(grid, healthy_ns, slots)
        actual_spans = timed.spans(actual, stretch, slots)
        healthy_spans = timed.spans(healthy, _usual_stretch(stretch, grid.pipeline[blamed]), slots)
        healthy_step_ns = timed.step_times(healthy_spans, slots)
        lost_ns = timed.step_times(actual_spans, slots) - healthy_step_ns

        alone_ns = np.zeros((len(culprits), slots.size))
        for index, culprit in enumerate(culprits):
            blocks = np.unique(grid.block[list(culprit.ranks)])
            pipelines, stages = np.divmod(blocks, grid.stages)
            touched, place = np.unique(pipelines, return_inverse=True)
            with_culprit = healthy[:, touched]
            with_culprit[:, place, stages] = actual[:, pipelines, stages]
            spans = healthy_spans.copy()
            spans[:, touched] = timed.spans(with_culprit, stretch[:, touched], slots)
            extra_ns = timed.step_times(spans, slots) - healthy_step_ns
            reported = np.isfinite(own_ns[:, list(culprit.ranks)]).any(axis=1)
            slow = _while_slow(culprit, steps) & ordinary & reported
            _set_slowdown(culprit, extra_ns[slow], healthy_step_ns[slow])
            alone_ns[index] = np.where(steps >= culprit.first_step, np.fmax(extra_ns, 0), 0)
        self._share(culprits, steps, lost_ns, alone_ns)

    def price_wire(self, layout: Layout, faults: Sequence[SlowedWire]) -> None:
        """Give all the open ones at once, as for ranks."""
        timed = self.timed
        slots = timed.slots(since=min((fault.first_step for fault in faults), default=None))
        if not (faults and slots.size):
            return
        steps, step_ns, ordinary = timed.steps[slots], timed.step_ns[slots], timed.ordinary(slots)
        alone_ns = np.zeros((len(faults), slots.size))
        for index, fault in enumerate(faults):
            extra_ns = np.minimum(self._lost_on_wire(layout, fault, slots), 0.99 * step_ns)
            slow = _while_slow(fault, steps)
            _set_slowdown(fault, extra_ns[slow & ordinary], (step_ns - extra_ns)[slow & ordinary])
            alone_ns[index] = np.where(slow & ordinary, np.fmax(extra_ns, 0), 0)
        self._share(faults, steps, alone_ns.max(axis=0), alone_ns)

    def _lost_on_wire(self, layout: Layout, fault: SlowedWire, slots: Ints) -> Floats:
        """Transfers may hide behind compute, so only the time that own times leave unexplained counts."""
        timed, loss = self.timed, fault.loss
        if loss.exposed_before_ns is None and not fault.chronic:
            earlier = timed.slots()
            earlier = earlier[timed.steps[earlier] < fault.first_step][-_STEPS_BEFORE:]
            loss.exposed_before_ns = median(timed.exposed_ns[earlier]) if earlier.size else None
        if loss.exposed_before_ns is not None:
            return timed.exposed_ns[slots] - loss.exposed_before_ns
        if not (fault.ranks and timed.own.shape[1]):
            return np.minimum(fault.extra_ns, timed.exposed_ns[slots])
        grid, own_ns = timed.grid(layout), timed.times(timed.own, slots)
        healthy_spans = timed.spans(timed.blocks(grid, own_ns, slots), np.ones(1), slots)
        own_ns[:, list(fault.ranks)] += fault.extra_ns
        slowed_spans = timed.spans(timed.blocks(grid, own_ns, slots), np.ones(1), slots)
        return row_maxima(slowed_spans) - row_maxima(healthy_spans)

    def _share(self, culprits: Sequence[Slowed], steps: Ints, lost_ns: Floats, alone_ns: Floats) -> None:
        """Divides each step's loss in proportion to what each culprit would cost alone."""
        shares = alone_ns / np.maximum(alone_ns.sum(axis=0), 1)
        for culprit, share in zip(culprits, shares, strict=True):
            self.culprits_ns += culprit.loss.add(steps, lost_ns * share)


def _while_slow(culprit: Slowed, steps: Ints) -> Mask:
    """The steps of its recovery would dilute the estimates. The gaps between bursts belong in them."""
    return (steps >= culprit.first_step) & (culprit.in_bursts | (steps <= culprit.last_step))


def _usual_stretch(stretch: Floats, pipelines: Ints) -> Floats:
    """A slow stage changes how well the replay fits its pipeline. The others show the usual fit."""
    touched = np.zeros(stretch.shape[1], bool)
    touched[pipelines] = True
    if touched.all():
        return stretch
    usual: Floats = stretch * np.where(touched, stretch[:, ~touched].mean() / stretch.mean(axis=0), 1)
    return usual


def _set_slowdown(culprit: Slowed, extra_ns: Floats, healthy_ns: Floats) -> None:
    """From all its steps, or from the latest alone where the cost has plainly changed."""
    if not extra_ns.size:
        return
    shares = extra_ns / healthy_ns
    latest = max(shares.size // 4, _MIN_LATEST_STEPS)
    if shares.size >= 2 * latest and not culprit.in_bursts:
        error = np.diff(shares).std() / np.sqrt(2 * latest)
        if abs(mean(shares[-latest:]) - mean(shares[:-latest])) > _TREND_SIGMAS * error * np.sqrt(2):
            extra_ns, healthy_ns = extra_ns[-latest:], healthy_ns[-latest:]
    culprit.loss.slowdown = 1 + max(float(extra_ns.sum() / healthy_ns.sum()), 0.0)
