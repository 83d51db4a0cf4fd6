"""Tells a lasting slowdown from a burst, by the shape of one unit's recent excess.

It is a generalised likelihood ratio (GLR) test for a shift in a Gaussian mean (Lorden, 1971): the best step
change that lasts until now is compared with the best short pulse.
"""

from dataclasses import dataclass

import numpy as np

from laggard.detectors.stats.arrays import Floats, Ints, Mask, median

# Uneven sequences do not keep a rank this far over its peers, so fewer steps are enough to rule them out.
_GROSS = float(np.log(1.38))
_GROSS_BURST_STEPS = 4
# Twice the log of the likelihood ratio by which "it lasts" must beat "it was one burst".
_LASTING_EVIDENCE = 2.0
_RECURRING_RUNS = 4
_RECURRING_STEPS = 10


@dataclass(frozen=True)
class Shape:
    length: int
    """How many of the latest steps it covers."""
    excess: float
    """The mean log excess over those steps."""
    height: float
    """The median log excess of the slow steps."""
    intermittent: bool


def slowdown_shape(excess: Floats, noise: float, min_steps: int) -> Shape | None:
    """The slowdown that ends `excess` (log ratios, oldest first), or None if a healthy unit could do that."""
    places = np.flatnonzero(np.isfinite(excess))
    values = excess[places]
    if values.size < min_steps:
        return None
    # Winsorise at a high order statistic, so that one huge step does not count as many slow ones.
    height = max(float(np.sort(values)[-max(3, min_steps // 2)]), 0.0)
    cut = np.clip(values, -height - 2 * noise, height + 2 * noise)
    slow = cut > max(height / 2, 3 * noise)
    starts, lengths = _runs(slow)
    if _scheduled(places[starts], lengths):
        return None

    tails = np.cumsum(cut[::-1])
    fits = np.maximum(tails, 0) ** 2 / np.arange(1, cut.size + 1)
    length = int(np.argmax(fits)) + 1
    longest_burst = min_steps - 1
    if median(values[-length:]) >= _GROSS:
        longest_burst = min(longest_burst, _GROSS_BURST_STEPS)
    lasts = fits[length - 1] - _best_burst(cut, longest_burst) > _LASTING_EVIDENCE * noise**2
    # Two bursts close together fit a step change better than one pulse, so runs with gaps are rejected.
    gaps = height > 6 * noise and slow[-length:].mean() < (1 if length < 2 * min_steps else 0.85)
    if lasts and not gaps:
        steady = values[-length:]
        return Shape(excess.size - int(places[-length]), float(steady.mean()), median(steady), False)
    if lengths.size >= _RECURRING_RUNS and lengths.sum() >= _RECURRING_STEPS and slow[-1]:
        first = int(starts[0])
        return Shape(
            excess.size - int(places[first]), float(values[first:].mean()), median(values[slow]), True
        )
    return None


def _runs(slow: Mask) -> tuple[Ints, Ints]:
    padded = np.concatenate([[False], slow, [False]])
    edges = np.flatnonzero(padded[1:] != padded[:-1])
    return edges[::2], edges[1::2] - edges[::2]


def _best_burst(values: Floats, longest: int) -> float:
    sums, lengths = np.concatenate([[0.0], np.cumsum(values)]), np.arange(1, longest + 1)[:, None]
    bursts = sums - sums[np.maximum(np.arange(sums.size) - lengths, 0)]
    return float((np.maximum(bursts, 0) ** 2 / lengths).max())


def _scheduled(starts: Ints, lengths: Ints) -> bool:
    """Whether the slow runs are periodic, like checkpoints and logging (one step each)."""
    if starts.size < 3:
        return False
    periods = np.diff(starts)
    period = int(np.median(periods))
    return bool(period >= 4 and np.median(lengths) == 1 and (periods % period == 0).mean() >= 0.7)
