"""What the dashboard and the report read. However much is stored, each answer stays small."""

from collections.abc import Iterable
from dataclasses import dataclass

import polars as pl

from laggard.schema.findings import Finding, JobSummary
from laggard.schema.node_health import Entry
from laggard.schema.records import from_plain
from laggard.schema.time_use import PARTS
from laggard.store.database import Database, Parameters
from laggard.store.results import Page, row_ids

_FINDINGS_READ = 3000
_INCIDENT = "coalesce(nullif(incident, ''), id)"
_OF_STEPS = "job = $job AND attempt = $attempt AND {0} BETWEEN $first AND $last"
# A replay stores all its jobs at once, so their own clocks order them, where those count from the Unix epoch.
_JOBS = """(
    SELECT jobs.rowid AS row, job, attempt, heard_s, epoch(stored_at) AS stored_s,
        if(account.started_s > 1e9, account.started_s, NULL) AS began_s,
        coalesce(began_s, epoch(try_cast(updated_at AS TIMESTAMP)), stored_s) AS dated_s
    FROM jobs LEFT JOIN heard USING (job)
) AS chosen"""
# Not a window function, which would sort every job that has ever run.
_LATEST = "NOT EXISTS (FROM jobs AS later WHERE later.job = chosen.job AND later.attempt > chosen.attempt)"
_NEWEST_FIRST = "dated_s DESC, stored_s DESC, job, attempt DESC"


@dataclass(kw_only=True)
class KnownJob(JobSummary):
    latest: bool
    """No later attempt has started."""
    stored_s: float
    heard_s: float | None
    """When a server last had telemetry from it."""
    began_s: float | None
    """On the job's clock. All three are Unix seconds."""


@dataclass(frozen=True)
class JobFilter:
    node: str | None = None
    """The attempts that ran on it."""
    part: str | None = None
    """The latest attempt of each job that has this in its name, in any case."""

    @property
    def condition(self) -> tuple[str, list[object]]:
        conditions = {
            "(job, attempt) IN (SELECT (job, attempt) FROM placements WHERE node = ?)": self.node,
            f"{_LATEST} AND contains(lower(job), lower(?))": self.part,
        }
        given: dict[str, object] = {sql: value for sql, value in conditions.items() if value is not None}
        return " AND ".join(given) or "true", list(given.values())


@dataclass(frozen=True)
class StepRange:
    """A range of one attempt's steps, both ends included."""

    job: str
    attempt: int
    first: int
    last: int

    def bin_width(self, most_bins: int) -> int:
        return -((self.first - self.last - 1) // most_bins)


def known_jobs(store: Database, page: Page, which: JobFilter | None = None) -> list[KnownJob]:
    """The newest first."""
    return _known_jobs(store, *(which or JobFilter()).condition, page.sql)


def current_jobs(store: Database, since_s: float) -> list[KnownJob]:
    """The latest attempts of which there is news since then."""
    return _known_jobs(store, f"{_LATEST} AND greatest(stored_s, heard_s) >= ?", [since_s])


def attempts_of(store: Database, jobs: Iterable[str]) -> list[KnownJob]:
    return _known_jobs(store, "job IN (SELECT unnest(?::VARCHAR[]))", [sorted(set(jobs))])


def _known_jobs(store: Database, condition: str, parameters: Parameters, cut: str = "") -> list[KnownJob]:
    # The narrow columns choose the rows, so that the wide ones are read only for those.
    sql = f"""
        WITH chosen AS (FROM {_JOBS} WHERE {condition} ORDER BY {_NEWEST_FIRST} {cut})
        SELECT jobs.*, chosen.* EXCLUDE (row, job, attempt), {_LATEST} AS latest
        FROM jobs JOIN chosen ON jobs.rowid = chosen.row ORDER BY {_NEWEST_FIRST}
    """
    return [from_plain(KnownJob, row) for row in store.rows(sql, parameters)]


def job_count(store: Database, which: JobFilter | None = None) -> int:
    condition, parameters = (which or JobFilter()).condition
    return int(store.query(f"SELECT count(*) FROM {_JOBS} WHERE {condition}", parameters).item())


def last_heard_s(store: Database) -> float | None:
    heard_s: float | None = store.query("SELECT max(heard_s) FROM heard").item()
    return heard_s


def last_news_s(store: Database) -> float:
    sql = "SELECT greatest((SELECT epoch(max(stored_at)) FROM jobs), (SELECT max(heard_s) FROM heard), 0)"
    return float(store.query(sql).item())


def brief_findings(store: Database, *, job: str | None = None, node: str | None = None) -> list[Finding]:
    """The newest."""
    chosen = """
        SELECT id FROM findings WHERE ($job::VARCHAR IS NULL OR job = $job)
            AND ($node::VARCHAR IS NULL OR list_contains(nodes || suspects, $node))
        ORDER BY stored_at DESC, id LIMIT $most
    """
    return _brief(store, f"id IN ({chosen})", {"job": job, "node": node, "most": _FINDINGS_READ})


def open_incidents(store: Database, jobs: Iterable[KnownJob], since_s: float) -> list[Finding]:
    """All findings of the incidents that are open in these attempts, or outside any job since then."""
    chosen = f"""
        SELECT {_INCIDENT} FROM findings
        WHERE status = 'open' AND (
            attempt || ':' || job IN (SELECT unnest($attempts::VARCHAR[]))
            OR epoch(stored_at) >= $since AND job NOT IN (SELECT job FROM jobs)
        ) ORDER BY stored_at DESC, id LIMIT $most
    """
    attempts = [f"{job.attempt}:{job.job}" for job in jobs]
    given = {"attempts": attempts, "since": since_s, "most": _FINDINGS_READ}
    return _brief(store, f"{_INCIDENT} IN ({chosen})", given)


def costliest_incidents(store: Database, page: Page, without: Iterable[Finding] = ()) -> list[Finding]:
    """All findings of a page of incidents, by GPU-hours lost. Those of `without` are passed over."""
    chosen = f"""
        SELECT {_INCIDENT} AS name FROM findings WHERE name NOT IN (SELECT unnest(?::VARCHAR[])) GROUP BY name
        ORDER BY coalesce(sum(gpu_hours_lost), 0) DESC, max(stored_at) DESC, name {page.sql}
    """
    return _brief(store, f"{_INCIDENT} IN ({chosen})", [[one.incident or one.id for one in without]])


def _brief(store: Database, condition: str, parameters: Parameters) -> list[Finding]:
    """With only the advice for evidence."""
    with store.transaction():
        chosen = row_ids(store, condition, parameters)
        rows = store.rows(
            f"SELECT * REPLACE (evidence ->> 'advice' AS evidence) FROM findings WHERE {chosen} "
            "ORDER BY stored_at DESC, id"
        )
    return [from_plain(Finding, row | {"evidence": {"advice": row["evidence"] or ""}}) for row in rows]


def incident_count(store: Database) -> int:
    return int(store.query(f"SELECT count(DISTINCT {_INCIDENT}) FROM findings").item())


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


def node_names(store: Database) -> list[str]:
    """With those that only a finding names, as one from a kernel log does."""
    sql = """
        SELECT node FROM seen_nodes
        UNION FROM (SELECT unnest(nodes || suspects) AS node FROM findings)
        WHERE NOT starts_with(node, 'rank ')
    """
    return store.query(sql)["node"].to_list()


def changes(store: Database, page: Page, node: str | None = None) -> list[Entry]:
    """The log of the fleet or of one node, the newest first."""
    sql = f"FROM node_log WHERE $1::VARCHAR IS NULL OR node = $1 ORDER BY number DESC {page.sql}"
    return [from_plain(Entry, row) for row in store.rows(sql, [node])]


def change_count(store: Database, node: str | None = None) -> int:
    return int(
        store.query("SELECT count(*) FROM node_log WHERE $1::VARCHAR IS NULL OR node = $1", [node]).item()
    )


def plan_list(store: Database, most: int) -> list[dict[str, object]]:
    """The newest first."""
    sql = """
        SELECT id, created_at, connections, planned_seconds, ecmp_seconds, head ->> '$.fabric.kind' AS kind
        FROM plans ORDER BY number DESC LIMIT ?
    """
    return store.rows(sql, [most])
