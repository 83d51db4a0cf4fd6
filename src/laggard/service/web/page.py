"""The page around the views: empty for the dashboard, and filled with every view for the report."""

import base64
import hashlib
import heapq
import html
import itertools
import json
import re
from functools import cache
from importlib.resources import files

from laggard.service.web.commands import drawing_for
from laggard.service.web.history import search_in_report
from laggard.service.web.markup import render
from laggard.service.web.view_data import ViewData
from laggard.service.web.views import draw

_TABS = {"overview": "Incidents", "fleet": "Fleet", "fabric": "Fabric", "evaluation": "Evaluation"}
# Plotly's script takes 5 MB, and a report should pass a mail server's limit of 10.
_REPORT_VIEWS_BYTES = 4_000_000
_SCRIPTS = ("patch.js", "charts.js", "page.js")
_STYLES = ("page.css", "actions.css")
_LISTS = ("jobs", "incidents", "nodes", "changes")
_LINK = re.compile(r'<a (?!rel=nofollow)[^<>]*?href="#([^"]+)"')


@cache
def plotly_script() -> str:
    return (files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8")


def dashboard() -> str:
    return _page("'self'", "'self'", report=None)


def report(data: ViewData, emulated: bool = False) -> str:
    views = _reachable_views(data)
    plotly = plotly_script()
    contents = {
        "overview": views["overview"],
        "views": _script_json(views),
        "plotly": plotly,
        "notice": render("notice", feed=data.feed, lag=data.lag),
        "made_s": data.now_s,
        "emulated": emulated,
    }
    return _page(_hash(plotly), "'none'", report=contents)


def _page(plotly_source: str, may_ask: str, report: dict[str, object] | None) -> str:
    """The Content Security Policy lets only our two scripts run, and blocks requests to other hosts."""
    assets = files(__package__) / "assets"
    scripts = _SCRIPTS if report else (*_SCRIPTS, "actions.js")
    script, style = (
        "\n".join((assets / name).read_text(encoding="utf-8") for name in names)
        for names in (scripts, _STYLES)
    )
    policy = (
        f"default-src 'none'; script-src {_hash(script)} {plotly_source}; connect-src {may_ask}; "
        "style-src 'unsafe-inline'; img-src data: blob:; base-uri 'none'; form-action 'none'"
    )
    return render("page", tabs=_TABS, script=script, style=style, policy=policy, report=report)


def _reachable_views(data: ViewData) -> dict[str, str]:
    """Follows links from the tabs, breadth first, until the size limit is reached.

    A list's pages count as one view. The views of jobs are the largest, so they count as further away.
    """
    with drawing_for(data.store.path, takes_orders=False):
        views = {"search": search_in_report(data)}
    room, order = _REPORT_VIEWS_BYTES - len(_script_json(views)), itertools.count()
    waiting = [(-1, next(order), address) for address in _TABS]
    while waiting:
        distance, _, address = heapq.heappop(waiting)
        if address in views:
            continue
        view = draw(data, address)
        # The overview is in the file twice, so that it shows where scripts are off.
        room -= len(_script_json(view)) * (2 if address == "overview" else 1)
        if room < 0 and address not in _TABS:
            break
        views[address] = view
        for linked in map(html.unescape, _LINK.findall(view)):
            kind = linked.partition("?")[0]
            further = 0 if kind in _LISTS else 2 if kind in ("job", "compare") else 1
            heapq.heappush(waiting, (max(distance, 0) + further, next(order), linked))
    return views


def _script_json(value: object) -> str:
    """Nothing in it can end the element that holds it, or open a comment there."""
    return re.sub("<(?=/?script|!--)", r"\\u003c", json.dumps(value), flags=re.IGNORECASE)


def _hash(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
