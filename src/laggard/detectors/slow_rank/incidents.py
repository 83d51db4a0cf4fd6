"""Prices the open episodes, joins those that began together into one incident, and posts their findings."""

import math

import numpy as np

from laggard.detectors.context import Context
from laggard.detectors.slow_rank.episode import Episode
from laggard.detectors.slow_rank.finding import cause_of, describe
from laggard.detectors.stats.arrays import Mask
from laggard.detectors.whatif.prices import SlowedRanks

# This many nodes do not slow in the same step by chance, and nor does this share of a small job's.
_TOGETHER_NODES, _TOGETHER_SHARE = 4, 0.2


def report(context: Context, episodes: dict[str, Episode], names: list[str]) -> None:
    """Posts the named episodes, and the others of their incidents."""
    if not names:
        return
    every = [episodes[name] for name in sorted(episodes)]
    culprits = np.zeros(context.layout.size, bool)
    for episode in every:
        culprits[episode.ranks] |= episode.holds_job_up
        if episode.watch.last_slow_step >= _latest_timed_step(context):
            episode.cause = cause_of(context, episode)
    _price(context, [episode for episode in every if episode.holds_job_up])

    together = _began_together(context, every)
    needed = np.clip(math.ceil(_TOGETHER_SHARE * (context.layout.host.max() + 1)), 2, _TOGETHER_NODES)
    due = together[np.isin(sorted(episodes), names)].any(axis=0)
    for index in np.flatnonzero(due).tolist():
        episode, members = every[index], [every[other] for other in np.flatnonzero(together[index])]
        if len(members) >= needed and not episode.incident:
            known = (member.incident for member in members if member.incident)
            episode.incident = next(known, context.findings.id_of(members[0].key))
        waiting = sum(member.cause == "input" for member in members if member is not episode)
        episode.companions = max(episode.companions, len(members) - 1)
        episode.companions_waiting = max(episode.companions_waiting, waiting)
        finding = describe(context, episode, culprits)
        context.post(episode.key, finding, episode.first_step, episode.started_ns)


def _latest_timed_step(context: Context) -> int:
    return int(context.recent.steps[context.recent.slots(latest=1)].max(initial=0))


def _price(context: Context, episodes: list[Episode]) -> None:
    slowed = [
        SlowedRanks(
            ranks=episode.ranks,
            first_step=episode.first_step,
            last_step=episode.watch.last_slow_step,
            loss=episode.loss,
            in_bursts=episode.lead.shape.intermittent,
            factor=episode.factor or math.exp(episode.lead.shape.excess),
        )
        for episode in episodes
    ]
    context.what_if.price_ranks(context.layout, slowed)


def _began_together(context: Context, episodes: list[Episode]) -> Mask:
    """Episodes by episodes. Those that were there from the start must also share a known cause."""
    steps = context.recent.steps[context.recent.slots()]
    # Two timed steps, which may lie many steps apart.
    tolerance = 2 * (steps[-1] - steps[0]) / max(steps.size - 1, 1) if steps.size else 0
    first = np.array([episode.first_step for episode in episodes])
    chronic = np.array([episode.lead.chronic for episode in episodes])
    causes = np.array([episode.cause for episode in episodes])
    same_cause = (causes[:, None] == causes) & (causes != "unknown")
    together: Mask = (np.abs(first[:, None] - first) <= tolerance) & (
        same_cause | ~(chronic[:, None] | chronic)
    )
    np.fill_diagonal(together, True)
    return together
