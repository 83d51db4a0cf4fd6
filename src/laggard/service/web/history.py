"""Every stored incident and job, a page at a time."""

from laggard.schema.queries import NotFoundError
from laggard.service.web.incident_list import by_cost, incidents_of
from laggard.service.web.markup import render
from laggard.service.web.view_data import ViewData
from laggard.store import views
from laggard.store.results import Page

_ROWS = 100


def incidents(data: ViewData, page: int = 1) -> str:
    pages = _page_count(views.incident_count(data.store), page)
    listed = by_cost(incidents_of(data, views.costliest_incidents(data.store, _rows_of(page))))
    return render("history", view="incidents", rows=listed, page=page, pages=pages)


def jobs(data: ViewData, page: int = 1) -> str:
    pages = _page_count(views.job_count(data.store), page)
    listed = views.known_jobs(data.store, _rows_of(page))
    return render("history", view="jobs", rows=listed, page=page, pages=pages, data=data)


def _rows_of(page: int) -> Page:
    return Page(_ROWS, (page - 1) * _ROWS)


def _page_count(rows: int, asked: int) -> int:
    pages = max(1, -(-rows // _ROWS))
    if not 1 <= asked <= pages:
        raise NotFoundError(f"there is no page {asked}; the last is {pages}")
    return pages
