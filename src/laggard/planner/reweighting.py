"""After a failure, shifts bytes from a pair's slow connections to its faster ones, as C4P does."""

import numpy as np

from laggard.fabric import max_min_rates
from laggard.fabric.arrays import Floats, Ints, link_loads

MIN_SHIFT = 0.01


def reweight(links: Ints, sizes: Floats, pair: Ints, capacity: Floats, floor_s: float) -> Floats:
    """A factor on each connection's bytes, so that those of a pair end together. Each pair's sum is kept.

    Links share their bandwidth by connection and not by load, so the weights follow the fair rates. Weights
    that only even out the links' loads leave the heavier connections late.
    """

    def link_seconds(weights: Floats) -> Floats:
        load = link_loads(links, sizes * weights, len(capacity))
        return np.asarray(np.divide(load, capacity, out=load, where=load > 0))

    unchanged = np.ones(len(sizes))
    before_s = link_seconds(unchanged)
    rates = max_min_rates(links, capacity)
    weights = rates * (np.bincount(pair)[pair] / np.bincount(pair, rates)[pair])
    held_up = np.append(before_s, 0)[links].max(axis=1) > floor_s
    shifted = np.bincount(pair, held_up & (weights < 1 - MIN_SHIFT))[pair] > 0
    weights = np.where(shifted, weights, unchanged)
    return weights if link_seconds(weights).max() <= before_s.max() * (1 + 1e-9) else unchanged
