"""The parts that charts share. A figure is plain data for Plotly's script.

Colours are names from the style sheet, such as `--culprit`, so that charts follow the light and dark themes.
"""

import html
import math
from collections.abc import Iterable, Sequence
from typing import Any

Figure = dict[str, Any]

_HEAT = [[0, "--heat-0"], [0.3, "--heat-1"], [0.65, "--heat-2"], [1, "--heat-3"]]
_LABEL_LENGTH = 28


def figure(traces: Sequence[Figure], height: int, x: Figure, y: Figure, **layout: Any) -> Figure:
    return {"data": traces, "layout": {"height": height, "xaxis": x, "yaxis": y, **layout}}


def axis(title: str = "", **settings: Any) -> Figure:
    return {"title": {"text": label(title)}, **settings}


def step_axis(first: int, last: int) -> Figure:
    """Leaves room for the step in which a job hangs."""
    # Over a few steps, Plotly would put ticks between whole numbers.
    ticks = {"dtick": 1} if last - first < 8 else {}
    return axis("step", range=[first - 1, last + 2], tickformat=",d", showgrid=False, **ticks)


def named_axis(names: Sequence[str], title: str = "", most_ticks: int = 64, **settings: Any) -> Figure:
    """For values 0, 1, 2 and so on. Plotly's own categories would merge names that are cut to look alike."""
    ticks = range(0, len(names), math.ceil(len(names) / most_ticks) or 1)
    return axis(
        title,
        tickvals=list(ticks),
        ticktext=[label(_shortened(names[at])) for at in ticks],
        showgrid=False,
        **settings,
    )


def line(
    name: str, x: Iterable[float | None], y: Iterable[float | None], colour: str, **style: Any
) -> Figure:
    points = list(x)
    return {
        "type": "scatter",
        "mode": "lines" if len(points) > 1 else "markers",
        "name": label(name),
        "x": points,
        "y": rounded(y),
        "line": {"color": colour, "width": 2, **style},
    }


def heat_map(
    rows: Iterable[Iterable[float | None]], low: float, high: float, unit: str, **settings: Any
) -> Figure:
    """The scale runs from faint to strong, so it can be read without telling hues apart."""
    bar = {"thickness": 10, "outlinewidth": 0, "ticksuffix": unit, "xpad": 4, "ypad": 0, "nticks": 5}
    return {
        "type": "heatmap",
        "z": [rounded(row) for row in rows],
        "zmin": low,
        "zmax": high,
        "colorscale": _HEAT,
        "colorbar": bar,
        "hoverongaps": False,
        **settings,
    }


def label(text: str) -> str:
    """Plotly reads tags in its texts, links among them."""
    return html.escape(text, quote=False)


def rounded(values: Iterable[float | None]) -> list[float | None]:
    return [float(f"{value:.4g}") if value is not None and math.isfinite(value) else None for value in values]


def _shortened(name: str) -> str:
    """Hosts differ at the start of their names, and devices at the end."""
    half = _LABEL_LENGTH // 2
    return name if len(name) <= _LABEL_LENGTH else f"{name[:half]}…{name[1 - half :]}"
