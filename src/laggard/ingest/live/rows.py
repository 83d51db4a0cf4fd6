"""Valid rows from a piece of live data: a Kafka message, or the new end of a growing file."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import polars as pl

from laggard.files.tables import read_json_lines
from laggard.schema.errors import LaggardError
from laggard.schema.tables import TABLES, Batch, split_by_attempt
from laggard.schema.validation import Conformed, conform

_TABLE_ORDER = {"events": -3, "ranks": -2, "groups": -1, "steps": 1}

Jobs = str | pl.Series
"""One job for all rows, or one for each, in which case none may be rejected."""


def conform_json_lines(table: str, data: bytes, job: Jobs) -> Conformed:
    """Live data is UTF-8. Rows that need a job and name none get `job`."""
    (piece,) = read_json_lines([data.decode(errors="replace")], [*TABLES[table].columns, "format"])
    conformed = conform_for_job(table, piece.rows, job)
    return Conformed(conformed.rows, [problem for problem, _ in piece.unreadable] + conformed.problems)


def conform_for_job(table: str, raw: pl.DataFrame, job: Jobs) -> Conformed:
    conformed = conform(table, raw, optional=["job"])
    rows = conformed.rows
    if isinstance(job, pl.Series) and job.len() != rows.height:
        raise LaggardError("it is not known whose rows were rejected")
    if "job" in TABLES[table].required and rows["job"].has_nulls():
        rows = rows.with_columns(rows["job"].fill_null(job))
    return Conformed(rows, conformed.problems)


@dataclass
class LiveRows:
    """What some pieces gave."""

    rejected_rows: int = 0
    notes: list[str] = field(default_factory=list)
    _batches: list[Batch] = field(default_factory=list)

    def add(self, table: str, conformed: Conformed) -> None:
        if conformed.rows.height:
            self._batches.append(Batch(table, conformed.rows))
        self.rejected_rows += conformed.rejected
        # A note is the same for every row with its defect, so that a long stream keeps few.
        self.notes += [
            f"Rows of `{table}` were {'rejected' if problem.rejected else 'kept in part'}: {problem.reason}."
            for problem in conformed.problems
        ]

    def batches(self) -> list[Batch]:
        """First the starts, which say whose layout follows; and last what closes steps and ends jobs."""
        return list(ends_last(sorted(self._batches, key=lambda batch: _TABLE_ORDER.get(batch.table, 0))))


def ends_last(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Holds back `finished` and `crashed` events until rows of another attempt come, or none do.

    A worker frees the state of a job that has ended and is quiet, and a sender may be held up for any time.
    """
    held: list[Batch] = []
    for batch in batches:
        if held and split_by_attempt(batch.rows).keys().isdisjoint(split_by_attempt(held[0].rows)):
            yield from held
            held = []
        if batch.table == "events":
            starts = batch.rows["event"] == "started"
            if not starts.all():
                held.append(Batch("events", batch.rows.filter(~starts)))
            batch = Batch("events", batch.rows.filter(starts))
        if batch.rows.height:
            yield batch
    yield from held
