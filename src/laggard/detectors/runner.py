"""Runs every detector over one job attempt, step by step, and gives its verdict."""

from dataclasses import dataclass, field

import numpy as np
import polars as pl

from laggard.detectors.context import REFRESH_STEPS, Context
from laggard.detectors.failures.detector import FailureDetector, OpenStep
from laggard.detectors.finding_log import FindingLog
from laggard.detectors.hardware.monitor import HardwareMonitor
from laggard.detectors.model import Model
from laggard.detectors.signals.layout import Layout
from laggard.detectors.signals.own_time import TokenCost
from laggard.detectors.signals.recent_steps import RecentSteps
from laggard.detectors.signals.step_sample import StepReducer, StepSample, steps_of
from laggard.detectors.slow_network.collectives import SlowCollectiveDetector
from laggard.detectors.slow_network.transfers import SlowTransferDetector
from laggard.detectors.slow_rank.detector import SlowRankDetector
from laggard.detectors.slow_rank.features import PEERS
from laggard.detectors.summaries import Summaries
from laggard.detectors.whole_job.data_gaps import DataGapDetector
from laggard.detectors.whole_job.imbalance import ImbalanceDetector
from laggard.detectors.whole_job.step_time import StepTimeDetector
from laggard.detectors.window import Window
from laggard.schema.config.detection import DetectionConfig
from laggard.schema.findings import Finding, JobSummary, Verdict, timestamp
from laggard.schema.results import Results

_TRAFFIC_EVERY_STEPS = 200


@dataclass
class DetectorRunner:
    ledger: FindingLog
    steps_seen: int = 0
    step: int = 0
    now_ns: int | None = None
    sampler: StepReducer = field(default_factory=StepReducer)
    token_cost: TokenCost = field(default_factory=TokenCost)
    recent: RecentSteps = field(default_factory=RecentSteps)
    hardware: HardwareMonitor = field(default_factory=HardwareMonitor)
    slow_ranks: SlowRankDetector = field(default_factory=SlowRankDetector)
    slow_transfers: SlowTransferDetector = field(default_factory=SlowTransferDetector)
    slow_groups: SlowCollectiveDetector = field(default_factory=SlowCollectiveDetector)
    workload: ImbalanceDetector = field(default_factory=ImbalanceDetector)
    pace: StepTimeDetector = field(default_factory=StepTimeDetector)
    gaps: DataGapDetector = field(default_factory=DataGapDetector)
    endings: FailureDetector = field(default_factory=FailureDetector)
    summaries: Summaries = field(default_factory=Summaries)

    def context(self, config: DetectionConfig, layout: Layout, model: Model) -> Context:
        return Context(config, layout, model, self.ledger, self.recent, self.step, self.now_ns)

    def update(self, context: Context, window: Window) -> None:
        self.endings.observe(window)
        steps = steps_of(window)
        if not steps.size:
            return
        samples, cells = self.sampler.reduce(window, steps, context.layout, self.ledger.numbered)
        moved = self.slow_transfers.reduce(window.transfers, steps) if window.transfers.height else None
        wires = self.slow_groups.reduce(cells, steps, context) if cells is not None else None
        readings = self.hardware.readings(window, steps, context.layout)
        mismatches = self.endings.finished_mismatches(window)
        with np.errstate(invalid="ignore", divide="ignore"):
            for index, sample in enumerate(samples):
                self._advance(context, sample)
                self.hardware.take(readings[index], sample.step)
                self.endings.step_ended(context, sample, self.pace.step_ns, mismatches)
                self._judge_ranks(context, sample)
                if sample.training and moved:
                    self.slow_transfers.update(context, moved[index], self.hardware)
                if sample.training and wires:
                    culprits = self.slow_ranks.culprits(context.layout.size)
                    has_transfers = self.slow_transfers.tracker.history.length > 0
                    self.slow_groups.update(context, wires[index], self.hardware, culprits, has_transfers)
                self._judge_job(context, sample)

    def _advance(self, context: Context, sample: StepSample) -> None:
        self.steps_seen += 1
        self.step, self.now_ns = sample.step, sample.end_ns or self.now_ns
        context.step, context.now_ns = self.step, self.now_ns
        context.refresh = self.steps_seen % REFRESH_STEPS == 0

    def _judge_ranks(self, context: Context, sample: StepSample) -> None:
        own = self.token_cost.own_time(sample, context.layout)
        self.gaps.update(context, sample, own)
        if self.ledger.numbered:
            self.summaries.time_step(sample)
        if not sample.training:
            return
        self.recent.append(sample, own)
        if np.isfinite(own.fair).any():
            known = set(self.slow_ranks.episodes)
            excess = self.slow_ranks.update(context, sample, own, self.hardware)
            for place in self.slow_ranks.episodes.keys() - known:
                self.workload.discount(context, self.slow_ranks.episodes[place].first_step)
            self.workload.update(
                context, sample, own, excess, self._noise, self.slow_ranks.culprits(excess.size)
            )
            self.summaries.update(context, sample, own, excess)
        if context.refresh:
            self._store_scores(context)

    def _judge_job(self, context: Context, sample: StepSample) -> None:
        if sample.training and self.ledger.numbered:
            self.pace.update(context, sample)
        if context.refresh:
            self.workload.report(context, self.slow_ranks.heavy_ranks())
            self.hardware.learn_scales(context)
            self.hardware.warn(context, self._blamed_nodes())
        if self.steps_seen % _TRAFFIC_EVERY_STEPS == REFRESH_STEPS:
            self._store_traffic(context)

    def judge_ending(self, context: Context, unclosed: OpenStep) -> None:
        self.endings.judge(context, unclosed, self.pace.step_ns, self.hardware, self.slow_transfers)

    def finish(self, context: Context) -> None:
        """No more data will come: bring the estimates up to date."""
        with np.errstate(invalid="ignore", divide="ignore"):
            if self.slow_ranks.episodes:
                self.slow_ranks.report(context, self.hardware)
            self.slow_transfers.report(context, self.hardware)
            self.slow_groups.report(context, self.hardware)
            self.workload.report(context, self.slow_ranks.heavy_ranks(), at_end=True)
            self.pace.finish(context)
            self.hardware.warn(context, self._blamed_nodes(), at_end=True)
        self.gaps.finish(context)
        self.summaries.close_window(context)
        self._store_scores(context)
        self._store_traffic(context)

    def results(self, context: Context, ranks: int, late_rows: int) -> Results:
        summary = JobSummary(
            job=self.ledger.job,
            attempt=self.ledger.attempt,
            verdict=self._verdict(context),
            ranks=ranks,
            nodes=context.layout.node_count,
            steps=self.gaps.count if self.ledger.numbered else 0,
            step_seconds=round(self.pace.step_ns / 1e9, 4) if self.pace.total else None,
            ended=self.endings.ended,
            updated_at=timestamp(self.endings.now_ns or self.now_ns),
            late_rows=late_rows,
        )
        return Results([summary], self.ledger.take_changes(), self.summaries.take(context))

    def _verdict(self, context: Context) -> Verdict:
        if verdict := self.endings.verdict:
            return verdict
        if any(_degrades(finding) for finding in self.ledger.open.values()):
            return "degraded"
        compared = self.slow_ranks.compared_steps >= context.config.min_slow_steps
        return "healthy" if compared and not self.gaps.blind and not self.endings.stalls.keys else "unknown"

    @property
    def _noise(self) -> float:
        tracker = self.slow_ranks.trackers.get(PEERS)
        return tracker.history.noise if tracker else 0.0

    def _blamed_nodes(self) -> set[str]:
        return {node for finding in self.ledger.open.values() for node in finding.nodes}

    def _store_scores(self, context: Context) -> None:
        scores, self.slow_ranks.scores = self.slow_ranks.scores, {}
        if scores:
            self.summaries.add(
                context, "node_scores", pl.DataFrame([scores[node] for node in sorted(scores)])
            )

    def _store_traffic(self, context: Context) -> None:
        if self.slow_transfers.known.height:
            self.summaries.add(context, "traffic", self.slow_transfers.traffic(context))


def _degrades(finding: Finding) -> bool:
    """Spread that nothing explains, a bigger batch and a fabric's usual collisions are how the job runs."""
    if finding.kind == "work_imbalance":
        return finding.cause == "workload"
    if finding.kind in ("job_slow", "network_slow"):
        return finding.action != "none"
    return finding.kind in ("rank_slow", "stage_imbalance", "pauses", "collective_mismatch")
