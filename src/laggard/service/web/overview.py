"""The first page: what needs a person, what costs most, and how each job is."""

from laggard.schema.incidents import VERDICTS, input_problems
from laggard.service.web.incident_list import by_cost, incidents_of
from laggard.service.web.markup import render
from laggard.service.web.view_data import ViewData
from laggard.store import job_history, views
from laggard.store.health import load_fleet
from laggard.store.results import Page

_CARDS = 4
_CURRENT_ROWS = 100
_PAST_ROWS = 25
_JOB_ROWS = 100
_PAST_JOB_ROWS = 10
_REMEDY_ROWS = 5


def overview(data: ViewData) -> str:
    store, running = data.store, data.running
    incidents = incidents_of(data, data.open_findings)
    urgent = [one for one in incidents if one.needs_action]
    urgent.sort(key=lambda one: (one.acknowledged, not one.stops_job))
    current = by_cost(one for one in incidents if one.current)
    earlier = views.costliest_incidents(store, Page(_PAST_ROWS), without=(one.lead for one in current))
    past = by_cost(incidents_of(data, earlier))
    # An incident that needs a person is always listed, however little it costs.
    listed = current[:_CURRENT_ROWS] + [one for one in current[_CURRENT_ROWS:] if one.needs_action]
    jobs = sorted(running, key=lambda job: VERDICTS.index(job.verdict))
    newest = views.known_jobs(store, Page(_JOB_ROWS))
    jobs += [job for job in newest if not data.is_current(job)][:_PAST_JOB_ROWS]
    read, fleet = store.input(), load_fleet(store)
    return render(
        "overview",
        data=data,
        cards=urgent[:_CARDS],
        urgent=len(urgent),
        unclaimed=sum(not one.acknowledged for one in urgent),
        current=listed,
        open_count=len(current),
        past=past,
        unlisted=views.incident_count(store) - len(listed) - len(past),
        running=running,
        blind=[job for job in running if job.verdict == "unknown" or data.silent_s(job)],
        stopped=[job for job in running if job.verdict in ("hung", "failed")],
        jobs=jobs[:_JOB_ROWS],
        job_count=views.job_count(store),
        fleet=fleet,
        remedies=[
            (entry, max(data.attempts(entry.job), default=None))
            for entry in job_history.latest_remedies(store, _REMEDY_ROWS)
        ],
        rows_read=read.rows,
        problems=input_problems(read),
    )
