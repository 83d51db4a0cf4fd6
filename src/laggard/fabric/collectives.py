"""Collectives as flows.

`members` has one row of endpoints per group, in ring order, and `size_bytes` is the whole buffer of a rank:
one number, or one per group. The steps of a ring use the same connections, so they make one long flow.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from laggard.fabric.arrays import Floats, Ints

RING_PASSES = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1}


@dataclass(frozen=True)
class Flows:
    """Transfers that run at the same time."""

    src: Ints
    dst: Ints
    bytes: Floats
    group: Ints
    """The row of `members` that each belongs to."""
    steps: int
    """How many hops follow one another, for counting latency."""

    @classmethod
    def together(cls, parts: Sequence["Flows"]) -> "Flows":
        src, dst, size, group = (
            np.concatenate([getattr(part, name) for part in parts])
            for name in ("src", "dst", "bytes", "group")
        )
        return cls(src, dst, size, group, max(part.steps for part in parts))


def _flows(src: Ints, dst: Ints, bytes_by_group: ArrayLike, steps: int) -> Flows:
    """`src` and `dst` have the group as their first axis."""
    group = np.repeat(np.arange(len(src)), src[0].size if len(src) else 0)
    size = np.broadcast_to(np.asarray(bytes_by_group, np.float64), len(src))[group]
    moving = src.ravel() != dst.ravel()
    return Flows(src.ravel()[moving], dst.ravel()[moving], size[moving], group[moving], steps)


def ring(op: str, members: Ints, size_bytes: ArrayLike, axis: int = -1) -> Flows:
    """An all_reduce, all_gather or reduce_scatter on the rings that lie along `axis`."""
    count = members.shape[axis]
    steps = RING_PASSES[op] * (count - 1)
    return _flows(members, np.roll(members, -1, axis), np.asarray(size_bytes) * (steps / count), steps)


def all_to_all(members: Ints, size_bytes: ArrayLike) -> Flows:
    src, dst = np.broadcast_arrays(members[:, :, None], members[:, None, :])
    return _flows(src, dst, np.asarray(size_bytes) / members.shape[1], 1)


def send(src: Ints, dst: Ints, size_bytes: ArrayLike) -> Flows:
    """Each pair is a group. A receive is the same flow, seen from `dst`."""
    return _flows(src, dst, size_bytes, 1)


def two_way_rings(op: str, members: Ints, size_bytes: ArrayLike, axis: int) -> Flows:
    """Half of the data goes each way round."""
    half = np.asarray(size_bytes) / 2
    return Flows.together([ring(op, members, half, axis), ring(op, np.flip(members, axis), half, axis)])


def all_reduce_2d(members: Ints, size_bytes: ArrayLike) -> list[Flows]:
    """Four phases on a grid: `members` is by group, row and column.

    Half of the data goes along rows and then columns, while the other half does the reverse.
    """
    half = np.asarray(size_bytes) / 2
    _, rows, columns = members.shape

    def phase(op: str, along_rows: ArrayLike, along_columns: ArrayLike) -> Flows:
        return Flows.together(
            [
                two_way_rings(op, members, along_rows, axis=2),
                two_way_rings(op, members, along_columns, axis=1),
            ]
        )

    return [
        phase("reduce_scatter", half, half),
        phase("reduce_scatter", half / rows, half / columns),
        phase("all_gather", half / rows, half / columns),
        phase("all_gather", half, half),
    ]


def as_nccl_does(op: str, ranks: Ints, size_bytes: float, gpus_per_node: int) -> Flows:
    """Hierarchical, as with NCCL's channels: each member on a node takes a share to the next, on its rail."""
    if op == "all_to_all":
        return all_to_all(ranks, size_bytes)
    node_changes = np.nonzero(np.diff(ranks // gpus_per_node))[1] + 1
    local = int(np.gcd.reduce(node_changes, initial=ranks.shape[1]))
    cube = ranks.reshape(len(ranks), -1, local)
    return Flows.together([ring(op, cube, size_bytes / local, axis=1), ring(op, cube, size_bytes)])
