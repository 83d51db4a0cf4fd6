"""Follows a unit that is known to be slow, until it is back at its baseline."""

from dataclasses import dataclass

import numpy as np

from laggard.detectors.stats.arrays import mean
from laggard.detectors.stats.history import History
from laggard.detectors.stats.shape import Shape

HEALTHY_MOST = 0.06
"""No healthy GPU is much more than this over the median of its model."""
_CALM_STEPS = 12
_CALM_STEPS_INTERMITTENT = 40


@dataclass
class Watch:
    """The baseline is frozen, so that a lasting fault is never learned as normal."""

    base: float
    line: float
    """Under this excess the unit is calm."""
    smoothing: int
    calm_needed: int
    last_slow_step: int
    calm: int = 0

    @classmethod
    def begin(cls, history: History, shape: Shape, base: float, chronic: bool) -> "Watch":
        height, noise = shape.height, history.noise
        # After a large fault, noise must not pass for what is left of it.
        line = height / 2 if shape.intermittent else min(height / 2, max(1.5 * noise, 0.02, height / 16))
        return cls(
            base=base,
            line=max(line, min(HEALTHY_MOST, 0.8 * height)) if chronic else line,
            smoothing=1 if shape.intermittent else int(np.clip((4 * noise / height) ** 2, 1, 32)),
            calm_needed=_CALM_STEPS_INTERMITTENT if shape.intermittent else _CALM_STEPS,
            last_slow_step=history.step_at(1),
        )

    def follow(self, history: History, unit: int) -> None:
        """Takes in the history's latest step."""
        latest = history.series(unit, self.smoothing)
        if np.isnan(latest[-1]):
            return
        if mean(latest) - self.base < self.line:
            self.calm += 1
            return
        self.calm = max(0, self.calm - self.calm_needed // 3)
        if self.calm == 0:
            self.last_slow_step = history.step_at(1)

    @property
    def over(self) -> bool:
        return self.calm >= self.calm_needed + self.smoothing
