"""All-reduce on a RailX torus, and the time that collectives take there."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from laggard.fabric.arrays import NO_LINK, Ints, occurrences
from laggard.fabric.collectives import Flows, all_reduce_2d, two_way_rings
from laggard.fabric.railx import RailX
from laggard.fabric.solver import finish_times

HOP_LATENCY_S = 300e-9
"""Across one rail. A mesh hop is tens of times quicker, and is not counted."""


def _chips(fabric: RailX) -> Ints:
    """Endpoints by node row, node column, chip row and chip column."""
    side = fabric.settings.mesh
    return np.arange(len(fabric.nodes) * side * side).reshape(fabric.height, fabric.width, side, side)


def ring_2d_all_reduce(fabric: RailX, size_bytes: float) -> list[Flows]:
    """Rings through every chip of each row, and of each column."""
    side = fabric.settings.mesh
    grid = _chips(fabric).transpose(0, 2, 1, 3).reshape(1, fabric.height * side, fabric.width * side)
    return all_reduce_2d(grid, size_bytes)


def mesh_first_all_reduce(fabric: RailX, size_bytes: float) -> list[Flows]:
    """Hierarchical: reduce-scatter in each mesh, all-reduce each shard across nodes, then all-gather."""
    chips, side = _chips(fabric), fabric.settings.mesh
    inside = all_reduce_2d(chips.reshape(-1, side, side), size_bytes)
    like_chips = chips.transpose(2, 3, 0, 1).reshape(-1, fabric.height, fabric.width)
    return [*inside[:2], *all_reduce_2d(like_chips, size_bytes / side**2), *inside[2:]]


def ring_1d_all_reduce(fabric: RailX, size_bytes: ArrayLike) -> list[Flows]:
    """One ring that snakes through every chip."""
    side = fabric.settings.mesh
    grid = _chips(fabric).transpose(0, 2, 1, 3).reshape(fabric.height * side, -1)
    grid[1::2] = grid[1::2, ::-1]
    return [two_way_rings("all_reduce", grid.reshape(1, -1), size_bytes, axis=1)]


def collective_seconds(fabric: RailX, phases: Sequence[Flows]) -> tuple[float, float]:
    """The time spent moving bytes, and the time spent in latency, for phases that follow one another.

    Each flow is striped over the parallel rails between two chips, which therefore act as one link.
    """
    endpoints = len(fabric.nodes) * fabric.nics_per_node
    chip_pairs = fabric.link_start * endpoints + fabric.link_start.reshape(-1, 2)[:, ::-1].ravel()
    _, bundle = np.unique(chip_pairs, return_inverse=True)
    capacity, bundle = np.bincount(bundle, fabric.capacity).astype(float), np.append(bundle, NO_LINK)
    moving_s = latency_s = 0.0
    routed = np.zeros(0, np.int64)
    for flows in phases:
        if not np.array_equal(pairs := flows.src * endpoints + flows.dst, routed):
            # On a ring of two nodes, these ports send a pair's second flow the other way round.
            links = fabric.route(flows.src, flows.dst, occurrences(pairs) * fabric.settings.ports).links
            routed = pairs
        moving_s += finish_times(bundle[links], capacity, flows.bytes).max(initial=0)
        latency_s += flows.steps * (links >= fabric.mesh_links).sum(axis=1).max(initial=0) * HOP_LATENCY_S
    return float(moving_s), float(latency_s)
