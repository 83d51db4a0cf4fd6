"""What GPU and NIC counters say: the cause of a slowdown, and warnings where timing shows none."""

from dataclasses import dataclass, field

import numpy as np

from laggard.detectors.context import REFRESH_STEPS, Context
from laggard.detectors.hardware import gauges as g
from laggard.detectors.hardware.gauges import Gauges, Readings
from laggard.detectors.hardware.symptoms import Scales
from laggard.detectors.signals.layout import Layout
from laggard.detectors.stats.arrays import Floats, Ints, Mask, step_slices
from laggard.detectors.window import Window
from laggard.detectors.wording import LISTED, some
from laggard.schema.findings import Cause, Evidence, Finding
from laggard.schema.wording import counted

# Healthy GPUs under one load differ by about 10 C.
_HOT_C, _THROTTLES_FROM_C = 15, 72
# A warning waits this long for timing to confirm it, and an error counter stays news for this long.
_WARNING_AFTER_STEPS = 16
_NEWS_STEPS = 64


@dataclass
class HardwareMonitor:
    gpus: Gauges = field(default_factory=lambda: Gauges("gpus"))
    nics: Gauges = field(default_factory=lambda: Gauges("nics"))
    scales: Scales = field(default_factory=Scales)
    odd_since: dict[str, int] = field(default_factory=dict)
    """For each node whose counters stand out, the step at which they began to."""

    def readings(self, window: Window, steps: Ints, layout: Layout) -> list[list[tuple[Gauges, Readings]]]:
        """The window's samples, to be taken step by step."""
        by_step: list[list[tuple[Gauges, Readings]]] = [[] for _ in steps]
        for gauges, rows in ((self.gpus, window.gpus), (self.nics, window.nics)):
            if rows.height:
                readings = gauges.readings(rows, layout)
                for taken, part in zip(by_step, step_slices(readings.step, steps), strict=True):
                    if part.stop > part.start:
                        taken.append((gauges, readings[part]))
        return by_step

    def take(self, readings: list[tuple[Gauges, Readings]], step: int) -> None:
        for gauges, rows in readings:
            gauges.take(rows, step)

    def learn_scales(self, context: Context) -> None:
        fresh = self.gpus.sampled_at > context.step - REFRESH_STEPS
        if fresh.any() and context.model.adapts:
            self.scales.learn(self.gpus.deviations[:, fresh[: self.gpus.deviations.shape[1]]])

    def gpu_error(self, name: str, since_step: int) -> str:
        return self._gpu_errors(self.gpus.index[name], since_step) if name in self.gpus.index else ""

    def _gpu_errors(self, device: int, since_step: int) -> str:
        rose, code = self.gpus.rose_at[:, device] >= since_step, self.gpus.latest[g.XID, device]
        if rose[g.XID] and code not in (0, *g.APPLICATION_XIDS):
            return f"Xid {code:.0f}"
        return "ECC errors rising" if rose[g.ECC] else ""

    def gpu_faults(self, since_step: int) -> dict[str, str]:
        """The GPUs with a new Xid or ECC error, and what it was."""
        if not self.gpus.index:
            return {}
        devices = np.flatnonzero((self.gpus.rose_at[g.ECC :] >= since_step).any(axis=0))
        texts = zip(
            self.gpus.names(devices), (self._gpu_errors(d, since_step) for d in devices.tolist()), strict=True
        )
        return {name: text for name, text in sorted(texts) if text}

    def nic_faults(self, since_step: int, down_only: bool = False) -> dict[str, str]:
        """The NICs that are down or counting errors. A port that was never up is spare, not broken."""
        if not self.nics.index:
            return {}
        latest = self.nics.latest
        down = (latest[g.LINK_UP] == 0) & ((self.nics.smooth[g.LINK_UP] > 0) | ~(latest[g.TX_BYTES] == 0))
        erring = (self.nics.rose_at[g.ERRORS] >= since_step) & (not down_only)
        if erring.sum() > max(2, np.isfinite(self.nics.sampled_at).sum() / 10):
            # A few errors everywhere are the fabric's way; only a count far above the rest points anywhere.
            erring &= latest[g.ERRORS] > 10 * (1 + np.nanmedian(latest[g.ERRORS]))
        devices = np.flatnonzero(down | erring)
        texts = ("link down" if down[device] else "errors rising" for device in devices)
        return dict(sorted(zip(self.nics.names(devices), texts, strict=True)))

    def warn(self, context: Context, blamed: set[str], at_end: bool = False) -> None:
        """`blamed` are the nodes that timing already accuses: their counters explain that finding instead."""
        odd = self._odd_devices(context)
        for node in sorted(self.odd_since.keys() - odd.keys()):
            key = f"hardware/{node}/{self.odd_since.pop(node)}"
            context.ledger.resolve(key, context.step, context.now_ns)
        for node, (cause, texts) in sorted(odd.items()):
            since = self.odd_since.setdefault(node, context.step)
            key = f"hardware/{node}/{since}"
            event = cause in ("gpu", "nic")
            if node in blamed:
                context.ledger.withdraw(key, context.now_ns)
                del self.odd_since[node]
            elif key not in context.ledger.open and (
                context.step - since >= _WARNING_AFTER_STEPS or (at_end and event)
            ):
                facts = [f"{device}: {text}" for device, text in texts.items()]
                finding = Finding(
                    kind="hardware_warning",
                    cause=cause,
                    suspects=[node],
                    action="watch",
                    summary=f"{some(facts, 2)}. No slowdown shows on {node}.",
                    evidence=Evidence(
                        facts=facts, advice="Counters alone condemn no node. Check it when idle."
                    ),
                )
                stepped = context.recent.length > 0
                context.post(key, finding, since if stepped else None, context.recent.start_of(since))
        self._report_frozen(context)

    def _odd_devices(self, context: Context) -> dict[str, tuple[Cause, dict[str, str]]]:
        odd: dict[str, tuple[Cause, dict[str, str]]] = {}

        def note(gauges: Gauges, cause: Cause, texts: dict[str, str]) -> None:
            for device, text in texts.items():
                odd.setdefault(gauges.nodes[gauges.index[device]], (cause, {}))[1].setdefault(device, text)

        note(self.gpus, "gpu", self.gpu_faults(context.step - _NEWS_STEPS))
        note(self.nics, "nic", self.nic_faults(context.step - _NEWS_STEPS))
        if self.gpus.index and context.recent.length:
            smooth, typical = self.gpus.live(self.gpus.smooth), self.gpus.typical()
            heat = smooth[g.TEMPERATURE]
            hot = (heat >= max(typical[g.TEMPERATURE] + _HOT_C, _THROTTLES_FROM_C)) | self._bits(
                g.THERMAL_BITS
            )
            note(self.gpus, "thermal", self._texts(hot, heat, f"C against {typical[g.TEMPERATURE]:.0f}"))
            braked = self._bits(g.POWER_BRAKE_BIT)
            note(self.gpus, "power", self._texts(braked, smooth[g.POWER], "W, power brake on"))
        return odd

    def _bits(self, mask: int) -> Mask:
        bits: Ints = np.nan_to_num(self.gpus.live(self.gpus.latest)[g.THROTTLE]).astype(np.int64)
        return np.bitwise_and(bits, mask).astype(bool)

    def _texts(self, chosen: Mask, values: Floats, unit: str) -> dict[str, str]:
        devices = np.flatnonzero(chosen)
        texts = (f"{value:.0f} {unit}" if value > 0 else "throttled" for value in values[devices])
        return dict(sorted(zip(self.gpus.names(devices), texts, strict=True)))

    def _report_frozen(self, context: Context) -> None:
        frozen = self.gpus.frozen()
        key = next((key for key in context.ledger.open if key.startswith("frozen/")), None)
        if key and not frozen.size:
            context.ledger.resolve(key, context.step, context.now_ns)
        elif frozen.size and not key:
            nodes = sorted({self.gpus.nodes[device] for device in frozen})
            finding = Finding(
                kind="data_gap",
                suspects=nodes[:LISTED],
                summary=f"The gauges of {counted(frozen.size, 'GPU')} on {some(nodes)} are frozen,"
                " and are not used.",
                evidence=Evidence(advice="Restart the GPU exporter there."),
            )
            context.post(f"frozen/{context.step}", finding, context.step, context.now_ns)
