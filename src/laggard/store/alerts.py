"""The ledgers of alerts, and the findings that can change them."""

import json
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

import polars as pl

from laggard.schema.alerts import Ledger
from laggard.schema.findings import Finding
from laggard.schema.records import from_plain
from laggard.store.database import Database
from laggard.store.health import IDLE_NODE_MODEL
from laggard.store.results import row_ids


def read_ledger(store: Database, destination: str) -> Ledger | None:
    rows = store.rows("SELECT ledger FROM alerts WHERE destination = ?", [destination])
    return from_plain(Ledger, json.loads(rows[0]["ledger"])) if rows else None


def write_ledger(store: Database, destination: str, ledger: dict[str, Any]) -> None:
    row = {"destination": [destination], "ledger": [json.dumps(ledger)]}
    store.upsert("alerts", pl.DataFrame(row), ["destination"])


def drop_ledger(store: Database, destination: str) -> None:
    store.execute("DELETE FROM alerts WHERE destination = ?", [destination])


def undelivered(store: Database, destinations: Iterable[str]) -> int:
    sql = """
        SELECT coalesce(sum(json_array_length(ledger, 'outbox')), 0) AS count
        FROM alerts WHERE list_contains(?::VARCHAR[], destination)
    """
    return int(store.rows(sql, [list(destinations)])[0]["count"])


def changed_findings(store: Database, stored_since_s: float) -> list[Finding]:
    """Without their evidence, and without those that `replay` stored."""
    condition = """
        stored_at >= ?
        AND attempt || ':' || job NOT IN (SELECT unnest(attempts) FROM inputs WHERE source = 'replay')
        AND (job != '' OR model = ?)
    """
    since = datetime.fromtimestamp(stored_since_s, UTC).replace(tzinfo=None)
    return _findings(store, condition, [since, IDLE_NODE_MODEL])


def findings_by_id(store: Database, ids: list[str]) -> list[Finding]:
    """Without their evidence."""
    return _findings(store, "id IN (SELECT unnest(?::VARCHAR[]))", [ids]) if ids else []


def heard_times(store: Database) -> dict[str, float]:
    return {row["job"]: row["heard_s"] for row in store.rows("SELECT job, heard_s FROM heard")}


def nodes_of_ranks(store: Database, job: str, attempt: int, ranks: list[int]) -> list[str]:
    sql = """
        SELECT DISTINCT node FROM placements
        WHERE job = ? AND attempt = ? AND rank IN (SELECT unnest(?::BIGINT[])) AND node IS NOT NULL
        ORDER BY node
    """
    return [row["node"] for row in store.rows(sql, [job, attempt, ranks])]


def _findings(store: Database, condition: str, parameters: list[object]) -> list[Finding]:
    with store.transaction():
        chosen = row_ids(store, condition, parameters)
        rows = (
            store.rows(f"SELECT * EXCLUDE (evidence) FROM findings WHERE {chosen}")
            if chosen != "false"
            else []
        )
    return [from_plain(Finding, row) for row in rows]
