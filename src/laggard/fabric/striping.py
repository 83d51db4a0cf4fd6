"""Spreads the flows between two RailX nodes over all the rails that lead from one to the other.

A lane is a port whose rail reaches the far node in the fewest hops, straight through any nodes between.
"""

from dataclasses import dataclass

import numpy as np

from laggard.fabric.arrays import NO_LINK, Flags, Floats, Ints, occurrences, pack, pick, stack
from laggard.fabric.distances import FAR
from laggard.fabric.network import FIRST_SOURCE_PORT
from laggard.fabric.railx import RailX

_EVEN_ENOUGH = 1.05
"""The fullest lane over the mean. An exact split can take ten times as many connections."""


class _Lanes:
    """By pair of nodes. `ports` orders the columns of `usable` along the node's edge."""

    def __init__(self, fabric: RailX, src: Ints, dst: Ints, capacity: Floats) -> None:
        self.view, count, chips = fabric.view(capacity), len(fabric.nodes), fabric.nics_per_node
        pairs, self.pair, self.flows = np.unique(
            src // chips * count + dst // chips, return_inverse=True, return_counts=True
        )
        start, goal = np.divmod(pairs, count)
        distance = self.view.distance[goal, start]
        self.hops = np.where(distance < FAR, distance, 0)
        self.ports = np.arange(4 * fabric.slots).reshape(2, 2, -1).swapaxes(1, 2).ravel()
        at = np.repeat(start[:, None], len(self.ports), axis=1)
        usable = np.repeat(self.hops[:, None] > 0, len(self.ports), axis=1)
        for hop in range(self.hops.max(initial=0)):
            rows = np.flatnonzero(self.hops > hop)
            usable[rows] &= self.view.port_up[at[rows], self.ports]
            at[rows] = fabric.far_node[at[rows], self.ports]
        self.usable = usable & (at == goal[:, None])
        self.count = self.usable.sum(axis=1)


def stripe_counts(fabric: RailX, src: Ints, dst: Ints) -> Ints:
    """For flows that run together, the fewest equal connections each that load their lanes evenly."""
    lanes = _Lanes(fabric, src, dst, fabric.nominal)
    each = np.arange(1, max(lanes.count.max(initial=0), 1) + 1)
    per_lane = lanes.flows[:, None] * each / np.maximum(lanes.count, 1)[:, None]
    return np.asarray(each[(np.ceil(per_lane) <= per_lane * _EVEN_ENOUGH).argmax(axis=1)][lanes.pair])


@dataclass(frozen=True)
class StripedRoutes:
    links: Ints
    in_lane: Flags
    """False inside a node, and between nodes that no one rail joins. The fabric routes those itself."""


def striped_routes(fabric: RailX, src: Ints, dst: Ints) -> StripedRoutes:
    """Connections that run together are dealt over the live lanes, each chip's to those nearest to it."""
    lanes = _Lanes(fabric, src, dst, fabric.capacity)
    side, chips, pair = fabric.settings.mesh, fabric.nics_per_node, lanes.pair
    row, column = np.divmod(src % chips, side)
    along_x = lanes.usable[:, : 2 * fabric.slots].any(axis=1)[pair]
    order = np.argsort(np.where(along_x, row * side + column, column * side + row), kind="stable")
    place = np.empty(len(src), np.int64)
    place[order] = occurrences(pair[order])
    port = lanes.ports[pick(lanes.usable, place * lanes.count[pair] // lanes.flows[pair], pair)]

    in_lane, mesh = lanes.count[pair] > 0, lanes.view.mesh
    (node, chip), legs = np.divmod(src, chips), []
    for hop in range(lanes.hops[pair[in_lane]].max(initial=0)):
        rows = np.flatnonzero(in_lane & (lanes.hops[pair] > hop))
        here, leaving = node[rows], port[rows]
        in_lane[rows] &= mesh.hops(here, chip[rows], fabric.port_chip[leaving]) < FAR
        inside, rail = mesh.walk(here, chip[rows], fabric.port_chip[leaving]), fabric.port_link[here, leaving]
        legs.append(np.full((len(src), inside.shape[1] + 1), NO_LINK))
        legs[-1][rows] = np.column_stack([inside, rail])
        node[rows], chip[rows] = np.divmod(fabric.link_start[rail ^ 1], chips)
    in_lane &= mesh.hops(node, chip, dst % chips) < FAR
    links = pack(np.hstack([*legs, mesh.walk(node, chip, dst % chips)]))

    if len(others := np.flatnonzero(~in_lane)):
        nth = occurrences(src[others] * chips * len(fabric.nodes) + dst[others])
        both = stack([links, fabric.route(src[others], dst[others], FIRST_SOURCE_PORT + nth).links])
        links = both[: len(src)]
        links[others] = both[len(src) :]
    return StripedRoutes(links, in_lane)
