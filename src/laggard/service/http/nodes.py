"""The routes behind `nodes`, `node`, `breaker` and `sweep`."""

from dataclasses import asdict
from typing import Any

from fastapi import APIRouter, Depends

from laggard.schema.findings import FORMAT
from laggard.schema.node_health import Order, SweepReadings
from laggard.service.http.access import ServiceDep, may_change
from laggard.service.node_health.answers import answer_order
from laggard.store import health
from laggard.store.offenders import worst_nodes

router = APIRouter(prefix="/v1")


@router.get("/nodes")
def nodes(service: ServiceDep, node: str | None = None) -> Any:
    return {"format": FORMAT, **asdict(health.overview(service.store, node))}


@router.get("/nodes/worst")
def worst(service: ServiceDep, since: str | None = None) -> Any:
    return {"format": FORMAT, "nodes": worst_nodes(service.store, since)}


@router.post("/orders", dependencies=[Depends(may_change)])
def order(service: ServiceDep, order: Order) -> Any:
    answer = answer_order(service.health, service.store, service.config.policy, order)
    return {"format": FORMAT, **asdict(answer)}


@router.post("/sweeps", dependencies=[Depends(may_change)])
def sweep(service: ServiceDep, readings: SweepReadings) -> Any:
    return {"format": FORMAT, "verdicts": service.health.accept_sweep(readings)}
