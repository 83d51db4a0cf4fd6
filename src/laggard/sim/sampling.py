"""Which steps are timed, as the recorder's own sampler chooses them."""

from typing import Literal

import numpy as np

from laggard.recorder.sampling import NOTABLE_CHANGE, StepSampler
from laggard.sim.arrays import Flags, Floats, Ints
from laggard.sim.layout import ParallelLayout

# The recorder's figures: what timing one operation costs on a GPU, the steps that it leaves out as warm-up,
# and the step by which the ranks have compared their first own times.
_OPERATION_NS = 100_000
_WARMUP_STEPS, _COMPARED_AT_STEP = 2, 8


class StepPicker:
    def __init__(self, every: int | Literal["auto"], layout: ParallelLayout) -> None:
        """With `auto`, the period follows from the job's operations, and shortens while it looks slow."""
        self._sampler = StepSampler(None if every == "auto" else every)
        self._operations = sum(exchange.count for exchange in layout.exchanges)
        self._ranks_differ: bool | None = None

    def choose(self, steps: Ints, since_start: Ints, step_s: Floats, own_s: Floats) -> Flags:
        """For the attempt's next steps. `own_s` is by step and rank."""
        if not self._sampler.adapts:
            return np.array([self._sampler.times(step) for step in steps.tolist()], bool)
        return np.array(
            [*map(self._next, steps.tolist(), since_start.tolist(), step_s.tolist(), own_s)], bool
        )

    def _next(self, step: int, since_start: int, step_s: float, own_s: Floats) -> bool:
        sampler = self._sampler
        if since_start < _WARMUP_STEPS:
            return False
        if since_start == _COMPARED_AT_STEP and self._ranks_differ and sampler.every > 1:
            sampler.alert()
        timed = sampler.times(step)
        sampler.note_step(round(step_s * 1e9), timed)
        if timed:
            sampler.note_timed_step(self._operations, _OPERATION_NS)
        if timed and self._ranks_differ is None:
            self._ranks_differ = bool(np.abs(own_s - own_s[0]).max() > NOTABLE_CHANGE * step_s)
        return timed
