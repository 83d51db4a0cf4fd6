"""Whatever is stored, a page at a time, and the search for jobs and nodes."""

from typing import Any

from laggard.schema.node_health import Entry
from laggard.service.web.incident_list import IncidentView, by_cost, incidents_of
from laggard.service.web.markup import render
from laggard.service.web.node_list import NodeRow, node_rows
from laggard.service.web.paging import ROWS, PagedList, pages_of
from laggard.service.web.view_data import ViewData
from laggard.store import views
from laggard.store.health import load_fleet
from laggard.store.results import Page
from laggard.store.views import JobFilter, KnownJob

_JOBS_IN_REPORT, _NODES_IN_REPORT = 1000, 2500


def incidents(
    data: ViewData, page: int = 1, node: str | None = None, job: str | None = None, attempt: int | None = None
) -> str:
    of = f"Incidents that name {node}" if node else f"Incidents of {job}" if job else "All incidents"
    return _render(data, f"{of}, by GPU-hours lost", incident_listing(data, page, node, job, attempt))


def jobs(data: ViewData, page: int = 1, node: str | None = None, q: str | None = None) -> str:
    which = f"Jobs on {node}" if node else f"Jobs with “{q}” in their names" if q else "All jobs"
    return _render(data, f"{which}, the newest first", job_listing(data, page, node, q))


def nodes(data: ViewData, page: int = 1, q: str | None = None) -> str:
    which = f"Nodes with “{q}” in their names" if q else "All nodes"
    return _render(data, f"{which}, those in trouble first", _node_listing(data, page, q))


def changes(data: ViewData, page: int = 1, node: str | None = None) -> str:
    which = f"History of {node}" if node else "All changes"
    return _render(data, f"{which}, the newest first", change_listing(data, page, node))


def search(data: ViewData, q: str = "") -> str:
    text = q.strip()
    found = {"jobs": job_listing(data, q=text), "nodes": _node_listing(data, q=text)}
    return render("search", data=data, text=text, for_report=False, **found)


def search_in_report(data: ViewData) -> str:
    """All names, of which the page's script keeps those that match."""
    found = {
        "jobs": job_listing(data, q="", size=_JOBS_IN_REPORT),
        "nodes": _node_listing(data, size=_NODES_IN_REPORT),
    }
    return render("search", data=data, text="", for_report=True, **found)


def incident_listing(
    data: ViewData, page: int = 1, node: str | None = None, job: str | None = None, attempt: int | None = None
) -> PagedList[IncidentView]:
    def costliest(rows: Page) -> list[IncidentView]:
        return by_cost(incidents_of(data, views.costliest_incidents(data.store, rows)))

    if node is None and job is None:
        return PagedList("incidents", {}, views.incident_count(data.store), costliest, page)
    findings = views.brief_findings(data.store, job=job, node=node)
    found = by_cost(incidents_of(data, (one for one in findings if attempt in (None, one.attempt))))
    filters: dict[str, object] = {"node": node, "job": job, "attempt": attempt}
    return PagedList("incidents", filters, len(found), pages_of(found), page)


def job_listing(
    data: ViewData, page: int = 1, node: str | None = None, q: str | None = None, size: int = ROWS
) -> PagedList[KnownJob]:
    store, which = data.store, JobFilter(node, q)
    total = views.job_count(store, which)
    return PagedList(
        "jobs", {"node": node, "q": q}, total, lambda rows: views.known_jobs(store, rows, which), page, size
    )


def change_listing(data: ViewData, page: int = 1, node: str | None = None) -> PagedList[Entry]:
    total = views.change_count(data.store, node)
    return PagedList(
        "changes", {"node": node}, total, lambda rows: views.changes(data.store, rows, node), page
    )


def _node_listing(
    data: ViewData, page: int = 1, q: str | None = None, size: int = ROWS
) -> PagedList[NodeRow]:
    rows = node_rows(data, load_fleet(data.store))
    found = [row for name, row in rows.items() if (q or "").lower() in name.lower()]
    # Else node1 would be lost among node10 to node199.
    found.sort(key=lambda row: (row.node.name.lower() != (q or "").lower(), row.mark == "healthy"))
    return PagedList("nodes", {"q": q}, len(found), pages_of(found), page, size)


def _render(data: ViewData, title: str, listing: PagedList[Any]) -> str:
    return render("history", data=data, title=title, listing=listing)
