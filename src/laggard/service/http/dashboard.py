"""The dashboard's routes. Only `/` is public: the others serve the page's own script, and `report --url`."""

import gzip
import shlex
import socket
from dataclasses import replace
from functools import cache
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse

from laggard.schema.findings import FORMAT
from laggard.service.context import Service
from laggard.service.http.access import ServiceDep
from laggard.service.web import page
from laggard.service.web.header import freshness
from laggard.service.web.markup import render
from laggard.service.web.view_data import ViewData
from laggard.service.web.views import draw

router = APIRouter()


@router.get("/")
def dashboard() -> Response:
    """In another site's frame, its buttons could be pressed by a trick."""
    unframed = {"Content-Security-Policy": "frame-ancestors 'none'", "X-Frame-Options": "DENY"}
    return HTMLResponse(page.dashboard(), headers=unframed)


@router.get("/web/plotly.js")
def plotly(request: Request) -> Response:
    """Compressed, because the way to a cluster is often a slow tunnel."""
    headers = {"Cache-Control": "private, max-age=86400", "Vary": "Accept-Encoding"}
    if "gzip" in request.headers.get("Accept-Encoding", ""):
        return Response(_compressed_plotly(), 200, headers | {"Content-Encoding": "gzip"}, "text/javascript")
    return Response(page.plotly_script(), 200, headers, "text/javascript")


@router.get("/web/view")
def view(service: ServiceDep, address: str) -> Any:
    data = replace(_view_data(service), takes_orders=True)
    words, stale = freshness(data)
    return {
        "view": draw(data, address),
        "notice": render("notice", feed=data.feed, lag=data.lag),
        "freshness": words,
        "stale": stale,
    }


@router.get("/web/policy")
def policy(service: ServiceDep) -> Any:
    """What the page says before it gives an order."""
    return {
        "acts": service.config.policy.acts,
        "machine": socket.gethostname(),
        "print_token": shlex.join(["cat", str(service.token_file)]) if service.token_file else "",
    }


@router.get("/web/report")
def report(service: ServiceDep) -> Any:
    return {"format": FORMAT, "html": page.report(_view_data(service))}


def _view_data(service: Service) -> ViewData:
    feed = service.status if service.examine else None
    return ViewData(service.store, service.config.service, feed, lag=service.lag_text())


@cache
def _compressed_plotly() -> bytes:
    return gzip.compress(page.plotly_script().encode(), compresslevel=4)
