"""After Guard (MLSys 2026), which publishes its signals and not its thresholds."""

import numpy as np

from laggard.detectors.hardware import gauges as g
from laggard.detectors.stats.arrays import Floats, grown, median
from laggard.evaluation.baselines.base import Baseline, Block, Tuning

_CONSECUTIVE = 2
_HOT_C, _LOW = 10, 0.93


class GuardStyle(Baseline):
    """A tenth slower than its peers in consecutive windows, or half that where a counter stands out too.

    A NIC that errs or is down counts as slow by as much as the job's steps have slowed.
    """

    defaults = Tuning(threshold=0.10, steps=5)

    def __init__(self, tuning: Tuning | None = None) -> None:
        super().__init__(tuning)
        self._recent: list[Floats] = []
        self._fastest_ns = np.inf

    def score(self, block: Block) -> Floats:
        counters = block.last.counters
        typical = np.array([median(row) for row in counters])[:, None]
        odd = (counters >= typical + _HOT_C)[g.TEMPERATURE] | (counters <= _LOW * typical)[g.CLOCK :].any(
            axis=0
        )
        excess = np.nan_to_num(block.own_ns / block.typical(block.own_ns) - 1) * (1 + odd)
        self._fastest_ns = float(np.fmin(self._fastest_ns, block.step_ns))
        excess = np.fmax(excess, 2 * (block.step_ns / self._fastest_ns - 1) * block.last.nic_trouble)
        self._recent = [*self._recent[1 - _CONSECUTIVE :], excess]
        if len(self._recent) < _CONSECUTIVE:
            return np.zeros(excess.size)
        sustained: Floats = np.min([grown(each, excess.size, 0) for each in self._recent], axis=0)
        return sustained
