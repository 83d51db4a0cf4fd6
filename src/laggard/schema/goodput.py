"""Adds up the accounts of a job's attempts, with the time between them and the steps that were done twice."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby

from laggard.schema.findings import JobSummary
from laggard.schema.time_use import LostTime, TimeAccount

# A job that finished, and starts again this much later, is another run under the same name.
_SAME_RUN_S = 3600
_DIGITS = 4


def with_goodput(jobs: Iterable[JobSummary]) -> list[JobSummary]:
    """In order. Each attempt gets the goodput of its job so far, so the last has that of the whole job."""
    ordered = sorted(jobs, key=lambda job: (job.job, job.attempt))
    return [
        one for _, attempts in groupby(ordered, lambda job: job.job) for one in _of_one_job(list(attempts))
    ]


def _of_one_job(attempts: Sequence[JobSummary]) -> list[JobSummary]:
    summaries: list[JobSummary] = []
    training, lost = 0.0, LostTime()
    ended_s: float | None = None
    stepped: TimeAccount | None = None
    finished, whole = False, True
    for job in attempts:
        account = job.account
        if account is None:
            summaries.append(job)
            continue
        gap = 0.0 if ended_s is None or account.started_s is None else max(account.started_s - ended_s, 0)
        if finished and gap > _SAME_RUN_S:
            training, lost, gap, stepped, whole = 0.0, LostTime(), 0.0, None, True
        # With no clock, nothing tells how long a restart or a hang took.
        gap_unknown = stepped is not None and (ended_s is None or account.started_s is None)
        end_unknown = account.ended_s is None and job.verdict in ("hung", "failed")
        whole = whole and not (gap_unknown or end_unknown)
        repeated = min(_repeated_seconds(stepped, account, finished), training) if stepped else 0.0
        training += account.training - repeated
        lost = LostTime(*map(sum, zip(vars(lost).values(), vars(account.lost).values(), strict=True)))
        lost.restarts += gap
        lost.repeated_steps += repeated
        ended_s, finished = account.ended_s, job.end_reason == "finished"
        stepped = stepped if account.first_step is None else account
        # With no step at all, the logs may simply not show them.
        if stepped and whole:
            summaries.append(_with_shares(job, training, lost))
        else:
            summaries.append(replace(job, goodput=None, lost_time=None, wall_seconds=None))
    return summaries


def _repeated_seconds(before: TimeAccount, after: TimeAccount, finished: bool) -> float:
    if before.first_step is None or before.last_step is None or after.first_step is None:
        return 0.0
    if after.first_step <= 1:
        # Without a framework, the recorder counts from 0 in every attempt, wherever the job resumed.
        return 0.0 if finished else before.unsaved
    repeated_steps = max(before.last_step + 1 - after.first_step, 0)
    return repeated_steps * before.training / (before.last_step + 1 - before.first_step)


def _with_shares(job: JobSummary, training: float, lost: LostTime) -> JobSummary:
    wall = training + sum(vars(lost).values())
    if not wall > 0:
        return job
    return replace(
        job,
        goodput=round(training / wall, _DIGITS),
        lost_time=LostTime(*(round(seconds / wall, _DIGITS) for seconds in vars(lost).values())),
        wall_seconds=round(wall, 3),
    )
