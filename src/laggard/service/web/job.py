"""One attempt of a job: its step time with incidents marked, where its time goes, and its nodes' heat map."""

from collections.abc import Sequence
from dataclasses import replace

from laggard.schema.findings import Finding
from laggard.schema.queries import NotFoundError
from laggard.service.web import charts, time_use
from laggard.service.web.charts import Figure
from laggard.service.web.compare import comparable
from laggard.service.web.heat_map import node_maps
from laggard.service.web.incident_list import IncidentView, by_cost, incidents_of
from laggard.service.web.job_history import history_chart
from laggard.service.web.markup import render
from laggard.service.web.view_data import ViewData
from laggard.store import views
from laggard.store.views import StepRange

# The heat map reads a row per rank and ten steps: 3 million for a page at 16,384 GPUs.
_PAGE_STEPS = 2000
_POINTS = 500
_ROWS = 50
_MARKED = 8
_ATTEMPTS_EACH_WAY = 12
_LANE_PX = 26
# A checkpoint may take 100 steps' time, and would flatten everything else.
_TALLEST_OVER_USUAL = 1.6


def job(data: ViewData, name: str, attempt: int = 0, until: int | None = None) -> str:
    known = data.attempts(name).get(attempt)
    if known is None:
        raise NotFoundError(f"nothing is stored of a job {name!r}, attempt {attempt}")
    of_job, attempts = views.brief_findings(data.store, job=name), sorted(data.attempts(name))
    findings = [one for one in of_job if one.attempt == attempt]
    ranked = by_cost(incidents_of(data, findings))
    incidents = ranked[:_ROWS]
    whole = views.stored_steps(data.store, name, attempt)
    page = whole and _page(whole, until)
    return render(
        "job",
        data=data,
        job=known,
        attempts=attempts,
        offered_attempts=_around(attempts, attempt),
        history_chart=history_chart(data.store, name, attempts, of_job),
        incidents=incidents,
        unlisted=len(ranked) - len(incidents),
        whole=whole,
        page=page,
        page_steps=_PAGE_STEPS,
        whole_chart=whole and whole != page and step_chart(data, whole, incidents),
        step_chart=page and step_chart(data, page, incidents),
        parts_chart=page and time_use.parts_chart(data.store, page),
        part_legend=time_use.part_legend(known),
        wall_shares=time_use.wall_shares(known),
        comparable=comparable(data, known),
        maps=node_maps(data.store, page, incidents) if page else [],
    )


def steps_around(data: ViewData, finding: Finding) -> tuple[StepRange | None, int | None]:
    """The page of steps in which a finding began, and its `until`, which the latest page does without."""
    whole = views.stored_steps(data.store, finding.job, finding.attempt)
    if whole is None:
        return None, None
    start = whole.last if finding.first_step is None else finding.first_step
    until = None if start > whole.last - _PAGE_STEPS else start + _PAGE_STEPS // 2
    page = _page(whole, until)
    return (page, until) if start >= whole.first - _PAGE_STEPS else (None, None)


def step_chart(
    data: ViewData, steps: StepRange, incidents: Sequence[IncidentView], numbered: bool = True
) -> Figure | None:
    """Incidents are bars in lanes above the line. Their numbers are their places in `incidents`."""
    points = views.step_times(data.store, steps, _POINTS)
    if points.is_empty():
        return None
    x = points["step"].to_list()
    top = min(
        points["longest"].to_numpy().max() * 1.08,
        (points["seconds"].quantile(0.95) or 0) * _TALLEST_OVER_USUAL,
    )
    traces = [
        charts.line("step time", x, points["seconds"], "--peers")
        | {"hovertemplate": "step %{x}: %{y} s<extra></extra>"}
    ]
    if not (tall := points.filter(points["longest"] > top)).is_empty():
        traces.append(_off_the_scale(tall["step"].to_list(), tall["longest"].to_list(), top))
    spans = [(number, one, span) for number, one in enumerate(incidents, 1) if (span := _span(one, steps))]
    # Those that blame someone matter most here.
    marked = sorted(sorted(spans, key=lambda mark: not mark[1].culprits)[:_MARKED], key=lambda mark: mark[0])
    names = [f"{number}. " * numbered + _bar_name(one) for number, one, _ in marked]
    traces += [_bar(one, span, lane) for lane, (_, one, span) in enumerate(marked)]
    plot_px, lanes_px = 190, _LANE_PX * len(marked)
    share = plot_px / (plot_px + lanes_px + 8)
    middle = (steps.first + steps.last) / 2
    return charts.figure(
        traces,
        plot_px + lanes_px + 60,
        charts.step_axis(steps.first, steps.last),
        charts.axis(ticksuffix=" s", range=[0, top], domain=[0, share if marked else 1]),
        yaxis2={
            "domain": [share + 0.02, 1],
            "range": [len(marked) - 0.5, -0.6],
            "visible": False,
            "fixedrange": True,
        },
        annotations=[
            _bar_label(name, span, lane, middle)
            for lane, (name, (_, _, span)) in enumerate(zip(names, marked, strict=True))
        ],
    )


def _around(attempts: list[int], shown: int) -> list[int]:
    """The first, the last and those nearest to the one shown, so that every attempt can be reached."""
    at = attempts.index(shown)
    near = attempts[max(at - _ATTEMPTS_EACH_WAY, 0) : at + _ATTEMPTS_EACH_WAY + 1]
    return sorted({attempts[0], *near, attempts[-1]})


def _page(whole: StepRange, until: int | None) -> StepRange:
    last = whole.last if until is None else min(max(until, whole.first + _PAGE_STEPS - 1), whole.last)
    return replace(whole, first=max(whole.first, last - _PAGE_STEPS + 1), last=last)


def _span(incident: IncidentView, steps: StepRange) -> tuple[int, int] | None:
    starts = [finding.first_step for finding in incident.findings if finding.first_step is not None]
    if not starts:
        return None
    # A hang begins in the step after the last that was finished.
    edge = steps.last + 1
    last = max(edge if finding.last_step is None else finding.last_step for finding in incident.findings)
    return (
        (max(min(starts), steps.first), min(last, edge))
        if min(starts) <= edge and last >= steps.first
        else None
    )


def _off_the_scale(x: list[int], seconds: list[float], top: float) -> Figure:
    return {
        "type": "scatter",
        "mode": "markers",
        "x": x,
        "y": charts.rounded([top * 0.97] * len(x)),
        "customdata": charts.rounded(seconds),
        "marker": {"symbol": "triangle-up", "size": 9, "color": "--peers"},
        "hovertemplate": "step %{x}: %{customdata} s, off the scale<extra></extra>",
    }


def _bar(incident: IncidentView, span: tuple[int, int], lane: int) -> Figure:
    colour = "--culprit" if incident.culprits and incident.lead.status != "withdrawn" else "--muted"
    return charts.line("", span, [lane + 0.3] * 2, colour, width=3) | {
        "mode": "lines+markers",
        "marker": {"symbol": "square", "size": 6},
        "yaxis": "y2",
        "cliponaxis": False,
        "hoverinfo": "text",
        "hovertext": charts.label(f"{incident.kind} {incident.culprits}"),
    }


def _bar_name(incident: IncidentView) -> str:
    remark = " (marked wrong)" if incident.wrong else " (acknowledged)" if incident.acknowledged else ""
    return (", ".join(incident.nodes[:2]) or incident.kind) + remark


def _bar_label(name: str, span: tuple[int, int], lane: int, middle: float) -> Figure:
    rightwards = span[0] <= middle
    return {
        "text": charts.label(name),
        "x": span[0] if rightwards else span[1],
        "xanchor": "left" if rightwards else "right",
        "y": lane + 0.3,
        "yref": "y2",
        "yanchor": "bottom",
        "borderpad": 2,
        "showarrow": False,
        "font": {"size": 12, "color": "--text"},
    }
