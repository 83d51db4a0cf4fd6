"""Stores each rank's means per window of steps."""

from dataclasses import dataclass, field

import numpy as np
import polars as pl

from laggard.detectors.context import Context
from laggard.detectors.contract import JobDetector, Step
from laggard.detectors.stats.arrays import Floats, grown


@dataclass
class Summaries(JobDetector):
    steps: list[int] = field(default_factory=list)
    sums: Floats = field(default_factory=lambda: np.zeros((2, 3, 0)))
    """Sums and counts of own time, wait and factor, by rank."""

    def update(self, context: Context, step: Step) -> None:
        sample, own, excess = step.sample, step.own, context.compared.excess
        if not excess.size:
            return
        values = np.stack([own.actual, np.maximum(sample.duration - own.actual, 0), np.exp(excess)])
        known = np.isfinite(values)
        if not known.any():
            return
        self.sums = grown(self.sums, own.actual.size, 0)
        self.sums[0] += np.where(known, values, 0)
        self.sums[1] += known
        self.steps.append(sample.step)
        if len(self.steps) >= context.config.summary_steps:
            self._close_window(context)

    def finish(self, context: Context) -> None:
        self._close_window(context)

    def _close_window(self, context: Context) -> None:
        if not self.steps:
            return
        ranks = np.flatnonzero(self.sums[1, 0])
        sums, counts = self.sums[..., ranks]
        own, wait, factor = (
            pl.Series(row, nan_to_null=True)
            for row in np.where(counts > 0, sums / np.maximum(counts, 1), np.nan)
        )
        columns: dict[str, object] = {
            "first_step": self.steps[0],
            "last_step": self.steps[-1],
            "rank": ranks,
            "node": context.layout.ranks["node"].gather(ranks),
            "own_ns": own,
            "wait_ns": wait,
            "factor": factor.round(4),
        }
        context.store("rank_windows", pl.DataFrame(columns))
        self.steps, self.sums = [], np.zeros_like(self.sums)
