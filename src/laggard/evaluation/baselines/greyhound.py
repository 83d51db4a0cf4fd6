"""After Greyhound (ATC'25)."""

import numpy as np

from laggard.detectors.stats.arrays import Floats
from laggard.evaluation.baselines.base import Baseline, Block, Tuning

_CHANGE = 1.10


class GreyhoundStyle(Baseline):
    """Once the step time has risen by a tenth, whatever takes 1.2x the median of its peers is slow."""

    defaults = Tuning(threshold=0.20, steps=5)
    _fastest_ns = np.inf

    def score(self, block: Block) -> Floats:
        self._fastest_ns = float(np.fmin(self._fastest_ns, block.step_ns))
        changed = block.step_ns >= _CHANGE * self._fastest_ns
        return (block.own_ns / block.typical(block.own_ns) - 1) * changed
