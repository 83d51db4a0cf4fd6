"""What tomography found, as a finding's suspects, devices and words."""

from dataclasses import dataclass, field

import numpy as np

from laggard.detectors import wording
from laggard.detectors.signals.layout import nic_name
from laggard.detectors.slow_network.tomography import Explanation, PartKind, Tomography
from laggard.detectors.stats.arrays import Ints, Mask
from laggard.fabric.rails import natural_order
from laggard.schema.findings import Cause
from laggard.schema.wording import counted, listed

FEW = 4
"""This many parts are named one by one."""
MOST_LEFT_OUT = 2
"""This many suspects are worth a restart without them."""


@dataclass
class Location:
    """It blames no node: one cable between switches can slow just the exchanges of one NIC."""

    cause: Cause = "unknown"
    suspects: list[str] = field(default_factory=list)
    devices: list[str] = field(default_factory=list)
    links: list[str] = field(default_factory=list)
    note: str = ""
    facts: list[str] = field(default_factory=list)


def locate(seen: Tomography, explanations: list[Explanation], own: Mask) -> Location:
    """`own` marks the rows of one finding, among those of all the jobs that were looked at."""
    exchanges = np.isin(np.arange(seen.weight.size), seen.exchange[own])
    relevant = [one for one in explanations if (one.explains & exchanges).any()]
    found = [_describe(seen, one) for one in relevant]
    location = Location(
        cause=found[0].cause if len({one.cause for one in found}) == 1 else "unknown",
        suspects=natural_order({name for one in found for name in one.suspects}),
        devices=list(dict.fromkeys(name for one in found for name in one.devices)),
        links=[link for one in found for link in one.links][: wording.LISTED],
        note="; and ".join(one.note for one in found[:FEW]),
    )
    slow, normal = seen.weight >= 2, seen.weight <= -1
    location.facts.append(
        f"Of this job's groups and sends between nodes, {(slow & exchanges).sum():,} slowed and "
        f"{(normal & exchanges).sum():,} kept their pace."
    )
    if not exchanges.all():
        location.facts.append(
            f"Of other jobs' at that time, {(slow & ~exchanges).sum():,} slowed and "
            f"{(normal & ~exchanges).sum():,} kept their pace."
        )
    if seen.fabric is None:
        location.facts.append(
            "Without --fabric, switches and the cables between them cannot be named or ruled out."
        )
    elif missing := [
        seen.nodes[node] for node in np.unique(seen.nic_node[(seen.nic_leaves < 0).all(axis=1)])
    ]:
        location.facts.append(f"The fabric lacks these nodes, or some of their NICs: {listed(missing, FEW)}.")
    return location


def _describe(seen: Tomography, explanation: Explanation) -> Location:
    parts = dict(explanation.parts)
    likeliest = next(iter(parts))
    none = np.zeros(0, np.int64)
    nics = parts.get("nic", none)
    if likeliest != "node" and "node" in parts:
        parts["node"] = np.setdiff1d(parts["node"], seen.nic_node[nics])
    if likeliest in ("rail", "shared"):
        nics = np.union1d(nics, seen.slow_throughout(explanation.explains))
    phrases = [_phrase(seen, kind, numbers) for kind, numbers in parts.items() if numbers.size]
    one_part = len(phrases) == 1 and parts[likeliest].size == 1
    nodes = np.union1d(seen.nic_node[nics], parts.get("node", none))
    if likeliest == "leaf" and not one_part:  # A sweep of the nodes below them tells the leaves apart.
        nodes = np.union1d(nodes, seen.nic_node[np.isin(seen.nic_leaves, parts["leaf"]).any(axis=1)])
    if "leaf_rail" in parts and likeliest in ("leaf_rail", "cable", "uplink"):
        nodes = np.union1d(nodes, seen.nic_node[np.isin(seen.nic_leaf_rail, parts["leaf_rail"])])
    location = Location(
        suspects=[seen.nodes[node] for node in nodes],
        devices=_nic_names(seen, nics) if nics.size <= 2 * FEW else [],
        note=f"it points to {', or '.join(phrases)}{'' if one_part else ', which the data cannot separate'}",
    )
    if likeliest in ("nic", "node") and nodes.size <= FEW:
        location.cause = "nic"
    elif not {"nic", "node"} & set(parts):
        location.cause = "link"
    if seen.fabric and "leaf" in parts and parts["leaf"].size <= FEW:
        leaves = [seen.fabric.leaves[leaf] for leaf in parts["leaf"]]
        location.devices += leaves
        if one_part:
            location.links = [seen.fabric.link_name(link) for link in seen.fabric.switch_links(leaves[0])]
    return location


def _phrase(seen: Tomography, kind: PartKind, numbers: Ints) -> str:
    if kind == "nic":
        names = _nic_names(seen, numbers)
        few = f"the NIC, PCIe link or cable of {' or '.join(names)}"
        return (few if 0 < len(names) <= FEW else f"one of {counted(numbers.size, 'NIC')}") + _on_rails(
            seen, numbers
        )
    if kind == "node":
        return f"all the NICs of {_one_of([seen.nodes[node] for node in numbers], 'nodes')}"
    if kind == "rail":
        return f"a switch on rail {' or '.join(seen.rails[rail] for rail in numbers)}"
    if kind == "cable":
        return "a cable between switches"
    if kind == "shared" or seen.fabric is None:
        return "something that many nodes share"
    if kind == "spine":
        return "a switch above the leaves"
    if kind == "leaf_rail":
        below = np.flatnonzero(np.isin(seen.nic_leaf_rail, numbers))
        names = [seen.fabric.leaves[leaf] for leaf in np.unique(seen.nic_leaves[below, 0])]
        return f"a switch{_on_rails(seen, below)} in {_one_of(names, 'leaves')}"
    leaves = _one_of([seen.fabric.leaves[leaf] for leaf in numbers], "leaves")
    below = np.flatnonzero(np.isin(seen.nic_leaves, numbers).any(axis=1))
    return f"an uplink of {leaves}" if kind == "uplink" else leaves + _on_rails(seen, below)


def _one_of(names: list[str], plural: str) -> str:
    return " or ".join(natural_order(names)) if len(names) <= 2 else f"one of {len(names):,} {plural}"


def _on_rails(seen: Tomography, nics: Ints) -> str:
    rails = natural_order(seen.rails[rail] for rail in np.unique(seen.nic_rail[nics]))
    return f" on rail {' or '.join(rails)}" if len(rails) < min(len(seen.rails), FEW + 1) else ""


def _nic_names(seen: Tomography, nics: Ints) -> list[str]:
    return natural_order(nic_name(node, nic) for node, nic in seen.nics[nics].iter_rows() if nic)
