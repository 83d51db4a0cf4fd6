"""Dates each proposed slowdown, by the generalised likelihood ratio (GLR) for a shift in a Gaussian mean."""

from dataclasses import dataclass, fields

import numpy as np

from laggard.detectors.context import Context
from laggard.detectors.slow_rank.scan import (
    HOST_CHANGE,
    LEVEL,
    MIN_PAST_STEPS,
    PEERS,
    REPLICA,
    Proposals,
    Scan,
    preferences,
)
from laggard.detectors.stats.arrays import Floats, Ints, Mask, column_means, column_medians, zeroed

_MIN_TIMED_STEPS = 5
# Uneven batches do not keep a rank this far over its peers, so it need not last `min_slow_steps`.
_GROSS = float(np.log(1.38))
# A series is winsorised at its third highest value, so that two huge steps do not count as many slow ones.
_SPIKES = 2


@dataclass
class Candidates:
    """Each field has the candidates on its last axis. Series are of timed steps, the latest first."""

    ranks: Ints
    margins: Floats
    chronic: Mask
    """It is measured against its peers' level, and not against its own past."""
    by_replica: Mask
    """It stands out most against its replica."""
    pooled: Mask
    """Its host's mean stands out more than the rank does, and `series` is that mean."""
    series: Floats
    """The log excess over `base`, winsorised."""
    base: Floats
    noise: Floats
    past: Floats
    """How many timed steps `base` rests on."""
    length: Ints
    """How many timed steps the slowdown covers."""
    first_step: Ints
    excess: Floats
    """The mean over those steps."""
    height: Floats
    """The median of the slow ones among them."""

    @property
    def during(self) -> Mask:
        return np.arange(len(self.series))[:, None] < self.length

    def only(self, chosen: Mask) -> "Candidates":
        return Candidates(*(getattr(self, each.name)[..., chosen] for each in fields(self)))


def candidates_of(context: Context, scan: Scan, proposals: Proposals) -> Candidates:
    """Those that have lasted `min_slow_steps`, and are still slow."""
    ranks, margins = proposals.ranks, proposals.margins
    view, statistic = np.divmod(preferences(margins).argmax(axis=0), 3)
    chronic, pooled, by_replica = statistic == LEVEL, statistic == HOST_CHANGE, view == 1
    values, bases, pasts, noise = _series(context, scan, ranks, by_replica, pooled)
    bases = np.where(chronic, 0, bases)

    # The onset and the baseline depend on each other, so the first pass uses the past of a short window.
    columns, length = np.arange(ranks.size), np.full(ranks.size, min(len(values), 16) // 2)
    for _ in range(2):
        base = bases[length - 1, columns]
        series = _winsorised(values - base, noise)
        counts = np.isfinite(series).cumsum(axis=0)
        fits = np.maximum(np.nancumsum(series, axis=0), 0) ** 2 / np.maximum(counts, 1)
        length = np.where(chronic | (pasts >= MIN_PAST_STEPS), fits, 0).argmax(axis=0) + 1

    during = np.where(np.arange(len(series))[:, None] < length, series, np.nan)
    excess = column_means(during)
    height = column_medians(np.where(during > excess / 2, during, np.nan))
    first_step = scan.peers.latest_steps()[length - 1]
    found = Candidates(
        *(ranks, margins, chronic, by_replica, pooled, series, base, noise),
        *(pasts[length - 1, columns], length, first_step, excess, height),
    )
    needed = context.config.min_slow_steps
    lasted = (context.step - first_step + 1 >= needed) | (excess >= _GROSS)
    lasted &= counts[length - 1, columns] >= min(needed, _MIN_TIMED_STEPS)
    goes_on = column_means(series[: _SPIKES + 1]) > excess / 4
    return found.only(lasted & goes_on & (excess > 0))


def _series(
    context: Context, scan: Scan, ranks: Ints, by_replica: Mask, pooled: Mask
) -> tuple[Floats, Floats, Floats, Floats]:
    """Each candidate's values, its baseline before each of them and that baseline's count, and its noise."""
    host = context.layout.host
    units = np.flatnonzero(np.isin(host, host[ranks]))
    members = np.where(pooled, host[units, None] == host[ranks], units[:, None] == ranks).astype(float)
    tables = np.full((3, len(scan.peers.latest_steps()), ranks.size), np.nan)
    noise = np.zeros(ranks.size)
    for name, chosen in ((PEERS, ~by_replica), (REPLICA, by_replica)):
        if chosen.any():
            history, weights = scan.views[name].history, members[:, chosen]
            parts = np.stack([history.table(units)[::-1], *history.baselines(units)])
            means = zeroed(parts) @ weights / (np.isfinite(parts) @ weights)
            tables[:, : means.shape[1], chosen] = means
            noise[chosen] = history.noise / np.sqrt(weights.sum(axis=0))
    return tables[0], tables[1], tables[2], noise


def _winsorised(series: Floats, noise: Floats) -> Floats:
    ordered = np.sort(zeroed(series), axis=0)
    reach = np.maximum(ordered[max(len(series) - 1 - _SPIKES, 0)], 0) + 2 * noise
    cut: Floats = np.clip(series, -reach, reach)
    return cut
