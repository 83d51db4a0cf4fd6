"""What slow ranks cost the job."""

import numpy as np

from laggard.detectors.context import Context, slowdown
from laggard.detectors.slow_rank.episode import Episode, healthy_peers
from laggard.detectors.slow_rank.features import HOST_TIME, sampled
from laggard.detectors.stats.arrays import Floats, Ints, Mask, column_medians, mean, median, row_maxima


def estimate_cost(context: Context, episodes: list[Episode], culprits: Mask) -> None:
    """Costs each episode against a job with no culprit. The job loses only the worst, so they share it."""
    recent = context.recent
    slots = recent.slots(since=min(episode.first_step for episode in episodes))
    own, step_ns, steps = (
        recent.times(recent.own, slots, slice(None)),
        recent.step_ns[slots],
        recent.steps[slots],
    )
    healthy_pace = row_maxima(own[:, ~culprits[: own.shape[1]]])
    lost = np.stack([_lost_ns(context, episode, slots, own, healthy_pace, culprits) for episode in episodes])
    worst = lost.max(axis=0)
    shares = lost * worst / np.maximum(lost.sum(axis=0), 1)
    for episode, alone, share in zip(episodes, lost, shares, strict=True):
        for place in np.flatnonzero(steps > episode.loss.counted_to):
            episode.loss.add(int(steps[place]), float(share[place]))
        latest = np.isin(slots, episode.slots(context))
        if latest.any():
            extra = (mean if episode.lead[1].shape.intermittent else median)(alone[latest])
            episode.job_slowdown = slowdown(median((step_ns - worst)[latest]) + extra, extra)


def _lost_ns(
    context: Context, episode: Episode, slots: Ints, own: Floats, healthy_pace: Floats, culprits: Mask
) -> Floats:
    recent, layout, (rank, evidence) = context.recent, context.layout, episode.lead
    slowest = row_maxima(own[:, list(episode.ranks)])
    if evidence.view == HOST_TIME:
        slowest = slowest * np.exp(evidence.shape.excess)
    lost = slowest - healthy_pace
    # Pipeline bubbles absorb a part. What is left shows as the other replicas' wait for this one.
    peers = healthy_peers(context, rank, culprits) & (layout.replica.pool != layout.replica.pool[rank])
    if peers.any() and layout.role.any():
        waited = column_medians(recent.times(recent.dp_wait, slots, sampled(np.flatnonzero(peers))).T)
        lost = np.where(waited > lost / 2, np.fmin(lost, waited), lost)
    during = recent.steps[slots] >= episode.first_step
    result: Floats = np.clip(np.nan_to_num(lost), 0, 0.99 * recent.step_ns[slots]) * during
    return result
