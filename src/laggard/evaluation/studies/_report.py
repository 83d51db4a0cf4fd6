"""A study's results, as tables and as one HTML page with plots that works offline."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any, Literal

from laggard.schema.progress import OnProgress

Row = dict[str, Any]

CAVEAT = (
    "Our figures come from an emulator, and the paper's from its authors' hardware or simulator. "
    "Compare the direction and the rough size of each effect."
)
_COLOURS = ("#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_PAPER_COLOUR = "#888888"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 68rem; margin: 2rem auto; padding: 0 1rem }
section { border-top: 1px solid #ddd; margin-top: 2rem } p { max-width: 52rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums } th { border-bottom: 1px solid #999 }
th, td { padding: .2rem .7rem; text-align: right } th:first-child, td:first-child { text-align: left }
"""


@dataclass(frozen=True)
class Column:
    key: str
    heading: str
    form: str = ""
    """As `format` takes it."""


@dataclass(frozen=True)
class Plot:
    """Columns against one another. Those whose key starts with `paper` or `target` are drawn in grey."""

    x: str
    series: Sequence[str]
    y_title: str
    kind: Literal["bars", "lines"] = "bars"
    log_x: bool = False
    log_y: bool = False


@dataclass(frozen=True)
class Experiment:
    key: str
    title: str
    rows: Sequence[Row]
    """Each has a `name`, and plain JSON values."""
    columns: Sequence[Column]
    plot: Plot
    setup: str
    paper: str
    """What the paper reports."""
    differences: str

    def cells(self) -> list[list[str]]:
        return [
            [
                "-" if row.get(column.key) is None else format(row[column.key], column.form)
                for column in self.columns
            ]
            for row in self.rows
        ]


@dataclass(frozen=True)
class Study:
    title: str
    experiments: Sequence[Experiment]

    @classmethod
    def of(
        cls, title: str, parts: Sequence[Callable[[bool], Experiment]], quick: bool, on_progress: OnProgress
    ) -> "Study":
        experiments = []
        for done, part in enumerate(parts):
            on_progress(title, done, len(parts))
            experiments.append(part(quick))
        return cls(title, experiments)

    def document(self) -> Mapping[str, Any]:
        """What `study --json` prints."""
        return {"rows": [row | {"experiment": each.key} for each in self.experiments for row in each.rows]}

    def html(self) -> str:
        sections = "".join(_section(each, first=not index) for index, each in enumerate(self.experiments))
        title = escape(self.title)
        return (
            f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title>'
            f"<style>{_STYLE}</style><h1>{title}</h1><p>{CAVEAT}</p>{sections}</html>"
        )


def _section(experiment: Experiment, first: bool) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    table = line("th", [column.heading for column in experiment.columns])
    table += "".join(line("td", cells) for cells in experiment.cells())
    plot = _figure(experiment).to_html(
        full_html=False, include_plotlyjs=first, div_id=experiment.key, config={"displayModeBar": False}
    )
    return (
        f"<section><h2>{escape(experiment.title)}</h2><p>{escape(experiment.setup)}</p><table>{table}</table>{plot}"
        f"<p><b>The paper.</b> {escape(experiment.paper)}</p>"
        f"<p><b>Differences.</b> {escape(experiment.differences)}</p></section>"
    )


def _figure(experiment: Experiment) -> Any:
    import plotly.graph_objects as go

    plot, columns = experiment.plot, {column.key: column for column in experiment.columns}
    figure = go.Figure()
    for index, key in enumerate(plot.series):
        x, y = ([row.get(name) for row in experiment.rows] for name in (plot.x, key))
        colour = _PAPER_COLOUR if key.startswith(("paper", "target")) else _COLOURS[index % len(_COLOURS)]
        common = {"x": x, "y": y, "name": columns[key].heading, "marker_color": colour}
        if plot.kind == "bars":
            figure.add_bar(**common)
        else:
            figure.add_scatter(
                **common,
                mode="lines+markers",
                line_dash="dash" if key.startswith(("paper", "target")) else None,
            )
    for update, key, title, log in (
        (figure.update_xaxes, plot.x, columns[plot.x].heading if plot.kind == "lines" else None, plot.log_x),
        (figure.update_yaxes, plot.series[0], plot.y_title, plot.log_y),
    ):
        update(title=title, type="log" if log else None, dtick=1 if log else None, exponentformat="SI")
        update(tickformat="~%" if columns[key].form.endswith("%") else None)
    figure.update_yaxes(rangemode="tozero")
    return figure.update_layout(
        template="simple_white",
        height=360,
        margin={"t": 40, "b": 40},
        showlegend=True,
        legend={"orientation": "h", "y": 1.15},
    )
