"""Compares two recordings, logs or stored jobs."""

import os
import tempfile
from dataclasses import replace
from os import PathLike
from pathlib import Path

from laggard.api.replay import diagnose
from laggard.comparison.changes import compare_runs
from laggard.schema.errors import LaggardError
from laggard.schema.records import from_plain
from laggard.schema.runs import DEFAULT_THRESHOLD, RunComparison, StoredRun
from laggard.schema.wording import listed
from laggard.service.client import server_for
from laggard.store import Store
from laggard.store.runs import find_run, read_run

AnyPath = str | PathLike[str]


def compare(
    a: AnyPath,
    b: AnyPath,
    *,
    db: AnyPath = "laggard.duckdb",
    url: str | None = None,
    job: str | None = None,
    threshold: float = DEFAULT_THRESHOLD,
) -> RunComparison:
    """How the steps of run `b` differ from those of run `a`. The options are those of `laggard compare`.

    Each run is a recording or logs, or else the name of a job in `db` or in the server at `url`. Either may
    end in `@ATTEMPT`. Raises `LaggardError` if a run is not found, or has no step times.
    """
    given = os.fspath(a), os.fspath(b)
    first, second = (_load_run(name, Path(db), url, job) for name in given)
    if job is not None and job not in (first.job, second.job):
        raise LaggardError(f"--job {job}: neither run holds it; they hold {first.job} and {second.job}")
    result = compare_runs(first, second, threshold)
    # Two recordings of one job go by the names that they were given.
    return replace(result, jobs=given) if result.jobs[0] == result.jobs[1] else result


def _load_run(name: str, db: Path, url: str | None, job: str | None) -> StoredRun:
    path, _, attempt = name.rpartition("@")
    if name and Path(name).exists():
        return _replayed(Path(name), job, None)
    if path and attempt.isdecimal() and len(attempt) < 10 and Path(path).exists():
        return _replayed(Path(path), job, int(attempt))
    if server := server_for(db, url):
        return from_plain(StoredRun, server.document("/v1/run", name=name))
    if not db.exists():
        raise LaggardError(f"{name}: no such file or folder, and there is no {db} to hold a job of that name")
    with Store.open(db, read_only=True) as store:
        return find_run(store, name)


def _replayed(path: Path, job: str | None, attempt: int | None) -> StoredRun:
    """Through a database of its own, so that logs and stored jobs are read in one way."""
    with tempfile.TemporaryDirectory() as scratch:
        db = Path(scratch) / "run.duckdb"
        report = diagnose([path], db=db, job=job)
        names = sorted({summary.job for summary in report.jobs if summary.breakdown})
        if not names:
            raise LaggardError(f"{path}: has no times of training steps, so there is nothing to compare")
        if len(names) > 1 and job not in names:
            raise LaggardError(f"{path}: holds the jobs {listed(names, 8)}; choose one with --job")
        with Store.open(db, read_only=True) as store:
            return read_run(store, job if job and job in names else names[0], attempt)
