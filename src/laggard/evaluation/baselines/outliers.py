"""General outlier detectors, on each node's worst own time and counters relative to its peers."""

from typing import Any

import numpy as np

from laggard.detectors.stats.arrays import Floats
from laggard.evaluation.baselines.base import Baseline, Block, Tuning

_MIN_FIT_ROWS = 64


def _node_features(block: Block) -> Floats:
    """Nodes by features, each from 0 to 1."""
    host = block.last.layout.host
    ratios = [
        np.nan_to_num(row / block.typical(row), nan=1.0) for row in (block.own_ns, *block.last.counters)
    ]
    # High own time and heat are suspect; low clock, power and utilisation are.
    signed = np.array(ratios).T * [1, 1, -1, -1, -1] + [-0.5, -0.5, 1.5, 1.5, 1.5]
    worst = np.zeros((int(host.max(initial=-1)) + 1, signed.shape[1]))
    np.maximum.at(worst, host, signed)
    return np.clip(worst, 0, 1)


class HalfSpaceTrees(Baseline):
    """River's Half-Space Trees (Tan, Ting and Liu, 2011), with a mass window that a short job can fill."""

    defaults = Tuning(threshold=0.9, steps=10)
    _trees: Any = None

    def score(self, block: Block) -> Floats:
        if self._trees is None:
            from river import anomaly

            self._trees = anomaly.HalfSpaceTrees(window_size=_MIN_FIT_ROWS, seed=0)
        rows = [dict(enumerate(row)) for row in _node_features(block).tolist()]
        scores = np.array([self._trees.score_one(row) for row in rows], float)
        for row in rows:
            self._trees.learn_one(row)
        return scores[block.last.layout.host]


class IsolationForest(Baseline):
    """scikit-learn's Isolation Forest (Liu, Ting and Zhou, 2008), fitted on the job's first windows.

    Its own threshold is a score of one half.
    """

    defaults = Tuning(threshold=0.5, steps=10)

    def __init__(self, tuning: Tuning | None = None) -> None:
        super().__init__(tuning)
        self._first: list[Floats] = []
        self._forest: Any = None

    def score(self, block: Block) -> Floats:
        rows = _node_features(block)
        if self._forest is None:
            self._first.append(rows)
            if sum(map(len, self._first)) < _MIN_FIT_ROWS:
                return np.zeros(block.own_ns.size)
            from sklearn import ensemble

            self._forest = ensemble.IsolationForest(n_estimators=30, random_state=0).fit(
                np.vstack(self._first)
            )
        scores: Floats = -self._forest.score_samples(rows)[block.last.layout.host]
        return scores
