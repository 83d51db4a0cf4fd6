"""Shortest paths in RailX: between the chips of a node's mesh, and between nodes."""

from dataclasses import dataclass

import numpy as np

from laggard.fabric.arrays import NO_LINK, Flags, Ints, pack

FAR = 1 << 13
"""The distance to what cannot be reached. Three of them still fit 16 bits."""


def mesh_cables(side: int) -> Ints:
    """The two chips of each cable: first those along X, then those along Y."""
    chips = np.arange(side * side).reshape(side, side)
    along_x = np.stack([chips[:, :-1].ravel(), chips[:, 1:].ravel()], axis=1)
    along_y = np.stack([chips[:-1].ravel(), chips[1:].ravel()], axis=1)
    return np.concatenate([along_x, along_y])


class MeshRoutes:
    """Dimension-order (XY) routes inside every node, around dead cables. Identical nodes share a table."""

    def __init__(self, side: int, cables_up: Flags):
        """`cables_up` is by node and cable."""
        cables = mesh_cables(side)
        self._links_per_node = 2 * len(cables)
        self._link_end = cables[:, ::-1].ravel()
        damaged = np.flatnonzero(~cables_up.all(axis=1))
        self._table = np.zeros(len(cables_up), np.int64)
        self._table[damaged] = 1 + np.arange(len(damaged))
        states = [np.ones(len(cables), bool), *cables_up[damaged]]
        tables = [_shortest(cables, side * side, up) for up in states]
        self._hops = np.stack([hops for hops, _ in tables])
        self._first_link = np.stack([first for _, first in tables])

    def hops(self, node: Ints, start: Ints, end: Ints) -> Ints:
        return self._hops[self._table[node], start, end]

    def walk(self, node: Ints, start: Ints, end: Ints) -> Ints:
        """Padded links from one chip to another; none where the mesh is cut between them."""
        hops = self.hops(node, start, end)
        hops = np.where(hops < FAR, hops, 0)
        links = np.full((len(node), int(hops.max(initial=0))), NO_LINK)
        chip = start.copy()
        for step in range(links.shape[1]):
            rows = np.flatnonzero(hops > step)
            local = self._first_link[self._table[node[rows]], chip[rows], end[rows]]
            links[rows, step] = node[rows] * self._links_per_node + local
            chip[rows] = self._link_end[local]
        return links


def _shortest(cables: Ints, chips: int, up: Flags) -> tuple[Ints, Ints]:
    """By pair of chips: the distance, and the first link to take."""
    start, end = cables.ravel(), cables[:, ::-1].ravel()
    live = np.flatnonzero(np.repeat(up, 2))
    hops = np.full((chips, chips), FAR, np.int16)
    np.fill_diagonal(hops, 0)
    hops[start[live], end[live]] = 1
    for via in range(chips):
        hops = np.minimum(hops, hops[:, [via]] + hops[[via]])
    first = np.zeros((chips, chips), np.int16)
    for link in live[::-1]:  # X links have the lower numbers, so they are written last and win.
        first[start[link], hops[end[link]] + 1 == hops[start[link]]] = link
    return hops, first  # type: ignore[return-value]


@dataclass(frozen=True)
class Distances:
    """Given the cables that are up."""

    mesh: MeshRoutes
    port_up: Flags
    distance: Ints
    """Rail hops between every two nodes."""


def node_distances(far_node: Ints, port_up: Flags) -> Ints:
    """Bit-parallel breadth-first search from all nodes at once."""
    count = len(far_node)
    own = np.arange(count)[:, None]
    neighbours = np.sort(np.where(port_up, far_node, own), axis=1)
    neighbours = pack(np.where(np.diff(neighbours, axis=1, prepend=-1) > 0, neighbours, NO_LINK))
    seen = np.packbits(np.eye(count, dtype=bool), axis=1)
    distance = np.zeros((count, count), np.int16)
    while True:
        unseen = np.unpackbits(~seen, axis=1, count=count)
        wider = seen.copy()
        for column in np.where(neighbours == NO_LINK, own, neighbours).T:
            wider |= seen[column]
        if np.array_equal(wider, seen):
            return np.where(unseen, FAR, distance)
        distance += unseen
        seen = wider
