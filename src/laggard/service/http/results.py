"""The routes behind `findings`, `explain`, `export`, `compare` and `doctor`."""

import io
from dataclasses import asdict
from typing import Any

from fastapi import APIRouter, Response

from laggard.schema.errors import LaggardError
from laggard.schema.findings import FORMAT, document
from laggard.schema.queries import Selection
from laggard.service.doctor.checks import Check
from laggard.service.http.access import ServiceDep
from laggard.store.runs import find_run

router = APIRouter(prefix="/v1")


@router.get("/findings")
def findings(
    service: ServiceDep,
    job: str | None = None,
    node: str | None = None,
    since: str | None = None,
    open: bool = False,
) -> Any:
    report = service.store.report(Selection(job, node, since, open))
    return document(report.jobs, report.findings, report.input)


@router.get("/findings/{id_prefix}")
def finding(service: ServiceDep, id_prefix: str) -> Any:
    return {"format": FORMAT, **asdict(service.store.finding(id_prefix))}


@router.get("/tables/{name}")
def table(service: ServiceDep, name: str) -> Response:
    parquet = io.BytesIO()
    service.store.frame(name).write_parquet(parquet)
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
