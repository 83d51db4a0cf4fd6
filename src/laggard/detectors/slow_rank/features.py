"""Describes candidates to the model. Features are ratios and shares, so none depends on a job's speed."""

import math

import numpy as np

from laggard.detectors.context import Context
from laggard.detectors.slow_rank.candidates import Candidates
from laggard.detectors.slow_rank.scan import PEERS, REPLICA, Scan
from laggard.detectors.stats.arrays import (
    MAD_TO_SIGMA,
    Floats,
    Ints,
    Mask,
    column_means,
    column_medians,
    zeroed,
)
from laggard.detectors.stats.history import FINE, History

Features = dict[str, Floats]
"""By name, a value for each candidate."""

_COMPARED_RANKS = 256
# A burst, and a replica's turn at long documents or a hiccup of storage, are about this long at most.
_BURST_STEPS, _TURN_STEPS = 7, 26
_MARGINS = [f"{view}_{name}" for view in ("peers", "replica") for name in ("change", "host_change", "level")]


def timing_features(context: Context, scan: Scan, found: Candidates) -> Features:
    others = _compared_ranks(context, found.ranks)
    return (
        _strength(context, scan, found)
        | _shape(scan, found)
        | _spread(context, scan, found, others)
        | _timers(context, found, others)
        | _job(context, scan, found)
    )


def _log(values: Floats | Ints | float, low: float, high: float, unit: float = 1) -> Floats:
    """Bounded, so that the model is never asked about a value far from any that it was trained on."""
    return np.log(np.minimum(np.fmax(values, low), high) / unit)


def _ratio(values: Floats, of: Floats) -> Floats:
    return np.clip(zeroed(values / of), -1, 2)


def _mean_where(values: Floats | Mask, chosen: Mask) -> Floats:
    """For each candidate (a row), over its chosen ranks; 0 if it has none."""
    known = chosen & np.isfinite(values)
    means: Floats = np.where(known, values, 0).sum(axis=1) / np.maximum(known.sum(axis=1), 1)
    return means


def _strength(context: Context, scan: Scan, found: Candidates) -> Features:
    """How large it is, and how far out of the noise.

    Nothing here may tell how old the job is: the training jobs are short, and real ones fail at any time.
    """
    past = np.where(found.chronic, np.inf, np.maximum(found.past, 1))
    error = found.noise * np.sqrt(1 / found.length + 1 / past)
    before = np.where(found.during, np.nan, found.series)
    level, seen = scan.peers.centre[found.ranks] * found.chronic, scan.peers.seen[found.ranks]
    sigma = scan.views[PEERS].sigmas(context.layout.host)[-1, FINE]
    own_noise = np.sqrt(column_means(before**2))
    return {
        "margin": _log(found.margins.max(axis=0), 0.37, 1.65),
        **{name: _log(row, 0.3, 6) for name, row in zip(_MARGINS, found.margins, strict=True)},
        "z": _log(found.excess / error, 1, 60, 5),
        "own_z": _log(found.excess / np.fmax(own_noise, found.noise), 0.2, 20),
        "excess": _log(found.excess, 0.01, 0.8, 0.1),
        "height": _log(found.height, 0.02, 0.2, 0.02),
        "level_z": np.arcsinh(level * np.sqrt(np.minimum(seen, 512)) / sigma).clip(-1, 4),
        "level": np.clip(level, -0.1, 0.15) * 10,
        "chronic": found.chronic.astype(float),
        "mates": found.by_replica.astype(float),
        "pooled": found.pooled.astype(float),
        "length": _log(found.length, 4, 64, 8),
        "span": _log(context.step - found.first_step + 1, 4, 128, 16),
        "past": _log(found.past, 2, 32, 16),
    }


def _shape(scan: Scan, found: Candidates) -> Features:
    """Whether it lasts, keeps coming back, or was one burst."""
    series, during, steps = found.series, found.during, scan.peers.latest_steps()
    slow = np.where(np.isnan(series), np.roll(series, 1, axis=0), series) > found.height / 2
    starts = slow & ~np.vstack([slow[1:], np.zeros_like(slow[:1])])
    # The current run ends, looking back, at the second step that is not slow.
    current = np.maximum(((~slow).cumsum(axis=0) < 2).sum(axis=0), 1)
    duty = (slow & during).sum(axis=0) / found.length

    gap = (steps[0] - steps[-1]) / max(steps.size - 1, 1)
    inside = np.where(during, series, np.nan)
    lower_quartile = np.sort(inside, axis=0)[np.isfinite(inside).sum(axis=0) // 4, np.arange(duty.size)]
    bounded = np.nansum(np.clip(inside / found.noise, -2, 2), axis=0) / np.sqrt(found.length)
    lately = column_medians(inside[:_BURST_STEPS])
    return {
        "duty": duty,
        "runs": _log(starts.sum(axis=0), 1, 16),
        "intermittent": ((duty < 0.8) & (starts.sum(axis=0) >= 3)).astype(float),
        "current_span": _log(steps[0] - steps[current - 1] + 1, 1, 128, 16),
        "slow_before": (slow & ~during).sum(axis=0) / np.maximum(len(slow) - found.length, 8),
        "latest": _ratio(column_means(series[:2]), found.excess),
        "lately_z": _log(lately / found.noise, 0.2, 20),
        "median": _ratio(column_medians(inside), found.excess),
        "quartile": _ratio(lower_quartile, found.excess),
        "bounded_z": _log(bounded, 1, 16, 4),
        "slow_span": _log(slow.sum(axis=0) * gap, 4, 128, 16),
        "gap": _log(np.full(duty.size, gap), 1, 16),
        "outside_burst_z": _z_without_worst(found, _BURST_STEPS),
        "outside_turn_z": _z_without_worst(found, math.ceil(_TURN_STEPS / max(gap, 1))),
    }


def _z_without_worst(found: Candidates, steps: int) -> Floats:
    """What is left of the slowdown once its worst run of so many timed steps is taken out."""
    sums = np.nancumsum(np.where(found.during, found.series, 0), axis=0)
    earlier = np.vstack([np.zeros((steps, found.ranks.size)), sums])[: len(sums)]
    left, count = sums[-1] - (sums - earlier).max(axis=0), np.maximum(found.length - steps, 1)
    z: Floats = np.arcsinh(left / np.sqrt(count) / found.noise).clip(-1, 4)
    return z


def _compared_ranks(context: Context, ranks: Ints) -> Ints:
    """The candidates' hosts and replicas, both ends of the job, and a sample of the other hosts."""
    layout = context.layout
    chosen = layout.host % (1 + layout.size // _COMPARED_RANKS) == 0
    for labels in (layout.host, layout.replica.pool):
        chosen |= np.isin(labels, labels[ranks])
    chosen[[0, -1]] = chosen[_ranks_beside(context, ranks)] = True
    return np.flatnonzero(chosen)


def _ranks_beside(context: Context, ranks: Ints) -> Ints:
    """For each, the ranks a host's worth before and after it, which share its stage if it is in one."""
    layout = context.layout
    stride = layout.size // (layout.host.max() + 1)
    beside: Ints = np.clip(ranks[:, None] + [-stride, stride], 0, layout.size - 1)
    return beside


def _rises(history: History, found: Candidates, ranks: Ints) -> tuple[Floats, Floats]:
    """Candidates by `ranks`: the mean in the candidate's steps over that before them. Also the table."""
    table = history.table(ranks)[::-1]
    centre = history.centre[ranks]
    table = np.clip(table, np.minimum(centre, 0) - 0.7, np.maximum(centre, 0) + 0.7)
    during = found.during[: len(table)].T
    values, known = zeroed(table), np.isfinite(table).astype(float)
    before = np.where(~during @ known >= 3, (~during @ values) / (~during @ known), centre)
    return (during @ values) / (during @ known) - np.where(found.chronic[:, None], 0, before), table


def _spread(context: Context, scan: Scan, found: Candidates, others: Ints) -> Features:
    """Who else is slow: its host, its replica, or many hosts; and who was slow like this before."""
    layout, ranks, excess = context.layout, found.ranks, found.excess
    rises, table = _rises(scan.peers, found, others)
    # A stage on one host can only be seen to slow against the other stages.
    if (alone := found.by_replica & (layout.peers.hosts[ranks] == 1)).any():
        rises[alone] = _rises(scan.views[REPLICA].history, found, others)[0][alone]
    itself, known = others == ranks[:, None], np.isfinite(rises)
    on_host = layout.host[others] == layout.host[ranks, None]
    in_replica = layout.replica.pool[others] == layout.replica.pool[ranks, None]
    own = _mean_where(rises, itself)
    alike = rises >= np.maximum(own - excess / 2, excess / 2)[:, None]
    relative = np.clip(rises / excess[:, None], -1, 2)
    elsewhere = known & ~on_host & ~in_replica
    groups = {
        "neighbours": known & on_host & ~in_replica,
        "replica_near": known & on_host & in_replica & ~itself,
        "replica_far": known & ~on_host & in_replica,
    }
    features = {name: _mean_where(relative, chosen) for name, chosen in groups.items()}
    features |= {f"has_{name}": chosen.any(axis=1).astype(float) for name, chosen in groups.items()}

    scatter = MAD_TO_SIGMA * column_medians(np.where(elsewhere, np.abs(rises), np.nan).T)
    mates = known & on_host & ~itself
    over_mates = (own - _mean_where(rises, mates)) * mates.any(axis=1)
    crowd = alike & ~on_host
    similar = crowd & (relative < 1.6)
    peaks = _peaks(table)
    was_slow = (peaks >= found.height[:, None] / 2) & ~alike & ~itself
    beside = (others[:, None] == _ranks_beside(context, ranks)[:, None]).any(axis=2) & ~on_host & known
    host_rise, host_size = _mean_where(rises, on_host), on_host.sum(axis=1)
    scatter = np.fmax(scatter, scan.peers.noise / np.sqrt(found.length))
    # A rank that was as slow for as long, and is no more, shows what the job's habits can do.
    rival = np.where(alike | itself, 0, _passed_rise(table, 16)).max(axis=1)
    return features | {
        "rival_16": _log(rival / excess, 0.1, 3),
        "beside": np.where(beside, relative, -1).max(axis=1).clip(0, 1.5),
        "host_z": _log(host_rise * np.sqrt(host_size) / scatter, 0.5, 40, 5),
        "over_peers": _ratio(own, excess),
        "over_host": _ratio(over_mates, excess),
        "scatter_z": _log(own / scatter, 0.5, 40, 5),
        "whole_node": _mean_where(alike, mates),
        "crowd": _mean_where(similar, elsewhere),
        "crowd_size": _log(1 + similar.sum(axis=1) / np.maximum(on_host.sum(axis=1), 1), 1, 8),
        "faster": _mean_where(relative < -0.5, elsewhere),
        "touches_end": (alike[:, 0] | alike[:, -1]).astype(float),
        "end_rank": ((ranks == 0) | (ranks == layout.size - 1)).astype(float),
        "precedents": _log(1 + was_slow.sum(axis=1) / np.maximum(alike.sum(axis=1), 1), 1, 8),
        "precedent_share": np.sqrt(_mean_where(was_slow, known & ~alike)),
        "handover": (was_slow & (relative < -0.15)).any(axis=1).astype(float),
    }


def _peaks(table: Floats) -> Floats:
    """By rank, the most by which three consecutive steps were all over its usual level."""
    ordered = np.sort(zeroed(table), axis=0)
    lasting = np.minimum(np.minimum(table[:-2], table[1:-1]), table[2:])
    peaks: Floats = np.fmax.reduce(lasting, axis=0, initial=-np.inf) - ordered[len(table) // 3]
    return peaks


def _passed_rise(table: Floats, steps: int) -> Floats:
    """By rank, its highest mean over so many steps, above where it has been in the latest ones."""
    sums = np.nancumsum(np.vstack([np.zeros_like(table[:1]), table]), axis=0)
    highest = (sums[steps:] - sums[:-steps]).max(axis=0, initial=-np.inf) / steps
    return zeroed(highest - np.fmax(column_medians(table[:5]), column_medians(table)))


def _timers(context: Context, found: Candidates, others: Ints) -> Features:
    """Whether its own time really rose, and how much of that went on input and on garbage collection."""
    recent, ranks, host = context.recent, found.ranks, context.layout.host
    slots = recent.slots()
    during = recent.steps[slots, None] >= found.first_step
    log_own = np.log(recent.times(recent.own, slots, ranks))
    just_before = ~during & ((~during)[::-1].cumsum(axis=0)[::-1] <= 16)
    own = column_means(np.where(during, log_own, np.nan))
    rise = own - column_medians(np.where(just_before, log_own, np.nan))
    lost_ns = np.exp(own) * -np.expm1(-found.excess)
    features = {
        "own_rise": np.where(np.isnan(rise) | found.chronic, 1, _ratio(rise, found.excess)),
    }
    on_host = host[others] == host[ranks, None]
    for name, ring in (("input", recent.input), ("gc", recent.gc)):
        times = recent.times(ring, slots, others)
        means = during.T @ zeroed(times) / (during.T @ np.isfinite(times).astype(float))
        # The lower quartile stands for the healthy ranks even while most wait.
        usual = np.sort(means, axis=1)[:, np.isfinite(means[0]).sum() // 4]
        shares = np.clip(zeroed((means - usual[:, None]) / lost_ns[:, None]), 0, 1)
        features[name] = _mean_where(shares, others == ranks[:, None])
        if name == "input":
            features["input_elsewhere"] = np.sqrt(_mean_where(shares >= 0.3, ~on_host))
    return features


def _job(context: Context, scan: Scan, found: Candidates) -> Features:
    """How noisy and how large the job is, and what its telemetry can show."""
    layout, view, noise = context.layout, scan.views[PEERS], scan.peers.noise
    about = {
        "noise": _log(noise, 0.002, 0.4, 0.02),
        "replica_noise": _log(scan.views.get(REPLICA, view).history.noise / noise, 0.1, 2),
        "knows_roles": float(layout.knows_roles),
    }
    features = {name: np.full(found.ranks.size, value) for name, value in about.items()}
    return features | {"peer_hosts": _log(layout.peers.hosts[found.ranks], 1, 32, 4)}
