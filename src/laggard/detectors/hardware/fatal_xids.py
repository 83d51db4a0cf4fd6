"""Reports a fatal Xid at once, whether or not a job runs on its GPU."""

from dataclasses import dataclass, field, replace

import polars as pl

from laggard.detectors.context import Context
from laggard.detectors.contract import ClosedSteps, JobDetector, OpenStep
from laggard.detectors.hardware.events import DeviceEvent, worst_by_device
from laggard.detectors.hardware.monitor import HardwareMonitor
from laggard.schema import xids
from laggard.schema.attribution import Observations, attribute, with_attribution
from laggard.schema.findings import Evidence, Finding, timestamp
from laggard.schema.kinds import KINDS

# Logs date a job by its end, and a hung job times out up to half an hour after its GPU failed.
_BEFORE_THE_JOB_NS = 3600 * 10**9


@dataclass
class FatalXidDetector(JobDetector):
    first_ns: int | None = None
    """The job's earliest event, heartbeat or step."""
    withdrawn: dict[str, int] = field(default_factory=dict)
    """The last revision of each finding that gave way to a hang or a crash, which may be withdrawn too."""

    def read(self, context: Context, closed: ClosedSteps) -> None:
        window = closed.window
        for times_ns in (window.events["time_ns"], window.progress["time_ns"], window.steps["end_ns"]):
            if times_ns.count():
                earliest_ns = int(times_ns.drop_nulls().to_numpy().min())
                self.first_ns = min(earliest_ns, self.first_ns or earliest_ns)

    def check(self, context: Context, open_step: OpenStep) -> None:
        hardware = context.detector(HardwareMonitor)
        codes = open_step.gpus["xid"].drop_nulls().unique()
        if fatal := [code for code in codes if xids.severity(code) == "fatal"]:
            nodes = open_step.gpus.filter(pl.col("xid").is_in(fatal))["node"].unique().to_list()
            gpus = open_step.gpus.filter(pl.col("node").is_in(nodes))
            hardware = hardware.including(context, replace(open_step, gpus=gpus, nics=open_step.nics.clear()))
        self._report(context, hardware)

    def finish(self, context: Context) -> None:
        self._report(context, context.detector(HardwareMonitor))

    def _report(self, context: Context, hardware: HardwareMonitor) -> None:
        findings = context.findings
        fatal = (event for event in hardware.gpus.events if xids.severity(event.xid) == "fatal")
        for event in worst_by_device(filter(self._is_current, fatal)).values():
            key = f"xid/{event.device}/{event.xid}/{event.time_ns}"
            standing = [other for other in findings.open if other.startswith(f"xid/{event.device}/")]
            if any(_proves_a_fault(finding, event.node) for finding in findings.open.values()):
                for other in standing:
                    self.withdrawn[other] = findings.open[other].revision + 1
                    findings.withdraw(other, context.now_ns)
            elif key not in standing:
                now_ns = event.time_ns or int(hardware.gpus.time_ns[hardware.gpus.index[event.device]])
                findings.post(key, _finding(event), now_ns, self.withdrawn.get(key, 0) + 1)
                for other in standing:
                    findings.resolve(other, None, now_ns)

    def _is_current(self, event: DeviceEvent) -> bool:
        if event.time_ns is None:
            # A code that was set before the first sample is old, if a job ran on regardless.
            return self.first_ns is None
        return event.time_ns >= (self.first_ns or 0) - _BEFORE_THE_JOB_NS


def _proves_a_fault(finding: Finding, node: str) -> bool:
    attribution = finding.evidence.attribution
    return (
        KINDS[finding.kind].fatal and node in finding.nodes and bool(attribution and attribution.conclusive)
    )


def _finding(event: DeviceEvent) -> Finding:
    finding = Finding(
        kind="hardware_warning",
        cause="gpu",
        devices=[event.device],
        started_at=timestamp(event.time_ns),
        confidence=0.99,
        action="restart_now",
        summary=f"{event.device} reported {xids.name(event.xid)}, after which it needs a reset or a repair.",
        evidence=Evidence(advice="Reset the GPU or reboot, then run dcgmi diag."),
    )
    seen = Observations(symptom="crash", hardware_error=f"{xids.name(event.xid)} on {event.device}")
    return with_attribution(finding, attribute(seen), [event.node])
