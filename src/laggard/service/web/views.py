"""Finds and draws the view that an address names."""

import inspect
from collections.abc import Callable
from urllib.parse import parse_qsl

from laggard.schema.errors import LaggardError
from laggard.schema.queries import NotFoundError
from laggard.service.web import compare, evaluation, fabric, fleet, history, incident, job, overview
from laggard.service.web.commands import drawing_for
from laggard.service.web.markup import render
from laggard.service.web.view_data import ViewData

_VIEWS: dict[str, Callable[..., str]] = {
    "overview": overview.overview,
    "incident": incident.incident,
    "incidents": history.incidents,
    "job": job.job,
    "jobs": history.jobs,
    "nodes": history.nodes,
    "changes": history.changes,
    "search": history.search,
    "compare": compare.compare,
    "fleet": fleet.fleet,
    "node": fleet.node,
    "fabric": fabric.fabric,
    "evaluation": evaluation.evaluation,
}
_NUMBERS = ("attempt", "base_attempt", "until", "page")


def draw(data: ViewData, address: str) -> str:
    """An address that leads nowhere gives a view that says so."""
    with drawing_for(data.store.path, data.takes_orders):
        try:
            view, parameters = _parse(address)
            return view(data, **parameters)
        except LaggardError as error:
            return render("missing", reason=str(error))


def _parse(address: str) -> tuple[Callable[..., str], dict[str, object]]:
    name, _, query = address.partition("?")
    try:
        pairs = parse_qsl(query, keep_blank_values=True)
        parameters: dict[str, object] = {key: int(text) if key in _NUMBERS else text for key, text in pairs}
        inspect.signature(_VIEWS[name]).bind(None, **parameters)
    except (KeyError, TypeError, ValueError):
        raise NotFoundError(f"there is no view {address!r}") from None
    return _VIEWS[name], parameters
