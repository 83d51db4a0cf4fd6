"""A server's bookkeeping: offsets, which jobs are live, and the checkpoint of a followed folder."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass

import polars as pl

from laggard.schema.findings import Finding
from laggard.store.results import Store


@dataclass
class Position:
    partition: int
    next_offset: int
    dead_letters: int = 0


@dataclass
class LiveJob:
    """The latest attempt of a job that has sent telemetry to the server, and has not ended."""

    job: str
    attempt: int
    verdict: str
    step_seconds: float | None
    heard_s: float


def positions(store: Store, topic_id: str) -> dict[int, Position]:
    """By the topic's id, because one that is deleted and made again starts at offset 0."""
    rows = store.rows("SELECT * EXCLUDE (topic_id) FROM offsets WHERE topic_id = ?", [topic_id])
    return {row["partition"]: Position(**row) for row in rows}


def write_positions(store: Store, topic_id: str, reached: Iterable[Position]) -> None:
    rows = [{"topic_id": topic_id, **asdict(position)} for position in reached]
    store.upsert("offsets", pl.DataFrame(rows), ["topic_id", "partition"])


def write_heard(store: Store, jobs: Iterable[str], now_s: float) -> None:
    store.upsert("heard", pl.DataFrame([{"job": job, "heard_s": now_s} for job in jobs]), ["job"])


def forget_heard(store: Store, before_s: float) -> None:
    store.execute("DELETE FROM heard WHERE heard_s < ?", [before_s])


def live_jobs(store: Store) -> list[LiveJob]:
    sql = """
        SELECT job, attempt, verdict, step_seconds, heard_s FROM jobs JOIN heard USING (job)
        QUALIFY attempt = max(attempt) OVER (PARTITION BY job) AND NOT ended
        ORDER BY job
    """
    return [LiveJob(**row) for row in store.rows(sql)]


def alerting_findings(store: Store, since_s: float, stopping_kinds: Iterable[str]) -> list[Finding]:
    """The open findings of each job's latest attempt, if it has sent telemetry since then.

    Of an attempt that has ended, only those of the kinds that stop a job.
    """
    condition = """
        status = 'open' AND EXISTS (
            SELECT 1 FROM (
                SELECT job, max(attempt) AS attempt, arg_max(ended, attempt) AS ended
                FROM jobs JOIN heard USING (job) WHERE heard_s >= ? GROUP BY job
            ) latest
            WHERE latest.job = findings.job AND latest.attempt = findings.attempt
              AND (NOT ended OR list_contains(?::VARCHAR[], kind))
        )
    """
    return store.findings_where(condition, [since_s, list(stopping_kinds)])


def mark_unknown(store: Store, job: LiveJob) -> None:
    """A job that cannot be seen is not known to be healthy. Its next summary says what it is."""
    if job.verdict == "healthy":
        store.execute(
            "UPDATE jobs SET verdict = 'unknown' WHERE job = ? AND attempt = ?", [job.job, job.attempt]
        )


def checkpoint(store: Store, folder: str) -> dict[str, bytes]:
    rows = store.rows("SELECT job, state FROM checkpoints WHERE folder = ?", [folder])
    return {row["job"]: row["state"] for row in rows}


def write_checkpoint(store: Store, folder: str, changed: Mapping[str, bytes], kept: Iterable[str]) -> None:
    rows = pl.DataFrame([{"folder": folder, "job": job, "state": state} for job, state in changed.items()])
    with store.transaction():
        sql = "DELETE FROM checkpoints WHERE folder = ? AND NOT list_contains(?::VARCHAR[], job)"
        store.execute(sql, [folder, list(kept)])
        store.upsert("checkpoints", rows, ["folder", "job"])
