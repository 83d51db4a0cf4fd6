"""Warns of counters that stand out while timing shows nothing, and of gauges that are frozen."""

from dataclasses import dataclass, field

import numpy as np

from laggard.detectors.context import Context
from laggard.detectors.contract import JobDetector
from laggard.detectors.hardware import gauges as g
from laggard.detectors.hardware.events import worst_by_device
from laggard.detectors.hardware.gauges import Gauges
from laggard.detectors.hardware.monitor import HardwareMonitor
from laggard.detectors.stats.arrays import Floats, Ints, Mask
from laggard.detectors.wording import LISTED
from laggard.schema.findings import Cause, Evidence, Finding
from laggard.schema.wording import counted, listed
from laggard.schema.xids import severity

# Healthy GPUs under one load differ by about 10 C.
_HOT_C, _THROTTLES_FROM_C = 15, 72
# A warning waits this long for timing to confirm it, and an error counter stays news for this long.
_WARNING_AFTER_STEPS = 16
_NEWS_STEPS = 64
# dcgm-exporter refreshes every 30 s by default, however often the other nodes' sources do.
_FROZEN_NS = 40e9


@dataclass
class HardwareWarningDetector(JobDetector):
    odd_since: dict[str, int] = field(default_factory=dict)
    """For each node whose counters stand out, the step at which they began to."""

    def refresh(self, context: Context) -> None:
        self._warn(context, at_end=False)
        _report_frozen(context)

    def finish(self, context: Context) -> None:
        self._warn(context, at_end=True)
        _report_frozen(context)

    def _warn(self, context: Context, at_end: bool) -> None:
        # The counters of a node that is already blamed explain that finding instead.
        blamed = {node for finding in context.findings.open.values() for node in finding.nodes}
        odd = _odd_devices(context)
        for node in sorted(self.odd_since.keys() - odd.keys()):
            key = f"hardware/{node}/{self.odd_since.pop(node)}"
            context.findings.resolve(key, context.step, context.now_ns)
        for node, (cause, texts) in sorted(odd.items()):
            since = self.odd_since.setdefault(node, context.step)
            key = f"hardware/{node}/{since}"
            event = cause in ("gpu", "nic")
            if node in blamed:
                context.findings.withdraw(key, context.now_ns)
                del self.odd_since[node]
            elif key not in context.findings.open and (
                context.step - since >= _WARNING_AFTER_STEPS or (at_end and event)
            ):
                facts = [f"{device}: {text}" for device, text in texts.items()]
                timing = f" No slowdown shows on {node}." if np.isfinite(context.recent.own).any() else ""
                finding = Finding(
                    kind="hardware_warning",
                    cause=cause,
                    suspects=[node],
                    action="watch",
                    summary=f"{listed(facts, 2)}.{timing}",
                    evidence=Evidence(
                        facts=facts, advice="These counters do not prove a fault. Check the node when idle."
                    ),
                )
                stepped = context.recent.length > 0
                context.post(key, finding, since if stepped else None, context.recent.start_of(since))


def _odd_devices(context: Context) -> dict[str, tuple[Cause, dict[str, str]]]:
    hardware = context.detector(HardwareMonitor)
    gpus = hardware.gpus
    odd: dict[str, tuple[Cause, dict[str, str]]] = {}

    def note(gauges: Gauges, cause: Cause, texts: dict[str, str]) -> None:
        for device, text in texts.items():
            odd.setdefault(gauges.nodes[gauges.index[device]], (cause, {}))[1].setdefault(device, text)

    # Fatal Xids have findings of their own.
    recent = worst_by_device(event for event in gpus.events if event.step >= context.step - _NEWS_STEPS)
    unlisted = {name: f"Xid {one.xid}" for name, one in recent.items() if severity(one.xid) == "unlisted"}
    note(gpus, "gpu", unlisted)
    note(gpus, "gpu", dict.fromkeys(hardware.ecc_rising(context.step - _NEWS_STEPS), "ECC errors rising"))
    note(hardware.nics, "nic", hardware.nic_faults(context.step - _NEWS_STEPS))
    if gpus.index and context.recent.length:
        smooth, typical = gpus.live(gpus.smooth), gpus.typical()
        heat = smooth[g.TEMPERATURE]
        hot = (heat >= max(typical[g.TEMPERATURE] + _HOT_C, _THROTTLES_FROM_C)) | _bits(gpus, g.THERMAL_BITS)
        note(gpus, "thermal", _texts(gpus, hot, heat, f"C against {typical[g.TEMPERATURE]:.0f}"))
        braked = _bits(gpus, g.POWER_BRAKE_BIT)
        note(gpus, "power", _texts(gpus, braked, smooth[g.POWER], "W, power brake on"))
    return odd


def _bits(gpus: Gauges, mask: int) -> Mask:
    bits: Ints = np.nan_to_num(gpus.live(gpus.latest)[g.THROTTLE]).astype(np.int64)
    return np.bitwise_and(bits, mask).astype(bool)


def _texts(gpus: Gauges, chosen: Mask, values: Floats, unit: str) -> dict[str, str]:
    devices = np.flatnonzero(chosen)
    texts = (f"{value:.0f} {unit}" if value > 0 else "throttled" for value in values[devices])
    return dict(sorted(zip(gpus.names(devices), texts, strict=True)))


def _report_frozen(context: Context) -> None:
    gpus = context.detector(HardwareMonitor).gpus
    frozen = gpus.frozen(_FROZEN_NS)
    key = next((key for key in context.findings.open if key.startswith("frozen/")), None)
    if key and not frozen.size:
        context.findings.resolve(key, context.step, context.now_ns)
    elif frozen.size and not key:
        nodes = sorted({gpus.nodes[device] for device in frozen})
        finding = Finding(
            kind="data_gap",
            suspects=nodes[:LISTED],
            summary=f"The gauges of {counted(frozen.size, 'GPU')} on {listed(nodes, 4)} are frozen,"
            " and are not used.",
            evidence=Evidence(advice="Restart the GPU exporter there."),
        )
        context.post(f"frozen/{context.step}", finding, context.step, context.now_ns)
