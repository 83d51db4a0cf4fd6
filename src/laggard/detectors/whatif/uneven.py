"""What a job loses with no culprit: to pauses, to uneven work and to a heavy stage."""

from collections.abc import Callable, Collection

import numpy as np

from laggard.detectors.signals.layout import Layout
from laggard.detectors.stats.arrays import Floats, Ints, Mask, column_means, column_medians
from laggard.detectors.whatif.schedule import PipelineGrid
from laggard.detectors.whatif.steps import TimedSteps

MIN_PAUSE = 0.08
"""As a share of a rank's own time."""


def _stage_means(grid: PipelineGrid, own_ns: Floats) -> Floats:
    """Steps x stages."""
    return np.stack([column_means(own_ns[:, grid.stage == stage].T) for stage in range(grid.stages)], axis=1)


def _without_pauses(grid: PipelineGrid, own_ns: Floats) -> Floats:
    relative = own_ns / _stage_means(grid, own_ns)[:, grid.stage]
    before = np.vstack([relative[1:2], relative[:-1]]) if len(relative) > 1 else relative
    usual = column_medians(relative)
    paused = (relative > usual * (1 + MIN_PAUSE)) & ~(before > usual * (1 + MIN_PAUSE))
    return np.where(paused, own_ns * usual / relative, own_ns)


def _with_even_work(grid: PipelineGrid, own_ns: Floats) -> Floats:
    return np.where(np.isnan(own_ns), np.nan, _stage_means(grid, own_ns)[:, grid.stage])


def _with_even_stages(grid: PipelineGrid, own_ns: Floats) -> Floats:
    means = _stage_means(grid, own_ns)
    return own_ns * (column_means(means.T)[:, None] / means)[:, grid.stage]


_REMEDIES: dict[str, Callable[[PipelineGrid, Floats], Floats]] = {
    "pauses": _without_pauses,
    "uneven": _with_even_work,
    "stage": _with_even_stages,
}


def imbalance_losses(
    timed: TimedSteps, layout: Layout, slots: Ints, names: Collection[str], culprits: Mask
) -> tuple[dict[str, Floats], Floats]:
    """What each of `names` costs in each step, and how long the steps would take with none of them.

    They are taken away one after the other, and the culprits first, so that no time counts twice.
    """
    grid, own_ns = timed.grid(layout), timed.times(timed.own, slots)
    stretch = timed.stretch[slots].astype(np.float64)

    def replay() -> Floats:
        return timed.step_times(timed.spans(timed.blocks(grid, own_ns, slots), stretch, slots), slots)

    if not culprits.all():
        own_ns[:, np.flatnonzero(culprits)] = np.nan
    losses: dict[str, Floats] = {}
    step_ns = replay()
    for name, remedy in _REMEDIES.items():
        if name in names:
            own_ns = remedy(grid, own_ns)
            if name == "uneven":
                stretch = np.minimum(stretch, 1)  # Even work has even microbatches too.
            shorter_ns = replay()
            losses[name], step_ns = step_ns - shorter_ns, shorter_ns
    return losses, step_ns
