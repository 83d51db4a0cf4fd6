"""After TraceML."""

import numpy as np

from laggard.detectors.arrays import Floats
from laggard.detectors.baselines.base import Baseline, Block, Tuning


class TraceMLStyle(Baseline):
    """The rank that waited least is the straggler, if its gap to the median is a tenth of the step."""

    defaults = Tuning(threshold=0.10, steps=10)

    def score(self, block: Block) -> Floats:
        longest = np.full(int(block.pool.max(initial=0)) + 1, np.nan)
        np.fmax.at(longest, block.pool, block.own_ns)
        gap = (block.own_ns - block.typical(block.own_ns)) / block.step_ns
        return np.where(block.own_ns == longest[block.pool], gap, 0)
