"""Where a job's time goes: the parts of its steps as a stacked chart, and its wall time as a list."""

from laggard.schema.findings import JobSummary
from laggard.schema.time_use import PART_NAMES, PARTS
from laggard.service.web import charts
from laggard.service.web.charts import Figure
from laggard.store import Store, views
from laggard.store.views import StepRange

_POINTS = 250
_TALLEST_OVER_USUAL = 1.6
_COLOURS = {
    "compute": "--peers",
    "input": "--culprit",
    "gc": "--series-4",
    "communication": "--series-3",
    "waiting": "--series-5",
    "other": "--muted",
}
_LOST_NAMES = {
    "restarts": "Start-up and restarts",
    "repeated_steps": "Steps repeated after a restart",
    "hangs": "Hangs",
    "checkpoints": "Checkpoints",
    "evaluation": "Evaluation",
    "stragglers": "Slow ranks and links",
    "imbalance": "Imbalance and pauses",
    "input": "Waiting for data",
    "other": "Other",
}
_SHOWN_SHARE = 0.0005


def parts_chart(store: Store, steps: StepRange) -> Figure | None:
    points = views.step_parts(store, steps, _POINTS)
    if points.is_empty():
        return None
    traces = [
        charts.line(part, points["step"], points[part].fill_null(0), _COLOURS[part], width=0, shape="hvh")
        | {"stackgroup": "step", "fillcolor": _COLOURS[part], "hovertemplate": "%{y} s"}
        for part in PARTS
        if points[part].is_not_null().any()
    ]
    totals = points.drop("step").sum_horizontal()
    top = min(totals.to_numpy().max() * 1.08, (totals.quantile(0.95) or 0) * _TALLEST_OVER_USUAL)
    y = charts.axis(ticksuffix=" s", range=[0, top])
    return charts.figure(traces, 250, charts.step_axis(steps.first, steps.last), y, hovermode="x unified")


def part_legend(job: JobSummary) -> list[tuple[str, str, float]]:
    """Each known part's name, colour and mean seconds."""
    seconds = vars(job.breakdown) if job.breakdown and job.breakdown.compute is not None else {}
    return [(PART_NAMES[part], _COLOURS[part], value) for part, value in seconds.items() if value is not None]


def wall_shares(job: JobSummary) -> list[tuple[str, float]]:
    """Training first, then the losses by size."""
    if job.goodput is None or job.lost_time is None:
        return []
    lost = [
        (_LOST_NAMES[name], share) for name, share in vars(job.lost_time).items() if share >= _SHOWN_SHARE
    ]
    return [("Training at the healthy pace", job.goodput), *sorted(lost, key=lambda item: -item[1])]
