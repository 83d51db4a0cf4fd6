"""Hands the episodes to the what-if model."""

import math

from laggard.detectors.context import Context
from laggard.detectors.slow_rank.episode import Episode
from laggard.detectors.stats.arrays import Mask
from laggard.detectors.whatif.prices import SlowedRanks


def estimate_cost(context: Context, episodes: list[Episode], culprits: Mask) -> None:
    slowed = [
        SlowedRanks(
            ranks=list(episode.ranks),
            first_step=episode.first_step,
            last_step=episode.last_slow_step,
            loss=episode.loss,
            in_bursts=episode.lead[1].shape.intermittent,
            factor=episode.factor or math.exp(episode.lead[1].shape.excess),
        )
        for episode in episodes
    ]
    context.what_if.price_ranks(context.layout, slowed)
    for episode in episodes:
        episode.job_slowdown = episode.loss.slowdown or episode.job_slowdown
