"""What a statistician would write first."""

import numpy as np

from laggard.detectors.stats.arrays import Floats, column_medians, grown, no_floats, spread
from laggard.evaluation.baselines.base import Baseline, Block, Tuning

# Healthy GPUs differ by this much, and drift by this much, however quiet the job is.
_LEAST_LEVEL_SIGMA, _LEAST_CHANGE_SIGMA = 0.02, 0.005
_PAST_BLOCKS = 32


class RobustZ(Baseline):
    """Own time over the peers' or the rank's past, in median absolute deviations, in two blocks running."""

    defaults = Tuning(threshold=3.5, steps=10, per_stage=True)
    per_token = True

    def __init__(self, tuning: Tuning | None = None) -> None:
        super().__init__(tuning)
        self._past: list[Floats] = []
        self._z = no_floats()

    def score(self, block: Block) -> Floats:
        excess = np.log(block.own_ns / block.typical(block.own_ns))
        z = excess / np.fmax(spread(excess), _LEAST_LEVEL_SIGMA)
        if self._past:
            change = excess - column_medians(
                np.stack([grown(old, excess.size, np.nan) for old in self._past])
            )
            z = np.fmax(z, change / np.fmax(spread(change), _LEAST_CHANGE_SIGMA))
        self._past = [*self._past[1 - _PAST_BLOCKS :], excess]
        before, self._z = grown(self._z, z.size, 0), z
        sustained: Floats = np.minimum(z, before)
        return sustained
