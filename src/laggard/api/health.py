"""The node lifecycle, on a database or through a running server."""

import time
from dataclasses import asdict
from pathlib import Path

from laggard.health import orders
from laggard.health.sweep.judge import judge
from laggard.schema.config import load_config
from laggard.schema.node_health import Entry, Fleet, Order, Overview, SweepReadings, SweepVerdict
from laggard.schema.offenders import Offender
from laggard.schema.records import from_plain
from laggard.service.client import Client
from laggard.service.node_health.loop import HealthLoop
from laggard.store import Store, health
from laggard.store.offenders import worst_nodes


def overview(db: Path, url: str | None, node: str | None = None) -> Overview:
    if url:
        return from_plain(Overview, Client(url).document("/v1/nodes", node=node))
    with Store.open(db, read_only=True) as store:
        return health.overview(store, node)


def worst(db: Path, url: str | None, since: str | None = None) -> list[Offender]:
    if url:
        answer = Client(url).document("/v1/nodes/worst", since=since)
        return [from_plain(Offender, node) for node in answer["nodes"]]
    with Store.open(db, read_only=True) as store:
        return worst_nodes(store, since)


def apply_order(order: Order, db: Path, url: str | None, config: Path | None) -> list[Entry]:
    if url:
        return [
            from_plain(Entry, entry) for entry in Client(url).post("/v1/orders", asdict(order))["entries"]
        ]
    policy = load_config(config).policy
    if not db.exists():
        # Neither a dry run nor a refused order should leave a new database behind.
        entries = orders.apply_order(Fleet(), order, policy, time.time()).entries
        if order.dry_run:
            return entries
    with Store.open(db, read_only=order.dry_run) as store:
        return HealthLoop(store, policy).apply_order(order)


def accept_sweep(
    readings: SweepReadings, db: Path | None, url: str | None, config: Path | None
) -> list[SweepVerdict]:
    """Without a database or a server, the verdicts are only returned."""
    if url:
        answer = Client(url).post("/v1/sweeps", asdict(readings))
        return [from_plain(SweepVerdict, verdict) for verdict in answer["verdicts"]]
    policy = load_config(config).policy
    if db is None:
        return judge(readings, policy.sweep)
    with Store.open(db) as store:
        return HealthLoop(store, policy).accept_sweep(readings)
