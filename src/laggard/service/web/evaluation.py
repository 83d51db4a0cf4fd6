"""The latest evaluation: each detector's false alarms against its misses."""

import math
from itertools import chain, cycle
from typing import Any

from laggard.service.web import charts
from laggard.service.web.charts import Figure
from laggard.service.web.markup import render
from laggard.service.web.view_data import ViewData
from laggard.store.evaluations import latest_evaluation

# Detectors differ in dash and symbol as well as in colour.
_DASHES = ("solid", "dash", "dot", "dashdot")
_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "triangle-down", "cross", "star")
_COLOURS = ("--peers", "--series-3", "--series-4", "--series-5", "--muted")
_TICKS_PERCENT = (0, 1, 10, 25, 50, 100)


def evaluation(data: ViewData) -> str:
    result = latest_evaluation(data.store)
    # The first is the one to compare the rest with, so no other shares its colour.
    colours = chain(["--culprit"], cycle(_COLOURS))
    styled = zip(result["detectors"] if result else [], colours, cycle(_DASHES), cycle(_SYMBOLS))
    traces = [trace for styles in styled for trace in _traces(*styles)]
    x, y = _rate_axis("healthy nodes blamed"), _rate_axis("unhealthy nodes missed")
    return render(
        "evaluation", result=result, curves=traces and charts.figure(traces, 480, x, y, showlegend=True)
    )


def _traces(detector: dict[str, Any], colour: str, dash: str, symbol: str) -> list[Figure]:
    """The curve over all thresholds, and the point at the threshold in use."""
    name = charts.label(detector["name"])
    traces = []
    for points, mode in ((detector.get("curve") or [], "lines"), ([detector], "lines+markers")):
        rates = [(one["fpr"], one["fnr"]) for one in points if None not in (one.get("fpr"), one.get("fnr"))]
        x, y = ([math.sqrt(pair[side]) for pair in rates] for side in (0, 1))
        trace = charts.line(detector["name"], charts.rounded(x), y, colour, dash=dash) | {
            "mode": mode,
            "marker": {"symbol": symbol, "size": 11, "line": {"color": "--surface", "width": 1}},
            "legendgroup": name,
            "showlegend": mode != "lines",
            "hoverinfo": "text",
            "hovertext": [f"{name}: {fpr:.2%} blamed, {fnr:.2%} missed" for fpr, fnr in rates],
        }
        traces += [trace] if rates else []
    return traces


def _rate_axis(title: str) -> Figure:
    """A square-root scale spreads the small rates, which matter most, and still has a zero."""
    return charts.axis(
        title,
        range=[-0.03, 1.03],
        tickvals=[math.sqrt(percent / 100) for percent in _TICKS_PERCENT],
        ticktext=[f"{percent}%" for percent in _TICKS_PERCENT],
        tickangle=0,
    )
