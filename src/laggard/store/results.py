"""Writing and reading verdicts, findings and summaries."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from datetime import UTC, datetime, timedelta
from typing import Any

import polars as pl

from laggard.schema.errors import LaggardError
from laggard.schema.findings import Finding, InputReport, JobSummary, finding_order
from laggard.schema.goodput import with_goodput
from laggard.schema.queries import NotFoundError, Report, Selection, parse_since
from laggard.schema.records import findings_frame, from_plain, jobs_frame, latest_revisions
from laggard.schema.results import RESULT_TABLES, Results
from laggard.store.database import Database, Parameters
from laggard.store.reviews import keep_reviews

Attempt = tuple[str, int]

_EXPIRING = ("step_times", "rank_windows", "node_scores", "functions", "traffic", "exchanges")
# Data without a clock counts from when it was stored.
UPDATED = "coalesce(try_cast(updated_at AS TIMESTAMP), stored_at)"
_NEWEST_FIRST = "detected_at DESC NULLS LAST, id"
_JOB_RUNS = """NOT EXISTS (
    FROM jobs WHERE jobs.job = findings.job
    AND (jobs.attempt > findings.attempt OR jobs.attempt = findings.attempt AND ended)
)"""


@dataclass(frozen=True)
class Page:
    limit: int
    offset: int = 0

    @property
    def sql(self) -> str:
        return f"LIMIT {self.limit:d} OFFSET {self.offset:d}"


class Store(Database):
    def write(self, results: Results) -> None:
        """Storing the same results again, or older ones, changes no finding and no verdict."""
        with self.transaction():
            jobs = self._write_jobs(results.jobs)
            keep_reviews(self, self._write_findings(latest_revisions(results.findings)), jobs)
            for name, table in RESULT_TABLES.items():
                if frames := [frame for of, frame in results.frames if of == name]:
                    self.upsert(name, rows := pl.concat(frames), table.key)
                    if name == "placements":
                        note_nodes(self, rows["node"].unique())

    def forget(self, job: str, attempt: int) -> None:
        with self.transaction():
            for table in ("jobs", "findings", *RESULT_TABLES):
                self.execute(f"DELETE FROM {table} WHERE job = ? AND attempt = ?", [job, attempt])

    def expire(self, keep_days: float) -> None:
        """Drops summaries by when they were stored, so a replay of an old recording keeps its own."""
        oldest = datetime.now(UTC).replace(tzinfo=None) - timedelta(days=min(keep_days, 36500))
        with self.transaction():
            for table in _EXPIRING:
                self.execute(f"DELETE FROM {table} WHERE stored_at < ?", [oldest])

    def write_replay_input(self, attempts: Iterable[Attempt], report: InputReport) -> None:
        """Replaces the report of every earlier replay that this one covers."""
        names = sorted(f"{attempt}:{job}" for job, attempt in attempts)
        with self.transaction():
            self.execute("DELETE FROM inputs WHERE list_has_all(?::VARCHAR[], attempts)", [names])
            self.execute("INSERT INTO inputs VALUES ('replay', ?, ?)", [names, json.dumps(asdict(report))])

    def write_stream_inputs(self, reports: Mapping[str, InputReport]) -> None:
        """Running totals, by the name of what was read."""
        rows = {"source": list(reports), "report": [json.dumps(asdict(one)) for one in reports.values()]}
        self.upsert("inputs", pl.DataFrame(rows), ["source"])

    def report(self, selection: Selection) -> Report:
        with self.transaction():
            findings = self.findings(selection)
            jobs = self.jobs(selection.job)
            if selection.open:
                # A finding keeps its status when its job ends, as the verdict rests on it.
                latest = {job.job: job.attempt for job in jobs}
                over = {(job.job, job.attempt) for job in jobs if job.ended or job.attempt < latest[job.job]}
                findings = [finding for finding in findings if (finding.job, finding.attempt) not in over]
            if selection.node or selection.since or selection.open:
                concerned = {(finding.job, finding.attempt) for finding in findings}
                jobs = [job for job in jobs if (job.job, job.attempt) in concerned]
            return Report(jobs, findings, self.input())

    def jobs(self, job: str | None = None) -> list[JobSummary]:
        sql = "SELECT * FROM jobs WHERE $1::VARCHAR IS NULL OR job = $1 ORDER BY job, attempt"
        return [from_plain(JobSummary, row) for row in self.rows(sql, [job])]

    def jobs_named(self, names: Iterable[str]) -> list[JobSummary]:
        sql = "SELECT * FROM jobs WHERE list_contains(?::VARCHAR[], job) ORDER BY job, attempt"
        return [from_plain(JobSummary, row) for row in self.rows(sql, [sorted(set(names))])]

    def findings(self, selection: Selection | None = None) -> list[Finding]:
        return self.findings_where(*_condition(selection or Selection()))

    def report_page(self, selection: Selection, page: Page) -> tuple[Report, int]:
        """A page of `report`'s findings with their jobs, and the count of all. The newest come first."""
        condition, parameters = _condition(selection)
        if selection.open:
            condition += f" AND {_JOB_RUNS}"
        chosen = f"SELECT id FROM findings WHERE {condition} ORDER BY {_NEWEST_FIRST} {page.sql}"
        with self.transaction():
            findings = self.findings_where(f"id IN ({chosen})", parameters)
            total = self.query(f"SELECT count(*) FROM findings WHERE {condition}", parameters).item()
            concerned = {(finding.job, finding.attempt) for finding in findings}
            named = self.jobs_named(name for name, _ in concerned)
            jobs = [job for job in named if (job.job, job.attempt) in concerned]
            return Report(jobs, findings, self.input()), total

    def findings_where(self, condition: str, parameters: Parameters) -> list[Finding]:
        with self.transaction():
            rows = self.rows(f"SELECT * FROM findings WHERE {row_ids(self, condition, parameters)}")
        return sorted(map(_finding, rows), key=finding_order)

    def finding(self, id_prefix: str) -> Finding:
        rows = self.rows("SELECT * FROM findings WHERE starts_with(id, ?) ORDER BY id LIMIT 5", [id_prefix])
        if not rows:
            raise NotFoundError(f"no finding's id starts with {id_prefix!r}; `laggard findings` lists them")
        if len(rows) > 1 and rows[0]["id"] != id_prefix:
            ids = ", ".join(row["id"] for row in rows)
            raise LaggardError(f"more than one finding's id starts with {id_prefix!r}: {ids}")
        return _finding(rows[0])

    def frame(self, table: str, page: Page | None = None) -> pl.DataFrame:
        """One of `RESULT_TABLES`, in key order."""
        if table not in RESULT_TABLES:
            raise NotFoundError(f"no table {table!r}; there are {', '.join(RESULT_TABLES)}")
        spec = RESULT_TABLES[table]
        cut = f"ORDER BY {', '.join(spec.key)} {page.sql}" if page else ""
        return spec.frame(self.query(f"SELECT * FROM {table} {cut}")).sort(spec.key)

    def exchanges_around(self, findings: Iterable[Finding]) -> pl.DataFrame:
        """The rows of these findings, and those of the jobs that have run since the first of them began."""
        findings = list(findings)
        began = min((one.started_at for one in findings if one.started_at), default=None)
        rows = self.query(
            "SELECT e.* FROM exchanges e JOIN jobs j USING (job, attempt) "
            "WHERE list_contains(?, e.finding) OR (e.finding = '' AND j.updated_at >= ?::VARCHAR)",
            [[one.id for one in findings], began],
        )
        return RESULT_TABLES["exchanges"].frame(rows)

    def input(self) -> InputReport:
        total = InputReport()
        for row in self.rows("SELECT report FROM inputs ORDER BY source, attempts"):
            part = from_plain(InputReport, json.loads(row["report"]))
            total.rows += part.rows
            total.rejected_rows += part.rejected_rows
            total.late_rows += part.late_rows
            total.skipped_files += [file for file in part.skipped_files if file not in total.skipped_files]
            total.notes += [note for note in part.notes if note not in total.notes]
        return total

    def _write_jobs(self, jobs: list[JobSummary]) -> list[JobSummary]:
        """Returns those that were not older than the stored ones, as `_write_findings` does."""
        if not jobs:
            return []
        stored = {(job.job, job.attempt): job for job in self.jobs_named(job.job for job in jobs)}
        written: dict[Attempt, JobSummary] = {}
        for job in jobs:
            key = job.job, job.attempt
            before = written.get(key) or stored.get(key)
            # A summary has no revision, but one that has seen fewer steps is older.
            if before is None or job.steps >= before.steps:
                written[key] = job
        # An attempt's goodput covers the earlier ones, which the worker may have forgotten.
        attempts = with_goodput((stored | written).values())
        changed = [
            job for job in attempts if (key := (job.job, job.attempt)) in written or job != stored[key]
        ]
        self.upsert("jobs", jobs_frame(changed, with_accounts=True), ["job", "attempt"])
        return list(written.values())

    def _write_findings(self, findings: list[Finding]) -> list[Finding]:
        if not findings:
            return []
        sql = "SELECT id, revision FROM findings WHERE list_contains(?, id)"
        revisions = {row["id"]: row["revision"] for row in self.rows(sql, [[one.id for one in findings]])}
        newer = [finding for finding in findings if finding.revision >= revisions.get(finding.id, 0)]
        evidence = pl.Series("evidence", [json.dumps(asdict(one.evidence)) for one in newer], pl.String)
        self.upsert("findings", findings_frame(newer).with_columns(evidence), ["id"])
        return newer


def _condition(selection: Selection) -> tuple[str, list[object]]:
    conditions = {
        "job = ?": selection.job,
        "list_contains(nodes || suspects, ?)": selection.node,
        f"{UPDATED} >= ?": None if selection.since is None else parse_since(selection.since),
        "status = ?": "open" if selection.open else None,
    }
    given: dict[str, object] = {sql: value for sql, value in conditions.items() if value is not None}
    return " AND ".join(given) or "true", list(given.values())


def row_ids(store: Database, condition: str, parameters: Parameters) -> str:
    """The same condition on `findings`, by row ids, which hold until the transaction ends.

    DuckDB reads the wide columns of every row for most conditions, and only those of the chosen for this one.
    """
    chosen = store.query(f"SELECT rowid FROM findings WHERE {condition}", parameters)["rowid"]
    return f"rowid IN ({', '.join(map(str, chosen))})" if chosen.len() else "false"


def note_nodes(store: Database, names: Iterable[str | None]) -> None:
    sql = "INSERT INTO seen_nodes SELECT unnest(?::VARCHAR[]) EXCEPT SELECT node FROM seen_nodes"
    store.execute(sql, [[name for name in names if name]])


def _finding(row: dict[str, Any]) -> Finding:
    return from_plain(Finding, row | {"evidence": json.loads(row["evidence"])})
