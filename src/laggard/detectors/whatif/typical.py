"""What a slow rank's own time would have been in each step, on its own batch, had it been healthy."""

import numpy as np

from laggard.detectors.signals.layout import Layout
from laggard.detectors.stats.arrays import Floats, Ints, Mask, column_means, column_medians, median

_MOST_PEERS = 64


def typical_times(
    layout: Layout,
    own_ns: Floats,
    fair_ns: Floats,
    ranks: Ints,
    blamed: Mask,
    slow_steps: Mask,
    factor: float | None,
) -> Floats:
    """From steps x all ranks to steps x `ranks`. `blamed` are the ranks of all culprits."""
    healthy = ~blamed & np.isfinite(own_ns[-3:]).any(axis=0)
    typical_ns = own_ns[:, ranks] / (factor or 1.0)
    teams = layout.replica.pool[ranks] * layout.size + layout.role[ranks]
    for team in np.unique(teams):
        columns = np.flatnonzero(teams == team)
        rank = ranks[columns[0]]
        replica = healthy & (layout.replica.pool == layout.replica.pool[rank])
        role = healthy & (layout.role == layout.role[rank])
        if (replica & role).any():
            # The rest of its tensor-parallel group does the very same work.
            expected_ns = _median_of(own_ns, replica & role)[:, None]
        elif role.any():
            expected_ns = _from_peers(layout, own_ns, fair_ns, ranks[columns], healthy, slow_steps)
        else:
            continue
        known = np.isfinite(expected_ns) & np.isfinite(own_ns[:, ranks[columns]])
        typical_ns[:, columns] = np.where(known, expected_ns, typical_ns[:, columns])
    return typical_ns


def _from_peers(
    layout: Layout, own_ns: Floats, fair_ns: Floats, ranks: Ints, healthy: Mask, slow_steps: Mask
) -> Floats:
    """The peers' time, corrected for the size of these ranks' batch."""
    rank = ranks[0]
    peers = healthy & (layout.role == layout.role[rank])
    other_stages = np.flatnonzero(healthy & (layout.replica.pool == layout.replica.pool[rank]))
    if other_stages.size:
        # The other stages of its pipeline work on the same batch.
        loads = []
        for role in np.unique(layout.role[other_stages])[:4]:
            stage = healthy & (layout.role == role)
            in_replica = stage & (layout.replica.pool == layout.replica.pool[rank])
            others = stage & np.isin(layout.replica.pool, layout.replica.pool[peers])
            loads.append(_median_of(own_ns, in_replica) / _median_of(own_ns, others))
        load = column_medians(np.array(loads))
        return (_median_of(own_ns, peers) * np.where(np.isnan(load), 1, load))[:, None]

    # Tokens account for some of the batch. Its excess in a step is the fault, and what they leave out.
    peers_ns = _median_of(fair_ns, peers)[:, None]
    excess = np.log(fair_ns[:, ranks] / peers_ns)
    if slow_steps.sum() > 2:
        # A Wiener filter: the batch gets as much of the excess's variation as healthy ranks show.
        sample = _sample(peers)
        usual = np.log(fair_ns[:, sample] / column_medians(fair_ns[:, sample].T)[:, None])[slow_steps]
        swings = excess - column_means(excess[slow_steps])
        peer_variance = median(column_means((usual - column_means(usual)) ** 2))
        variance = column_means(swings[slow_steps] ** 2)
        # Measured against a median of few peers, a healthy rank varies more than they seem to.
        batch_share = np.nan_to_num(np.minimum(peer_variance * (1 + 4 / sample.size) / variance, 1))
        excess = np.where(slow_steps[:, None], excess - batch_share * swings, excess)
    expected_ns: Floats = own_ns[:, ranks] / np.exp(excess)
    return expected_ns


def _sample(ranks: Mask) -> Ints:
    chosen = np.flatnonzero(ranks)
    return chosen[:: chosen.size // _MOST_PEERS + 1]


def _median_of(times: Floats, ranks: Mask) -> Floats:
    """By step."""
    return column_medians(times[:, _sample(ranks)].T) if ranks.any() else np.full(len(times), np.nan)
