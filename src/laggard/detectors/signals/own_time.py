"""A rank's own time in a step: as it was, and as it would be with its peers' share of the tokens."""

from dataclasses import dataclass

import numpy as np

from laggard.detectors.signals.layout import Layout
from laggard.detectors.signals.step_sample import StepSample
from laggard.detectors.stats.arrays import Floats, median, medians_by

_MIN_TOKEN_DIFFERENCE = 0.02
_SLOPE_MEMORY = 0.995


@dataclass
class OwnTime:
    measured: bool
    """From `compute_ns`; otherwise inferred from the collectives."""
    actual: Floats
    fair: Floats
    load: Floats
    """Tokens over the role's median; NaN where unknown."""


@dataclass
class TokenCost:
    """Fits time ~ tokens ** power by a median of log-log slopes, as in Theil-Sen regression.

    Attention makes the power over 1; padding and fixed work make it less.
    """

    weighted: float = 0.02
    weight: float = 0.02

    def own_time(self, sample: StepSample, layout: Layout) -> OwnTime:
        measured = bool(np.isfinite(sample.compute).any())
        host_time = np.nan_to_num(sample.input) + np.nan_to_num(sample.gc)
        work = sample.compute if measured else np.maximum(sample.unblocked - host_time, sample.unblocked / 20)
        load = sample.tokens
        fair = work
        if np.isfinite(load).any():
            load = load / medians_by(load, layout.role)[layout.role]
            self._learn(np.log(load), work, layout)
            fair = work / np.nan_to_num(load, nan=1.0) ** (self.weighted / self.weight)
        return OwnTime(measured, work + host_time, fair + host_time, load)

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
