"""Which steps are timed. Ranks see the same step times, and so agree on this without communicating."""

import math
import statistics
from collections import deque
from itertools import pairwise

# Half of the promised 1%: on a busy host an operation costs up to twice the estimate.
OVERHEAD_BUDGET = 0.005
# This few operations cost under 2 ms a step, so a small job is diagnosed from every step.
ALWAYS_TIMED_OPERATIONS = 32
RECENT_STEPS = 9
# While a rank looks slow, this many times as many steps are timed, until `ALERT_TIMED_STEPS` have been.
ALERT_SPEED_UP = 16
ALERT_TIMED_STEPS = 20
# Alerts are rationed, so that they add under 0.2% to a job whose pace never settles.
SAVED_ALERTS = 4
TIMED_STEPS_PER_ALERT = 64
NOTABLE_CHANGE = 0.05
CHANGED_STEPS = 3
_NOISE_MULTIPLE = 3
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def is_timed(step: int, every: float) -> bool:
    """Picks one step in `every`, by the golden-ratio low-discrepancy (Kronecker) sequence.

    A fixed stride would alias with whatever a job does every so many steps. Steps picked for a larger `every`
    are also picked for a smaller one, so ranks that differ still time the sparsest rank's steps.
    """
    return step * _GOLDEN_RATIO % 1 * every < 1


class PaceWatch:
    """Notices that steps have become longer, or are back to what they were."""

    def __init__(self) -> None:
        self._logs: deque[float] = deque(maxlen=32)
        self._level: float | None = None
        self._has_risen = False

    def has_changed(self, duration_ns: int) -> bool:
        self._logs.append(math.log(max(duration_ns, 1)))
        latest = list(self._logs)[-CHANGED_STEPS:]
        if len(latest) < CHANGED_STEPS:
            return False
        if self._level is None:
            self._level = statistics.median(latest)
        rise, fall = min(latest) - self._level, self._level - max(latest)
        if max(rise, fall) < NOTABLE_CHANGE:
            return False
        noise = statistics.median_low(abs(after - before) for before, after in pairwise(self._logs))
        if max(rise, fall) < _NOISE_MULTIPLE * noise:
            return False
        self._level = statistics.median(latest)
        had_risen, self._has_risen = self._has_risen, rise > 0
        return self._has_risen or had_risen


class StepSampler:
    def __init__(self, fixed_every: float | None) -> None:
        self.every = fixed_every or 1.0
        self.adapts = fixed_every is None
        self.usual_ns = 0
        """The median of the latest steps."""
        self._durations_ns: deque[int] = deque(maxlen=RECENT_STEPS)
        self._pace = PaceWatch()
        self._alert_steps_left = 0
        self._saved_alerts: float = SAVED_ALERTS

    @property
    def is_alert(self) -> bool:
        """Whether some rank looks slow."""
        return self._alert_steps_left > 0

    @property
    def _alert_every(self) -> float:
        return max(1.0, self.every / ALERT_SPEED_UP) if self.adapts else self.every

    def times(self, step: int) -> bool:
        return is_timed(step, self._alert_every if self.is_alert else self.every)

    def note_step(self, duration_ns: int, was_timed: bool = False) -> None:
        self._durations_ns.append(duration_ns)
        self.usual_ns = statistics.median_low(self._durations_ns)
        self._alert_steps_left = max(0, self._alert_steps_left - 1)
        self._saved_alerts = min(SAVED_ALERTS, self._saved_alerts + 1 / TIMED_STEPS_PER_ALERT / self.every)
        # Timing a step lengthens it, which must not look like a slowdown.
        is_comparable = not was_timed or self.every == 1
        if is_comparable and self._pace.has_changed(duration_ns):
            self.alert()

    def alert(self) -> None:
        if self._saved_alerts >= 1:
            self._saved_alerts -= 1
            self._alert_steps_left = round(ALERT_TIMED_STEPS * self._alert_every)

    def note_timed_step(self, operations: int, cost_per_operation_ns: int) -> None:
        # Ranks agree best on a period that does not change in the middle of an alert.
        if not self.adapts or self.is_alert:
            return
        budget_ns = OVERHEAD_BUDGET * max(1, self.usual_ns)
        needed = operations * cost_per_operation_ns / budget_ns if operations > ALWAYS_TIMED_OPERATIONS else 1
        # Ranks see nearly the same step times. Rounding to a power of two hides the rest.
        self.every = 2 ** math.ceil(math.log2(max(1, needed)))
