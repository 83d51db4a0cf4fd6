"""Runs detectors over one case, and compares alarms with the truth by node. Detectors see only windows."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import polars as pl

from laggard.detectors.signals.own_time import own_times_frame
from laggard.detectors.users.loading import ask
from laggard.detectors.window import USER_WINDOW_STEPS, Alarm, Detector, Window
from laggard.evaluation import fabric_faults
from laggard.evaluation.baselines.base import Baseline
from laggard.evaluation.baselines.observations import Observer
from laggard.evaluation.cases import Case
from laggard.evaluation.registry import DefaultDetector, NamedDetector
from laggard.evaluation.runs import faults_by_node, windows_of
from laggard.pipeline.step_buffer import StepBuffer
from laggard.schema.config import Config
from laggard.schema.errors import LaggardError

_SHOWN_BY = {"thermal": "gpus", "power": "gpus", "cpu": "gpus", "input": "input_ns", "nic": "nics"}

NODE_SCHEMA = pl.Schema(
    {
        **dict.fromkeys(("detector", "recording", "job"), pl.String),
        "attempt": pl.Int64,
        "node": pl.String,
        "seconds": pl.Float64,
        "unhealthy": pl.Boolean,
        "fault": pl.String,
        "true_cause": pl.String,
        "cause_shown": pl.Boolean,
        "factor": pl.Float64,
        "first_step": pl.Int64,
        "healthy_score": pl.Float64,
        "faulty_score": pl.Float64,
        "false_alarm": pl.Boolean,
        "alarm_step": pl.Int64,
        "cause": pl.String,
        "timed_delay": pl.Int64,
        "suspected": pl.Boolean,
    }
)


@dataclass
class Scores:
    nodes: pl.DataFrame
    """One row per detector, run and node."""
    fabric: pl.DataFrame
    """One row per fault of a link or a switch, for the detectors that can name those."""

    @classmethod
    def joined(cls, parts: Sequence["Scores"]) -> "Scores":
        return cls(pl.concat(part.nodes for part in parts), pl.concat(part.fabric for part in parts))


@dataclass
class AttemptTrial:
    """One job attempt."""

    buffer: StepBuffer
    named_detectors: Sequence[NamedDetector]
    detectors: list[Detector]
    scored: list[list[Alarm]]
    observer: Observer = field(default_factory=Observer)
    present: set[str] = field(default_factory=set)
    timed_steps: list[int] = field(default_factory=list)
    seconds: float = 0.0
    last_step: int = 0

    def advance(self, window: Window) -> None:
        self._note(window)
        only_ours = all(isinstance(detector, DefaultDetector) for detector in self.detectors)
        observations = [] if only_ours else self.observer.read(window)
        for named, detector, scored in zip(self.named_detectors, self.detectors, self.scored, strict=True):
            if isinstance(detector, Baseline):
                scored += detector.scored(observations)
            elif isinstance(detector, DefaultDetector):
                scored += detector.update(window)
            elif window.last_step is not None:
                own_times = own_times_frame(self.buffer.layout(), {one.step: one.own for one in observations})
                scored += ask(named.name, detector, replace(window, own_times=own_times))

    def finish(self) -> None:
        for detector, scored in zip(self.detectors, self.scored, strict=True):
            if isinstance(detector, DefaultDetector):
                scored += detector.finish(self.last_step)

    def _note(self, window: Window) -> None:
        self.last_step = self.last_step if window.last_step is None else window.last_step
        durations = window.steps.group_by("step").agg(pl.col("duration_ns").median())
        self.seconds += float(durations["duration_ns"].sum()) / 1e9
        timed = pl.concat([window.steps.drop_nulls("compute_ns")["step"], window.collectives["step"]])
        self.timed_steps += timed.unique().sort().to_list()
        seen = {
            "gpus": window.gpus.height,
            "nics": window.nics.height,
            "input_ns": window.steps["input_ns"].count(),
        }
        self.present |= {name for name, rows in seen.items() if rows}

    def timed_between(self, first_step: int, last_step: int) -> int:
        """After the first, up to the last."""
        return max(bisect_right(self.timed_steps, last_step) - bisect_right(self.timed_steps, first_step), 0)


def score_case(case: Case, named_detectors: Sequence[NamedDetector], config: Config) -> Scores:
    # The built-in detectors give the same alarms for any window size, and large windows are quicker.
    built_in = all(named.built_in for named in named_detectors)
    runs: dict[tuple[str, int], AttemptTrial] = {}
    for buffer, window in windows_of(case, config, None if built_in else USER_WINDOW_STEPS):
        key = buffer.job, buffer.attempt
        if key not in runs:
            detectors = [each.make() for each in named_detectors]
            runs[key] = AttemptTrial(buffer, named_detectors, detectors, [[] for _ in detectors])
        runs[key].advance(window)
    nodes, fabric = [], [pl.DataFrame(schema=fabric_faults.SCHEMA)]
    for key, run in runs.items():
        run.finish()
        nodes += list(_node_rows(case, run))
        truths = [truth for truth in case.truth if (truth.job, truth.attempt) == key]
        for named, detector in zip(named_detectors, run.detectors, strict=True):
            if isinstance(detector, DefaultDetector):
                findings = [one for one in detector.slow_networks.values() if one.status != "withdrawn"]
                fabric.append(fabric_faults.outcomes(named.name, truths, findings))
    return Scores(pl.DataFrame(nodes, NODE_SCHEMA, orient="row"), pl.concat(fabric))


def _node_rows(case: Case, run: AttemptTrial) -> Iterator[tuple[object, ...]]:
    buffer, faults = run.buffer, faults_by_node(run.buffer, case.truth)
    nodes = dict.fromkeys([*buffer.layout().places(buffer.known_ranks.nonzero()[0].tolist()), *faults])
    for named, detector, scored in zip(run.named_detectors, run.detectors, run.scored, strict=True):
        trails: dict[str, list[tuple[int, float]]] = {node: [] for node in nodes}
        for alarm in scored:
            if alarm.node not in trails:
                raise LaggardError(
                    f"detector {named.name} named '{alarm.node}', which is no node of job {buffer.job}"
                )
            trails[alarm.node].append((alarm.step, alarm.score))
        causes: dict[str, str] = {}
        suspects: set[str] = set()
        if isinstance(detector, DefaultDetector):
            causes, suspects = detector.causes, detector.suspects
            for frame in detector.candidates:
                for node, step, score in frame.filter(pl.col("score") < named.threshold)[
                    "node", "step", "score"
                ].rows():
                    trails[node].append((step, score))
        for node, trail in trails.items():
            truth = faults.get(node)
            # A hang may be dated by the last step that finished.
            onset = (
                float("inf") if truth is None else (truth.first_step or 0) - (not truth.kind.endswith("slow"))
            )
            early = [score for step, score in trail if step < onset]
            timely = [(step, score) for step, score in trail if step >= onset]
            alarm_step = min((step for step, score in timely if score >= named.threshold), default=None)
            yield (
                *(named.name, case.name, buffer.job, buffer.attempt, node, run.seconds, truth is not None),
                *((truth.kind, truth.cause) if truth else (None, None)),
                truth is not None and _SHOWN_BY.get(truth.cause or "") in run.present,
                *((truth.factor, truth.first_step or 0) if truth else (None, None)),
                max(early, default=None),
                max((score for _, score in timely), default=None),
                any(score >= named.threshold for score in early),
                alarm_step,
                causes.get(node),
                run.timed_between(truth.first_step or 0, alarm_step)
                if truth and alarm_step is not None
                else None,
                node in suspects,
            )
