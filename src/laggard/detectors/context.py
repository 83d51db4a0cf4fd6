"""What the detectors of one job attempt share."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import polars as pl

from laggard.detectors.finding_log import FindingLog
from laggard.detectors.model import Model
from laggard.detectors.signals.layout import Layout
from laggard.detectors.signals.recent_steps import RecentSteps
from laggard.detectors.stats.arrays import Floats, Mask, no_floats
from laggard.detectors.whatif.prices import WhatIf
from laggard.schema.config.detection import DetectionConfig
from laggard.schema.findings import Action, Finding, timestamp
from laggard.schema.results import RESULT_TABLES, Results

REFRESH_STEPS = 10
"""An open finding's estimates are revised this often."""


T = TypeVar("T")


@dataclass
class PeerComparison:
    """What the slow-rank detector has seen, for the detectors that run after it."""

    culprits: Mask = field(default_factory=lambda: np.zeros(0, bool))
    heavy: list[int] = field(default_factory=list)
    """The ranks that are slow for long in a way that only the workload explains."""
    excess: Floats = field(default_factory=no_floats)
    """Each rank's log excess over its peers in this step. Empty if ranks could not be compared."""
    noise: float = 0.0
    onsets: list[int] = field(default_factory=list)
    """The first slow step of each culprit that was found in this step."""


@dataclass
class Context:
    config: DetectionConfig
    layout: Layout
    model: Model
    findings: FindingLog
    recent: RecentSteps
    what_if: WhatIf
    detectors: Sequence[object]
    results: Results
    steps_seen: int
    step: int
    now_ns: int | None
    compared: PeerComparison = field(default_factory=PeerComparison)

    @property
    def refresh(self) -> bool:
        """Whether this step revises open findings."""
        return self.steps_seen % REFRESH_STEPS == 0

    def detector(self, kind: type[T]) -> T:
        return next(detector for detector in self.detectors if isinstance(detector, kind))

    def store(self, table: str, rows: pl.DataFrame) -> None:
        """Adds rows to one of `RESULT_TABLES`."""
        given = {column.name: column for column in rows.get_columns()}
        whose = {"job": self.findings.job, "attempt": self.findings.attempt}
        # Column by column, because a query takes ten times as long on a small job's few rows.
        columns = [
            given[name].cast(dtype)
            if name in given and name not in whose
            else pl.Series(name, [whose.get(name)], dtype).new_from_index(0, rows.height)
            for name, dtype in RESULT_TABLES[table].columns.items()
        ]
        self.results.frames.append((table, pl.DataFrame(columns)))

    def post(self, key: str, finding: Finding, first_step: int | None, started_ns: int | None) -> None:
        finding.first_step, finding.detected_step = first_step, self.step
        finding.started_at = timestamp(started_ns)
        self.findings.post(key, finding, self.now_ns)

    def acquitting(self, summary: str) -> str:
        """With the word that no node is at fault, unless one is blamed or suspected of being slow."""
        leads = (one for one in self.findings.open.values() if one.kind == "rank_slow")
        return (
            summary if any(one.nodes or one.suspects for one in leads) else f"{summary} No node is at fault."
        )

    def action_for(self, slowdown: float | None) -> Action:
        """Guard's three levels."""
        if slowdown is not None and slowdown >= self.config.restart_slowdown:
            return "restart_now"
        if slowdown is not None and slowdown >= self.config.checkpoint_slowdown:
            return "at_checkpoint"
        return "watch"

    def gpu_hours(self, lost_ns: float) -> float:
        return lost_ns / 3.6e12 * self.layout.size
