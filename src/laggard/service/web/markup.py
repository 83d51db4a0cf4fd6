"""Templates, and the addresses of views. Everything put into a template is escaped."""

import json
from functools import cache
from typing import Any
from urllib.parse import quote, urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined

from laggard.schema import wording
from laggard.schema.findings import timestamp
from laggard.schema.incidents import number
from laggard.service.web.commands import command, takes_orders, with_commands


def render(template: str, **values: Any) -> str:
    return _environment().get_template(f"{template}.html").render(values)


def link(view: str, **parameters: object) -> str:
    given = {name: value for name, value in parameters.items() if value is not None}
    return f"#{view}?{urlencode(given, quote_via=quote)}" if given else f"#{view}"


def _utc(moment: str | float | None) -> str:
    """From the text in findings, or from Unix seconds."""
    text = timestamp(round(moment * 1e9)) if isinstance(moment, int | float) else moment
    return text.replace("T", " ").replace("Z", " UTC") if text else ""


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"


def _percent(share: float | None) -> str:
    return "" if share is None else f"{100 * share:.3g}%"


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: "" if value is None else value,
    )
    environment.globals |= {"link": link, "words": wording, "command": command, "takes_orders": takes_orders}
    environment.filters |= {
        "utc": _utc,
        "with_commands": with_commands,
        "duration": duration,
        "percent": _percent,
        "number": number,
        "compact_json": lambda value: json.dumps(value, separators=(",", ":"), allow_nan=False),
    }
    return environment
