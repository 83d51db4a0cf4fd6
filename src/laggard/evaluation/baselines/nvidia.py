"""After NVIDIA's resiliency extension."""

import numpy as np

from laggard.detectors.stats.arrays import Floats, extremes_by
from laggard.evaluation.baselines.base import Baseline, Block, Tuning


class NvidiaStyle(Baseline):
    """Each minute, the fastest rank's median time over this rank's; under 0.75 is a straggler."""

    defaults = Tuning(threshold=0.25, steps=None)

    def score(self, block: Block) -> Floats:
        fastest = extremes_by(np.fmin, block.own_ns, block.pool)
        shortfall: Floats = 1 - fastest[block.pool] / block.own_ns
        return shortfall
