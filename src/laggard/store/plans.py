"""Plans and their predictions."""

import json

import polars as pl

from laggard.schema.plans import FLOWS, LINKS, Plan
from laggard.schema.queries import NotFoundError
from laggard.store.results import Store


def write_plan(store: Store, plan: Plan) -> None:
    """Storing a plan again changes nothing."""
    seconds = plan.seconds
    row = [plan.id, plan.created_at, plan.flows.height, seconds.planned, seconds.ecmp, seconds.lower_bound]
    with store.transaction():
        if store.rows("SELECT id FROM plans WHERE id = ?", [plan.id]):
            return
        store.execute(
            "INSERT INTO plans SELECT ?, coalesce(max(number), 0) + 1, ?, ?, ?, ?, ?, ? FROM plans",
            [*row, json.dumps(plan.head())],
        )
        for table, frame in (("plan_flows", plan.flows), ("plan_links", plan.links)):
            store.insert(table, frame.with_row_index("position").with_columns(plan=pl.lit(plan.id)))


def read_plan(store: Store, plan_id: str | None = None) -> Plan:
    """By default, the newest."""
    sql = "SELECT id, head FROM plans WHERE $1::VARCHAR IS NULL OR id = $1 ORDER BY number DESC LIMIT 1"
    with store.transaction():
        if not (found := store.rows(sql, [plan_id])):
            raise NotFoundError(f"no plan {plan_id!r} is stored" if plan_id else "no plan is stored yet")
        flows, links = (
            store.query(f"SELECT * FROM {table} WHERE plan = ? ORDER BY position", [found[0]["id"]])
            .select(schema.names())
            .cast(schema)
            for table, schema in (("plan_flows", FLOWS), ("plan_links", LINKS))
        )
    return Plan.from_head(json.loads(found[0]["head"]), flows, links)
