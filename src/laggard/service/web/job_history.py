"""A job's step time by the clock, over its attempts, with what was found and what was done marked."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from laggard.health.evidence import detected_s
from laggard.schema.findings import Finding, timestamp
from laggard.schema.kinds import KINDS
from laggard.schema.node_health import Entry
from laggard.schema.wording import culprits, listed
from laggard.service.web import charts
from laggard.service.web.charts import Figure
from laggard.store import Store, job_history

_POINTS, _ATTEMPTS, _MARKS = 500, 30, 10
_PLOT_PX, _LANE_PX = 170, 19
_DONE = {
    "quarantined": "{node} quarantined",
    "left_out": "{node} left out",
    "restarted": "restarted",
    "replanned": "new traffic plan",
}


@dataclass(frozen=True, order=True)
class _Mark:
    time_s: float
    is_action: bool
    name: str
    detail: str


def history_chart(
    store: Store, job: str, attempts: Sequence[int], findings: Sequence[Finding]
) -> Figure | None:
    """None for a job that has had one attempt and no action, whose own chart says it all."""
    actions = job_history.actions_on(store, job, _MARKS)
    if len(attempts) == 1 and not actions:
        return None
    points = job_history.pace(store, job, attempts[-_ATTEMPTS:][0], _POINTS)
    if points.is_empty() or not timestamp(round(points["time_s"][0] * 1e9)):
        return None
    first_s = points["time_s"].to_numpy().min()
    found = [_found(one) for one in findings if KINDS[one.kind].blames and one.status != "withdrawn"]
    marks = sorted(mark for mark in [*found, *map(_done, actions)] if mark.time_s >= first_s)[-_MARKS:]
    last_s = max([points["time_s"].to_numpy().max(), *(mark.time_s for mark in marks)])
    margin_s = max(last_s - first_s, 60) * 0.01
    traces = [
        charts.line(f"attempt {attempt}", own["time_s"], own["seconds"], "--peers")
        | {
            "x": [_date(time_s) for time_s in own["time_s"]],
            "customdata": own["step"].to_list(),
            "hovertemplate": f"attempt {attempt}, step %{{customdata}}: %{{y}} s<extra></extra>",
        }
        for (attempt,), own in points.group_by("attempt", maintain_order=True)
    ]
    height_px = _PLOT_PX + _LANE_PX * len(marks)
    heights = [1 - _LANE_PX * lane / height_px for lane in range(len(marks))]
    return charts.figure(
        traces,
        height_px + 60,
        charts.axis(
            "UTC", type="date", range=[_date(first_s - margin_s), _date(last_s + margin_s)], showgrid=False
        ),
        charts.axis(
            ticksuffix=" s",
            range=[0, points["seconds"].to_numpy().max() * 1.1],
            domain=[0, _PLOT_PX / height_px],
        ),
        shapes=[_rule(mark, top) for mark, top in zip(marks, heights, strict=True)],
        annotations=[
            _label(mark, top, (mark.time_s - first_s) / max(last_s - first_s, 1))
            for mark, top in zip(marks, heights, strict=True)
        ],
    )


def _found(finding: Finding) -> _Mark:
    where = listed(finding.nodes, 2) if finding.nodes else culprits([finding])
    name = f"found: {KINDS[finding.kind].title}" + (f", {where}" if where else "")
    return _Mark(detected_s(finding), False, name, finding.summary)


def _done(entry: Entry) -> _Mark:
    return _Mark(entry.time_s, True, _DONE[entry.event].format(node=entry.node), entry.reason)


def _date(unix_s: float) -> str:
    return f"{datetime.fromtimestamp(unix_s, UTC):%Y-%m-%d %H:%M:%S.%f}"[:-5]


def _colour(mark: _Mark) -> str:
    return "--series-3" if mark.is_action else "--culprit"


def _rule(mark: _Mark, top: float) -> Figure:
    line = {"color": _colour(mark), "width": 1.5, "dash": "solid" if mark.is_action else "dot"}
    at = _date(mark.time_s)
    return {"type": "line", "x0": at, "x1": at, "y0": 0, "y1": top, "yref": "paper", "line": line}


def _label(mark: _Mark, top: float, across: float) -> Figure:
    """`across` is its share of the axis. On a phone a label is most of the chart wide."""
    anchor, shift_px = ("left", 2) if across < 0.3 else ("center", 0) if across < 0.65 else ("right", -2)
    return {
        "text": charts.label(mark.name),
        "hovertext": "<br>".join(map(charts.label, textwrap.wrap(mark.detail, 70))) or None,
        "x": _date(mark.time_s),
        "xanchor": anchor,
        "xshift": shift_px,
        "y": top,
        "yref": "paper",
        "yanchor": "top",
        "bgcolor": "--surface",
        "showarrow": False,
        "font": {"size": 12, "color": "--text"},
    }
