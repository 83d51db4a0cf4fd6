"""The route by which `evaluate` stores its summary in a running server's database. It is not public."""

from typing import Annotated, Any

import polars as pl
from fastapi import APIRouter, Body, Depends

from laggard.service.http.access import ServiceDep, may_change
from laggard.store.evaluations import write_evaluation

router = APIRouter()


@router.post("/web/evaluation", dependencies=[Depends(may_change)])
def evaluation(service: ServiceDep, summary: Annotated[dict[str, Any] | None, Body()] = None) -> Any:
    """Without a summary it only checks the token."""
    if summary:
        write_evaluation(service.store, summary, pl.DataFrame())
    return {}
