"""A first plan for a Clos, by edge colouring.

Connections are the edges of a bipartite graph from sending to receiving leaves, and a colour is an uplink. By
Kőnig's theorem the colours can be spread evenly at every leaf at once, which is optimal for equal flows.
"""

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching

from laggard.fabric.arrays import Floats, Ints, occurrences
from laggard.fabric.clos import Clos


def coloured_paths(fabric: Clos, src: Ints, dst: Ints, sizes: Floats) -> Ints:
    """Paths over the fabric as it was built, so some may cross dead links."""
    home = fabric.port_leaf[:, 0]
    # Flows of like size meet in one set of colours, so each spine gets one of every size.
    order = np.lexsort((fabric.pods[home[src]] == fabric.pods[home[dst]], -sizes))
    src, dst = src[order], dst[order]
    ports = fabric.port_leaf.shape[1]
    side = _sides(fabric, src, dst) if ports == 2 else np.zeros(len(src), np.int64)
    first, last = fabric.port_leaf[src, side], fabric.port_leaf[dst, side]

    spines = int(np.bincount(fabric.uplink_leaf).max(initial=1))
    cores = int(np.bincount(fabric.core_link_spine).max(initial=1))
    spine, core = np.zeros((2, len(src)), np.int64)
    apart = first != last
    spine[apart] = even_colours(first[apart], last[apart], spines)
    far = fabric.pods[first] != fabric.pods[last]
    parallel = max(spines // int((fabric.leaf_up >= 0).sum(axis=1).max(initial=1)), 1)
    rising, falling = (fabric.pods[leaf[far]] * spines + spine[far] // parallel for leaf in (first, last))
    core[far] = even_colours(rising, falling, cores)

    same_side = side * (ports + 1)  # Left to left, or right to right.
    turns = np.stack([same_side, spine, core, core if fabric.has_parallel_cables else spine, spine], axis=1)
    return fabric.paths(src, dst, turns, fabric.view(fabric.nominal))[0][np.argsort(order)]


def _sides(fabric: Clos, src: Ints, dst: Ints) -> Ints:
    """Left or right for each connection: evenly at each NIC and, through the odd ones, at each leaf pair."""
    pair = fabric.leaf_groups[fabric.port_leaf[:, 0]]
    local = pair[src] == pair[dst]
    order = np.argsort(local, kind="stable")

    def balanced_at(nic: Ints) -> Ints:
        odd_one = (occurrences(nic[::-1])[::-1] == 0) & (np.bincount(nic)[nic] % 2 == 1)
        return np.where(odd_one, len(pair) + 2 * pair[nic] + local[order], nic)

    return even_colours(balanced_at(src[order]), balanced_at(dst[order]), 2)[np.argsort(order)]


def even_colours(left: Ints, right: Ints, colours: int) -> Ints:
    """Balanced bipartite edge colouring, by vertex splitting and repeated perfect matchings.

    At each vertex, every run of `colours` edges has each colour once.
    """
    if colours == 1 or not len(left):
        return np.zeros(len(left), np.int64)
    # Split vertices until none has more edges than there are colours, then fill them all up with spare edges.
    ends = [np.unique(v * len(v) + occurrences(v) // colours, return_inverse=True)[1] for v in (left, right)]
    count = max(int(end.max()) for end in ends) + 1
    vertices = np.arange(count)
    start, end = (np.append(v, np.repeat(vertices, colours - np.bincount(v, minlength=count))) for v in ends)
    # A regular bipartite graph has a perfect matching, and is still regular without it.
    colour = np.zeros(len(start), np.int64)
    edges = np.lexsort((end, start))
    for turn in range(colours):
        # Building from pairs merges parallel edges. SciPy's matching corrupts memory if entries repeat.
        graph = csr_array((np.ones(len(edges), bool), (start[edges], end[edges])), shape=(count, count))
        partner = maximum_bipartite_matching(graph, perm_type="column")
        matched = np.searchsorted(start[edges] * count + end[edges], vertices * count + partner)
        colour[edges[matched]] = turn
        edges = np.delete(edges, matched)
    return colour[: len(left)]
