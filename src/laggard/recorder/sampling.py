"""Which steps are timed. Ranks see the same step times, and so agree on this without communicating."""

import math
import statistics
from collections import deque
from enum import Enum, auto
from itertools import pairwise

# Half of the promised 1%: on a busy host an operation costs up to twice the estimate.
OVERHEAD_BUDGET = 0.005
# This few operations cost under 2 ms a step, so a small job is diagnosed from every step.
ALWAYS_TIMED_OPERATIONS = 32
RECENT_STEPS = 9
# While a rank looks slow, this many times as many steps are timed, until `ALERT_TIMED_STEPS` have been.
ALERT_SPEED_UP = 16
ALERT_TIMED_STEPS = 20
# Alerts draw on a ration of timed steps, so that they add under 0.2% to a job whose pace never settles.
SAVED_TIMED_STEPS = 4 * ALERT_TIMED_STEPS
EARNED_PER_TIMED_STEP = 0.3
# A slowdown that is over within this many untimed steps was noise.
BLIP_STEPS = 6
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


class PaceChange(Enum):
    NONE = auto()
    LASTING = auto()
    """Steps have become longer, or shorter after a time of being longer."""
    UNDONE = auto()
    """Steps became longer only just now, and are back to what they were."""


class PaceWatch:
    """Follows the level of step times, as logarithms."""

    def __init__(self) -> None:
        self._logs: deque[float] = deque(maxlen=32)
        self._level: float | None = None
        self._has_risen = False
        self._level_before_rise = 0.0
        self._steps_since_rise = math.inf

    @property
    def may_be_undone(self) -> bool:
        return self._steps_since_rise <= BLIP_STEPS

    def change_after(self, duration_ns: int) -> PaceChange:
        self._logs.append(math.log(max(duration_ns, 1)))
        self._steps_since_rise += 1
        latest = list(self._logs)[-CHANGED_STEPS:]
        if len(latest) < CHANGED_STEPS:
            return PaceChange.NONE
        if self._level is None:
            self._level = statistics.median(latest)
        rise, fall = min(latest) - self._level, self._level - max(latest)
        if max(rise, fall) < NOTABLE_CHANGE:
            return PaceChange.NONE
        noise = statistics.median_low(abs(after - before) for before, after in pairwise(self._logs))
        if max(rise, fall) < _NOISE_MULTIPLE * noise:
            return PaceChange.NONE

        is_recent = self.may_be_undone
        if rise > 0 and not is_recent:
            self._level_before_rise, self._steps_since_rise = self._level, 0
        self._level = statistics.median(latest)
        had_risen, self._has_risen = self._has_risen, rise > 0
        if is_recent and self._level - self._level_before_rise < NOTABLE_CHANGE:
            self._steps_since_rise = math.inf
            return PaceChange.UNDONE
        return PaceChange.LASTING if self._has_risen or had_risen else PaceChange.NONE


class StepSampler:
    def __init__(self, fixed_every: float | None) -> None:
        self.every = fixed_every or 1.0
        self.adapts = fixed_every is None
        self.usual_ns = 0
        """The median of the latest steps."""
        self._durations_ns: deque[int] = deque(maxlen=RECENT_STEPS)
        self._pace = PaceWatch()
        self._alert_steps_left = 0
        self._steps_left_if_undone = 0
        self._saved_steps: float = SAVED_TIMED_STEPS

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
        if self.is_alert:
            self._saved_steps -= 1 / self._alert_every
        self._saved_steps = min(SAVED_TIMED_STEPS, self._saved_steps + EARNED_PER_TIMED_STEP / self.every)
        self._alert_steps_left = max(0, self._alert_steps_left - 1)
        self._steps_left_if_undone = max(0, self._steps_left_if_undone - 1)
        # Timing a step lengthens it, which must not look like a slowdown.
        if was_timed and self.every > 1:
            return
        change = self._pace.change_after(duration_ns)
        if change is PaceChange.LASTING:
            self._extend_alert()
        elif change is PaceChange.UNDONE:
            self._alert_steps_left = self._steps_left_if_undone
        if not self._pace.may_be_undone:
            self._steps_left_if_undone = self._alert_steps_left

    def alert(self) -> None:
        """For evidence other than the pace."""
        self._extend_alert()
        self._steps_left_if_undone = self._alert_steps_left

    def _extend_alert(self) -> None:
        if self._saved_steps >= ALERT_TIMED_STEPS:
            self._alert_steps_left = round(ALERT_TIMED_STEPS * self._alert_every)

    def note_timed_step(self, operations: int, cost_per_operation_ns: int) -> None:
        # Ranks agree best on a period that does not change in the middle of an alert.
        if not self.adapts or self.is_alert:
            return
        budget_ns = OVERHEAD_BUDGET * max(1, self.usual_ns)
        needed = operations * cost_per_operation_ns / budget_ns if operations > ALWAYS_TIMED_OPERATIONS else 1
        # Ranks see nearly the same step times. Rounding to a power of two hides the rest.
        self.every = 2 ** math.ceil(math.log2(max(1, needed)))
