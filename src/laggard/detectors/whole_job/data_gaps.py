"""Notices telemetry that is missing or unusable, so that blind never passes for healthy."""

from dataclasses import dataclass, field

import numpy as np

from laggard.detectors import wording
from laggard.detectors.context import Context
from laggard.detectors.contract import ClosedSteps, JobDetector, Step, worsen
from laggard.detectors.signals.step_sample import StepSample
from laggard.detectors.stats.arrays import Ints, Mask, grown, no_ints
from laggard.schema.findings import Evidence, Finding, JobSummary
from laggard.schema.wording import listed

# A few rows in a row are easily lost.
_MISSED_STEPS = 5
# A rank that is killed takes its last unwritten second with it.
_MISSED_NS = 3e9
_UNRECORDED = "unrecorded"


@dataclass
class DataGapDetector(JobDetector):
    count: int = 0
    last_seen: Ints = field(default_factory=no_ints)
    """For each rank, the count of steps when it last reported; 0 if it never has."""
    usual_gap: Ints = field(default_factory=no_ints)
    steps: list[int] = field(default_factory=list)
    silent: list[int] = field(default_factory=list)
    silent_key: str | None = None
    blank_steps: int = 0
    blank_since: int = 0
    world_size: int = 0
    """As stated by ranks that announce themselves, as the recorder's do. Other sources may list only some."""
    announced: Mask = field(default_factory=lambda: np.zeros(0, bool))

    def summarise(self, context: Context, job: JobSummary) -> None:
        job.steps = self.count if context.findings.numbered else 0
        if self.blank_steps >= _MISSED_STEPS or 2 * len(self.silent) >= max((self.last_seen > 0).sum(), 1):
            worsen(job, "unknown")
        if _UNRECORDED in context.findings.open and 2 * len(self._unrecorded()) >= self.world_size:
            worsen(job, "unknown")

    def read(self, context: Context, closed: ClosedSteps) -> None:
        if closed.window.events.height:
            starts = closed.window.events.filter(event="started").drop_nulls(["rank", "world_size"])
            ranks = starts["rank"].to_numpy()
            self.world_size = max([self.world_size, *starts["world_size"].unique()])
            self.announced = grown(self.announced, int(ranks.max(initial=-1)) + 1, False)
            self.announced[ranks] = True

    def refresh(self, context: Context) -> None:
        self._report_unrecorded(context)

    def _unrecorded(self) -> list[int]:
        size = self.world_size
        heard = grown(self.announced, size, False)[:size] | (grown(self.last_seen, size, 0)[:size] > 0)
        unheard: list[int] = np.flatnonzero(~heard).tolist()
        return unheard

    def _report_unrecorded(self, context: Context) -> None:
        missing = self._unrecorded()
        if not missing:
            context.findings.withdraw(_UNRECORDED, context.now_ns)
            return
        advice = (
            "Collect the recorder's folder from every node, and start every rank under the recorder"
            " (see its recipes for launchers)."
        )
        finding = Finding(
            kind="data_gap",
            summary=f"The recording is missing {wording.rank_list(missing)}, of {self.world_size:,}."
            " A fault there cannot be named.",
            evidence=Evidence(advice=advice),
        )
        context.post(_UNRECORDED, finding, None, None)

    def update(self, context: Context, step: Step) -> None:
        sample = step.sample
        timed = sample.duration > 0 or np.isfinite(step.own.actual).any()
        if not timed and not sample.listed:
            return
        self.count += 1
        self.steps = [*self.steps[-_MISSED_STEPS + 1 :], sample.step]
        if timed and self.blank_steps:
            context.findings.resolve(f"blank/{self.blank_since}", sample.step - 1, context.now_ns)
        if not timed and not self.blank_steps:
            self.blank_since = sample.step
        self.blank_steps = 0 if timed else self.blank_steps + 1
        if self.blank_steps == _MISSED_STEPS:
            self._report_blank(context)
        if sample.reported.any():
            self._follow_ranks(context, sample)

    def finish(self, context: Context) -> None:
        if self.count:
            self._report_unrecorded(context)
        if self.blank_steps == self.count > 0:
            self._report_blank(context)

    def _report_blank(self, context: Context) -> None:
        finding = Finding(
            kind="data_gap",
            summary="Steps are reported, but with no usable timing, so nothing can be judged.",
            evidence=Evidence(
                advice="Give each row of `steps` a `duration_ns`, or a `start_ns` and an `end_ns`."
            ),
        )
        context.post(f"blank/{self.blank_since}", finding, self.blank_since, None)

    def _follow_ranks(self, context: Context, sample: StepSample) -> None:
        reported = sample.reported > 0
        self.last_seen, self.usual_gap = (
            grown(self.last_seen, reported.size, 0),
            grown(self.usual_gap, reported.size, 1),
        )
        again = reported & (self.last_seen > 0)
        self.usual_gap[again] = np.minimum(self.count - self.last_seen[again], 4 * self.usual_gap[again] + 16)
        self.last_seen[reported] = self.count
        missed = self.count - self.last_seen
        patience = np.maximum(np.fmax(_MISSED_STEPS, _MISSED_NS / sample.duration), 3 * self.usual_gap)
        silent = np.flatnonzero((self.last_seen > 0) & (missed >= patience)).tolist()
        if silent == self.silent:
            return
        self.silent = silent
        if not silent:
            context.findings.resolve(self.silent_key or "", sample.step - 1, context.now_ns)
            self.silent_key = None
            return
        self.silent_key = self.silent_key or f"silent/{sample.step}"
        before = context.findings.open.get(self.silent_key)
        first_step = self.steps[0] if before is None or before.first_step is None else before.first_step
        places = context.layout.places(silent)
        where = f" on {listed(places, 4)}" if context.layout.nodes_of(silent) else ""
        finding = Finding(
            kind="data_gap",
            suspects=places[: wording.LISTED],
            summary=f"No telemetry from {wording.rank_list(silent)}{where}, while the job keeps stepping.",
            evidence=Evidence(advice="Check the agent and the recorder's folder there."),
        )
        context.post(self.silent_key, finding, first_step, context.recent.start_of(first_step))
