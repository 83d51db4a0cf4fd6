"""Rows that have been read, and wait for their job's turn at the detectors."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import polars as pl

from laggard.ingest.live.rows import LiveRows
from laggard.pipeline import snapshot
from laggard.schema.tables import TABLES, Batch
from laggard.schema.validation import Conformed

# Agents go on sampling a node whatever its job does, so these say nothing of whether the job is alive.
SAMPLE_TABLES = ("gpus", "nics")


@dataclass
class Inbox:
    """One job's. Times are on the monotonic clock, and decide only when its turn comes."""

    tables: dict[str, pl.DataFrame] = field(default_factory=dict)
    rows: int = 0
    since_s: float = 0.0
    """When the oldest of these rows was read."""
    stepped_s: float = field(default_factory=time.monotonic)
    """When the job's latest step was read."""
    step_s: float = 0.0
    """Its usual step time, once that is known."""
    stands: bool = False
    """It had stood still at its last turn."""
    urgent: bool = False
    """The rows tell of an end or an Xid, or that a standstill is over."""

    @property
    def shows_life(self) -> bool:
        return any(table not in SAMPLE_TABLES for table in self.tables)

    def add(self, batch: Batch) -> None:
        if not self.tables:
            self.since_s = time.monotonic()
        _append(self.tables, batch.table, batch.rows)
        self.rows += batch.rows.height
        if batch.table == "steps":
            self.stepped_s, self.urgent = time.monotonic(), self.urgent or self.stands
        elif batch.table == "events":
            self.urgent |= bool((batch.rows["event"] != "started").any())
        elif batch.table == "gpus":
            self.urgent |= has_xid(batch.rows)

    def take(self) -> list[Batch]:
        """As if all had come in one poll."""
        live = LiveRows()
        for table, rows in _compacted(self.tables).items():
            live.add(table, Conformed(rows, []))
        self.tables, self.rows, self.urgent = {}, 0, False
        return live.batches()


def has_xid(gpus: pl.DataFrame) -> bool:
    return bool(gpus["xid"].max())


def dump_inboxes(inboxes: Iterable[Inbox]) -> bytes:
    tables: dict[str, pl.DataFrame] = {}
    for inbox in inboxes:
        inbox.tables = _compacted(inbox.tables)  # So that the next checkpoint finds few pieces.
        for table, rows in inbox.tables.items():
            _append(tables, table, rows)
    return snapshot.dump(_compacted(tables))


def load_inboxes(data: bytes) -> Iterator[Batch]:
    for table, rows in snapshot.load(data).items():
        yield Batch(table, TABLES[table].frame(rows))


def _append(tables: dict[str, pl.DataFrame], table: str, rows: pl.DataFrame) -> None:
    if table in tables:
        tables[table].vstack(rows, in_place=True)
    else:
        tables[table] = rows.clone()


def _compacted(tables: dict[str, pl.DataFrame]) -> dict[str, pl.DataFrame]:
    # A fixed order, because the order of arrival differs when messages are read again.
    return {table: tables[table].rechunk() for table in TABLES if table in tables}
