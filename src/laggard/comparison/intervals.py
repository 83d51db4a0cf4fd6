"""Confidence intervals for the difference of two means over steps."""

import numpy as np
from scipy.special import stdtrit

from laggard.detectors.stats.arrays import Floats

_BATCHES = 8
_MIN_STEPS = 3
_CONFIDENCE = 0.95


def margin(before: Floats, after: Floats) -> float | None:
    """Half the width of Welch's interval, or None with too few steps.

    A step resembles its neighbours, so the variances come from the method of batch means.
    """
    if min(before.size, after.size) < _MIN_STEPS:
        return None
    variances, freedoms = np.array([_variance_of_mean(before), _variance_of_mean(after)]).T
    if not variances.any():
        return 0.0
    freedom = variances.sum() ** 2 / (variances**2 / freedoms).sum()
    return float(stdtrit(freedom, (1 + _CONFIDENCE) / 2) * np.sqrt(variances.sum()))


def _variance_of_mean(values: Floats) -> tuple[float, int]:
    """With its degrees of freedom."""
    means = np.array([batch.mean() for batch in np.array_split(values, min(_BATCHES, values.size))])
    return float(means.var(ddof=1)) / means.size, means.size - 1
