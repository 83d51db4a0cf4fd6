"""The states of all nodes, and one node's history."""

import re
import shlex
from collections import Counter
from typing import get_args

from laggard.schema.node_health import Node, State
from laggard.service.web.incident_list import by_cost, incidents_of
from laggard.service.web.markup import render
from laggard.service.web.view_data import ViewData
from laggard.store import health, views
from laggard.store.offenders import worst_nodes

_ROWS = 200
_JOB_ROWS = 20
_OFFENDER_ROWS = 30


def fleet(data: ViewData) -> str:
    known = health.overview(data.store)
    nodes = sorted(known.nodes, key=_natural_order)
    counts = Counter(node.state for node in nodes)
    unwell = [node for node in nodes if node.state != "healthy"]
    incidents = incidents_of(data, data.open_findings)
    blamed = {node: one for one in reversed(incidents) if one.current for node in one.nodes}
    return render(
        "fleet",
        known=known,
        nodes=nodes,
        counts={state: counts[state] for state in get_args(State)},
        unwell=sorted(unwell, key=lambda node: (not node.held, not node.out, -node.since_s))[:_ROWS],
        unwell_count=len(unwell),
        blamed={
            node.name: blamed[node.name] for node in nodes if node.state == "healthy" and node.name in blamed
        },
        offenders=worst_nodes(data.store)[:_OFFENDER_ROWS],
        work={action.node: action.kind for action in known.pending},
    )


def node(data: ViewData, name: str) -> str:
    known = health.overview(data.store, name)
    incidents = by_cost(incidents_of(data, views.brief_findings(data.store, node=name)))
    return render(
        "node",
        data=data,
        known=known,
        node=known.nodes[0],
        quoted=shlex.quote(name),
        history=known.history[::-1][:_ROWS],
        incidents=incidents[:_ROWS],
        blamed=any(one.current and name in one.nodes for one in incidents),
        jobs=views.attempts_on(data.store, name, _JOB_ROWS),
    )


def _natural_order(node: Node) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), node.name)
