"""What GPU and NIC counters say: errors and dead links."""

import copy
from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from laggard.detectors.context import Context
from laggard.detectors.contract import ClosedSteps, JobDetector, OpenStep, Step
from laggard.detectors.hardware import gauges as g
from laggard.detectors.hardware.events import worst_by_device
from laggard.detectors.hardware.gauges import Gauges, Readings
from laggard.detectors.signals.layout import Layout
from laggard.detectors.stats.arrays import Ints, step_slices
from laggard.detectors.window import Window
from laggard.schema.xids import severity

# Logs of counters can reach back for weeks. What is this much older than the first step is not the job's.
_BEFORE_THE_JOB_NS = 600 * 10**9
# A link that has gone down this often within this time is flapping.
_FLAPS, _FLAPPING_NS = 2, 600 * 10**9
# A host runs ahead of its GPU, so it may finish steps after its link has gone down.
_STEPS_AFTER_A_DROP = 2


@dataclass
class HardwareMonitor(JobDetector):
    gpus: Gauges = field(default_factory=lambda: Gauges("gpus"))
    nics: Gauges = field(default_factory=lambda: Gauges("nics"))
    _readings: list[list[tuple[Gauges, Readings]]] = field(default_factory=list, init=False)

    def read(self, context: Context, closed: ClosedSteps) -> None:
        window = closed.window if context.steps_seen else _without_history(closed.window, context.layout)
        self._readings = self.readings(window, closed.steps, context.layout)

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

    def including(self, context: Context, open_step: OpenStep) -> "HardwareMonitor":
        """A copy with the open step's samples, which stay in their step to be taken when it closes."""
        ahead = copy.deepcopy(replace(self))
        for gauges, rows in ((ahead.gpus, open_step.gpus), (ahead.nics, open_step.nics)):
            if rows.height:
                gauges.take(gauges.readings(rows, context.layout), context.step + 1)
        return ahead

    def last_sample(self, node: str) -> tuple[int, int] | None:
        """The time of the node's latest sample, and the time between its samples, which is 0 for a log."""
        samples = [
            (int(gauges.time_ns[device]), int(gauges.interval_ns[device]) if gauges.is_sampled(device) else 0)
            for gauges in (self.gpus, self.nics)
            for device, owner in enumerate(gauges.nodes)
            if owner == node and gauges.time_ns[device] >= 0
        ]
        return max(samples, default=None)

    def gpu_error(self, name: str, since_step: int) -> str:
        """A fatal Xid or rising ECC errors, or nothing."""
        return self.gpu_faults(since_step).get(name, "")

    def gpu_faults(self, since_step: int) -> dict[str, str]:
        """The GPUs with a new fatal Xid or ECC error, and what it was."""
        faults = dict.fromkeys(self.ecc_rising(since_step), "ECC errors rising")
        recent = worst_by_device(event for event in self.gpus.events if event.step >= since_step)
        faults |= {name: f"Xid {one.xid}" for name, one in recent.items() if severity(one.xid) == "fatal"}
        return dict(sorted(faults.items()))

    def ecc_rising(self, since_step: int) -> list[str]:
        if not self.gpus.index:
            return []
        return self.gpus.names(np.flatnonzero(self.gpus.rose_at[g.ECC] >= since_step))

    def nic_faults(self, since_step: int) -> dict[str, str]:
        """The NICs that are down, flapping or counting errors. A port that was never up is only spare."""
        if not self.nics.index:
            return {}
        latest = self.nics.latest
        down = (latest[g.LINK_UP] == 0) & ((self.nics.smooth[g.LINK_UP] > 0) | ~(latest[g.TX_BYTES] == 0))
        erring = self.nics.rose_at[g.ERRORS] >= since_step
        if erring.sum() > max(2, np.isfinite(self.nics.sampled_at).sum() / 10):
            # A few errors everywhere are the fabric's way; only a count far above the rest points anywhere.
            erring &= latest[g.ERRORS] > 10 * (1 + np.nanmedian(latest[g.ERRORS]))
        faults = dict.fromkeys(self.nics.names(np.flatnonzero(erring)), "errors rising")
        faults |= dict.fromkeys(self._flapping(), "link flapping")
        faults |= dict.fromkeys(self.nics.names(np.flatnonzero(down)), "link down")
        return dict(sorted(faults.items()))

    def failed_links(self, last_step: int, undated: bool) -> dict[str, str]:
        """The links that can explain why a job stopped. One that it trained without cannot.

        `undated` counts a link that was down in its first sample.
        """
        drops = {event.device: event for event in self.nics.events}
        harmless = {
            name
            for name, drop in drops.items()
            if drop.step < last_step - _STEPS_AFTER_A_DROP or not (drop.time_ns or undated)
        }
        faults = self.nic_faults(last_step)
        down = [name for name, fault in faults.items() if fault == "link down" and name not in harmless]
        return dict.fromkeys(self._flapping(), "link flapping") | dict.fromkeys(down, "link down")

    def _flapping(self) -> list[str]:
        nics = self.nics
        drops = Counter(
            event.device
            for event in nics.events
            if event.time_ns and nics.time_ns[nics.index[event.device]] - event.time_ns <= _FLAPPING_NS
        )
        return [name for name, count in drops.items() if count >= _FLAPS]


def _without_history(window: Window, layout: Layout) -> Window:
    """For the job's first window. Each node's samples are compared with its own ranks' clock."""
    steps = window.steps.drop_nulls(["rank", "end_ns"])
    if steps.is_empty() or not (window.gpus.height or window.nics.height):
        return window
    began = (
        steps.with_columns(node=layout.ranks["node"].gather(steps["rank"]))
        .group_by("node")
        .agg(began_ns=(pl.col("end_ns") - pl.col("duration_ns").fill_null(0)).min())
    )
    is_old = (pl.col("time_ns") < pl.col("began_ns") - _BEFORE_THE_JOB_NS).fill_null(False)
    gpus, nics = (
        rows.join(began, on="node", how="left").filter(~is_old).drop("began_ns")
        for rows in (window.gpus, window.nics)
    )
    return replace(window, gpus=gpus, nics=nics)
