"""The routes behind `findings`, `explain`, `export`, `compare` and `doctor`."""

import io
from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Response

from laggard.schema.errors import LaggardError
from laggard.schema.findings import FORMAT, document
from laggard.schema.queries import Selection
from laggard.service.doctor.checks import Check
from laggard.service.http.access import ServiceDep
from laggard.store.results import Page
from laggard.store.runs import find_run

router = APIRouter(prefix="/v1")

_Count = Query(ge=0, le=10**12)


def _page(limit: Annotated[int | None, _Count] = None, offset: Annotated[int, _Count] = 0) -> Page | None:
    """Without a limit, a route gives everything."""
    if limit is None and offset:
        raise LaggardError("`offset` needs `limit`")
    return None if limit is None else Page(limit, offset)


PageDep = Annotated[Page | None, Depends(_page)]


@router.get("/findings")
def findings(
    service: ServiceDep,
    page: PageDep,
    job: str | None = None,
    node: str | None = None,
    since: str | None = None,
    open: bool = False,
) -> Any:
    selection = Selection(job, node, since, open)
    if page:
        report, total = service.store.report_page(selection, page)
        return document(report.jobs, report.findings, report.input) | {"total": total}
    report = service.store.report(selection)
    return document(report.jobs, report.findings, report.input)


@router.get("/findings/{id_prefix}")
def finding(service: ServiceDep, id_prefix: str) -> Any:
    return {"format": FORMAT, **asdict(service.store.finding(id_prefix))}


@router.get("/tables/{name}")
def table(service: ServiceDep, name: str, page: PageDep) -> Response:
    parquet = io.BytesIO()
    service.store.frame(name, page).write_parquet(parquet)
    return Response(parquet.getvalue(), media_type="application/vnd.apache.parquet")


@router.get("/run")
def run(service: ServiceDep, name: str) -> Any:
    return {"format": FORMAT, **vars(find_run(service.store, name))}


@router.get("/doctor")
def doctor(service: ServiceDep, nodelist: str | None = None) -> Any:
    if service.examine is None:
        raise LaggardError("this server reads no telemetry: it was started without --kafka or --follow")
    report, lag = service.examine(nodelist), service.lag_text()
    fresh = Check("ok", "policy", "No job's results are behind its telemetry.")
    report.checks.append(Check("problem", "policy", lag) if lag else fresh)
    return {"format": FORMAT, **asdict(report)}
