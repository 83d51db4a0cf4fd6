"""How a job stops: it finishes, stalls, hangs or crashes. The evidence is in the step that is still open."""

import copy
from dataclasses import dataclass, field, replace

import polars as pl

from laggard.detectors.context import Context
from laggard.detectors.contract import ClosedSteps, JobDetector, OpenStep, Step, worsen
from laggard.detectors.failures.crashes import Crashes
from laggard.detectors.failures.hang_finding import Signs
from laggard.detectors.failures.heartbeats import Heartbeats
from laggard.detectors.failures.stalls import Stalls, Standstill
from laggard.detectors.hardware.monitor import HardwareMonitor
from laggard.detectors.slow_network.transfers import SlowTransferDetector
from laggard.detectors.whole_job.step_time import StepTimeDetector
from laggard.detectors.window import Window
from laggard.schema.findings import Evidence, Finding, JobSummary, timestamp

# Counters are sampled every half minute, so an Xid from just before the stop may sit in a closed step.
_XID_STEPS = 1


@dataclass
class FailureDetector(JobDetector):
    beats: Heartbeats = field(default_factory=Heartbeats)
    stalls: Stalls = field(default_factory=Stalls)
    crashes: Crashes = field(default_factory=Crashes)
    ended: bool = False
    failed: bool = False
    mismatch_seen: bool = False
    now_ns: int | None = None
    _mismatches: dict[int, str] = field(default_factory=dict, init=False)

    def summarise(self, context: Context, job: JobSummary) -> None:
        job.ended = self.ended
        job.updated_at = timestamp(self.now_ns) if self.now_ns else job.updated_at
        if self.stalls.hung or self.failed or self.stalls.keys:
            worsen(job, "hung" if self.stalls.hung else "failed" if self.failed else "unknown")

    def read(self, context: Context, closed: ClosedSteps) -> None:
        window = closed.window
        self._mismatches = self._finished_mismatches(window)
        if window.progress.height:
            self.beats.add(window.progress)
        if window.events.height:
            self.crashes.add(window.events)
        self.beats.note_phases(window.steps)

    def _finished_mismatches(self, window: Window) -> dict[int, str]:
        """By step, a call that finished under different names. A backend that allows it corrupts data."""
        rows = window.collectives
        if self.mismatch_seen or rows.is_empty() or not (rows["count"] == 1).any():
            return {}
        calls = (
            rows.lazy()
            .filter(
                pl.col("count") == 1, pl.col("peer").is_null(), ~pl.col("op").is_in(["send", "recv", "mixed"])
            )
            .group_by("group", "seq")
            .agg(pl.col("step").min(), first=pl.col("op").min(), last=pl.col("op").max())
            .filter(pl.col("first") != pl.col("last"))
            .sort("group", "seq", descending=True)
            .collect()
        )
        return {
            step: f"operation {seq} of group {g} was {a} and {b}" for g, seq, step, a, b in calls.iter_rows()
        }

    def update(self, context: Context, step: Step) -> None:
        sample, mismatches = step.sample, self._mismatches
        if self.beats.heard and context.findings.numbered:
            self.stalls.step_ended(context, sample.period, context.detector(StepTimeDetector).step_ns)
        if sample.step in mismatches and not self.mismatch_seen:
            self.mismatch_seen = True
            finding = Finding(
                kind="collective_mismatch",
                cause="software",
                summary=f"Ranks made different calls: {mismatches[sample.step]}. This is a bug in the job.",
                evidence=Evidence(advice="Make every rank issue the same collectives in the same order."),
            )
            context.post("mismatch", finding, sample.step, sample.end_ns)

    def check(self, context: Context, open_step: OpenStep) -> None:
        step_ns = context.detector(StepTimeDetector).step_ns
        crashes, last_steps = self.crashes, open_step.last_steps
        if not self.beats.heard and crashes.events.is_empty():
            return
        self.failed = not crashes.crashed.is_empty()
        self.ended = crashes.ended(last_steps.height)
        stop = None
        if self.beats.heard and (self.failed or not self.ended):
            stop = self.stalls.standstill(context, self.beats, last_steps, step_ns, crashes.gave_up())
        self.now_ns = stop.now_ns if stop else None
        if not stop and not self.failed:
            self.stalls.clear(context)
            return

        signs = self._signs(context, open_step, stop)
        hung = set(self.beats.latest()["rank"]) - stop.silent if stop else set()
        first = crashes.first_to_die(hung, last_steps, context.layout.host.tolist())
        vanished = [] if first.height or stop else crashes.vanished(set(last_steps["rank"]))
        if first.height or vanished:
            finished = last_steps.filter(
                pl.col("rank").is_in(vanished or first["rank"].drop_nulls().to_list())
            )
            step = finished["step"][0] + 1 if finished.height else None
            if vanished:
                crashes.report_vanished(context, vanished, step)
            else:
                crashes.report(context, first, signs, step)
            self.stalls.clear(context)
            return
        context.findings.withdraw("crash", context.now_ns)
        if stop:
            self.stalls.report(context, self.beats, stop, signs)

    def _signs(self, context: Context, open_step: OpenStep, stop: Standstill | None) -> Signs:
        transfers = context.detector(SlowTransferDetector)
        # The rows stay in their step, to be taken for good when it closes.
        ahead = copy.deepcopy(replace(context.detector(HardwareMonitor)))
        for gauges, rows in ((ahead.gpus, open_step.gpus), (ahead.nics, open_step.nics)):
            if rows.height:
                gauges.take(gauges.readings(rows, context.layout), context.step + 1)
        moving = open_step.transfers
        if stop and stop.step is not None:
            moving = moving.filter((pl.col("step") >= stop.step).fill_null(True))
        return Signs(
            gpu_faults=ahead.gpu_faults(context.step + 1 - _XID_STEPS),
            dead_nics=ahead.nic_faults(context.step, down_only=True),
            transfers=moving.unique(),
            connections=transfers.known.with_columns(
                bytes=pl.Series(transfers.bytes, nan_to_null=True)
            ).drop_nulls(),
            silent=stop.silent if stop else set(),
            exited=self.crashes.ranks_that("finished"),
        )
