"""The states of all nodes, and one node's history."""

from collections import Counter
from typing import get_args

from laggard.schema.node_health import State
from laggard.schema.queries import NotFoundError
from laggard.service.web import history
from laggard.service.web.markup import render
from laggard.service.web.node_list import node_rows
from laggard.service.web.view_data import ViewData
from laggard.store.health import load_fleet, unknown_node
from laggard.store.offenders import worst_nodes

_ROWS = 200
_OFFENDER_ROWS = 30


def fleet(data: ViewData) -> str:
    known = load_fleet(data.store)
    rows = list(node_rows(data, known).values())
    counts = Counter(row.node.state for row in rows)
    unwell = [row.node for row in rows if row.node.state != "healthy"]
    named = sorted((row for row in rows if row.mark == row.role), key=lambda row: row.role != "blamed")
    return render(
        "fleet",
        data=data,
        memory=known.memory,
        nodes=rows,
        counts={state: counts[state] for state in get_args(State)},
        roles=Counter(row.role for row in named),
        unwell=sorted(unwell, key=lambda node: (not node.held, not node.out, -node.since_s))[:_ROWS],
        unwell_count=len(unwell),
        named=named[:_ROWS],
        offenders=worst_nodes(data.store)[:_OFFENDER_ROWS],
        work={action.node: action.kind for action in known.pending.values()},
        changes=history.change_listing(data),
    )


def node(data: ViewData, name: str) -> str:
    known = load_fleet(data.store)
    row = node_rows(data, known).get(name)
    if row is None:
        raise NotFoundError(unknown_node(data.store, name))
    return render(
        "node",
        data=data,
        breaker=known.memory.breaker,
        shared=[incident for incident in known.memory.incidents if name in incident.nodes],
        pending=[action.kind for action in known.pending.values() if action.node == name],
        row=row,
        node=row.node,
        incidents=history.incident_listing(data, node=name),
        history=history.change_listing(data, node=name),
        jobs=history.job_listing(data, node=name),
    )
