"""Runs detectors over one case, and compares alarms with the truth by node. Detectors see only windows."""

import traceback
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import polars as pl

from laggard.detectors.window import Alarm, Detector, Window
from laggard.evaluation.baselines.base import Baseline
from laggard.evaluation.baselines.observations import Observer
from laggard.evaluation.cases import Case
from laggard.evaluation.registry import DefaultDetector, NamedDetector
from laggard.pipeline import NO_JOB
from laggard.pipeline.step_buffer import StepBuffer
from laggard.schema.config import Config
from laggard.schema.errors import LaggardError
from laggard.schema.kinds import KINDS
from laggard.schema.tables import split_by_attempt
from laggard.schema.truth import Truth

USER_WINDOW_STEPS = 4
"""A user's detector is given this many steps at a time, and its alarms count from the last of them."""

_FAULTS = [kind for kind, meaning in KINDS.items() if meaning.blames]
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
    }
)


@dataclass
class AttemptTrial:
    """One job attempt."""

    buffer: StepBuffer
    named_detectors: Sequence[NamedDetector]
    detectors: list[Detector]
    scored: list[list[Alarm]]
    observer: Observer = field(default_factory=Observer)
    present: set[str] = field(default_factory=set)
    seconds: float = 0.0
    last_step: int = 0

    def advance(self, config: Config, everything: bool) -> None:
        # The built-in detectors give the same alarms for any window size, and large windows are quicker.
        built_in = all(isinstance(detector, Baseline | DefaultDetector) for detector in self.detectors)
        for window in self.buffer.windows(
            config.detection, everything, None if built_in else USER_WINDOW_STEPS
        ):
            self._note(window)
            observations = (
                self.observer.read(window) if any(isinstance(d, Baseline) for d in self.detectors) else []
            )
            for named, detector, scored in zip(
                self.named_detectors, self.detectors, self.scored, strict=True
            ):
                if isinstance(detector, Baseline):
                    scored += detector.scored(observations)
                elif isinstance(detector, DefaultDetector):
                    scored += detector.update(window)
                elif window.last_step is not None:
                    scored += _ask(named.name, detector, window)
        for detector, scored in zip(self.detectors, self.scored, strict=True):
            if everything and isinstance(detector, DefaultDetector):
                scored += detector.finish(self.last_step)

    def _note(self, window: Window) -> None:
        self.last_step = self.last_step if window.last_step is None else window.last_step
        durations = window.steps.group_by("step").agg(pl.col("duration_ns").median())
        self.seconds += float(durations["duration_ns"].sum()) / 1e9
        seen = {
            "gpus": window.gpus.height,
            "nics": window.nics.height,
            "input_ns": window.steps["input_ns"].count(),
        }
        self.present |= {name for name, rows in seen.items() if rows}

    def faults(self, truths: Iterable[Truth]) -> dict[str, Truth]:
        """Each unhealthy node's earliest fault."""
        layout = self.buffer.layout()
        faults: dict[str, Truth] = {}
        own = [
            t
            for t in truths
            if (t.job, t.attempt) == (self.buffer.job, self.buffer.attempt) and t.kind in _FAULTS
        ]
        for truth in sorted(own, key=lambda truth: -(truth.first_step or 0)):
            blameless = truth.kind == "rank_crash" or truth.cause in ("software", "workload")
            by_rank = [] if blameless else layout.places(rank for rank in truth.ranks if rank < layout.size)
            faults |= dict.fromkeys([truth.node] if truth.node else by_rank, truth)
        return faults


def _ask(name: str, detector: Detector, window: Window) -> list[Alarm]:
    assert window.last_step is not None
    try:
        alarms = detector.update(window) or ()
        return [Alarm(str(a.node), max(int(a.step), window.last_step), float(a.score)) for a in alarms]
    except Exception as error:  # The user's code may raise anything.
        frame = traceback.extract_tb(error.__traceback__)[:2][-1]
        raise LaggardError(
            f"detector {name} failed on job {window.job}, steps {window.first_step}-{window.last_step}:"
            f" {type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"
        ) from None


def runs_of(case: Case, named_detectors: Sequence[NamedDetector], config: Config) -> list[AttemptTrial]:
    runs: dict[tuple[str, int], AttemptTrial] = {}
    for batch in case.batches():
        for (job, attempt), rows in split_by_attempt(batch.rows).items():
            key = job or NO_JOB, attempt or 0
            if key not in runs:
                runs[key] = AttemptTrial(
                    StepBuffer(*key),
                    named_detectors,
                    [each.make() for each in named_detectors],
                    [[] for _ in named_detectors],
                )
            runs[key].buffer.add(batch.table, rows)
            if batch.table == "steps":
                runs[key].advance(config, everything=False)
    for run in runs.values():
        run.advance(config, everything=True)
    if strangers := {truth.job for truth in case.truth} - {job for job, _ in runs}:
        raise LaggardError(
            f"{case.name}: the truth names job '{min(strangers)}', which has no telemetry there"
        )
    return [run for (job, _), run in runs.items() if job != NO_JOB]


def score_case(case: Case, named_detectors: Sequence[NamedDetector], config: Config) -> pl.DataFrame:
    """One row per detector, run and node."""
    rows = [row for run in runs_of(case, named_detectors, config) for row in _node_rows(case, run)]
    return pl.DataFrame(rows, NODE_SCHEMA, orient="row")


def _node_rows(case: Case, run: AttemptTrial) -> Iterator[tuple[object, ...]]:
    buffer, faults = run.buffer, run.faults(case.truth)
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
        if isinstance(detector, DefaultDetector):
            causes = detector.causes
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
            yield (
                *(named.name, case.name, buffer.job, buffer.attempt, node, run.seconds, truth is not None),
                *((truth.kind, truth.cause) if truth else (None, None)),
                truth is not None and _SHOWN_BY.get(truth.cause or "") in run.present,
                *((truth.factor, truth.first_step or 0) if truth else (None, None)),
                max(early, default=None),
                max((score for _, score in timely), default=None),
                any(score >= named.threshold for score in early),
                min((step for step, score in timely if score >= named.threshold), default=None),
                causes.get(node),
            )
