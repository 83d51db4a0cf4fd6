"""What each family of the model's features buys: the model is fitted again without it, and scored on `tune`.

python -m benchmarks.ablation

A node counts by its strongest candidate. One threshold would rest on a few false alarms, so misses are
averaged over those that blame 0.05% to 0.4% of the healthy nodes. It takes 25 minutes of one core.
"""

import numpy as np

from laggard.detectors.model import UNTRAINED
from laggard.detectors.slow_rank import counters
from laggard.evaluation.cases import suite_cases
from laggard.evaluation.examples import examples_from
from laggard.evaluation.training import fit, strongest
from laggard.schema.config import Config
from laggard.schema.progress import no_progress


def families(names):
    """Columns come in the order in which they are computed. Patterns keep what they take from the others."""

    def between(first, last):
        return names[names.index(first) : names.index(last) + 1]

    return {
        "nothing": [],
        "strength, but for the margin": between("peers_change", "past"),
        "shape": between("duty", "outside_turn_z"),
        "spread": between("neighbours", "handover"),
        "timers": between("own_rise", "gc"),
        "job": between("noise", "peer_hosts"),
        "counters": counters.FEATURES,
        "patterns": between("like_documents", "moderate"),
    }


def compare(train, tune):
    for family, names in families(train.candidates.columns).items():
        nodes = strongest(tune.candidates, fit(train.candidates, UNTRAINED, names))
        faulty, healthy = (nodes.filter(faulty=which)["log_odds"].to_numpy() for which in (True, False))
        thresholds = healthy[int(0.0005 * tune.healthy_nodes) : int(0.004 * tune.healthy_nodes)]
        missed = np.mean(faulty[:, None] <= thresholds)
        print(
            f"Without {family} ({len(names)}): {missed:.1%} of {faulty.size} proposed faults missed",
            flush=True,
        )


if __name__ == "__main__":
    compare(*(examples_from(suite_cases(2, part), Config(), no_progress) for part in ("train", "tune")))
