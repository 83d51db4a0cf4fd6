"""An order of nodes that keeps a job's rings under as few switches as possible."""

from collections.abc import Collection, Sequence

import numpy as np

from laggard.fabric.arrays import Ints
from laggard.fabric.clos import Clos
from laggard.fabric.railx import RailX
from laggard.schema.errors import LaggardError
from laggard.schema.wording import listed


def place(fabric: Clos | RailX, count: int, among: Sequence[int], unhealthy: Collection[int]) -> list[int]:
    """Neighbours in the result share a leaf where they can, and failing that a pod."""
    skipped = set(unhealthy) | nodes_with_bad_links(fabric)
    free = np.array(sorted(set(among) - skipped), np.int64)
    if count > len(free):
        left_out = [fabric.nodes[node] for node in sorted(skipped.intersection(among))]
        cause = f"; left out: {listed(left_out)}" if left_out else ""
        raise LaggardError(f"{count} nodes are wanted, and {len(free)} are free and healthy{cause}")
    island, *levels = localities(fabric)
    if count > np.bincount(island[free]).max():
        parts = [fabric.nodes[node] for node in free[np.unique(island[free], return_index=True)[1]]]
        raise LaggardError(
            f"the fabric is partitioned, and no part has {count} free nodes: {listed(parts)} are apart"
        )
    return _take(free, count, [island, *levels])


def nodes_with_bad_links(fabric: Clos | RailX) -> set[int]:
    """Those with a NIC port or a mesh link that is down or slow."""
    if isinstance(fabric, Clos):
        own = np.arange(fabric.host_links)
        node = fabric.link_start[own & ~1]
    else:
        own = np.arange(fabric.mesh_links)
        node = fabric.link_start[own] // fabric.nics_per_node
    return set(node[fabric.capacity[own] < fabric.nominal[own]].tolist())


def localities(fabric: Clos | RailX) -> list[Ints]:
    """Labels by node, the widest first: what can reach each other, the pod, the leaf. On RailX, the row."""
    if isinstance(fabric, RailX):
        row = np.arange(len(fabric.nodes)) // fabric.width
        reached = fabric.node_distances() < len(fabric.nodes)
        return [reached.argmax(axis=1), np.zeros_like(row), row]
    leaf = fabric.port_leaf[:: fabric.nics_per_node, 0]
    island = fabric.view(fabric.capacity).leaf_leaf.argmax(axis=1)
    return [island[leaf], fabric.pods[leaf], fabric.leaf_groups[leaf]]


def _take(nodes: Ints, count: int, levels: Sequence[Ints]) -> list[int]:
    """Best fit: whole groups, largest first, then the smallest that holds the rest, to spare large ones."""
    if not levels:
        return list(nodes[:count].tolist())
    label = levels[0][nodes]
    groups = [nodes[label == each] for each in np.unique(label)]

    def footprint(option: list[int]) -> tuple[int, int]:
        leaves = np.unique(levels[-1][option])
        return len(leaves), int(np.isin(levels[-1][nodes], leaves).sum())

    chosen: list[int] = []
    while wanted := count - len(chosen):
        sizes = np.array([len(group) for group in groups])
        fitting = np.flatnonzero(sizes >= wanted)
        if len(fitting):
            options = [
                _take(groups[index], wanted, levels[1:])
                for index in fitting[np.argsort(sizes[fitting], kind="stable")]
            ]
            return chosen + min(options, key=footprint)
        largest = groups.pop(int(sizes.argmax()))
        chosen += _take(largest, len(largest), levels[1:])
    return chosen
