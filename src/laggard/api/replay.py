"""Feeds saved logs through the streaming pipeline."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl

from laggard.api.replay_jobs import replay_jobs
from laggard.api.results import Diagnosis
from laggard.detectors.slow_network.cluster import mismatch_notes, place_in_fabric
from laggard.detectors.users.loading import with_detectors
from laggard.ingest import read_logs
from laggard.pipeline import load_model
from laggard.planner.topology import load_switches
from laggard.schema.config import load_config
from laggard.schema.findings import Finding, JobSummary, finding_order
from laggard.schema.goodput import with_goodput
from laggard.schema.progress import OnProgress, no_progress
from laggard.schema.queries import Report
from laggard.schema.records import latest_revisions
from laggard.schema.results import RESULT_TABLES, Results
from laggard.schema.tables import split_by_attempt

if TYPE_CHECKING:
    from laggard.store import Store

AnyPath = str | PathLike[str]

# A write takes as long as some 30,000 rows do, however few it has.
_ROWS_PER_WRITE = 250_000


def replay(
    paths: AnyPath | Iterable[AnyPath],
    *,
    db: AnyPath | None = None,
    job: str | None = None,
    hosts: AnyPath | None = None,
    nodelist: str | None = None,
    config: AnyPath | None = None,
    model: AnyPath | None = None,
    fabric: AnyPath | None = None,
    detectors: Iterable[str] = (),
) -> Diagnosis:
    """Diagnoses recordings and other tools' logs. The options are those of `laggard replay`.

    Raises `LaggardError` if nothing in `paths` is usable.
    """
    frames: list[tuple[str, pl.DataFrame]] = []
    report = diagnose(
        [Path(paths)] if isinstance(paths, str | PathLike) else [Path(path) for path in paths],
        db=db,
        job=job,
        hosts=hosts,
        nodelist=nodelist,
        config=config,
        model=model,
        fabric=fabric,
        detectors=[detectors] if isinstance(detectors, str) else detectors,
        on_results=lambda results: frames.extend(results.frames),
    )

    def load_frame(name: str) -> pl.DataFrame:
        table = RESULT_TABLES[name]
        rows = pl.concat([table.frame(), *(frame for of, frame in frames if of == name)])
        return rows.unique(table.key, keep="last").sort(table.key)

    return Diagnosis(report, load_frame)


def diagnose(
    paths: Sequence[Path],
    *,
    db: AnyPath | None = None,
    job: str | None = None,
    hosts: AnyPath | None = None,
    nodelist: str | None = None,
    config: AnyPath | None = None,
    model: AnyPath | None = None,
    fabric: AnyPath | None = None,
    detectors: Iterable[str] = (),
    on_progress: OnProgress = no_progress,
    on_results: Callable[[Results], None] | None = None,
) -> Report:
    """A replay that keeps no summaries in memory. With `db`, it is stored whole or not at all."""
    settings = with_detectors(load_config(config), detectors)
    judge = load_model(None if model is None else Path(model))
    jobs: dict[tuple[str, int], JobSummary] = {}
    findings: list[Finding] = []
    switches, exchanges = load_switches(None if fabric is None else Path(fabric)), list[pl.DataFrame]()
    with ExitStack() as stack:
        host_file = None if hosts is None else Path(hosts)
        logs = stack.enter_context(
            read_logs(paths, job, host_file, nodelist, on_progress, settings.log_rules)
        )
        writer = None if db is None else _ReplayWriter(_begin(db, stack))
        for results in stack.enter_context(closing(replay_jobs(logs, settings, judge))):
            results.findings = [logs.annotate(finding) for finding in results.findings]
            jobs |= {(summary.job, summary.attempt): summary for summary in results.jobs}
            if results.findings:
                findings = latest_revisions(findings + results.findings)
            exchanges += [rows for table, rows in results.frames if switches and table == "exchanges"]
            if writer:
                writer.write(results)
            if on_results:
                on_results(results)
        if switches and exchanges:
            rows = pl.concat(exchanges).unique(RESULT_TABLES["exchanges"].key, keep="last")
            logs.report.notes += mismatch_notes(rows, switches)
            placed = place_in_fabric(findings, list(jobs.values()), rows, switches)
            findings = latest_revisions(findings + placed)
            if writer:
                writer.write(Results(findings=placed))
        if writer:
            writer.flush()
            writer.store.write_replay_input(jobs, logs.report)
            writer.store.expire(settings.service.keep_summaries_days)
    return Report(with_goodput(jobs.values()), sorted(findings, key=finding_order), logs.report)


def _begin(db: AnyPath, stack: ExitStack) -> "Store":
    from laggard.store import Store  # DuckDB takes a while to load, and most replays store nothing.

    store = stack.enter_context(Store.open(db))
    stack.enter_context(store.transaction())
    return store


class _ReplayWriter:
    """Clears what was stored for an attempt before the first new result for it."""

    def __init__(self, store: "Store") -> None:
        self.store = store
        self._cleared: set[tuple[str, int]] = set()
        self._waiting, self._waiting_rows = Results(), 0

    def write(self, results: Results) -> None:
        self._waiting.extend(results)
        self._waiting_rows += sum(frame.height for _, frame in results.frames)
        if self._waiting_rows >= _ROWS_PER_WRITE:
            self.flush()

    def flush(self) -> None:
        results, self._waiting, self._waiting_rows = self._waiting, Results(), 0
        attempts = {(summary.job, summary.attempt) for summary in results.jobs}
        attempts |= {(finding.job, finding.attempt) for finding in results.findings}
        for _, frame in results.frames:
            attempts |= split_by_attempt(frame).keys()
        for attempt in attempts - self._cleared:
            self.store.forget(*attempt)
        self._cleared |= attempts
        self.store.write(results)
