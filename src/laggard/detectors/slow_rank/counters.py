"""What a candidate's GPU counters say, as features: against its peers' counters, and against its own past."""

from dataclasses import dataclass, field

import numpy as np

from laggard.detectors.context import Context
from laggard.detectors.hardware import gauges as g
from laggard.detectors.hardware.monitor import HardwareMonitor
from laggard.detectors.hardware.symptoms import FULL_SIGNS, SIGNS
from laggard.detectors.stats.arrays import Floats, Ints, grown

_THROTTLED_BITS = g.THERMAL_BITS | g.POWER_BRAKE_BIT | g.SLOWDOWN_BIT
_LATELY_SAMPLES, _USUAL_SAMPLES = 2, 64
FEATURES = ("has_counters", "sampled", "throttled", *SIGNS, *(f"{sign}_rise" for sign in SIGNS))


def _by_device() -> Floats:
    return np.zeros((len(SIGNS), 0))


@dataclass
class CounterTrends:
    """Exponential moving averages of each GPU's deviations from its peers, a quick one and a slow one."""

    lately: Floats = field(default_factory=_by_device)
    usual: Floats = field(default_factory=_by_device)
    samples: Floats = field(default_factory=_by_device)

    def update(self, gauges: g.Gauges, step: int) -> None:
        size = gauges.deviations.shape[1]
        sampled = gauges.sampled_at[:size] == step
        if not sampled.any():
            return
        fresh = sampled & np.isfinite(gauges.deviations)
        self.lately, self.usual = grown(self.lately, size, 0), grown(self.usual, size, 0)
        self.samples = grown(self.samples, size, 0) + fresh
        # A checkpoint idles a GPU, and must not outweigh the samples around it.
        signs = np.clip(gauges.deviations / FULL_SIGNS[:, None], -2, 2)
        for average, memory in ((self.lately, _LATELY_SAMPLES), (self.usual, _USUAL_SAMPLES)):
            average += np.where(fresh, signs - average, 0) / np.clip(self.samples, 1, memory)

    def features(self, context: Context, ranks: Ints, first_step: Ints) -> dict[str, Floats]:
        hardware = context.detector(HardwareMonitor)
        gauges, table = hardware.gpus, np.zeros((len(FEATURES), ranks.size))
        frozen = gauges.frozen() if self.samples.size else ()
        for column, (rank, since) in enumerate(zip(ranks.tolist(), first_step.tolist(), strict=True)):
            for name in context.layout.gpu_names([rank]) if self.samples.size else ():
                device = gauges.index.get(name, -1)
                if not 0 <= device < self.samples.shape[1] or device in frozen:
                    continue
                sampled = gauges.sampled_at[device] >= since
                flagged = int(np.nan_to_num(gauges.latest[g.THROTTLE, device])) & _THROTTLED_BITS
                throttled = bool(sampled and flagged) or bool(hardware.gpu_error(name, since - 1))
                lately = self.lately[:, device]
                rises = 2 * (lately - self.usual[:, device])
                table[:, column] = 1, sampled, throttled, *np.clip([*lately, *rises], -0.5, 1)
        return dict(zip(FEATURES, table, strict=True))
