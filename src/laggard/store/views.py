"""What the dashboard and the report read. However much is stored, each answer stays small."""

from collections.abc import Iterable
from dataclasses import dataclass

import polars as pl

from laggard.schema.findings import Finding, JobSummary
from laggard.schema.records import from_plain
from laggard.schema.time_use import PARTS
from laggard.store.database import Database

_FINDINGS_READ = 3000
_OF_STEPS = "job = $job AND attempt = $attempt AND {0} BETWEEN $first AND $last"


@dataclass(kw_only=True)
class KnownJob(JobSummary):
    latest: bool
    """No later attempt has started."""
    stored_s: float
    heard_s: float | None
    """When a server last had telemetry from it. Both are Unix seconds."""


@dataclass(frozen=True)
class StepRange:
    """A range of one attempt's steps, both ends included."""

    job: str
    attempt: int
    first: int
    last: int

    def bin_width(self, most_bins: int) -> int:
        return -((self.first - self.last - 1) // most_bins)


def known_jobs(store: Database) -> list[KnownJob]:
    sql = """
        SELECT *, attempt = max(attempt) OVER (PARTITION BY job) AS latest, epoch(stored_at) AS stored_s
        FROM jobs LEFT JOIN heard USING (job) ORDER BY stored_at DESC, job, attempt DESC
    """
    return [from_plain(KnownJob, row) for row in store.rows(sql)]


def brief_findings(
    store: Database, *, job: str | None = None, node: str | None = None, current: Iterable[str] = ()
) -> list[Finding]:
    """The newest, with only the advice for evidence. Open ones of the `current` jobs are dropped last."""
    sql = """
        SELECT * REPLACE (evidence ->> 'advice' AS evidence) FROM (
            SELECT * FROM findings
            WHERE ($job::VARCHAR IS NULL OR job = $job)
              AND ($node::VARCHAR IS NULL OR list_contains(nodes || suspects, $node))
            ORDER BY status = 'open' AND list_contains($current::VARCHAR[], job) DESC, stored_at DESC, id
            LIMIT $most
        )
    """
    rows = store.rows(sql, {"job": job, "node": node, "current": list(current), "most": _FINDINGS_READ})
    return [from_plain(Finding, row | {"evidence": {"advice": row["evidence"] or ""}}) for row in rows]


def incident_count(store: Database) -> int:
    sql = "SELECT count(DISTINCT coalesce(nullif(incident, ''), id)) AS count FROM findings"
    return int(store.rows(sql)[0]["count"])


def incident_findings(store: Database, finding: Finding) -> list[Finding]:
    """Without their evidence."""
    sql = "SELECT * EXCLUDE (evidence) FROM findings WHERE id = $1 OR incident = $2 AND $2 != '' ORDER BY id"
    return [from_plain(Finding, row) for row in store.rows(sql, [finding.id, finding.incident])]


def stored_steps(store: Database, job: str, attempt: int) -> StepRange | None:
    sql = """
        SELECT min(first_step) AS first, max(last_step) AS last FROM (
            SELECT job, attempt, step AS first_step, step AS last_step FROM step_times
            UNION ALL SELECT job, attempt, first_step, last_step FROM rank_windows
        ) WHERE job = ? AND attempt = ?
    """
    row = store.rows(sql, [job, attempt])[0]
    return None if row["first"] is None else StepRange(job, attempt, row["first"], row["last"])


def step_times(store: Database, steps: StepRange, most_points: int) -> pl.DataFrame:
    """`step`, and the median and the longest of the steps that a point stands for, in seconds."""
    sql = f"""
        SELECT min(step) AS step, median(duration_ns) / 1e9 AS seconds, max(duration_ns) / 1e9 AS longest
        FROM step_times WHERE {_OF_STEPS.format("step")} AND duration_ns IS NOT NULL
        GROUP BY (step - $first) // $width ORDER BY 1
    """
    return store.query(sql, vars(steps) | {"width": steps.bin_width(most_points)})


def step_parts(store: Database, steps: StepRange, most_points: int) -> pl.DataFrame:
    """`step`, and each part's mean seconds in the timed steps that a point stands for."""
    means = ", ".join(f"avg({part}_ns) / 1e9 AS {part}" for part in PARTS)
    sql = f"""
        SELECT min(step) AS step, {means}
        FROM step_times WHERE {_OF_STEPS.format("step")} AND compute_ns IS NOT NULL
        GROUP BY (step - $first) // $width ORDER BY 1
    """
    return store.query(sql, vars(steps) | {"width": steps.bin_width(most_points)})


def node_factors(store: Database, steps: StepRange, most_columns: int) -> pl.DataFrame:
    """By node and stretch of steps, the factor of its slowest rank: a mean would hide one GPU among eight.

    A rank whose node is unknown stands for itself. `rank` is a node's lowest.
    """
    sql = f"""
        WITH by_rank AS (
            SELECT (last_step - $first) // $width AS stretch, rank, any_value(node) AS node,
                   min(first_step) AS first_step, max(last_step) AS last_step, avg(factor) AS factor
            FROM rank_windows WHERE {_OF_STEPS.format("last_step")} AND isfinite(factor) GROUP BY ALL
        )
        SELECT coalesce(node, 'rank ' || rank) AS name, stretch, min(rank) AS rank, max(factor) AS factor,
               min(first_step) AS first_step, max(last_step) AS last_step
        FROM by_rank GROUP BY ALL
    """
    return store.query(sql, vars(steps) | {"width": steps.bin_width(most_columns)})


def nodes_of_ranks(store: Database, finding: Finding, ranks: Iterable[int]) -> dict[int, str]:
    sql = """
        SELECT rank, node FROM placements
        WHERE job = ? AND attempt = ? AND node IS NOT NULL AND rank IN (SELECT unnest(?::BIGINT[]))
    """
    return dict(store.query(sql, [finding.job, finding.attempt, list(ranks)]).rows())


def attempts_on(store: Database, node: str) -> set[tuple[str, int]]:
    return set(store.query("SELECT DISTINCT job, attempt FROM placements WHERE node = ?", [node]).rows())


def plan_list(store: Database, most: int) -> list[dict[str, object]]:
    """The newest first."""
    sql = """
        SELECT id, created_at, connections, planned_seconds, ecmp_seconds, head ->> '$.fabric.kind' AS kind
        FROM plans ORDER BY number DESC LIMIT ?
    """
    return store.rows(sql, [most])
