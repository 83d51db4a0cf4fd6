"""Two patterns that are a job's workload however long they last, whatever the model says."""

import numpy as np

from laggard.detectors.context import Context
from laggard.detectors.slow_rank.candidates import Candidates
from laggard.detectors.slow_rank.features import Features
from laggard.detectors.slow_rank.scan import PEERS, REPLICA, Scan
from laggard.detectors.stats.arrays import Mask, column_means, mean


def one_replica_on_several_hosts(features: Features) -> Mask:
    """Machines do not fail along the lines of a replica."""
    is_replica = features["replica_shaped"] * features["replica_far"] > 0.5
    return np.asarray(is_replica & (features["crowd"] < 0.1) & (features["throttled"] == 0))


def slow_in_turn(context: Context, scan: Scan, found: Candidates, features: Features, index: int) -> bool:
    """Whether a host seems slow as a whole only because its ranks are slow one after another.

    A fault slows the same ranks throughout, so in no part of it is their mean far under the usual.
    """
    if not (found.pooled[index] or features["whole_node"][index] >= 0.5):
        return False
    host, length = context.layout.host, int(found.length[index])
    history = scan.views[REPLICA if found.by_replica[index] else PEERS].history
    ranks = np.flatnonzero(host == host[found.ranks[index]])
    rises = history.table(ranks, length) - (0 if found.chronic[index] else history.bases(length, ranks))
    # The next turn may only just have begun. So few steps get a standard error's benefit of the doubt.
    latest = column_means(rises[-3:]) + history.noise / np.sqrt(3)
    least = np.fmin.reduce([*map(column_means, np.array_split(rises, 3)), latest])
    return mean(least) < 0.3 * mean(rises)
