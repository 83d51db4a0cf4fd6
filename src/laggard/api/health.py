"""The node lifecycle, on a database or through a running server."""

import time
from dataclasses import asdict
from pathlib import Path

from laggard.health import orders
from laggard.health.sweep.judge import judge
from laggard.schema.config import load_config
from laggard.schema.node_health import Fleet, Order, OrderAnswer, Overview, SweepReadings, SweepVerdict
from laggard.schema.offenders import Offender
from laggard.schema.records import from_plain
from laggard.service.client import server_for
from laggard.service.node_health.answers import answer_order
from laggard.service.node_health.loop import HealthLoop
from laggard.store import Store, health
from laggard.store.database import missing_database
from laggard.store.offenders import worst_nodes


def overview(db: Path, url: str | None, node: str | None = None) -> Overview:
    if server := server_for(db, url):
        return from_plain(Overview, server.document("/v1/nodes", node=node))
    with Store.open(db, read_only=True) as store:
        return health.overview(store, node)


def worst(db: Path, url: str | None, since: str | None = None) -> list[Offender]:
    if server := server_for(db, url):
        answer = server.document("/v1/nodes/worst", since=since)
        return [from_plain(Offender, node) for node in answer["nodes"]]
    with Store.open(db, read_only=True) as store:
        return worst_nodes(store, since)


def apply_order(
    order: Order, db: Path, url: str | None, config: Path | None, may_create: bool
) -> OrderAnswer:
    if server := server_for(db, url):
        return from_plain(OrderAnswer, server.post("/v1/orders", asdict(order)))
    policy, is_new = load_config(config).policy, not db.exists()
    if is_new:
        if not may_create or order.is_review or not db.parent.is_dir():
            raise missing_database(db)
        # Neither a dry run nor a refused order should leave a new database behind.
        entries = orders.apply_order(Fleet(), order, policy, time.time()).entries
        if order.dry_run:
            return OrderAnswer(entries, f"A dry run: nothing has changed, and {db} does not exist yet.")
    with Store.open(db, read_only=order.dry_run) as store:
        answer = answer_order(HealthLoop(store, policy), store, policy, order)
    if is_new:
        answer.warnings.insert(0, f"{db} did not exist, so this order is in a new database")
    return answer


def accept_sweep(
    readings: SweepReadings, db: Path | None, url: str | None, config: Path | None
) -> list[SweepVerdict]:
    """Without a database or a server, the verdicts are only returned."""
    if server := server_for(db, url):
        answer = server.post("/v1/sweeps", asdict(readings))
        return [from_plain(SweepVerdict, verdict) for verdict in answer["verdicts"]]
    policy = load_config(config).policy
    if db is None:
        return judge(readings, policy.sweep)
    with Store.open(db) as store:
        return HealthLoop(store, policy).accept_sweep(readings)
