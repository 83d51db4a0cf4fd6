"""Labels: what sweeps and operators said of nodes, for the next model version."""

from collections.abc import Iterable

import polars as pl

from laggard.schema.actions import Label
from laggard.store.database import Database


def write_labels(store: Database, labels: Iterable[Label]) -> None:
    for label in labels:
        store.execute(
            "INSERT INTO labels VALUES (?, ?, ?, ?, make_timestamp(?::BIGINT))",
            [label.node, label.healthy, label.source, label.reason, round(label.time_s * 1e6)],
        )


def read_labels(store: Database) -> pl.DataFrame:
    """`node`, `healthy`, `source`, `reason` and `time` (UTC), oldest first."""
    return store.query("SELECT * FROM labels ORDER BY time, rowid")
