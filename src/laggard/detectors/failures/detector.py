"""How a job stops: it finishes, stalls, hangs or crashes. The evidence is in the step that is still open."""

from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from laggard.detectors.context import Context
from laggard.detectors.contract import ClosedSteps, JobDetector, OpenStep, Step, worsen
from laggard.detectors.failures.crash_finding import Death, crash_finding
from laggard.detectors.failures.crashes import Crashes
from laggard.detectors.failures.heartbeats import Heartbeats, Standstill
from laggard.detectors.failures.signs import Signs
from laggard.detectors.failures.stalls import Stalls, median_time
from laggard.detectors.hardware.monitor import HardwareMonitor
from laggard.detectors.slow_network.transfers import SlowTransferDetector
from laggard.detectors.stats.grouping import factorize
from laggard.detectors.whole_job.step_time import StepTimeDetector
from laggard.detectors.window import Window
from laggard.schema.exit_reasons import ECHOES, end_reason
from laggard.schema.findings import EndReason, Evidence, Finding, JobSummary, timestamp
from laggard.schema.tables import is_constant


@dataclass
class FailureDetector(JobDetector):
    beats: Heartbeats = field(default_factory=Heartbeats)
    stalls: Stalls = field(default_factory=Stalls)
    crashes: Crashes = field(default_factory=Crashes)
    ended: bool = False
    failed: bool = False
    mismatch_seen: bool = False
    now_ns: int | None = None
    end_reason: EndReason | None = None
    crash_revision: int = 0
    """A crash can be withdrawn and found again, and its revision must still rise."""
    _input_ended: bool = field(default=False, init=False)
    _last_check: tuple[Signs, pl.DataFrame] | None = field(default=None, init=False)
    """The signs and each rank's last step, if the latest check found no first death."""
    _mismatches: dict[int, str] = field(default_factory=dict, init=False)

    def summarise(self, context: Context, job: JobSummary) -> None:
        job.ended, job.end_reason = self.ended, self.end_reason
        job.updated_at = timestamp(self.now_ns) if self.now_ns else job.updated_at
        if self.stalls.hung or self.failed or self.stalls.keys:
            worsen(job, "hung" if self.stalls.hung else "failed" if self.failed else "unknown")
        elif self._input_ended and not self.ended and self.crashes.events.height:
            # A job that reports its start also reports its end, unless it was killed or still runs.
            worsen(job, "unknown")

    def finish(self, context: Context) -> None:
        self._input_ended = True
        # An echo is reported only when no row can still come that shows its cause.
        if self._last_check and not self.stalls.keys and (echo := self._first_echo()):
            self._report_crash(echo, *self._last_check)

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
        if self.mismatch_seen or rows.is_empty():
            return {}
        rows = rows.select("group", "seq", "step", "op").filter((rows["count"] == 1) & rows["peer"].is_null())
        if rows.is_empty() or is_constant(rows["op"]):
            return {}
        call, one = factorize(rows.select("group", "seq").hash_rows().to_numpy())
        op, disputed = rows["op"].hash().to_numpy(), np.zeros(one.size, bool)
        disputed[call[op != op[one][call]]] = True
        if not disputed.any():
            return {}
        calls = (
            rows.filter(disputed[call])
            .lazy()
            .filter(~pl.col("op").is_in(["send", "recv", "mixed"]))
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
        crashes, last_steps = self.crashes, open_step.last_steps
        if not self.beats.heard and crashes.events.is_empty():
            return
        self.failed, self.ended = crashes.has_errors, crashes.ended(last_steps.height)
        self.end_reason = crashes.end_reason() if self.ended else None
        ranks = self.beats.by_rank(last_steps)
        stop = self._standstill(context, ranks, last_steps)
        self.now_ns, self._last_check = stop.now_ns if stop else None, None
        if stop or crashes.waiting.height or crashes.ends["reason"].count():
            signs = self._signs(context, open_step, stop, _last_seen(ranks, last_steps, crashes.ends))
            if death := self._first_death(signs, last_steps):
                self._report_crash(death, signs, last_steps)
                self.stalls.clear(context)
                return
            self._last_check = signs, last_steps
        self._withdraw_crash(context)
        if crashes.waiting.height:
            self.stalls.report_stated(crashes.waiting, signs)
        elif stop:
            self.stalls.report(self.beats, stop, signs, crashes.ranks_that("finished"), self.ended)
        else:
            self.stalls.clear(context)

    def _standstill(
        self, context: Context, ranks: pl.DataFrame, last_steps: pl.DataFrame
    ) -> Standstill | None:
        if not self.beats.heard or self.end_reason == "finished":
            return None
        step_ns = context.detector(StepTimeDetector).step_ns
        gave_up = self.crashes.ranks_with("collective_timeout")
        stop = self.stalls.standstill(context, self.beats, ranks, last_steps, step_ns, gave_up)
        if stop and stop.now_ns and self.ended and not (self.failed or stop.timed_out):
            # Ranks linger after they are told to stop. Only a standstill from before that is a stall.
            stood_ns = median_time(self.crashes.interrupted["time_ns"]) - (stop.now_ns - stop.length_ns)
            return stop if stood_ns >= self.stalls.threshold_ns(context, step_ns) else None
        return stop

    def _first_death(self, signs: Signs, last_steps: pl.DataFrame) -> Death | None:
        crashes, stop, layout = self.crashes, signs.stop, signs.layout
        if (failures := crashes.with_reason("node_failure")).height:
            return Death.of(failures.sort(pl.col("node").is_null(), "time_ns"))
        hung = set(self.beats.latest()["rank"]) - stop.silent if stop else set()
        if (first := crashes.first_to_die(hung, last_steps, layout)).height:
            death = Death.of(first)
            # Ranks that waited for broken hardware raise all kinds of errors as the job is torn down.
            waited = stop and hung.issuperset(death.ranks) and not _ended_early(first, signs.last_seen, stop)
            is_echo = stop and stop.length_ns and waited and signs.shows_a_fault
            if not is_echo or death.reason == "gpu_hardware" or signs.fault_of(death.ranks):
                return death

        if crashes.waiting.height:
            return None
        time_ns = stop.now_ns if stop else median_time(crashes.ends["time_ns"])
        terminated = crashes.with_reason("terminated").drop_nulls("rank")
        # Signals to a job that had long stood still only ended what was already wrong.
        signalled_early = stop is None or _ended_early(terminated, signs.last_seen, stop)
        # Peers that lose a rank in a stall, before it counts as a hang, saw it die.
        cut_off = terminated.is_empty() and stop is not None and _is_brief(stop, signs.context)
        others_wait = stop is not None and not cut_off
        vanished = (
            crashes.vanished(signs.last_seen, layout, others_wait) if signalled_early or cut_off else []
        )
        if vanished:
            echo = "its siblings got SIGTERM" if terminated.height else "the others lost their connections"
            return Death(vanished, "killed", time_ns, echo, inferred=True)
        if stop is None:
            return None
        if signalled_early and len(layout.by_place(terminated["rank"])) == 1 and not self.ended:
            return Death.of(terminated)
        return _silent_death(signs, stop)

    def _first_echo(self) -> Death | None:
        """Where nothing else explains a failure, this still says why the job is over."""
        echoes = self.crashes.with_reason(*ECHOES)
        return replace(Death.of(echoes), ranks=[]) if echoes.height and self.failed and self.ended else None

    def _report_crash(self, death: Death, signs: Signs, last_steps: pl.DataFrame) -> None:
        crashes = self.crashes
        self.failed, self.ended = True, crashes.ended(last_steps.height, len(death.ranks) * death.inferred)
        self.end_reason = "error" if death.reason == "terminated" else end_reason(death.reason)
        finding = crash_finding(death, crashes, signs)
        finished = last_steps.filter(pl.col("rank").is_in(death.ranks))
        finding.first_step = finding.detected_step = finished["step"][0] + 1 if finished.height else None
        revision = self.crash_revision + max(crashes.ends.height, 1)
        signs.context.findings.post("crash", finding, death.time_ns, revision)

    def _withdraw_crash(self, context: Context) -> None:
        if before := context.findings.open.get("crash"):
            context.findings.withdraw("crash", context.now_ns)
            self.crash_revision = before.revision + 1

    def _signs(
        self, context: Context, open_step: OpenStep, stop: Standstill | None, last_seen: pl.DataFrame
    ) -> Signs:
        transfers = context.detector(SlowTransferDetector)
        moving = open_step.transfers
        if stop and stop.step is not None:
            moving = moving.filter((pl.col("step") >= stop.step).fill_null(True))
        return Signs(
            context,
            context.detector(HardwareMonitor).including(context, open_step),
            stop,
            last_seen,
            ended=self.crashes.ended_ranks,
            transfers=moving.unique(),
            connections=transfers.known.with_columns(
                bytes=pl.Series(transfers.bytes, nan_to_null=True)
            ).drop_nulls(),
        )


def _silent_death(signs: Signs, stop: Standstill) -> Death | None:
    """Silent ranks may only be paused, unless their node says more."""
    layout = signs.layout
    if aborted := [rank for rank in sorted(stop.lost) if signs.has_application_xid(rank)]:
        return Death(aborted, "software", stop.now_ns, "its GPU logged a program's error", inferred=True)
    for node in [] if stop.phases else layout.nodes_of(stop.lost):
        ranks = layout.ranks_on[node]
        if len(ranks) > 1 and signs.all_ranks_lost(node) and signs.agent_reports(node):
            return Death(ranks, "killed", stop.now_ns, "the node's agent still reports", inferred=True)
    return None


def _is_brief(stop: Standstill, context: Context) -> bool:
    config = context.config
    grace_s = config.hang_grace_train_s if stop.training else config.hang_grace_s
    return not stop.timed_out and stop.length_ns < grace_s * 1e9


def _last_seen(beating: pl.DataFrame, last_steps: pl.DataFrame, ends: pl.DataFrame) -> pl.DataFrame:
    """By rank, `moved_ns` and `heard_ns`. A rank that left only an event counts as moving until then."""
    times = pl.concat(
        [
            beating.select("rank", "moved_ns", heard_ns="time_ns"),
            last_steps.select("rank", moved_ns="end_ns", heard_ns="end_ns"),
            ends.select("rank", moved_ns=pl.lit(None, pl.Int64), heard_ns="time_ns"),
        ]
    )
    latest = times.group_by("rank").max().with_columns(pl.col("heard_ns").fill_null(0))
    return latest.with_columns(pl.col("moved_ns").fill_null(pl.col("heard_ns")))


def _ended_early(events: pl.DataFrame, last_seen: pl.DataFrame, stop: Standstill) -> bool:
    """Whether one of these ranks ended as the job stopped, and not after standing still with it."""
    stood_ns = events.join(last_seen, on="rank").select((pl.col("time_ns") - pl.col("moved_ns")).min()).item()
    return stood_ns is not None and stood_ns < stop.length_ns / 2
