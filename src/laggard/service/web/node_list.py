"""Nodes as the views list them."""

import re
from dataclasses import dataclass

from laggard.schema.node_health import Fleet, Node
from laggard.service.web.incident_list import IncidentView, incidents_of
from laggard.service.web.view_data import ViewData

# In a larger fleet, a page for every node would crowd the incidents out of a report.
_ALL_IN_REPORT_UP_TO = 128


@dataclass(frozen=True)
class NodeRow:
    node: Node
    incident: IncidentView | None
    """The most urgent current one that blames it, or else that suspects it."""
    in_report: bool

    @property
    def role(self) -> str:
        if self.incident is None:
            return ""
        return "blamed" if self.node.name in self.incident.nodes else "suspected"

    @property
    def mark(self) -> str:
        return self.role if self.role and self.node.state == "healthy" else self.node.state


def node_rows(data: ViewData, fleet: Fleet) -> dict[str, NodeRow]:
    """Every known node by its name, in natural order."""
    incidents = reversed(incidents_of(data, data.open_findings))
    current = [one for one in incidents if one.current or one.just_ended]
    named = {name: one for one in current for name in one.suspect_nodes}
    named |= {name: one for one in current for name in one.nodes}
    nodes = {name: Node(name) for name in data.node_names} | fleet.nodes
    few = len(nodes) <= _ALL_IN_REPORT_UP_TO
    return {
        name: NodeRow(nodes[name], named.get(name), few or name in named or name in fleet.nodes)
        for name in sorted(nodes, key=_natural_order)
    }


def _natural_order(name: str) -> tuple[str, str]:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name), name
