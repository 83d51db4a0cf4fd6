"""What slow ranks and slow links cost the job: the step as it was, against its replay without them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from laggard.detectors.signals.layout import Layout
from laggard.detectors.stats.arrays import Floats, Ints, Mask, mean, median, row_maxima
from laggard.detectors.whatif.schedule import PipelineGrid
from laggard.detectors.whatif.steps import LONG_STEP, TimedSteps, not_long
from laggard.detectors.whatif.typical import TypicalTimes

_STEPS_BEFORE = 16
_MIN_LATEST_STEPS = 8
_TREND_SIGMAS = 5.0
_USUAL_QUANTILE = 0.85


@dataclass
class Loss:
    """The job's time lost to one finding. Steps that were not timed count like the next one that was."""

    counted_to: int
    total_ns: float = 0.0
    slowdown: float | None = None
    """The step time with this fault alone, over that with none."""
    before_ns: float | None = None
    """The part of a step that the replay does not cover, as it was before the fault."""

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
        grid, steps, own_ns = timed.grid(layout), timed.steps[slots], timed.times(timed.own, slots)
        blamed = np.zeros(layout.size, bool)
        blamed[[rank for culprit in culprits for rank in culprit.ranks]] = True
        slow_steps = [_slow_steps(culprit, steps, timed.step_ns[slots]) for culprit in culprits]

        typical, healthy_ns = (
            TypicalTimes(layout, own_ns, timed.times(timed.fair, slots), blamed),
            own_ns.copy(),
        )
        for culprit, slow in zip(culprits, slow_steps, strict=True):
            since, ranks = np.flatnonzero(steps >= culprit.first_step), np.array(culprit.ranks)
            healthy_ns[np.ix_(since, ranks)] = typical.of(ranks, slow, culprit.factor)[since]

        stretch = timed.stretch[slots].astype(np.float64)
        actual, healthy = timed.blocks(grid, own_ns, slots), timed.blocks(grid, healthy_ns, slots)
        healthy_spans = timed.spans(healthy, _usual_stretch(stretch, grid.pipeline[blamed]), slots)
        # A slow rank's longer backward pass hides more of the gradient exchange than a healthy one would.
        healthy_step_ns = timed.step_times(healthy_spans, slots) + self._hidden_by(culprits, slots)
        lost_ns = timed.step_times(timed.spans(actual, stretch, slots), slots) - healthy_step_ns
        longest, ordinary = row_maxima(healthy_spans)[:, None], not_long(healthy_step_ns)

        alone_ns, priced = np.zeros((len(culprits), slots.size)), np.zeros(slots.size, bool)
        for index, culprit in enumerate(culprits):
            touched, blocks = _with_one_culprit(grid, culprit, actual, healthy)
            spans = np.maximum(timed.spans(blocks, stretch[:, touched], slots), longest)
            extra_ns = timed.step_times(spans, slots) - healthy_step_ns
            slow = slow_steps[index] & ordinary & np.isfinite(own_ns[:, list(culprit.ranks)]).any(axis=1)
            self._set_slowdown(culprit, slots[slow], extra_ns[slow], healthy_step_ns[slow])
            # A step that cannot be priced itself loses as much as the culprit's usual one.
            usual_ns = mean(extra_ns[slow]) * _during(culprit, steps)
            alone_ns[index] = np.fmax(np.where(slow, extra_ns, usual_ns), 0)
            priced |= slow
        self._share(culprits, steps, np.where(priced, lost_ns, alone_ns.max(axis=0)), alone_ns)

    def _hidden_by(self, culprits: Sequence[SlowedRanks], slots: Ints) -> Floats:
        """By step, how much shorter the part after the pipelines is than before the first culprit."""
        timed, first = self.timed, min(culprits, key=lambda culprit: culprit.first_step)
        tail_ns = timed.step_ns - timed.longest_ns
        before_ns = self._level_before(first, tail_ns)
        if before_ns is None:
            return np.zeros(slots.size)
        latest = slots[timed.steps[slots] <= first.last_step]
        shorter_ns = np.fmax(before_ns - median(tail_ns[latest]), 0)
        hidden_ns: Floats = np.clip(before_ns - tail_ns[slots], 0, 2 * shorter_ns)
        return hidden_ns

    def _level_before(self, culprit: Slowed, by_slot: Floats) -> float | None:
        """It is remembered, because the steps before the culprit soon leave the ring."""
        if culprit.loss.before_ns is None:
            earlier = self.timed.slots()
            earlier = earlier[self.timed.steps[earlier] < culprit.first_step][-_STEPS_BEFORE:]
            culprit.loss.before_ns = median(by_slot[earlier]) if earlier.size else None
        return culprit.loss.before_ns

    def price_wire(self, layout: Layout, faults: Sequence[SlowedWire]) -> None:
        """Give all the open ones at once, as for ranks."""
        timed = self.timed
        slots = timed.slots(since=min((fault.first_step for fault in faults), default=None))
        if not (faults and slots.size):
            return
        steps, step_ns = timed.steps[slots], timed.step_ns[slots]
        alone_ns = np.zeros((len(faults), slots.size))
        for index, fault in enumerate(faults):
            extra_ns = np.minimum(self._lost_on_wire(layout, fault, slots), 0.99 * step_ns)
            slow = _slow_steps(fault, steps, step_ns)
            self._set_slowdown(fault, slots[slow], extra_ns[slow], (step_ns - extra_ns)[slow])
            alone_ns[index] = np.where(slow, np.fmax(extra_ns, 0), 0)
        self._share(faults, steps, alone_ns.max(axis=0), alone_ns)

    def _lost_on_wire(self, layout: Layout, fault: SlowedWire, slots: Ints) -> Floats:
        """Transfers may hide behind compute, so only the time that own times leave unexplained counts."""
        timed = self.timed
        if not fault.chronic and (before_ns := self._level_before(fault, timed.exposed_ns)) is not None:
            return timed.exposed_ns[slots] - before_ns
        if not (fault.ranks and timed.own.shape[1]):
            outside_layers_ns = timed.exposed_ns[slots] - np.nan_to_num(timed.layer_wire_ns[slots])
            return np.clip(outside_layers_ns, 0, fault.extra_ns)
        grid, own_ns = timed.grid(layout), timed.times(timed.own, slots)
        healthy_spans = timed.spans(timed.blocks(grid, own_ns, slots), np.ones(1), slots)
        own_ns[:, list(fault.ranks)] += fault.extra_ns
        slowed_spans = timed.spans(timed.blocks(grid, own_ns, slots), np.ones(1), slots)
        return row_maxima(slowed_spans) - row_maxima(healthy_spans)

    def _set_slowdown(self, culprit: Slowed, slots: Ints, extra_ns: Floats, healthy_ns: Floats) -> None:
        """From all its steps, or from the latest alone where the cost has plainly changed."""
        if not slots.size:
            return
        used = slice(None) if culprit.in_bursts else _since_trend(extra_ns / healthy_ns)
        lengths = self.timed.step_ns[slots[used]], self.timed.spanned_ns[slots[used]]
        extra, healthy = (_mean_of_all_steps(values[used], *lengths) for values in (extra_ns, healthy_ns))
        culprit.loss.slowdown = 1 + max(extra / healthy, 0.0)

    def _share(self, culprits: Sequence[Slowed], steps: Ints, lost_ns: Floats, alone_ns: Floats) -> None:
        """Divides each step's loss in proportion to what each culprit would cost alone."""
        shares = alone_ns / np.maximum(alone_ns.sum(axis=0), 1)
        for culprit, share in zip(culprits, shares, strict=True):
            self.culprits_ns += culprit.loss.add(steps, lost_ns * share)


def _with_one_culprit(
    grid: PipelineGrid, culprit: Slowed, actual: Floats, healthy: Floats
) -> tuple[Ints, Floats]:
    """The culprit's pipelines, and their blocks' times with only its own as they were."""
    pipelines, stages = np.divmod(np.unique(grid.block[list(culprit.ranks)]), grid.stages)
    touched, place = np.unique(pipelines, return_inverse=True)
    blocks = healthy[:, touched]
    blocks[:, place, stages] = actual[:, pipelines, stages]
    return touched, blocks


def _during(culprit: Slowed, steps: Ints) -> Mask:
    """The steps of its recovery would dilute the estimates. The gaps between bursts belong in them."""
    return (steps >= culprit.first_step) & (culprit.in_bursts | (steps <= culprit.last_step))


def _slow_steps(culprit: Slowed, steps: Ints, step_ns: Floats) -> Mask:
    """Without the checkpoints that nobody labelled. Long steps that are common are the fault's bursts."""
    slow = _during(culprit, steps)
    if not slow.any():
        return slow
    usual_ns = np.quantile(step_ns[slow], _USUAL_QUANTILE, method="lower")
    ordinary: Mask = slow & (step_ns < LONG_STEP * usual_ns)
    return ordinary


def _usual_stretch(stretch: Floats, pipelines: Ints) -> Floats:
    """A slow stage changes how well the replay fits its pipeline. The others show the usual fit."""
    touched = np.zeros(stretch.shape[1], bool)
    touched[pipelines] = True
    if touched.all():
        return stretch
    usual: Floats = stretch * np.where(touched, stretch[:, ~touched].mean() / stretch.mean(axis=0), 1)
    return usual


def _since_trend(shares: Floats) -> slice:
    latest = max(shares.size // 4, _MIN_LATEST_STEPS)
    if shares.size < 2 * latest:
        return slice(None)
    order = np.arange(shares.size)
    scatter = (shares - np.polyval(np.polyfit(order, shares, 1), order)).std()
    error = scatter * np.sqrt(1 / latest + 1 / (shares.size - latest))
    changed = abs(mean(shares[-latest:]) - mean(shares[:-latest])) > _TREND_SIGMAS * error
    return slice(-latest if changed else None, None)


def _mean_of_all_steps(values: Floats, step_ns: Floats, spanned_ns: Floats) -> float:
    """A regression estimator: every step's length is known, and shows if the timed ones were typical."""
    # The first may stand for steps from before the fault.
    all_ns, apart_ns = mean(spanned_ns[1:]), step_ns - step_ns.mean()
    if values.size < _MIN_LATEST_STEPS or np.array_equal(step_ns, spanned_ns) or not apart_ns.any():
        return float(values.mean())
    slope = np.clip(values @ apart_ns / (apart_ns @ apart_ns), 0, 1)
    return float(values.mean() + slope * (all_ns - step_ns.mean()))
