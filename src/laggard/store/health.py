"""The node lifecycle in the database: states, the log, pending actions and sweep measurements."""

import difflib
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from typing import Any

import polars as pl

from laggard.schema.findings import Finding, JobSummary
from laggard.schema.node_health import Action, Decision, Entry, Fleet, Measurement, Memory, Node, Overview
from laggard.schema.queries import NotFoundError
from laggard.schema.records import from_plain
from laggard.store.database import Database
from laggard.store.labels import drop_labels, write_labels
from laggard.store.results import note_nodes, row_ids
from laggard.store.reviews import write_reviews

_RECENT_ENTRIES = 50
# A finding is stamped when its transaction begins, and is seen only when that ends.
OVERLAP_S = 60
_SUGGESTIONS = 3
_LONGEST_HOST = 63
IDLE_NODE_MODEL = "idle node"
"""The `model` of a server's findings outside any job, which tells them from a replay's."""


@dataclass
class Cursor:
    """The policy has assessed every finding that was stored before `stored_s`, except the deferred ones."""

    stored_s: float = 0.0
    deferred: list[str] = field(default_factory=list)


def load_fleet(store: Database) -> Fleet:
    with store.transaction():
        nodes = [from_plain(Node, json.loads(row["data"])) for row in store.rows("SELECT data FROM nodes")]
        parts = {row["part"]: json.loads(row["data"]) for row in store.rows("SELECT * FROM policy_state")}
    return Fleet(
        {node.name: node for node in nodes},
        {action["id"]: from_plain(Action, action) for action in parts.get("pending", [])},
        from_plain(Memory, parts.get("memory", {})),
    )


def commit(store: Database, before: Fleet, decision: Decision) -> None:
    """States, log and actions are written in one transaction, so a crash cannot separate them."""
    after = decision.fleet
    changed = [node for node in after.nodes.values() if node != before.nodes.get(node.name)]
    with store.transaction():
        rows = [(node.name, node.state, json.dumps(asdict(node))) for node in changed]
        store.upsert("nodes", pl.DataFrame(rows, ["node", "state", "data"], orient="row"), ["node"])
        if (after.pending, after.memory) != (before.pending, before.memory):
            pending = [asdict(action) for action in after.pending.values()]
            parts = {
                "part": ["pending", "memory"],
                "data": [json.dumps(pending), json.dumps(asdict(after.memory))],
            }
            store.upsert("policy_state", pl.DataFrame(parts), ["part"])
        _append(store, decision.entries)
        if decision.reviewed:
            write_reviews(store, decision.reviewed)
            drop_labels(store, [finding.id for finding in decision.reviewed])
        write_labels(store, decision.labels)


def overview(store: Database, node: str | None = None) -> Overview:
    """Every known node with the latest lines of the log, or one node with all of its own."""
    with store.transaction():
        fleet = load_fleet(store)
        known = store.query("SELECT node FROM seen_nodes")["node"]
        history = log_entries(store, node)
    nodes = {name: Node(name) for name in known} | fleet.nodes
    if node is not None and node not in nodes:
        raise NotFoundError(unknown_node(store, node))
    return Overview(
        [nodes[name] for name in sorted(nodes) if node in (None, name)],
        [action for action in fleet.pending.values() if node in (None, action.node)],
        [incident for incident in fleet.memory.incidents if node is None or node in incident.nodes],
        fleet.memory.breaker,
        history,
    )


def unknown_node(store: Database, name: str) -> str:
    """A warning, with the names that may have been meant. Empty if a job or the log has named the node."""
    known = store.query("SELECT node FROM seen_nodes UNION SELECT node FROM nodes")["node"].to_list()
    if name in known:
        return ""
    # A domain or a capital letter is as likely a slip as a wrong digit.
    by_host = {one.lower().partition(".")[0]: one for one in sorted(known)}
    host = name.strip().lower().partition(".")[0][:_LONGEST_HOST]
    close = difflib.get_close_matches(host, by_host, _SUGGESTIONS)
    # A cluster's names are all much alike, so only the best are worth showing.
    likeness = {one: difflib.SequenceMatcher(None, one, host).ratio() for one in close}
    meant = " or ".join(by_host[one] for one in sorted(close) if likeness[one] == likeness[close[0]])
    hint = f"did you mean {meant}?" if close else "`laggard nodes --all` lists the nodes"
    return f"nothing is known of a node {name!r}; {hint}"


def node_count(store: Database) -> int:
    sql = "SELECT count(*) AS count FROM (SELECT node FROM seen_nodes UNION SELECT node FROM nodes)"
    return int(store.rows(sql)[0]["count"])


def log_entries(store: Database, node: str | None = None) -> list[Entry]:
    """Oldest first."""
    if node is None:
        rows = store.rows("SELECT * FROM node_log ORDER BY number DESC LIMIT ?", [_RECENT_ENTRIES])[::-1]
    else:
        rows = store.rows("SELECT * FROM node_log WHERE node = ? ORDER BY number", [node])
    return [from_plain(Entry, row) for row in rows]


def last_entry(store: Database) -> int:
    return int(store.rows("SELECT coalesce(max(number), 0) AS last FROM node_log")[0]["last"])


def entries_after(store: Database, number: int) -> dict[int, Entry]:
    rows = store.rows("SELECT * FROM node_log WHERE number > ? ORDER BY number", [number])
    return {row["number"]: from_plain(Entry, row) for row in rows}


def webhook_cursor(store: Database, webhook: str) -> int:
    """A new webhook starts at the end of the log."""
    rows = store.rows("SELECT number FROM webhook_cursors WHERE webhook = ?", [webhook])
    if rows:
        return int(rows[0]["number"])
    move_webhook_cursor(store, webhook, number := last_entry(store))
    return number


def move_webhook_cursor(store: Database, webhook: str, number: int) -> None:
    store.upsert("webhook_cursors", pl.DataFrame({"webhook": [webhook], "number": [number]}), ["webhook"])


def read_cursor(store: Database) -> Cursor:
    rows = store.rows("SELECT data FROM policy_state WHERE part = 'cursor'")
    return from_plain(Cursor, json.loads(rows[0]["data"])) if rows else Cursor()


def write_cursor(store: Database, cursor: Cursor) -> None:
    row = {"part": ["cursor"], "data": [json.dumps(asdict(cursor))]}
    store.upsert("policy_state", pl.DataFrame(row), ["part"])


def findings_to_assess(store: Database, cursor: Cursor, updated_since_s: float) -> list[Finding]:
    """Those past the cursor, and those open and recent. Their evidence is only the attribution.

    What `replay` stored is left out, however recent it is: a replay never leads to an action.
    """
    wanted = """
        (stored_at >= ? OR id IN (SELECT unnest(?::VARCHAR[])) OR status = 'open' AND updated_at >= ?)
        AND attempt || ':' || job NOT IN (SELECT unnest(attempts) FROM inputs WHERE source = 'replay')
        AND (job != '' OR model = ?)
    """
    updated = _utc(updated_since_s).isoformat(timespec="seconds")
    with store.transaction():
        chosen = row_ids(store, wanted, [_utc(cursor.stored_s), cursor.deferred, updated, IDLE_NODE_MODEL])
        rows = store.rows(
            "SELECT * REPLACE (json_object('attribution', evidence -> 'attribution') AS evidence) "
            f"FROM findings WHERE {chosen} ORDER BY updated_at, id"
        )
    return [from_plain(Finding, row | {"evidence": json.loads(row["evidence"])}) for row in rows]


def latest_attempts(store: Database, jobs: Iterable[str]) -> dict[str, JobSummary]:
    sql = "SELECT * FROM jobs WHERE list_contains(?::VARCHAR[], job) ORDER BY attempt"
    return {row["job"]: from_plain(JobSummary, row) for row in store.rows(sql, [sorted(set(jobs))])}


def gpu_uuids(store: Database, findings: Iterable[Finding]) -> dict[tuple[str, str], dict[int, str]]:
    sql = """
        SELECT f.id, p.node, p.rank, p.gpu_uuid FROM findings f JOIN placements p USING (job, attempt)
        WHERE list_contains(?::VARCHAR[], f.id) AND list_contains(f.nodes, p.node) AND p.gpu_uuid IS NOT NULL
    """
    uuids: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    for row in store.rows(sql, [[finding.id for finding in findings]]):
        uuids[row["id"], row["node"]][row["rank"]] = row["gpu_uuid"]
    return dict(uuids)


def busy_by_node(store: Database, heard_since_s: float) -> dict[str, bool]:
    """Every known node, and whether one runs there now. For clusters without a scheduler."""
    sql = """
        WITH running AS (
            SELECT job, max(attempt) AS attempt FROM jobs GROUP BY job
            HAVING NOT arg_max(ended, attempt) AND max(stored_at) >= ?
        )
        SELECT node, node IN (
            SELECT node FROM placements SEMI JOIN running USING (job, attempt) WHERE node IS NOT NULL
        ) AS busy FROM seen_nodes
    """
    return {row["node"]: row["busy"] for row in store.rows(sql, [_utc(heard_since_s)])}


def read_measurements(store: Database) -> list[Measurement]:
    return [from_plain(Measurement, row) for row in store.rows("SELECT * FROM sweep_measurements")]


def write_measurements(store: Database, measurements: Sequence[Measurement]) -> None:
    if measurements:
        frame = pl.DataFrame([asdict(one) | {"nodes": list(one.nodes)} for one in measurements]).drop("error")
        store.upsert("sweep_measurements", frame, ["test", "setup", "nodes", "device"])


def _append(store: Database, entries: list[Entry]) -> None:
    """A finding from the past enters a node's history once, however often its topic is replayed."""
    if past := [entry.finding for entry in entries if entry.event == "past"]:
        sql = "SELECT DISTINCT node, finding FROM node_log WHERE finding IN (SELECT unnest(?))"
        known = {(row["node"], row["finding"]) for row in store.rows(sql, [past])}
        entries = [one for one in entries if one.event != "past" or (one.node, one.finding) not in known]
    if entries:
        numbered = enumerate(entries, last_entry(store) + 1)
        rows: list[dict[str, Any]] = [{"number": number, **asdict(entry)} for number, entry in numbered]
        store.insert(
            "node_log", pl.DataFrame(rows, schema_overrides={"state": pl.String, "time_s": pl.Float64})
        )
        note_nodes(store, (entry.node for entry in entries))


def _utc(unix_s: float) -> datetime:
    return datetime.fromtimestamp(unix_s, UTC).replace(tzinfo=None)
