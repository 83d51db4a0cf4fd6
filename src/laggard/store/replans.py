"""The server's re-plans, and what it reads to make and to measure them."""

import json
from collections.abc import Sequence
from dataclasses import asdict

import polars as pl

from laggard.schema.findings import Finding, JobSummary, timestamp
from laggard.schema.records import from_plain
from laggard.schema.replans import Replan, ReplanState
from laggard.store.results import Store

# A replay never leads to an action.
_LIVE = "attempt || ':' || job NOT IN (SELECT unnest(attempts) FROM inputs WHERE source = 'replay')"


def read_state(store: Store) -> ReplanState:
    rows = store.rows("SELECT data FROM policy_state WHERE part = 'replanning'")
    return from_plain(ReplanState, json.loads(rows[0]["data"])) if rows else ReplanState()


def write_state(store: Store, state: ReplanState) -> None:
    row = {"part": ["replanning"], "data": [json.dumps(asdict(state))]}
    store.upsert("policy_state", pl.DataFrame(row), ["part"])


def write_replan(store: Store, replan: Replan) -> None:
    """Adds it, or brings its record up to date."""
    row = {"plan": replan.plan, "data": json.dumps(asdict(replan))}
    add = "INSERT INTO replans SELECT coalesce(max(number), 0) + 1, $plan, $data FROM replans"
    with store.transaction():
        if not store.rows("UPDATE replans SET data = $data WHERE plan = $plan RETURNING number", row):
            store.execute(add, row)


def replans(store: Store, most: int) -> list[Replan]:
    """The newest first."""
    rows = store.rows("SELECT data FROM replans ORDER BY number DESC LIMIT ?", [most])
    return [from_plain(Replan, json.loads(row["data"])) for row in rows]


def network_findings(store: Store, since_s: float) -> list[Finding]:
    """Those that are open, and were revised since then."""
    wanted = f"status = 'open' AND kind IN ('network_slow', 'network_hang') AND updated_at >= ? AND {_LIVE}"
    return store.findings_where(wanted, [timestamp(round(since_s * 1e9)) or ""])


def running_jobs(store: Store, since_s: float) -> list[JobSummary]:
    """The latest attempts that have not ended, and have reported since then."""
    sql = f"""
        SELECT * FROM (
            SELECT * FROM jobs WHERE updated_at >= ? AND {_LIVE}
            QUALIFY attempt = max(attempt) OVER (PARTITION BY job)
        ) WHERE NOT ended ORDER BY job
    """
    return [from_plain(JobSummary, row) for row in store.rows(sql, [timestamp(round(since_s * 1e9)) or ""])]


def traffic_of(store: Store, jobs: Sequence[JobSummary]) -> pl.DataFrame:
    return _of_jobs(store, "*", jobs)


def with_traffic(store: Store, jobs: Sequence[JobSummary]) -> list[str]:
    """Those whose connections are stored, each as `attempt:job`."""
    return _of_jobs(store, "DISTINCT attempt || ':' || job", jobs).to_series().to_list()


def _of_jobs(store: Store, columns: str, jobs: Sequence[JobSummary]) -> pl.DataFrame:
    sql = f"""
        SELECT {columns} FROM traffic
        SEMI JOIN (SELECT unnest(?::VARCHAR[]) AS job, unnest(?::BIGINT[]) AS attempt) USING (job, attempt)
        ORDER BY ALL
    """
    return store.query(sql, [[job.job for job in jobs], [job.attempt for job in jobs]])


def exchanges_of(store: Store, finding: Finding) -> pl.DataFrame:
    return store.query("SELECT * FROM exchanges WHERE finding = ? ORDER BY ALL", [finding.id])


def step_seconds(
    store: Store, job: str, attempt: int, count: int, after: int = -1, before: int = 1 << 62
) -> dict[int, float]:
    """By step, the latest `count` training steps between those two."""
    sql = """
        SELECT step, duration_ns / 1e9 FROM step_times
        WHERE job = ? AND attempt = ? AND step > ? AND step < ? AND duration_ns > 0
          AND coalesce(phase, 'train') = 'train'
        ORDER BY step DESC LIMIT ?
    """
    return dict(store.query(sql, [job, attempt, after, before, count]).rows())
