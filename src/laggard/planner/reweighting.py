"""After a failure, shifts bytes from a pair's slow connections to its faster ones, as C4P does."""

import numpy as np
from scipy.optimize import linprog
from scipy.sparse import coo_array, hstack

from laggard.fabric.arrays import Floats, Ints, link_loads
from laggard.planner.bounds import busy_matrix

MAX_CONNECTIONS = 2000
"""Only the pairs on the busiest links are solved for, which keeps the linear program quick."""
MIN_GAIN = 1.01
_CHANGE_COST = 1e-5


def reweight(links: Ints, sizes: Floats, pair: Ints, seconds_per_byte: Floats, floor_s: float) -> Floats:
    """A factor on each connection's bytes. Each pair's sum is kept, and as little is shifted as will do."""
    weights = np.ones(len(sizes))
    link_s = link_loads(links, sizes, len(seconds_per_byte)) * seconds_per_byte
    worst_s = link_s.max()
    pair_s = np.zeros(pair.max() + 1)
    np.maximum.at(pair_s, pair, np.append(link_s, 0)[links].max(axis=1))
    rows = np.flatnonzero((np.bincount(pair)[pair] > 1) & (pair_s[pair] > floor_s) & (sizes > 0))
    rows = rows[np.lexsort((pair[rows], -pair_s[pair[rows]]))][:MAX_CONNECTIONS]
    if not len(rows):
        return weights

    # The unknowns are each connection's increase, its decrease, and the busiest link's time.
    used, busy = busy_matrix(links[rows], sizes[rows], seconds_per_byte / worst_s)
    _, group = np.unique(pair[rows], return_inverse=True)
    share = coo_array((sizes[rows] / np.bincount(group, sizes[rows])[group], (group, np.arange(len(rows)))))
    elsewhere = np.delete(link_s, used).max(initial=0) / worst_s
    result = linprog(
        np.append(np.full(2 * len(rows), _CHANGE_COST), 1),
        A_ub=hstack([busy, -busy, -np.ones((len(used), 1))]),
        b_ub=-link_s[used] / worst_s,
        A_eq=hstack([share, -share, np.zeros((share.shape[0], 1))]),
        b_eq=np.zeros(share.shape[0]),
        bounds=[(0, None)] * len(rows) + [(0, 1)] * len(rows) + [(elsewhere, None)],
    )
    if result.success and result.x[-1] * MIN_GAIN < 1:
        weights[rows] = np.maximum(1 + result.x[: len(rows)] - result.x[len(rows) : -1], 0)
    return weights
