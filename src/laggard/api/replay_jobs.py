"""Runs the detectors over each job of a replay, on several cores where that pays."""

import os
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace

from laggard.ingest import JobRows, Logs
from laggard.pipeline import Model, Pipeline
from laggard.schema.config import Config
from laggard.schema.findings import InputReport
from laggard.schema.results import Results

# Rough costs, which only decide where a job runs.
_JOB_S, _STEP_S, _ROW_S = 0.1, 3e-3, 1e-6
_WORTH_PROCESSES_S = 3.0
# A job goes to another process whole, and its results come back whole. A larger one stays on file, and keeps
# two cores busy by itself.
_MOST_SENT_ROWS = 5_000_000
_MOST_PROCESSES = 8


@dataclass
class _Outcome:
    results: list[Results]
    unused: InputReport


def replay_jobs(logs: Logs, config: Config, model: Model) -> Generator[Results, None, None]:
    """Job by job, in the order of their names. Rows that the detectors left out go in `logs.report`."""
    jobs = logs.jobs
    sent = _worth_sending(jobs, config)
    outcomes = _in_processes(sent, config, model) if sent else iter(())
    for job in jobs:
        if job in sent:
            outcome = next(outcomes)
            yield from outcome.results
            unused = outcome.unused
        else:
            pipeline = Pipeline(config, model)
            yield from pipeline.run(job.batches())
            unused = _unused(pipeline)
        logs.report.rows -= unused.rejected_rows
        logs.report.rejected_rows += unused.rejected_rows
        logs.report.late_rows += unused.late_rows
        logs.report.notes += unused.notes


def _worth_sending(jobs: list[JobRows], config: Config) -> list[JobRows]:
    # A user's detector may be a class of the calling program, which no other process can import.
    if config.detection.detectors or (os.cpu_count() or 1) == 1:
        return []
    small = [job for job in jobs if job.rows <= _MOST_SENT_ROWS]
    seconds = [_JOB_S + job.steps * _STEP_S + job.rows * _ROW_S for job in small]
    return small if sum(seconds) - max(seconds, default=0) >= _WORTH_PROCESSES_S else []


def _in_processes(jobs: list[JobRows], config: Config, model: Model) -> Iterator[_Outcome]:
    import joblib  # Most replays are of one job, and need not wait for it to load.

    count = min(joblib.cpu_count(), len(jobs), _MOST_PROCESSES)
    pool = joblib.Parallel(count, return_as="generator", batch_size=1, max_nbytes=None)
    outcomes: Iterator[_Outcome] = pool(joblib.delayed(_replay)(job.copied(), config, model) for job in jobs)
    return outcomes


def _replay(job: JobRows, config: Config, model: Model) -> _Outcome:
    pipeline = Pipeline(config, model)
    return _Outcome(list(pipeline.run(job.batches())), _unused(pipeline))


def _unused(pipeline: Pipeline) -> InputReport:
    return replace(pipeline.take_rejected(), late_rows=pipeline.late_rows)
