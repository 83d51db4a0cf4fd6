"""The compact tables stored beside findings: step times, and each rank's means per window of steps."""

from dataclasses import dataclass, field

import numpy as np
import polars as pl

from laggard.detectors.context import Context
from laggard.detectors.signals.own_time import OwnTime
from laggard.detectors.signals.step_sample import StepSample
from laggard.detectors.stats.arrays import Floats, grown
from laggard.schema.results import RESULT_TABLES


@dataclass
class Summaries:
    steps: list[int] = field(default_factory=list)
    sums: Floats = field(default_factory=lambda: np.zeros((2, 3, 0)))
    """Sums and counts of own time, wait and factor, by rank."""
    _step_times: list[tuple[int, int, int | None]] = field(default_factory=list, init=False)
    _frames: list[tuple[str, pl.DataFrame]] = field(default_factory=list, init=False)

    def add(self, context: Context, table: str, columns: dict[str, object] | pl.DataFrame) -> None:
        frame = pl.DataFrame(columns).with_columns(
            job=pl.lit(context.ledger.job), attempt=context.ledger.attempt
        )
        self._frames.append((table, RESULT_TABLES[table].frame(frame)))

    def time_step(self, sample: StepSample) -> None:
        if sample.duration > 0:
            self._step_times.append((sample.step, int(sample.duration), sample.end_ns))

    def update(self, context: Context, sample: StepSample, own: OwnTime, excess: Floats) -> None:
        values = np.stack([own.actual, np.maximum(sample.duration - own.actual, 0), np.exp(excess)])
        known = np.isfinite(values)
        if not known.any():
            return
        self.sums = grown(self.sums, own.actual.size, 0)
        self.sums[0] += np.where(known, values, 0)
        self.sums[1] += known
        self.steps.append(sample.step)
        if len(self.steps) >= context.config.summary_steps:
            self.close_window(context)

    def close_window(self, context: Context) -> None:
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
        self.add(context, "rank_windows", columns)
        self.steps, self.sums = [], np.zeros_like(self.sums)

    def take(self, context: Context) -> list[tuple[str, pl.DataFrame]]:
        if self._step_times:
            schema = dict.fromkeys(("step", "duration_ns", "end_ns"), pl.Int64)
            self.add(context, "step_times", pl.DataFrame(self._step_times, schema, orient="row"))
        frames, self._frames, self._step_times = self._frames, [], []
        return frames
