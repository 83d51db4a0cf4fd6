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
    _closed: list[tuple[int, int, Floats]] = field(default_factory=list, init=False)
    """First step, last step and sums. They are stored together, since a frame has a fixed cost."""

    def update(self, context: Context, step: Step) -> None:
        self._add(context, step)
        if step.ends_window:
            self._store(context)

    def finish(self, context: Context) -> None:
        self._close_window()
        self._store(context)

    def _add(self, context: Context, step: Step) -> None:
        sample, own, excess = step.sample, step.own, context.compared.excess
        if not excess.size:
            return
        values = np.array([own.actual, np.maximum(sample.duration - own.actual, 0), np.exp(excess)])
        known = np.isfinite(values)
        if not known.any():
            return
        self.sums = grown(self.sums, own.actual.size, 0)
        self.sums[0] += np.where(known, values, 0)
        self.sums[1] += known
        self.steps.append(sample.step)
        if len(self.steps) >= context.config.summary_steps:
            self._close_window()

    def _close_window(self) -> None:
        if self.steps:
            self._closed.append((self.steps[0], self.steps[-1], self.sums))
            self.steps, self.sums = [], np.zeros_like(self.sums)

    def _store(self, context: Context) -> None:
        if not self._closed:
            return
        (first, last, tables), self._closed = zip(*self._closed, strict=True), []
        sums, counts = np.stack([grown(table, self.sums.shape[-1], 0) for table in tables], axis=2)
        window, ranks = np.nonzero(counts[0])
        means = np.where(counts > 0, sums / np.maximum(counts, 1), np.nan)[:, window, ranks]
        columns = {
            "first_step": np.array(first)[window],
            "last_step": np.array(last)[window],
            "rank": ranks,
            "node": context.layout.ranks["node"].gather(ranks),
            "own_ns": means[0],
            "wait_ns": means[1],
            "factor": means[2].round(4),
        }
        context.store("rank_windows", pl.DataFrame(columns, nan_to_null=True))
