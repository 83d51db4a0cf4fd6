"""Which steps are timed. Ranks agree on this without communicating."""

import math
import statistics
from collections import deque

# Half of the promised 1%: on a busy host an operation costs up to twice the estimate.
OVERHEAD_BUDGET = 0.005
# This few operations cost under 2 ms a step, so a small job is diagnosed from every step.
ALWAYS_TIMED_OPERATIONS = 32
RECENT_STEPS = 9
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def is_timed(step: int, every: float) -> bool:
    """Picks one step in `every`, by the golden-ratio low-discrepancy (Kronecker) sequence.

    A fixed stride would alias with whatever a job does every so many steps. Steps picked for a larger `every`
    are also picked for a smaller one, so ranks that differ still time the sparsest rank's steps.
    """
    return step * _GOLDEN_RATIO % 1 * every < 1


class StepSampler:
    def __init__(self, fixed_every: float | None) -> None:
        self.every = fixed_every or 1.0
        self._adapts = fixed_every is None
        self._durations_ns: deque[int] = deque(maxlen=RECENT_STEPS)

    def note_step(self, duration_ns: int) -> None:
        self._durations_ns.append(duration_ns)

    def note_timed_step(self, operations: int, cost_per_operation_ns: int) -> None:
        if not self._adapts:
            return
        budget_ns = OVERHEAD_BUDGET * max(1, statistics.median_low(self._durations_ns))
        needed = operations * cost_per_operation_ns / budget_ns if operations > ALWAYS_TIMED_OPERATIONS else 1
        # Ranks see nearly the same step times. Rounding to a power of two hides the rest.
        self.every = 2 ** math.ceil(math.log2(max(1, needed)))
