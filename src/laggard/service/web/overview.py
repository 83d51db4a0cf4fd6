"""The first page: what needs a person, what costs most, and how each job is."""

from laggard.schema.incidents import VERDICTS, input_problems
from laggard.service.web.incident_list import by_cost, incidents_of
from laggard.service.web.markup import render
from laggard.service.web.view_data import ViewData
from laggard.store import views
from laggard.store.health import load_fleet

_CARDS = 4
_CURRENT_ROWS = 100
_PAST_ROWS = 25
_JOB_ROWS = 100


def overview(data: ViewData) -> str:
    store = data.store
    running = [job for job in data.jobs.values() if data.is_current(job)]
    incidents = incidents_of(data, views.brief_findings(store, current=[job.job for job in running]))
    urgent = [one for one in incidents if one.needs_action]
    ranked = by_cost(incidents)
    current = [one for one in ranked if one.current]
    past = [one for one in ranked if not one.current][:_PAST_ROWS]
    # An incident that needs a person is always listed, however little it costs.
    listed = current[:_CURRENT_ROWS] + [one for one in current[_CURRENT_ROWS:] if one.needs_action]
    jobs = sorted(running, key=lambda job: VERDICTS.index(job.verdict))
    jobs += [job for job in data.jobs.values() if not data.is_current(job)]
    read, fleet = store.input(), load_fleet(store)
    return render(
        "overview",
        data=data,
        cards=urgent[:_CARDS],
        urgent=len(urgent),
        current=listed,
        open_count=len(current),
        past=past,
        unlisted=views.incident_count(store) - len(listed) - len(past),
        running=running,
        blind=[job for job in running if job.verdict == "unknown" or data.silent_s(job)],
        stopped=[job for job in running if job.verdict in ("hung", "failed")],
        jobs=jobs[:_JOB_ROWS],
        fleet=fleet,
        rows_read=read.rows,
        problems=input_problems(read),
    )
