"""Nodes by steps. In a large job a node is thinner than a pixel, so the slowest get rows of their own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.typing import NDArray

from laggard.service.web import charts
from laggard.service.web.charts import Figure
from laggard.service.web.incident_list import IncidentView
from laggard.store import Store, views
from laggard.store.views import StepRange

_COLUMNS = 80
_ALL_NAMED_UP_TO = 40
_SLOWEST = 12
_BANDS = 64
# The top of the scale. A lower one would make noise look like a fault, and a higher one would hide faults.
_SCALE_TOP = (1.3, 2.0)


@dataclass(frozen=True)
class NodeMap:
    title: str
    figure: Figure


@dataclass(frozen=True)
class _Grid:
    steps: StepRange
    names: list[str]
    """In rank order."""
    factors: NDArray[np.float64]
    """By node and column; NaN where it did not report."""
    edges: list[float]
    """The steps between the columns."""


def node_maps(store: Store, steps: StepRange, incidents: Sequence[IncidentView]) -> list[NodeMap]:
    cells = views.node_factors(store, steps, _COLUMNS)
    if cells.is_empty():
        return []
    grid = _grid(steps, cells)
    count = len(grid.names)
    blamed = {node for one in incidents if one.lead.status != "withdrawn" for node in one.nodes}
    marked = [f"▸ {name}" if name in blamed else name for name in grid.names]
    if count <= _ALL_NAMED_UP_TO:
        return [NodeMap("", _figure(grid, marked, grid.factors, row_px=16))]

    worst = np.fmax.reduce(grid.factors, axis=1)
    slowest = sorted(range(count), key=lambda row: (grid.names[row] not in blamed, -worst[row]))[:_SLOWEST]
    size = math.ceil(count / _BANDS)
    starts = range(0, count, size)
    bands = np.fmax.reduceat(grid.factors, list(starts))
    band_names = [grid.names[start] for start in starts]
    hover = [
        f"{grid.names[s + int(worst[s : s + size].argmax())]}" + f" and {size - 1} others" * (size > 1)
        for s in starts
    ]
    each = f"; a row shows the slowest of {size}" if size > 1 else ""
    return [
        NodeMap(
            f"The {_SLOWEST} blamed or slowest",
            _figure(grid, [marked[row] for row in slowest], grid.factors[slowest], row_px=18),
        ),
        NodeMap(
            f"All {count:,} in rank order{each}", _figure(grid, band_names, bands, row_px=4, hover=hover)
        ),
    ]


def _grid(steps: StepRange, cells: pl.DataFrame) -> _Grid:
    nodes = cells.group_by("name").agg(pl.min("rank")).sort("rank", "name").with_row_index("row")
    columns = cells.group_by("stretch").agg(pl.min("first_step"), pl.max("last_step")).sort("stretch")
    placed = cells.join(nodes, on="name").join(columns.with_row_index("column"), on="stretch")
    factors = np.full((nodes.height, columns.height), np.nan)
    factors[placed["row"].to_numpy(), placed["column"].to_numpy()] = placed["factor"].to_numpy()
    edges = [columns["first_step"][0] - 0.5, *(columns["last_step"] + 0.5)]
    return _Grid(steps, nodes["name"].to_list(), factors, edges)


def _figure(
    grid: _Grid, names: list[str], factors: NDArray[np.float64], row_px: int, hover: list[str] | None = None
) -> Figure:
    trace = charts.heat_map(
        factors.round(2).tolist(),
        1,
        float(np.clip(np.nanmax(grid.factors), *_SCALE_TOP)),
        "x",
        x=grid.edges,
        y=list(range(len(names))),
        ygap=1 if row_px > 8 else 0,
        hovertemplate="%{text}, about step %{x:,d}: %{z:.2f}x<extra></extra>",
        # The page's script repeats each along its row, which keeps the report small.
        meta={"rows": [charts.label(name) for name in hover or names]},
    )
    y = charts.named_axis(names, most_ticks=len(names) * row_px // 16 or 1, autorange="reversed")
    x = charts.step_axis(grid.steps.first, grid.steps.last)
    return charts.figure([trace], max(row_px * len(names), 80) + 60, x, y)
