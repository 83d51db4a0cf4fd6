"""The watermark: which steps are closed, given how far each rank has got and the allowed lateness."""

from dataclasses import dataclass, field

import numpy as np
import polars as pl

from laggard.detectors.stats.arrays import Ints, grown
from laggard.detectors.stats.grouping import MISSING, nullable
from laggard.schema.config.detection import DetectionConfig


@dataclass
class LastSteps:
    """Each rank's latest finished step. A whole-job log counts as one more rank."""

    rows: Ints = field(default_factory=lambda: np.zeros((3, 0), np.int64))
    """Step, end and duration, by rank plus one."""

    def add(self, steps: pl.DataFrame) -> None:
        step, slot = steps["step"].to_numpy(), steps["rank"].fill_null(-1).to_numpy() + 1
        self.rows = grown(self.rows, int(slot.max()) + 1, MISSING)
        np.maximum.at(self.rows[0], slot, step)
        newest = step == self.rows[0, slot]
        for row, name in ((1, "end_ns"), (2, "duration_ns")):
            self.rows[row, slot[newest]] = steps[name].fill_null(MISSING).to_numpy()[newest]

    @property
    def positions(self) -> Ints:
        step = self.rows[0]
        ranks: Ints = step[1:][step[1:] != MISSING]
        return ranks if ranks.size else step[step != MISSING]

    @property
    def frame(self) -> pl.DataFrame:
        ranks = np.flatnonzero(self.rows[0, 1:] != MISSING)
        step, end_ns, duration_ns = map(nullable, self.rows.take(ranks + 1, axis=1))
        return pl.DataFrame({"rank": ranks, "step": step, "end_ns": end_ns, "duration_ns": duration_ns})


def closed_before(
    last: LastSteps, pending_steps: pl.DataFrame, closed: int | None, declared: int, config: DetectionConfig
) -> int | None:
    """Every step below the returned one is closed. `declared` is how many ranks the job says that it has."""
    positions = last.positions
    if not positions.size:
        return None
    # Until a first step has closed, the ranks heard from so far may be only the quickest to ship.
    everyone_heard = closed is not None or positions.size >= declared > 0
    reporting = positions if closed is None else positions[positions >= closed - 1]
    middle = int(np.sort(reporting if reporting.size else positions)[(reporting.size - 1) // 2])
    by_all = int(reporting.min()) if everyone_heard and reporting.size else None
    if by_all is not None and by_all > middle - config.lateness_steps:
        return by_all

    durations = (
        pending_steps.filter(pl.col("step") <= middle)
        .group_by("step")
        .agg(pl.col("duration_ns").median())
        .sort("step", descending=True)
    )
    step = durations["step"].to_numpy()
    # Steps that were not sampled took time too. A step without a time counts as a second.
    spans = durations["duration_ns"].fill_null(1e9).to_numpy()[:-1] * -np.diff(step)
    past = (np.cumsum(spans) >= config.lateness_s * 1e9) & (middle - step[1:] >= config.lateness_steps)
    by_lateness = int(step[1:][past][0]) + 1 if past.any() else None
    return max((bound for bound in (by_all, by_lateness) if bound is not None), default=None)
