"""An order of nodes that keeps a job's rings under as few switches as possible."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from laggard.fabric.arrays import Floats, Ints
from laggard.fabric.clos import Clos
from laggard.fabric.railx import RailX
from laggard.schema.errors import LaggardError
from laggard.schema.wording import listed

# A leaf that has lost less than this is still worth using where that keeps a job under fewer switches.
_NEARLY_WHOLE = 0.9


@dataclass(frozen=True)
class Occupancy:
    """What the database knows of the nodes, by their numbers."""

    unhealthy: Collection[int] = ()
    suspects: Collection[int] = ()
    busy: Collection[int] = ()
    """In running jobs."""


def place(
    fabric: Clos | RailX, count: int, among: Sequence[int], known: Occupancy, notes: list[str]
) -> list[int]:
    """Neighbours in the result share a leaf where they can, and failing that a pod.

    If too few other nodes are free, it takes those under weak leaves, then suspects, then busy ones.
    """
    skipped = set(known.unhealthy) | nodes_with_bad_links(fabric)
    free = np.array(sorted(set(among) - skipped), np.int64)
    if count > len(free):
        left_out = [fabric.nodes[node] for node in sorted(skipped.intersection(among))]
        cause = f"; left out: {listed(left_out)}" if left_out else ""
        raise LaggardError(f"{count} nodes are wanted, and {len(free)} are free and healthy{cause}")
    levels = localities(fabric)
    island = levels[0]
    if count > np.bincount(island[free]).max():
        parts = [fabric.nodes[node] for node in free[np.unique(island[free], return_index=True)[1]]]
        raise LaggardError(
            f"the fabric is partitioned, and no part has {count} free nodes: {listed(parts)} are apart"
        )
    health = _leaf_health(fabric)
    suspect, busy = (np.isin(np.arange(len(health)), list(nodes)) for nodes in (known.suspects, known.busy))
    # Jobs that share a leaf share its uplinks.
    neighbours = np.bincount(levels[-1], busy).astype(np.float64)[levels[-1]]
    penalty = 1 - health + 2 * suspect + 4 * busy

    def up_to(limit: float) -> list[int] | None:
        usable = free[penalty[free] <= limit]
        if not len(usable) or count > np.bincount(island[usable]).max():
            return None
        return _take(usable, count, levels, penalty, neighbours)

    options = [option for limit in (0, 1 - _NEARLY_WHOLE) if (option := up_to(limit))]
    options = options or [next(option for limit in np.unique(penalty[free]) if (option := up_to(limit)))]
    chosen = min(options, key=lambda option: [len(np.unique(level[option])) for level in levels])
    for drawback, marked in (
        ("are under a leaf that is slow or has lost uplinks", health < _NEARLY_WHOLE),
        ("are suspects of an open finding", suspect),
        ("are in a running job", busy),
    ):
        if names := [fabric.nodes[node] for node in chosen if marked[node]]:
            notes.append(f"There are too few better nodes, and these {drawback}: {listed(names)}.")
    if isinstance(fabric, RailX):
        wanted = set(chosen)
        return [node for node in fabric.rank_order().tolist() if node in wanted]
    return chosen


def nodes_with_bad_links(fabric: Clos | RailX) -> set[int]:
    """Those with a NIC port or a mesh link that is missing, down, or slow by a fault of its own, and those
    with no circuits."""
    share = fabric.capacity / fabric.nominal
    if isinstance(fabric, RailX):
        own = np.flatnonzero(share[: fabric.mesh_links] < 1)
        unwired = np.setdiff1d(np.arange(len(fabric.nodes)), fabric.wired)
        return {*(fabric.link_start[own] // fabric.nics_per_node).tolist(), *unwired.tolist()}
    own = np.arange(fabric.host_links)
    leaf = fabric.link_start[own | 1] - len(fabric.nodes)
    bad = own[(share[own] == 0) | (share[own] < _switch_speeds(fabric)[leaf])]
    uncabled = np.flatnonzero((fabric.port_leaf < 0).all(axis=1)) // fabric.nics_per_node
    return {*fabric.link_start[bad & ~1].tolist(), *uncabled.tolist()}


def _switch_speeds(fabric: Clos) -> Floats:
    """By leaf, the share of its speed that its best port has."""
    best = np.zeros(len(fabric.places))
    np.maximum.at(best, fabric.link_start, fabric.capacity / fabric.nominal)
    return best[len(fabric.nodes) :][: len(fabric.leaves)]


def _leaf_health(fabric: Clos | RailX) -> Floats:
    """By node, the share of the usual bandwidth that its worst leaf gives it."""
    if isinstance(fabric, RailX):
        return np.ones(len(fabric.nodes))
    leaves, ports = len(fabric.leaves), fabric.port_leaf >= 0
    health = _switch_speeds(fabric)
    if len(fabric.uplinks):
        both_ways = np.minimum(fabric.capacity[fabric.uplinks], fabric.capacity[fabric.uplinks ^ 1])
        live, built = (
            np.bincount(fabric.uplink_leaf, up, leaves) for up in (both_ways, fabric.nominal[fabric.uplinks])
        )
        down = np.bincount(fabric.port_leaf[ports], fabric.nominal[fabric.port_up[ports]], leaves)
        # A listing of live cables does not show the dead ones, so a leaf is also compared with the others.
        usual_ratio = min(np.quantile(built[down > 0] / down[down > 0], 0.5, method="higher"), 1)
        usual = np.minimum(np.quantile(built, 0.5, method="higher"), usual_ratio * down)
        wanted = np.maximum(built, usual)
        health = np.minimum(health, np.divide(live, wanted, out=np.ones(leaves), where=wanted > 0))
    by_port = np.where(ports, health[fabric.port_leaf], 1)
    return np.asarray(by_port.reshape(len(fabric.nodes), -1).min(axis=1).round(6))


def localities(fabric: Clos | RailX) -> list[Ints]:
    """Labels by node, the widest first: what can reach each other, the pod, the leaf. On RailX, the row."""
    if isinstance(fabric, RailX):
        row = np.arange(len(fabric.nodes)) // fabric.width
        reached = fabric.node_distances() < len(fabric.nodes)
        return [reached.argmax(axis=1), np.zeros_like(row), row]
    leaf = fabric.port_leaf[:: fabric.nics_per_node, 0]
    island = fabric.view(fabric.capacity).leaf_leaf.argmax(axis=1)
    return [island[leaf], fabric.pods[leaf], fabric.leaf_groups[leaf]]


def _take(nodes: Ints, count: int, levels: Sequence[Ints], penalty: Floats, neighbours: Floats) -> list[int]:
    """Best fit: whole groups, largest first, then the smallest that holds the rest, to spare large ones."""
    if not levels:
        return sorted(nodes[np.argsort(penalty[nodes], kind="stable")[:count]].tolist())
    label = levels[0][nodes]
    groups = [nodes[label == each] for each in np.unique(label)]

    def footprint(option: list[int]) -> tuple[float, int, float, int]:
        leaves = np.unique(levels[-1][option])
        room = int(np.isin(levels[-1][nodes], leaves).sum())
        return float(penalty[option].sum()), len(leaves), float(neighbours[option].sum()), room

    chosen: list[int] = []
    while wanted := count - len(chosen):
        sizes = np.array([len(group) for group in groups])
        fitting = np.flatnonzero(sizes >= wanted)
        if len(fitting):
            options = [
                _take(groups[index], wanted, levels[1:], penalty, neighbours)
                for index in fitting[np.argsort(sizes[fitting], kind="stable")]
            ]
            return chosen + min(options, key=footprint)
        best = min(
            range(len(groups)),
            key=lambda at: (penalty[groups[at]].min(), -sizes[at], neighbours[groups[at]].sum()),
        )
        largest = groups.pop(best)
        chosen += _take(largest, len(largest), levels[1:], penalty, neighbours)
    return chosen
