"""The plans that the server made by itself."""

from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter, Query

from laggard.schema.plans import FORMAT
from laggard.service.http.access import ServiceDep
from laggard.store.plans import read_plan
from laggard.store.replans import replans

router = APIRouter(prefix="/v1")


@router.get("/replans")
def history(service: ServiceDep, limit: Annotated[int, Query(ge=1, le=1000)] = 50) -> Any:
    return {"format": FORMAT, "replans": [asdict(one) for one in replans(service.store, limit)]}


@router.get("/replans/{plan}")
def paths(service: ServiceDep, plan: str) -> Any:
    return read_plan(service.store, plan).document()
