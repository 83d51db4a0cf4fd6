"""One finding's evidence: the culprit against its peers, its counters, the wait chain, the delay matrix."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from laggard.detectors.wording import LISTED
from laggard.schema.findings import Cell, Finding, Series
from laggard.schema.incidents import urgency
from laggard.schema.wording import counted, listed, rank_list
from laggard.service.web import charts
from laggard.service.web.charts import Figure
from laggard.service.web.incident_list import incident_of
from laggard.service.web.job import step_chart, steps_around
from laggard.service.web.markup import link, render
from laggard.service.web.view_data import ViewData
from laggard.store import views
from laggard.store.health import load_fleet

_SIBLINGS = 32
_RUNS_NAMED = 4
_COUNTERS = {
    "temperature_c": "Temperature, °C",
    "sm_clock_mhz": "SM clock, MHz",
    "power_w": "Power, W",
    "utilization": "Utilization",
}


@dataclass(frozen=True)
class _Party:
    """One side of a link in the wait chain."""

    ranks: str
    nodes: str
    culprit: bool = False
    beside: str = ""
    """The other ranks that are waited for with the culprit."""


def incident(data: ViewData, id: str) -> str:
    store = data.store
    finding = store.finding(id)
    evidence = finding.evidence
    others = [one for one in views.incident_findings(store, finding) if one.id != finding.id]
    alike = [one for one in others if one.status == finding.status]
    # The card describes the whole incident, with the advice of its most urgent finding.
    lead, *rest = sorted([finding, *alike], key=urgency)
    shown = incident_of(data, [finding if lead is finding else store.finding(lead.id), *rest])
    around, until = steps_around(data, finding)
    return render(
        "incident",
        incident=shown,
        finding=finding,
        evidence=evidence,
        others=others[:_SIBLINGS],
        other_count=len(others),
        fleet=load_fleet(store),
        series=_series_chart(finding, evidence.series) if evidence.series and evidence.series.steps else None,
        counter_names=_COUNTERS,
        chain=_chain(data, finding),
        matrix=_matrix_chart(evidence.matrix) if evidence.matrix else None,
        step_chart=around and step_chart(data, around, [shown], numbered=False),
        job_href=link("job", name=finding.job, attempt=finding.attempt, until=until),
    )


def _series_chart(finding: Finding, series: Series) -> Figure:
    # A link's or a switch's series is that of the connections which were slow, wherever they now go.
    names = finding.devices if len(finding.devices) == 1 and not finding.links else finding.nodes
    own = names[0] if len(names) == 1 else rank_list(finding.ranks) if finding.ranks else "measured"
    count = finding.evidence.peer_count
    peers = f"median of {counted(count, 'peer')}" if count else "normal"
    traces = [
        charts.line(own, series.steps, series.values, "--culprit", width=2.5),
        charts.line(peers, series.steps, series.peers, "--peers", dash="dot"),
    ]
    marks = [
        {
            "type": "line",
            "x0": step,
            "x1": step,
            "yref": "paper",
            "y0": 0,
            "y1": 1,
            "line": {"color": "--muted", "width": 1, "dash": "dash"},
            "label": {
                "text": name,
                "textposition": "start",
                "textangle": 0,
                "xanchor": side,
                "yanchor": "bottom",
            },
        }
        for name, step, side in [
            ("began", finding.first_step, "right"),
            ("found", finding.detected_step, "left"),
        ]
        if step is not None and series.steps[0] <= step <= series.steps[-1]
    ]
    y = charts.axis(
        ticksuffix=series.unit if series.unit == "x" else f" {charts.label(series.unit)}", rangemode="tozero"
    )
    return charts.figure(
        traces,
        280,
        charts.axis("step", tickformat=",d", showgrid=False),
        y,
        shapes=marks,
        showlegend=True,
        hovermode="x unified",
    )


def _chain(data: ViewData, finding: Finding) -> list[tuple[_Party, str, _Party]]:
    chain = finding.evidence.chain
    ranks = {rank for wait in chain for rank in wait.waiting + wait.waits_for}
    nodes = views.nodes_of_ranks(data.store, finding, ranks) if ranks else {}

    def party(members: list[int]) -> _Party:
        hosts = list(dict.fromkeys(nodes[rank] for rank in members if rank in nodes))
        if len(members) < LISTED:
            return _Party(rank_list(members, most=_RUNS_NAMED), listed(hosts, 2))
        # A list this long may have been truncated, so it is not counted.
        where = ", ".join(hosts[:2]) + (" and others" if len(hosts) > 2 else "")
        return _Party(f"{rank_list(members[:3])} and others", where)

    def awaited(members: list[int]) -> _Party:
        culprits = sorted(set(members).intersection(finding.ranks))
        if not culprits:
            return party(members)
        others = len(members) - len(culprits)
        beside = "" if not others else counted(others, "other rank") if len(members) < LISTED else "others"
        return replace(party(culprits), culprit=True, beside=beside)

    return [(party(wait.waiting), wait.group, awaited(wait.waits_for)) for wait in chain]


def _matrix_chart(cells: Sequence[Cell]) -> Figure:
    senders = list(dict.fromkeys(cell.src for cell in cells))
    receivers = list(dict.fromkeys(cell.dst for cell in cells))
    factors = {(cell.src, cell.dst): cell.factor for cell in cells}
    trace = charts.heat_map(
        [[factors.get((src, dst)) for dst in receivers] for src in senders],
        1,
        max(2, *factors.values()),
        "x",
        customdata=[[charts.label(f"{src} to {dst}") for dst in receivers] for src in senders],
        hovertemplate="%{customdata}: %{z:.2f}x<extra></extra>",
        xgap=2,
        ygap=2,
    )
    if len(receivers) <= 10:
        trace |= {
            "text": [[f"{z:.2f}x" if z else "" for z in row] for row in trace["z"]],
            "texttemplate": "%{text}",
            "showscale": False,
        }
    x = charts.named_axis(receivers, "to", most_ticks=16)
    y = charts.named_axis(senders, "from", most_ticks=24, autorange="reversed")
    return charts.figure([trace], min(90 + 40 * len(senders), 560), x, y)
