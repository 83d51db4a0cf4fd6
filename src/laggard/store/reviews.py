"""People's reviews of findings, copied into the rows of `findings` and `jobs` whenever those are written.

A wrong finding is stored as withdrawn, so no reader has to know about reviews in order to pass over it.
"""

from collections.abc import Iterable, Sequence

import polars as pl

from laggard.schema.findings import Finding, JobSummary, Verdict
from laggard.schema.kinds import KINDS
from laggard.schema.records import from_plain
from laggard.store.database import Database

_ATTEMPT = "attempt || ':' || job"
_OF_ATTEMPTS = f"list_contains(?::VARCHAR[], {_ATTEMPT})"


def write_reviews(store: Database, findings: Sequence[Finding]) -> None:
    """Stores the review that each of these now has. One that has none is again as the detectors left it."""
    ids = [one.id for one in findings]
    reviews = [
        (one.id, one.review, one.reviewed_by, one.reviewed_at, one.review_reason)
        for one in findings
        if one.review
    ]
    with store.transaction():
        store.execute(
            """
            UPDATE findings SET status = r.status, action = r.action, gpu_hours_lost = r.gpu_hours_lost,
                review = NULL, reviewed_by = NULL, reviewed_at = NULL, review_reason = NULL
            FROM reviews r WHERE r.finding = id AND list_contains(?::VARCHAR[], id)
            """,
            [ids],
        )
        store.execute("DELETE FROM reviews WHERE list_contains(?::VARCHAR[], finding)", [ids])
        for review in reviews:
            store.execute(
                "INSERT INTO reviews SELECT id, job, attempt, $2, $3, $4, $5, status, action, gpu_hours_lost "
                "FROM findings WHERE id = $1",
                review,
            )
        # Whoever follows the findings by this time sees the change.
        sql = "UPDATE findings SET stored_at = now() AT TIME ZONE 'UTC' WHERE list_contains(?::VARCHAR[], id)"
        store.execute(sql, [ids])
        _apply(store, _attempts(findings))


def keep_reviews(store: Database, findings: Sequence[Finding], jobs: Sequence[JobSummary]) -> None:
    """For findings and verdicts that the detectors have just replaced."""
    if not findings and not jobs:
        return
    sql = f"SELECT DISTINCT {_ATTEMPT} AS name FROM reviews WHERE {_OF_ATTEMPTS}"
    if not (reviewed := [row["name"] for row in store.rows(sql, [_attempts([*findings, *jobs])])]):
        return
    store.execute(
        "UPDATE reviews SET status = f.status, action = f.action, gpu_hours_lost = f.gpu_hours_lost "
        "FROM findings f WHERE f.id = finding AND list_contains(?::VARCHAR[], finding)",
        [[one.id for one in findings if one.review != "wrong"]],
    )
    store.execute(f"DELETE FROM detected_verdicts WHERE {_OF_ATTEMPTS}", [_attempts(jobs)])
    _apply(store, reviewed)


def _apply(store: Database, attempts: list[str]) -> None:
    store.execute(
        f"""
        UPDATE findings SET review = r.review, reviewed_by = who, reviewed_at = time, review_reason = reason,
            status = if(r.review = 'wrong', 'withdrawn', r.status),
            action = if(r.review = 'wrong', 'none', r.action),
            gpu_hours_lost = if(r.review = 'wrong', NULL, r.gpu_hours_lost)
        FROM (FROM reviews WHERE {_OF_ATTEMPTS}) r WHERE r.finding = id
        """,
        [attempts],
    )
    sql = f"""
        SELECT job, attempt, coalesce(d.verdict, jobs.verdict) AS verdict,
            EXISTS (FROM reviews r WHERE (r.job, r.attempt) = (jobs.job, jobs.attempt)) AS reviewed
        FROM jobs LEFT JOIN detected_verdicts d USING (job, attempt) WHERE {_OF_ATTEMPTS}
    """
    detected = store.query(sql, [attempts])
    store.execute(f"DELETE FROM detected_verdicts WHERE {_OF_ATTEMPTS}", [attempts])
    store.insert("detected_verdicts", detected.filter(pl.col("reviewed")).drop("reviewed"))
    for job, attempt, verdict, _ in detected.rows():
        rows = store.rows(
            "SELECT * EXCLUDE (evidence) FROM findings WHERE job = ? AND attempt = ?", [job, attempt]
        )
        store.execute(
            "UPDATE jobs SET verdict = ? WHERE job = ? AND attempt = ?",
            [_verdict(verdict, [from_plain(Finding, row) for row in rows]), job, attempt],
        )


def _verdict(detected: Verdict, findings: list[Finding]) -> Verdict:
    """A verdict falls with the findings that it rests on. A job that failed did so whoever is to blame."""
    if all(one.review != "wrong" for one in findings):
        return detected
    standing = [one for one in findings if one.status == "open"]
    if detected == "hung" and not any(KINDS[one.kind].stops_job for one in standing):
        return "unknown"
    if detected == "degraded" and not any(KINDS[one.kind].degrades(one) for one in standing):
        return "healthy"
    return detected


def _attempts(records: Iterable[Finding | JobSummary]) -> list[str]:
    return sorted({f"{one.attempt}:{one.job}" for one in records})
