"""Puts the routes together."""

from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import JSONResponse

from laggard.schema.errors import LaggardError
from laggard.schema.queries import NotFoundError
from laggard.service.context import Service
from laggard.service.http import dashboard, evaluations, metrics, nodes, plans, replans, results
from laggard.service.http.access import ServiceDep, may_read
from laggard.service.http.bodies import BodyGuard

ROUTERS: list[APIRouter] = [
    results.router,
    metrics.router,
    nodes.router,
    plans.router,
    replans.router,
    evaluations.router,
    dashboard.router,
]


def create_app(service: Service) -> FastAPI:
    # The generated pages of documentation load scripts from the internet, and would need no token.
    app = FastAPI(title="Laggard", openapi_url=None)
    app.state.service = service
    app.add_exception_handler(LaggardError, _refuse)
    app.add_middleware(BodyGuard, service=service)
    app.get("/healthz")(_healthz)
    for router in ROUTERS:
        app.include_router(router, dependencies=[Depends(may_read)])
    return app


def _healthz(service: ServiceDep) -> Any:
    """Stays 200 while the broker is away, because restarting the server would not help."""
    return {"status": "ok", "feed_up": service.status.reachable, "caught_up": service.status.caught_up}


def _refuse(_: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, 404 if isinstance(error, NotFoundError) else 400)
