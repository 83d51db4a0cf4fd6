"""What GPU and NIC counters say: errors, dead links, and how far healthy GPUs scatter."""

from dataclasses import dataclass, field

import numpy as np

from laggard.detectors.context import REFRESH_STEPS, Context
from laggard.detectors.contract import ClosedSteps, JobDetector, Step
from laggard.detectors.hardware import gauges as g
from laggard.detectors.hardware.gauges import Gauges, Readings
from laggard.detectors.hardware.symptoms import Scales
from laggard.detectors.signals.layout import Layout
from laggard.detectors.stats.arrays import Ints, step_slices
from laggard.detectors.window import Window


@dataclass
class HardwareMonitor(JobDetector):
    gpus: Gauges = field(default_factory=lambda: Gauges("gpus"))
    nics: Gauges = field(default_factory=lambda: Gauges("nics"))
    scales: Scales = field(default_factory=Scales)
    _readings: list[list[tuple[Gauges, Readings]]] = field(default_factory=list, init=False)

    def read(self, context: Context, closed: ClosedSteps) -> None:
        self._readings = self.readings(closed.window, closed.steps, context.layout)

    def update(self, context: Context, step: Step) -> None:
        self.take(self._readings[step.index], context.step)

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

    def refresh(self, context: Context) -> None:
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
