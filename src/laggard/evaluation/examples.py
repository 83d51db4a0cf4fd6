"""Labelled examples for the classifier: every candidate that the statistics propose in a case."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import polars as pl

from laggard.detectors.context import Context
from laggard.detectors.contract import JobDetector, Step
from laggard.detectors.finding_log import FindingLog
from laggard.detectors.hardware.monitor import HardwareMonitor
from laggard.detectors.model import UNTRAINED
from laggard.detectors.runner import DetectorRunner
from laggard.detectors.slow_rank.features import Features
from laggard.detectors.slow_rank.proposer import Proposer
from laggard.evaluation.cases import Case
from laggard.evaluation.parallel import over_cases
from laggard.evaluation.runs import faults_by_node, windows_of
from laggard.pipeline.step_buffer import StepBuffer
from laggard.schema.config import Config
from laggard.schema.progress import OnProgress
from laggard.schema.truth import Truth

ABOUT = ("run", "node", "rank", "step", "label", "cause")
"""The columns of an example that are no features."""

# A healthy rank that is this plainly slow has more to do, for long or in a burst. Less is noise.
_PLAIN_EXCESS, _PLAIN_Z = 0.045, 6.0


@dataclass
class Examples:
    candidates: pl.DataFrame
    """`ABOUT`, and a column for each feature. The label is null where the truth does not say."""
    healthy_nodes: int


@dataclass(frozen=True)
class _Sighting:
    rank: int
    step: int
    excess: float
    z: float
    span: float


@dataclass
class _CandidateLog(JobDetector):
    """Blames nobody, so that a fault gives examples for as long as it lasts."""

    proposer: Proposer = field(default_factory=Proposer)
    found: list[Features] = field(default_factory=list)

    def update(self, context: Context, step: Step) -> None:
        proposed = self.proposer.update(context, step, np.zeros(context.layout.size, bool))
        if proposed.candidates:
            ranks = proposed.candidates.ranks.astype(float)
            self.found.append({"rank": ranks, "step": np.full(ranks.size, context.step), **proposed.features})


def examples_from(cases: Sequence[Case], config: Config, on_progress: OnProgress) -> Examples:
    found = over_cases(partial(examples_of, config=config), cases, "Collecting examples", on_progress)
    frames = [each.candidates for each in found if each.candidates.height]
    return Examples(
        pl.concat(frames) if frames else pl.DataFrame(), sum(each.healthy_nodes for each in found)
    )


def examples_of(case: Case, config: Config) -> Examples:
    runs: dict[tuple[str, int], tuple[StepBuffer, DetectorRunner, _CandidateLog]] = {}
    for buffer, window in windows_of(case, config):
        key = buffer.job, buffer.attempt
        if key not in runs:
            runs[key] = buffer, DetectorRunner(FindingLog(*key)), _CandidateLog()
            runs[key][1].detectors = [HardwareMonitor(), runs[key][2]]
        runner = runs[key][1]
        runner.findings.numbered = buffer.numbered
        closed = runner.reduce(window, buffer.layout(), buffer.numbered)
        runner.update(runner.context(config.detection, buffer.layout(), UNTRAINED), closed)

    frames, healthy_nodes = [], 0
    for (job, attempt), (buffer, _, collector) in runs.items():
        faults = faults_by_node(buffer, case.truth)
        healthy_nodes += len(set(buffer.layout().places(range(buffer.layout().size))) - set(faults))
        if collector.found:
            truths = [truth for truth in case.truth if (truth.job, truth.attempt) == (job, attempt)]
            rows = _labelled(buffer, collector.found, faults, truths)
            frames.append(rows.with_columns(run=pl.lit(f"{case.name}/{job}/{attempt}")))
    return Examples(pl.concat(frames) if frames else pl.DataFrame(), healthy_nodes)


def _labelled(
    buffer: StepBuffer, found: list[Features], faults: dict[str, Truth], truths: list[Truth]
) -> pl.DataFrame:
    columns = {name: np.concatenate([each[name] for each in found]) for name in found[0]}
    ranks, steps = (columns.pop(name).astype(np.int64) for name in ("rank", "step"))
    sizes = zip(
        0.1 * np.exp(columns["excess"]), 5 * np.exp(columns["z"]), 16 * np.exp(columns["span"]), strict=True
    )
    seen = [
        _Sighting(rank, step, *size)
        for rank, step, size in zip(ranks.tolist(), steps.tolist(), sizes, strict=True)
    ]
    nodes = [buffer.layout().place(one.rank) for one in seen]
    labels = [_label(one, faults.get(node), truths) for one, node in zip(seen, nodes, strict=True)]
    causes = [
        faults[node].cause if label == "fault" else None for node, label in zip(nodes, labels, strict=True)
    ]
    return pl.DataFrame({name: values.astype(np.float32) for name, values in columns.items()}).with_columns(
        node=pl.Series(nodes),
        rank=ranks,
        step=steps,
        label=pl.Series(labels, dtype=pl.String),
        cause=pl.Series(causes, dtype=pl.String),
    )


def _label(seen: _Sighting, fault: Truth | None, truths: list[Truth]) -> str | None:
    if fault and seen.step >= (fault.first_step or 0):
        return "fault" if _shows(seen, fault) else None
    if seen.excess < _PLAIN_EXCESS or seen.z < _PLAIN_Z:
        return "noise"
    habits = (truth for truth in truths if truth.cause in ("workload", "input") and not truth.node)
    return "workload" if any(_covers(truth, seen) for truth in habits) else "burst"


def _shows(seen: _Sighting, fault: Truth) -> bool:
    """A faulty node has the job's habits too. They are what is seen if it is too large or too old."""
    too_large = fault.factor is not None and seen.excess > 1.4 * np.log(fault.factor) + 0.01
    too_old = seen.span > 3 * (seen.step - (fault.first_step or 0) + 1)
    return fault.kind == "rank_slow" and _covers(fault, seen) and not (too_large or too_old)


def _covers(truth: Truth, seen: _Sighting) -> bool:
    over = truth.last_step is not None and seen.step > truth.last_step
    return seen.step >= (truth.first_step or 0) and not over and (seen.rank in truth.ranks or not truth.ranks)
