"""A rank's own time in a step: as it was, and as it would be with its peers' share of the tokens."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import polars as pl

from laggard.detectors.signals.layout import Layout
from laggard.detectors.signals.step_sample import StepSample
from laggard.detectors.stats.arrays import Floats, extremes_by, largest, median, medians_by, zeroed
from laggard.detectors.window import OWN_TIMES

_MIN_TOKEN_DIFFERENCE = 0.02
_SLOPE_MEMORY = 0.995
# Time that no timer accounts for is own time only where it is this much more than the peers have, in a job
# whose timers miss less than that.
_UNACCOUNTED = 0.1


@dataclass
class OwnTime:
    measured: bool
    """From `compute_ns`; otherwise inferred from the collectives."""
    actual: Floats
    fair: Floats
    load: Floats
    """Tokens over the role's median; NaN where unknown."""
    untimed: Floats | float = 0.0
    """The part of own time that passed on the host, outside compute and the waits."""


@dataclass
class TokenCost:
    """Fits time ~ tokens ** power by a median of log-log slopes, as in Theil-Sen regression.

    Attention makes the power over 1; padding and fixed work make it less.
    """

    weighted: float = 0.02
    weight: float = 0.02

    def own_time(self, sample: StepSample, layout: Layout) -> OwnTime:
        measured = bool(np.isfinite(sample.compute).any())
        host_time = zeroed(sample.input) + zeroed(sample.gc)
        work = sample.compute if measured else np.maximum(sample.unblocked - host_time, sample.unblocked / 20)
        untimed = _untimed(sample, work + host_time, layout) if measured and sample.exact else 0.0
        host_time = host_time + untimed
        load = sample.tokens
        fair = work
        if np.isfinite(load).any():
            load = load / medians_by(load, layout.role)[layout.role]
            self._learn(np.log(load), work, layout)
            fair = work / np.where(np.isnan(load), 1.0, load) ** (self.weighted / self.weight)
        return OwnTime(measured, work + host_time, fair + host_time, load, untimed)

    def _learn(self, log_load: Floats, work: Floats, layout: Layout) -> None:
        uneven = (np.abs(log_load) > _MIN_TOKEN_DIFFERENCE) & np.isfinite(work)
        if not uneven.any():
            return
        log_work = np.log(work / medians_by(work, layout.role)[layout.role])
        load, slopes = log_load[uneven], (log_work[uneven] / log_load[uneven])
        # A median of slopes, from the ranks furthest from the middle: a slow rank cannot tilt it.
        far = np.abs(load) >= median(np.abs(load))
        weight = float(np.mean(load[far] ** 2))
        self.weighted = _SLOPE_MEMORY * self.weighted + weight * float(np.clip(median(slopes[far]), 0, 2))
        self.weight = _SLOPE_MEMORY * self.weight + weight


def _untimed(sample: StepSample, timed: Floats, layout: Layout) -> Floats | float:
    share = sample.unblocked / timed - 1
    if not (largest(share) > _UNACCOUNTED > abs(median(share))):
        return 0.0
    # A rank may have waited for a slower one of its replica in a group that went unrecorded.
    over_peers, replica = timed / layout.peers.typical(timed), layout.replica.pool
    waited = extremes_by(np.fmax, over_peers, replica)[replica] - over_peers
    extra = share - layout.peers.typical(share) - waited
    return np.where(extra > _UNACCOUNTED, extra * timed, 0)


def own_times_frame(layout: Layout, by_step: Mapping[int, OwnTime]) -> pl.DataFrame:
    """As `Window.own_times` has them."""
    if not by_step:
        return pl.DataFrame(schema=OWN_TIMES)
    ranks = np.concatenate([np.arange(own.actual.size) for own in by_step.values()])
    columns = {
        "step": np.repeat(list(by_step), [own.actual.size for own in by_step.values()]),
        "rank": ranks,
        "node": pl.Series([layout.place(rank) for rank in range(layout.size)]).gather(ranks),
        "peer_group": layout.peers.pool[ranks],
        "own_ns": np.concatenate([own.actual for own in by_step.values()]),
        "fair_ns": np.concatenate([own.fair for own in by_step.values()]),
    }
    return pl.DataFrame(columns).filter(pl.col("own_ns").is_finite()).cast(OWN_TIMES)
