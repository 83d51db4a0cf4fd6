"""Evaluations of detectors, and the stored candidates that labels refer to."""

import json
from typing import Any

import polars as pl

from laggard.store.database import Database


def write_evaluation(store: Database, summary: dict[str, Any], nodes: pl.DataFrame) -> None:
    with store.transaction():
        number = store.rows("SELECT coalesce(max(id), 0) + 1 AS id FROM evaluations")[0]["id"]
        store.execute("INSERT INTO evaluations (id, summary) VALUES (?, ?)", [number, json.dumps(summary)])
        store.insert("evaluation_nodes", nodes.with_columns(evaluation=number))


def latest_evaluation(store: Database) -> dict[str, Any] | None:
    rows = store.rows("SELECT summary FROM evaluations ORDER BY id DESC LIMIT 1")
    return json.loads(rows[0]["summary"]) if rows else None


def labelled_candidates(store: Database) -> pl.DataFrame:
    """For each label, oldest first: the strongest candidate of that node in its last job before the label.

    A later label on the same node and job corrects an earlier one.
    """
    return store.query(
        """
        WITH earlier AS (
            SELECT s.*, l.healthy, l.time, l.rowid AS label,
                max(s.stored_at) OVER (PARTITION BY l.rowid, s.job, s.attempt) AS job_stored_at
            FROM labels l JOIN node_scores s ON s.node = l.node AND s.stored_at <= l.time
        ), paired AS (
            SELECT job, attempt, node, features, healthy, time FROM earlier
            QUALIFY row_number() OVER (PARTITION BY label ORDER BY job_stored_at DESC, score DESC, step) = 1
        )
        SELECT * FROM paired
        QUALIFY row_number() OVER (PARTITION BY job, attempt, node ORDER BY time DESC) = 1
        ORDER BY time, node
        """
    )
