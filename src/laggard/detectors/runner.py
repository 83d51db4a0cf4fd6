"""Runs every detector over one job attempt, step by step, and gives its verdict."""

from dataclasses import dataclass, field

import numpy as np

from laggard.detectors.context import REFRESH_STEPS, Context
from laggard.detectors.contract import ClosedSteps, JobDetector, OpenStep, Step
from laggard.detectors.failures.detector import FailureDetector
from laggard.detectors.finding_log import FindingLog
from laggard.detectors.hardware.fatal_xids import FatalXidDetector
from laggard.detectors.hardware.monitor import HardwareMonitor
from laggard.detectors.hardware.warnings import HardwareWarningDetector
from laggard.detectors.model import Model
from laggard.detectors.signals.connection_sums import connection_sums
from laggard.detectors.signals.layout import Layout
from laggard.detectors.signals.own_time import TokenCost
from laggard.detectors.signals.recent_steps import RecentSteps
from laggard.detectors.signals.step_sample import StepReducer, steps_of
from laggard.detectors.slow_network.collectives import SlowCollectiveDetector
from laggard.detectors.slow_network.inferred_traffic import InferredTraffic
from laggard.detectors.slow_network.sends import SendTimes
from laggard.detectors.slow_network.slow_sends import SlowSendDetector
from laggard.detectors.slow_network.transfers import SlowTransferDetector
from laggard.detectors.slow_rank.detector import SlowRankDetector
from laggard.detectors.stacks.monitor import StackMonitor
from laggard.detectors.summaries import Summaries
from laggard.detectors.users.detector import UserDetectors
from laggard.detectors.whatif.prices import WhatIf
from laggard.detectors.whatif.waits import CollectiveTimes
from laggard.detectors.whole_job.data_gaps import DataGapDetector
from laggard.detectors.whole_job.imbalance import ImbalanceDetector
from laggard.detectors.whole_job.input_bound import InputBoundDetector
from laggard.detectors.whole_job.run_profile import RunProfile
from laggard.detectors.whole_job.step_parts import StepPartsDetector
from laggard.detectors.whole_job.step_time import StepTimeDetector
from laggard.detectors.whole_job.wall_time import WallTimeDetector
from laggard.detectors.window import Window
from laggard.schema.config.detection import DetectionConfig
from laggard.schema.findings import JobSummary, timestamp
from laggard.schema.goodput import with_goodput
from laggard.schema.kinds import KINDS
from laggard.schema.results import Results

DETECTORS: dict[str, type[JobDetector]] = {
    "Hardware": HardwareMonitor,
    "Stacks": StackMonitor,
    "Endings": FailureDetector,
    "Gaps": DataGapDetector,
    "SlowRanks": SlowRankDetector,
    "Workload": ImbalanceDetector,
    "Summaries": Summaries,
    "SlowTransfers": SlowTransferDetector,
    "InferredTraffic": InferredTraffic,
    "SendTimes": SendTimes,
    "SlowGroups": SlowCollectiveDetector,
    "SlowSends": SlowSendDetector,
    "StepParts": StepPartsDetector,
    "InputBound": InputBoundDetector,
    "Pace": StepTimeDetector,
    "FatalXids": FatalXidDetector,
    "HardwareWarnings": HardwareWarningDetector,
    "Users": UserDetectors,
    "RunProfile": RunProfile,
    "WallTime": WallTimeDetector,
}
"""In the order in which they see each step. A key is the tag in saved state, and never changes."""


@dataclass
class DetectorRunner:
    findings: FindingLog
    steps_seen: int = 0
    step: int = 0
    now_ns: int | None = None
    reducer: StepReducer = field(default_factory=StepReducer)
    token_cost: TokenCost = field(default_factory=TokenCost)
    recent: RecentSteps = field(default_factory=RecentSteps)
    what_if: WhatIf = field(default_factory=WhatIf)
    detectors: list[JobDetector] = field(default_factory=list)
    _results: Results = field(default_factory=Results, init=False)

    def __post_init__(self) -> None:
        # A job that was saved before some detector existed gets a fresh one.
        saved = {type(detector): detector for detector in self.detectors}
        self.detectors = [saved.get(kind) or kind() for kind in DETECTORS.values()]

    def context(self, config: DetectionConfig, layout: Layout, model: Model) -> Context:
        shared = self.findings, self.recent, self.what_if, self.detectors, self._results
        return Context(config, layout, model, *shared, self.steps_seen, self.step, self.now_ns)

    @np.errstate(invalid="ignore", divide="ignore")
    def reduce(self, window: Window, layout: Layout, numbered: bool) -> ClosedSteps:
        """The work on a window's rows. It touches only the reducer, so it may run ahead of `update`."""
        steps = steps_of(window)
        samples, cells = self.reducer.reduce(window, steps, layout, numbered) if steps.size else ([], None)
        waits = CollectiveTimes.of(cells, steps.size, layout.size)
        transfers = connection_sums(window.transfers, steps) if window.transfers.height else None
        return ClosedSteps(window, steps, samples, cells, waits, transfers)

    @np.errstate(invalid="ignore", divide="ignore")
    def update(self, context: Context, closed: ClosedSteps) -> None:
        for detector in self.detectors:
            detector.read(context, closed)
        for index, sample in enumerate(closed.samples):
            self.steps_seen = context.steps_seen = self.steps_seen + 1
            self.step, self.now_ns = context.step, context.now_ns = sample.step, sample.end_ns or self.now_ns
            own = self.token_cost.own_time(sample, context.layout)
            step = Step(index, sample, own, closed.waits.in_step(index), sample is closed.samples[-1])
            if sample.training:
                self.recent.append(sample, step.own)
                step.replayed = self.what_if.timed.append(sample, step.own, step.waits, context.layout)
            for detector in self.detectors:
                detector.update(context, step)
            if self.steps_seen % REFRESH_STEPS == 0:
                for detector in self.detectors:
                    detector.refresh(context)

    def check(self, context: Context, open_step: OpenStep) -> None:
        for detector in self.detectors:
            detector.check(context, open_step)

    @np.errstate(invalid="ignore", divide="ignore")
    def finish(self, context: Context) -> None:
        for detector in self.detectors:
            detector.finish(context)

    @np.errstate(invalid="ignore", divide="ignore")
    def summary(self, context: Context) -> JobSummary:
        degraded = any(KINDS[finding.kind].degrades(finding) for finding in self.findings.open.values())
        job = JobSummary(
            job=self.findings.job,
            attempt=self.findings.attempt,
            verdict="degraded" if degraded else "healthy",
            ranks=0,
            nodes=context.layout.node_count,
            steps=0,
            updated_at=timestamp(self.now_ns),
        )
        for detector in self.detectors:
            detector.summarise(context, job)
        return with_goodput([job])[0]

    def take_results(self) -> Results:
        results, self._results = self._results, Results()
        results.findings = self.findings.take_changes()
        return results
