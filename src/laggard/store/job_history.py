"""One job over all its attempts, by the clock: its step times, and what was done about it."""

import polars as pl

from laggard.schema.node_health import Entry
from laggard.schema.records import from_plain
from laggard.store.database import Database

ACTED = ("quarantined", "left_out", "restarted", "replanned")
"""The events of the log that change how a job runs."""


def pace(store: Database, job: str, first_attempt: int, most_points: int) -> pl.DataFrame:
    """`attempt`, `time_s`, `step` and `seconds`: medians of ordinary steps, over equal stretches of time."""
    sql = """
        WITH steps AS (
            SELECT * FROM step_times
            WHERE job = $job AND attempt >= $first AND end_ns IS NOT NULL AND duration_ns IS NOT NULL
              AND coalesce(phase, 'train') = 'train'
        ), span AS (
            SELECT min(end_ns) AS first_ns, (max(end_ns) - min(end_ns)) // $most + 1 AS width FROM steps
        )
        SELECT attempt, max(end_ns) / 1e9 AS time_s, max(step) AS step, median(duration_ns) / 1e9 AS seconds
        FROM steps, span GROUP BY attempt, (end_ns - first_ns) // width ORDER BY attempt, time_s
    """
    return store.query(sql, {"job": job, "first": first_attempt, "most": most_points})


def latest_remedies(store: Database, most: int) -> list[Entry]:
    """The restarts and plans of all jobs, newest first."""
    sql = "SELECT * FROM node_log WHERE event IN ('restarted', 'replanned') ORDER BY number DESC LIMIT ?"
    return [from_plain(Entry, row) for row in store.rows(sql, [most])]


def actions_on(store: Database, job: str, most: int) -> list[Entry]:
    """The latest, oldest first."""
    sql = "SELECT * FROM node_log WHERE job = ? AND list_contains(?, event) ORDER BY number DESC LIMIT ?"
    return [from_plain(Entry, row) for row in store.rows(sql, [job, list(ACTED), most])][::-1]
