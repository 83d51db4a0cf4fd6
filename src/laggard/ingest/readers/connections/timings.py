"""What one process's plugin wrote, with ranks as its communicators number them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from laggard.ingest.readers.common.communicators import numbered_by_kind
from laggard.schema.errors import LaggardError
from laggard.schema.tables import MAX_RANKS

LARGEST = 1 << 52
"""Microseconds below this fit 64 bits as nanoseconds."""

Operation = tuple[str, int, int | None, str, int | None, int, int, int | None]
Transfer = tuple[str, int, int, str, int, int, int]
"""Rows with the columns of `_OPERATIONS` and `_TRANSFERS`."""

_TEXT, _INT = pl.String(), pl.Int64()
_OPERATIONS = {
    "group": _TEXT,
    "group_rank": _INT,
    "peer": _INT,
    "op": _TEXT,
    "seq": _INT,
    "start_ns": _INT,
    "duration_ns": _INT,
    "bytes": _INT,
}
_TRANSFERS = {
    "group": _TEXT,
    "group_rank": _INT,
    "peer": _INT,
    "connection": _TEXT,
    "time_ns": _INT,
    "bytes": _INT,
    "duration_ns": _INT,
}


@dataclass
class Timings:
    advice: str
    """What to turn on, if the plugin timed no connection."""
    shared_clock: bool = True
    """False where each process counts from its own start."""
    pid: int | None = None
    members: set[tuple[str, int]] = field(default_factory=set)
    """Each communicator, with the process's rank in it."""
    operations: list[Operation] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    problems: dict[str, tuple[int, int]] = field(default_factory=dict)
    """By cause, the first line that has it and how many do."""

    def reject(self, line: int, cause: str) -> None:
        first, count = self.problems.get(cause, (line, 0))
        self.problems[cause] = first, count + 1

    def operation_rows(self) -> pl.DataFrame:
        """Sends and receives have no number of their own, so they take their time in microseconds."""
        rows = pl.DataFrame(self.operations, _OPERATIONS, orient="row")
        return rows.with_columns(
            seq=numbered_by_kind(pl.col("seq").fill_null(pl.col("start_ns") // 1000), pl.col("op")),
            end_ns=pl.col("start_ns") + pl.col("duration_ns"),
        )

    def transfer_rows(self) -> pl.DataFrame:
        """Operations that were launched together share a time, and become one row."""
        rows = pl.DataFrame(self.transfers, _TRANSFERS, orient="row")
        key = "group", "group_rank", "peer", "connection", "time_ns"
        return rows.group_by(key, maintain_order=True).agg(pl.col("bytes", "duration_ns").sum())


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise LaggardError("the line is not a whole JSON object")
    return value


def number(fields: Mapping[str, Any], key: str, below: int = LARGEST) -> float:
    value = fields.get(key)
    if value is None:
        raise LaggardError(f"'{key}' is missing")
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < below:
        raise LaggardError(f"'{key}' is not a number from 0 to {below - 1:,}")
    return value


def rank_in(fields: Mapping[str, Any], key: str) -> int:
    return int(number(fields, key, MAX_RANKS))


def nanoseconds(microseconds: float) -> int:
    """A float cannot hold a Unix time in nanoseconds, so the whole part is multiplied alone."""
    return int(microseconds) * 1000 + round(microseconds % 1 * 1000)
