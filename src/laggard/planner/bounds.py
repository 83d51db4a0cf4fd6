"""Lower bounds on a plan's time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.optimize import linprog
from scipy.sparse import coo_array, hstack

from laggard.fabric.arrays import NO_LINK, Floats, Ints, occurrences
from laggard.fabric.clos import Clos
from laggard.fabric.railx import RailX
from laggard.planner.choices import Choices

MAX_LP_PATHS = 6000
"""HiGHS solves this many in about a tenth of a second."""


@dataclass(frozen=True)
class _Regions:
    """Splits the fabric, so that traffic between regions must cross the links that leave them."""

    of_endpoint: Ints
    exits: Ints
    of_exit: Ints


def cut_bound(
    fabric: Clos | RailX, src: Ints, dst: Ints, sizes: Floats, capacity: Floats, whole: bool
) -> float:
    """The cut bound: the longest that any region needs to send or receive.

    With `whole`, a connection's bytes cannot be moved to another connection.
    """
    bound = 0.0
    for regions in _clos_regions(fabric) if isinstance(fabric, Clos) else _railx_regions(fabric):
        start, end = regions.of_endpoint[src], regions.of_endpoint[dst]
        crossing = start != end
        if crossing.any():
            for region, links in ((start, regions.exits), (end, regions.exits ^ 1)):
                needed = _through(region[crossing], sizes[crossing], regions.of_exit, capacity[links], whole)
                bound = max(bound, needed)
    if isinstance(fabric, RailX):
        hops = fabric.node_distances()[src // fabric.nics_per_node, dst // fabric.nics_per_node]
        bound = max(bound, float(sizes @ hops / max(capacity[fabric.mesh_links :].sum(), 1)))
    return bound


def _through(region: Ints, sizes: Floats, of_exit: Ints, capacity: Floats, whole: bool) -> float:
    count = int(of_exit.max()) + 1
    bound = float((np.bincount(region, sizes)[region] / np.bincount(of_exit, capacity)[region]).max())
    if not whole:
        return bound
    # Of a region's k largest flows, some link takes k / links of them, rounded up: at best the smallest ones.
    order = np.lexsort((-sizes, region))
    region, total = region[order], np.append(0, np.cumsum(sizes[order]))
    together = occurrences(region) // np.bincount(of_exit[capacity > 0], minlength=count)[region] + 1
    upto = np.arange(1, len(total))
    fastest = np.zeros(count)
    np.maximum.at(fastest, of_exit, capacity)
    return max(bound, float(((total[upto] - total[upto - together]) / fastest[region]).max()))


def _clos_regions(fabric: Clos) -> Iterator[_Regions]:
    """NICs, leaves and pods."""
    home = fabric.port_leaf[:, 0]
    endpoint, port = np.nonzero(fabric.port_up >= 0)
    yield _Regions(np.arange(len(home)), fabric.port_up[endpoint, port], endpoint)
    leaf, spine = np.nonzero(fabric.leaf_up >= 0)
    yield _Regions(fabric.leaf_groups[home], fabric.uplinks, fabric.leaf_groups[fabric.uplink_leaf])
    pod_of_spine = np.zeros(len(fabric.spines), np.int64)
    pod_of_spine[spine] = fabric.pods[leaf]
    yield _Regions(fabric.pods[home], fabric.core_links, pod_of_spine[fabric.core_link_spine])


def _railx_regions(fabric: RailX) -> Iterator[_Regions]:
    """Chips, nodes, rows, columns and halves."""
    chip = np.arange(len(fabric.nodes) * fabric.nics_per_node)
    node = chip // fabric.nics_per_node
    row, column = np.divmod(node, fabric.width)
    for region in (chip, node, row, column, 2 * row // fabric.height, 2 * column // fabric.width):
        start = region[fabric.link_start]
        exits = np.flatnonzero(start != start.reshape(-1, 2)[:, ::-1].ravel())
        yield _Regions(region, exits, start[exits])


def split_flow_bound(choices: Choices, sizes: Floats, seconds_per_byte: Floats, scale_s: float) -> float:
    """The linear programming relaxation: a multicommodity flow in which connections may split over paths.

    Returns 0 where that is too large to solve.
    """
    options: list[Ints] = []
    total = 0
    for connection in range(len(sizes)):
        options.append(choices.of(connection))
        total += len(options[-1])
        if total > MAX_LP_PATHS or not choices.complete:
            return 0
    owner = np.repeat(np.arange(len(sizes)), [len(paths) for paths in options])
    links = np.concatenate(options)
    path, hop = np.nonzero(links != NO_LINK)
    used, row = np.unique(links[path, hop], return_inverse=True)
    added = sizes[owner[path]] * seconds_per_byte[used][row] / scale_s
    busy = coo_array((added, (row, path)), shape=(len(used), total))
    shares = coo_array((np.ones(total), (owner, np.arange(total))), shape=(len(sizes), total + 1))
    result = linprog(
        np.append(np.zeros(total), 1),
        A_ub=hstack([busy, -np.ones((busy.shape[0], 1))]),
        b_ub=np.zeros(busy.shape[0]),
        A_eq=shares,
        b_eq=np.ones(len(sizes)),
    )
    return float(result.fun * scale_s) if result.success else 0
