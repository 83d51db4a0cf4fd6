"""Evaluations of detectors."""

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
