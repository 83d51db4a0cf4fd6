"""Scores detectors against ground truth."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import polars as pl

from laggard.detectors.model import load_model
from laggard.detectors.window import Detector
from laggard.evaluation import fabric_faults, suites
from laggard.evaluation.cases import recorded_cases, suite_cases
from laggard.evaluation.metrics import summarise
from laggard.evaluation.parallel import over_cases
from laggard.evaluation.registry import built_in_names, named_detector
from laggard.evaluation.trial import Scores, score_case
from laggard.schema.config import load_config
from laggard.schema.errors import LaggardError
from laggard.schema.progress import OnProgress, no_progress
from laggard.service.client import server_for
from laggard.store import Store
from laggard.store.evaluations import write_evaluation

AnyPath = str | PathLike[str]
AnyDetector = str | Callable[[], Detector]
_NESTED = ("curve", "recall_by_fault", "recall_by_severity", "fabric_faults")


@dataclass(frozen=True, repr=False)
class Evaluation:
    summary: dict[str, Any]
    """The object that `laggard evaluate --json` prints."""
    nodes: pl.DataFrame
    """One row per detector, run and node, with its truth and its scores."""

    @property
    def detectors(self) -> pl.DataFrame:
        """One row of figures per detector."""
        rows = [{k: v for k, v in each.items() if k not in _NESTED} for each in self.summary["detectors"]]
        return pl.DataFrame(rows, infer_schema_length=None)

    @property
    def curves(self) -> pl.DataFrame:
        """`detector`, `fpr` and `fnr`, as the threshold moves."""
        return self._rows("curve")

    @property
    def recall_by_fault(self) -> pl.DataFrame:
        return self._rows("recall_by_fault")

    @property
    def recall_by_severity(self) -> pl.DataFrame:
        return self._rows("recall_by_severity")

    @property
    def fabric_faults(self) -> pl.DataFrame:
        """Of the slow links, slow switches and congestion: how many were noticed, located and explained."""
        return self._rows("fabric_faults")

    def _rows(self, key: str) -> pl.DataFrame:
        return pl.DataFrame(
            [{"detector": each["name"], **row} for each in self.summary["detectors"] for row in each[key]]
        )

    def __repr__(self) -> str:
        return f"Evaluation(detectors={len(self.summary['detectors'])}, runs={self.summary['runs']})"


def evaluate(
    paths: AnyPath | Iterable[AnyPath] = (),
    *,
    detectors: AnyDetector | Iterable[AnyDetector] | None = None,
    suite: int = suites.LATEST,
    part: str = "test",
    jobs: int | None = None,
    db: AnyPath | None = None,
    config: AnyPath | None = None,
    model: AnyPath | None = None,
    on_progress: OnProgress = no_progress,
) -> Evaluation:
    """Scores detectors on the recordings in `paths`, or else on the first `jobs` of a `part` of a `suite`.

    A detector is a built-in name, `module:Class`, or a class. By default all the built-in ones are scored.
    """
    folders = [Path(paths)] if isinstance(paths, str | PathLike) else [Path(path) for path in paths]
    given = (
        [detectors] if isinstance(detectors, str) or callable(detectors) else detectors or built_in_names()
    )
    settings, weights = load_config(config), load_model(model)
    named_detectors = list(
        {each.name: each for each in (named_detector(one, settings, weights) for one in given)}.values()
    )
    cases = recorded_cases(folders) if folders else suite_cases(suite, part, jobs)
    with ExitStack() as stack:
        # Opened first, so that a locked database is not found out after minutes of work.
        server = None if db is None else server_for(Path(db), None)
        if server:
            server.post("/web/evaluation", None)  # The same for a missing token.
        store = None if db is None or server else stack.enter_context(Store.open(db))
        scores = Scores.joined(
            over_cases(
                partial(score_case, named_detectors=named_detectors, config=settings),
                cases,
                "Scoring",
                on_progress,
            )
        )
        nodes = scores.nodes
        if nodes.is_empty():
            raise LaggardError("the recordings hold no ranks to score")
        parts = {each.name: nodes.filter(detector=each.name) for each in named_detectors}
        default_fpr = summarise(parts["default"], None)["fpr"] if "default" in parts else None
        one = parts[named_detectors[0].name]
        summary = {
            "format": 1,
            "suite": None if folders else f"{suite}/{part}",
            "emulated": None if folders else True,
            "model": weights.name,
            "runs": one.select("recording", "job", "attempt").n_unique(),
            "healthy_nodes": one.filter(~pl.col("unhealthy")).height,
            "unhealthy_nodes": one.filter("unhealthy").height,
            "detectors": [
                summarise(rows, default_fpr)
                | {"fabric_faults": fabric_faults.summarise(scores.fabric.filter(detector=name))}
                for name, rows in parts.items()
            ],
        }
        if store:
            write_evaluation(store, summary, nodes)
        elif server:
            server.post("/web/evaluation", summary)
    return Evaluation(summary, nodes)
