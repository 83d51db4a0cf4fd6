"""What a slow rank's counters and host timers show, as features, and the causes that those allow."""

from dataclasses import dataclass, field

import numpy as np

from laggard.detectors.hardware import gauges as g
from laggard.detectors.hardware.gauges import Gauges
from laggard.detectors.stats.arrays import Floats
from laggard.schema.findings import Cause, Counter

Features = dict[str, float]

# In the order of the gauges' rows. Heat is in degrees over the role's median, the rest in shares under it.
SIGNS = ("heat", "clock", "power", "idle")
_COUNTERS = ("temperature_c", "sm_clock_mhz", "power_w", "utilization")
# How healthy GPUs under one load scatter.
_USUAL_SCALES = np.array([4.0, 0.02, 0.03, 0.03])
# A sign counts in full from this many standard deviations, and as present from half of that.
_FULL_SIGMAS = 5.0
FULL_SIGNS = _FULL_SIGMAS * _USUAL_SCALES
_PRESENT, _HINT = 0.5, 0.25


@dataclass
class Symptoms:
    """Means of one GPU's samples, over those taken while it was slow."""

    sums: Floats = field(default_factory=lambda: np.zeros((2, 8)))
    """Sums and counts of the four deviations, then of the thermal, power cap, brake and slowdown flags."""
    counters: list[Counter] = field(default_factory=list)
    sampled_at: int = -1
    plainest: float = 0.0

    def take(self, gauges: Gauges, name: str, since_step: int, lost_share: float) -> None:
        """`lost_share` is the part of a slow step that the fault takes."""
        device = gauges.index.get(name)
        if device is None or not gauges.sampled_at[device] > max(self.sampled_at, since_step - 1):
            return
        if device in gauges.frozen():
            return
        # A GPU far idler than the fault can make it was sampled in a checkpoint or a pause.
        most_idle = 2 * lost_share + _USUAL_SCALES[g.UTILIZATION]
        *earlier, earlier_step = gauges.earlier[:, device]
        if earlier_step > max(self.sampled_at, since_step - 1) and not earlier[g.UTILIZATION] > most_idle:
            self.sums[:, :4] += [np.nan_to_num(earlier), np.isfinite(earlier)]
        self.sampled_at, now = int(gauges.sampled_at[device]), gauges.latest[:, device]
        if gauges.deviations[g.UTILIZATION, device] > most_idle:
            return
        bits = int(np.nan_to_num(now[g.THROTTLE]))
        flags = [
            bool(bits & bit) for bit in (g.THERMAL_BITS, g.POWER_CAP_BIT, g.POWER_BRAKE_BIT, g.SLOWDOWN_BIT)
        ]
        values = np.array([*gauges.deviations[:, device], *flags])
        self.sums += [np.nan_to_num(values), np.isfinite(values)]
        # A fault that comes and goes is shown by its plainest sample.
        plainness = float(np.nansum(np.maximum(values[:4], 0) / _USUAL_SCALES))
        if plainness < self.plainest / 2:
            return
        self.plainest = max(plainness, self.plainest)
        middle = gauges.middle[:, gauges.role[device]]
        self.counters = [
            Counter(name, counter, round(float(now[row]), 2), round(float(middle[row]), 2))
            for row, counter in enumerate(_COUNTERS)
            if np.isfinite(now[row])
        ]

    def features(self) -> Features:
        means = self.sums[0] / np.maximum(self.sums[1], 1)
        signs = np.clip(means[:4] / FULL_SIGNS, 0, 1)
        # Power and utilisation swing within every step, so one sample is half a sign.
        signs[g.POWER :] *= np.minimum(self.sums[1, g.POWER : 4] / 2, 1)
        flags = dict(
            zip(("thermal_flag", "cap_flag", "brake_flag", "slowdown_flag"), means[4:].tolist(), strict=True)
        )
        return (
            dict(zip(SIGNS, signs.tolist(), strict=True)) | flags | {"sampled": float(self.sums[1, :4].any())}
        )

    def text(self, cause: Cause) -> str:
        forms = {
            "temperature_c": "{0:.0f} C",
            "sm_clock_mhz": "clock {0:.0f} MHz against {1:.0f}",
            "power_w": "{0:.0f} W against {1:.0f}",
            "utilization": "GPU busy {0:.0%} of the time against {1:.0%}",
        }
        shown = {
            "thermal": _COUNTERS[:2],
            "power": _COUNTERS[1:3],
            "gpu": _COUNTERS[1:2],
            "cpu": _COUNTERS[3:],
        }
        chosen = (counter for counter in self.counters if counter.name in shown.get(cause, ()))
        return ", ".join(forms[counter.name].format(counter.value, counter.peers) for counter in chosen)


def reported_cause(features: Features) -> Cause | None:
    """The cause that the device or the host's own timers state outright."""
    has = {name for name, value in features.items() if value >= _PRESENT}
    slow_clock = "clock" in has
    reported: dict[Cause, bool] = {
        "input": "input" in has,
        "gc": "gc" in has,
        "thermal": "thermal_flag" in has or (slow_clock and "heat" in has),
        "power": "brake_flag" in has or (slow_clock and bool(has & {"cap_flag", "power"})),
        # The slowest healthy GPU has a low clock too. That makes no GPU idle, and slows no neighbour.
        "gpu": bool(has & {"errors", "slowdown_flag"}) or (slow_clock and not has & {"idle", "whole_node"}),
    }
    return next((cause for cause, shown in reported.items() if shown), None)


def throttled(features: Features) -> bool:
    """By its throttle flags, or by clear signs: the slowest healthy GPU is somewhat warm and slow too."""
    flags = (features[name] for name in ("thermal_flag", "brake_flag", "slowdown_flag", "errors"))
    return max(flags) >= _PRESENT or min(features["heat"], features["clock"]) == 1


def possible_causes(features: Features) -> list[Cause]:
    """The model chooses among these, so it never names a cause of which there is no sign at all."""
    if cause := reported_cause(features):
        return [cause]
    if features["host_time"] or features["idle"] == 1:
        return ["cpu"]
    # All of a node's GPUs do not fail alike with normal counters; what they share is the host.
    signs: dict[Cause, float] = {
        "thermal": min(features["heat"], 2 * features["clock"]),
        "power": features["power"],
        "cpu": max(features["idle"], features["whole_node"] * features["sampled"]),
    }
    return ["unknown", *(cause for cause, sign in signs.items() if sign >= _HINT)]
