"""After TraceML."""

import numpy as np

from laggard.detectors.stats.arrays import Floats, extremes_by
from laggard.evaluation.baselines.base import Baseline, Block, Tuning


class TraceMLStyle(Baseline):
    """The rank that waited least is the straggler, if its gap to the median is a tenth of the step."""

    defaults = Tuning(threshold=0.10, steps=10)

    def score(self, block: Block) -> Floats:
        longest = extremes_by(np.fmax, block.own_ns, block.pool)
        gap = (block.own_ns - block.typical(block.own_ns)) / block.step_ns
        return np.where(block.own_ns == longest[block.pool], gap, 0)
