"""The routes behind `plan --url`."""

from typing import Any

from fastapi import APIRouter, Depends

from laggard.schema.plans import FORMAT, Plan
from laggard.service.http.access import ServiceDep, may_change
from laggard.store.plans import read_plan, write_plan

router = APIRouter(prefix="/v1")


@router.get("/plans/latest")
def latest(service: ServiceDep) -> Any:
    return read_plan(service.store).document()


@router.post("/plans", dependencies=[Depends(may_change)])
def keep(service: ServiceDep, document: dict[str, Any]) -> Any:
    plan = Plan.from_document(document, "the request")
    write_plan(service.store, plan)
    return {"format": FORMAT, "id": plan.id}
