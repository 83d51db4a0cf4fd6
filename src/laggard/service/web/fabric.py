"""A plan's link loads beside ECMP's, on a Clos or on the RailX grid."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from laggard.fabric.settings import BYTES_PER_GBIT
from laggard.schema.plans import Plan
from laggard.service.web import charts
from laggard.service.web.charts import Figure
from laggard.service.web.markup import render
from laggard.service.web.view_data import ViewData
from laggard.store import views
from laggard.store.plans import read_plan
from laggard.store.replans import replans

_ROUTINGS = {"ecmp": "ECMP", "planned": "Planned"}
_PLANS = 10
_ROWS = 8
_CURVE_POINTS = 400
# More switches than this share a row or a column, which shows the busiest of them.
_SIDE = 64


@dataclass(frozen=True)
class _Comparison:
    title: str
    note: str
    figures: dict[str, Figure]


def fabric(data: ViewData, plan: str | None = None) -> str:
    plans = views.plan_list(data.store, _PLANS)
    if not plans:
        return render("fabric", plan=None)
    shown = read_plan(data.store, plan)
    links = shown.links.with_columns(
        (pl.col(f"{routing}_bytes") * 1e3 / (pl.col("gbps").replace(0, None) * BYTES_PER_GBIT)).alias(routing)
        for routing in _ROUTINGS
    )
    live = links.drop_nulls("ecmp")
    # One scale for every grid, or a tier with room to spare would look as hot as the one that sets the time.
    top_ms = float(live.select(*_ROUTINGS).to_numpy().max(initial=0)) or 1
    compare = _railx if shown.fabric["kind"] == "railx" else _clos
    damaged = links.filter(pl.col("gbps") < pl.col("nominal_gbps")).sort("gbps", "link")
    return render(
        "fabric",
        plan=shown,
        plans=plans,
        replans=replans(data.store, _PLANS),
        comparisons=compare(shown, links, top_ms),
        curve=_curve(live) if live.height else None,
        busiest=live.sort("ecmp", "link", descending=[True, False]).head(_ROWS).to_dicts(),
        damaged=damaged.head(_ROWS).to_dicts(),
        damaged_count=damaged.height,
    )


def _clos(plan: Plan, links: pl.DataFrame, top_ms: float) -> list[_Comparison]:
    comparisons = []
    for tier, lower, upper in (("leaf-spine", "leaves", "spines"), ("spine-core", "spines", "cores")):
        columns, rows = plan.fabric[lower], plan.fabric[upper]
        upwards = pl.col("end").is_in(rows)
        cells = links.filter(tier=tier).with_columns(
            row=_place(pl.when(upwards).then("end").otherwise("start"), rows),
            column=_place(pl.when(upwards).then("start").otherwise("end"), columns),
        )
        if cells.height:
            note = "Each cell is the link between two switches, in its busier direction."
            if max(len(rows), len(columns)) > _SIDE:
                note = "Each cell is the busiest link between a few switches."
            comparisons.append(
                _Comparison(f"Between {lower} and {upper}", note, _grids(cells, rows, columns, top_ms))
            )
    return comparisons


def _railx(plan: Plan, links: pl.DataFrame, top_ms: float) -> list[_Comparison]:
    width, height = plan.fabric["width"], plan.fabric["height"]
    node = _place(pl.col("start"), plan.fabric["nodes"])
    placed = links.with_columns(row=node // width, column=node % width)
    rows, columns = [f"row {n}" for n in range(height)], [f"col {n}" for n in range(width)]
    tiers = (
        (
            "rail",
            "Rails between nodes",
            "Each cell is a node of the grid, with the busiest rail that leaves it.",
        ),
        (
            "mesh",
            "Meshes inside nodes",
            "Each cell is a node of the grid, with the busiest link between its chips.",
        ),
    )
    return [
        _Comparison(title, note, _grids(cells, rows, columns, top_ms))
        for tier, title, note in tiers
        if (cells := placed.filter(tier=tier)).height
    ]


def _place(name: pl.Expr, names: Sequence[str]) -> pl.Expr:
    return name.replace_strict(names, list(range(len(names))), default=None, return_dtype=pl.Int64)


def _grids(cells: pl.DataFrame, rows: list[str], columns: list[str], top_ms: float) -> dict[str, Figure]:
    tall, wide = (-(-len(names) // _SIDE) for names in (rows, columns))
    rows, columns = rows[::tall], columns[::wide]
    cells = cells.drop_nulls(["row", "column"]).with_columns(pl.col("row") // tall, pl.col("column") // wide)
    failed = cells.filter(gbps=0).unique(["row", "column"], maintain_order=True)
    crosses = {
        "type": "scatter",
        "mode": "markers",
        "x": failed["column"].to_list(),
        "y": failed["row"].to_list(),
        "hovertext": [charts.label(f"{link} has failed") for link in failed["link"]],
        "hoverinfo": "text",
        "marker": {"symbol": "x", "color": "--text", "size": 9, "line": {"color": "--surface", "width": 1}},
    }
    loads = {routing: np.zeros((len(rows), len(columns))) for routing in _ROUTINGS}
    for routing, load in loads.items():
        np.fmax.at(load, (cells["row"].to_numpy(), cells["column"].to_numpy()), cells[routing].to_numpy())
    gap = 2 if max(len(rows), len(columns)) <= 24 else 0
    names = {"rows": [*map(charts.label, rows)], "columns": [*map(charts.label, columns)]}
    hover = "%{text}: busy for %{z} ms<extra></extra>"
    return {
        _ROUTINGS[routing]: charts.figure(
            [
                charts.heat_map(
                    load.tolist(), 0, top_ms, " ms", xgap=gap, ygap=gap, meta=names, hovertemplate=hover
                ),
                crosses,
            ],
            60 + min(max(30 * len(rows), 100), 340),
            charts.named_axis(columns, most_ticks=8, range=[-0.5, len(columns) - 0.5]),
            charts.named_axis(rows, most_ticks=16, range=[len(rows) - 0.5, -0.5]),
        )
        for routing, load in loads.items()
    }


def _curve(links: pl.DataFrame) -> Figure:
    # The busiest few decide the time, so each of them is kept.
    places = np.union1d(
        np.arange(min(links.height, 50)), np.linspace(0, links.height - 1, _CURVE_POINTS).astype(int)
    )
    styles = {"ecmp": ("--culprit", "solid"), "planned": ("--peers", "dot")}
    traces = [
        charts.line(
            _ROUTINGS[routing],
            (places + 1).tolist(),
            links[routing].sort(descending=True).gather(places),
            colour,
            dash=dash,
            shape="hv",
        )
        for routing, (colour, dash) in styles.items()
    ]
    x, y = (
        charts.axis("links, busiest first", range=[-0.02 * links.height, links.height], showgrid=False),
        charts.axis(ticksuffix=" ms", rangemode="tozero"),
    )
    return charts.figure(traces, 280, x, y, showlegend=True, hovermode="x unified")
