"""The detectors that can be scored, by name."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import polars as pl

from laggard.detectors.model import UNTRAINED, Model
from laggard.detectors.users.loading import imported
from laggard.detectors.window import Alarm, Detector, Window
from laggard.evaluation.baselines import BASELINES
from laggard.evaluation.baselines.base import Tuning
from laggard.pipeline import Pipeline
from laggard.schema.config import Config
from laggard.schema.errors import LaggardError
from laggard.schema.findings import Finding
from laggard.schema.results import Results
from laggard.schema.tables import TABLES, Batch

TUNINGS_PATH = Path(__file__).parent / "tunings.json"
ABLATIONS = ("default-no-sklearn", "default-no-counters")


class DefaultDetector:
    """The product's own pipeline behind the `Detector` protocol."""

    def __init__(
        self, config: Config | None = None, model: Model | None = None, counters: bool = True
    ) -> None:
        self._pipeline = Pipeline(config, model)
        self._tables = [table for table in TABLES if counters or table not in ("gpus", "nics")]
        self._layout_rows = {"ranks": 0, "groups": 0}
        self._placed: set[int] = set()
        self._alarmed: set[tuple[str, str]] = set()
        self.causes: dict[str, str] = {}
        self.suspects: set[str] = set()
        self.slow_networks: dict[str, Finding] = {}
        self.candidates: list[pl.DataFrame] = []
        """The `node_scores` rows."""

    def update(self, window: Window) -> Iterable[Alarm]:
        for table in self._tables:
            rows: pl.DataFrame = getattr(window, table)
            if rows.height != self._layout_rows.get(table):
                self._pipeline.feed(Batch.of(table, rows))
        if window.ranks.height != self._layout_rows["ranks"]:
            self._placed = set(window.ranks.drop_nulls("node")["rank"])
        self._layout_rows = {"ranks": window.ranks.height, "groups": window.groups.height}
        return self._alarms(self._pipeline.flush(), window.last_step or 0)

    def finish(self, last_step: int) -> Iterable[Alarm]:
        return self._alarms(self._pipeline.finish(), last_step)

    def _alarms(self, results: Results, now: int) -> list[Alarm]:
        self.candidates += [frame for table, frame in results.frames if table == "node_scores"]
        alarms = []
        for finding in results.findings:
            if finding.kind == "rank_slow":
                self.suspects |= set(finding.suspects)
            elif finding.kind == "network_slow":
                self.slow_networks[finding.id] = finding
            for node in finding.nodes or self._unplaced(finding):
                if finding.cause != "unknown" or node not in self.causes:
                    self.causes[node] = finding.cause
                if (finding.id, node) not in self._alarmed:
                    self._alarmed.add((finding.id, node))
                    step = now if finding.detected_step is None else finding.detected_step
                    alarms.append(
                        Alarm(node, step, max(finding.confidence or 1, self._pipeline.model.threshold))
                    )
        return alarms

    def _unplaced(self, finding: Finding) -> list[str]:
        """A rank whose node is unknown stands for that node, if it would have been blamed."""
        attribution = finding.evidence.attribution
        if finding.kind == "rank_crash" or (attribution and attribution.points_at != "machine"):
            return []
        return [f"rank {rank}" for rank in finding.ranks if rank not in self._placed]


@dataclass(frozen=True)
class NamedDetector:
    name: str
    make: Callable[[], Detector]
    threshold: float = float("-inf")
    """Scores below it are kept for the curves, and are no alarms."""
    built_in: bool = False


def built_in_names(ablation: bool = False) -> list[str]:
    return [
        "default",
        *(ABLATIONS if ablation else ()),
        *(n + end for n in BASELINES for end in ("", "-tuned")),
    ]


def named_detector(given: str | Callable[[], Detector], config: Config, model: Model) -> NamedDetector:
    if not isinstance(given, str):
        return NamedDetector(getattr(given, "__name__", str(given)), given)
    variants = {
        "default": (model, True),
        "default-no-sklearn": (UNTRAINED, True),
        # River learns only from labels, which a scored run has none of.
        "default-no-river": (model, True),
        "default-no-counters": (model, False),
    }
    if given in variants:
        return NamedDetector(
            given,
            partial(DefaultDetector, config, *variants[given]),
            variants[given][0].threshold,
            built_in=True,
        )
    if baseline := BASELINES.get(given.removesuffix("-tuned")):
        tunings = json.loads(TUNINGS_PATH.read_text(encoding="utf-8"))
        tuning = (
            Tuning(**tunings[given.removesuffix("-tuned")]) if given.endswith("-tuned") else baseline.defaults
        )
        return NamedDetector(given, partial(baseline, tuning), tuning.threshold, built_in=True)
    if ":" not in given:
        names = ", ".join(built_in_names(ablation=True))
        raise LaggardError(f"no detector is named '{given}'; give module:Class, or one of {names}")
    folder = str(Path.cwd())
    imported(given, folder)
    return NamedDetector(given, partial(_make_imported, given, folder))


def _make_imported(name: str, folder: str) -> Detector:
    return imported(name, folder)()
