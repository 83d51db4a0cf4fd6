"""RailX's hierarchical collectives for a job's groups: inside each mesh first, and then across nodes.

A phase uses both directions of its rings, and both dimensions at once where its members form a grid.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from laggard.fabric.arrays import Ints
from laggard.fabric.collectives import RING_PASSES, Flows, all_to_all, two_way_rings
from laggard.fabric.railx import RailX


@dataclass(frozen=True)
class Level:
    """Groups of `size` ranks that are `stride` apart."""

    kind: str
    size: int
    stride: int

    def members(self, ranks: int) -> Ints:
        return np.arange(ranks).reshape(-1, self.size, self.stride).swapaxes(1, 2).reshape(-1, self.size)

    def split(self, chips: int) -> tuple["Level", "Level"]:
        """The part inside a node and the part across nodes. Groups that straddle unevenly have no first."""
        room = max(chips // self.stride, 1) if chips % self.stride == 0 else 1
        local = min(room, self.size) if room % self.size == 0 or self.size % room == 0 else 1
        return Level(self.kind, local, self.stride), Level(self.kind, self.size // local, self.stride * local)


def hierarchical(
    fabric: RailX,
    chips: Ints,
    kind: str,
    op: str,
    levels: Sequence[Level],
    size_bytes: float,
    expert_bytes: float = 0,
) -> Iterator[tuple[str, Flows]]:
    """Named phases that follow one another, as flows between ranks. `chips` has each rank's endpoint.

    A group spans all `levels`. `expert_bytes` of the buffer differ between EP ranks, and skip that level.
    """
    parts = [level.split(fabric.nics_per_node) for level in levels]
    on_mesh = [("mesh", inside) for inside, _ in parts]
    shared_bytes = size_bytes - expert_bytes
    for medium, level in on_mesh + [("rails", across) for _, across in reversed(parts)]:
        if level.size == 1:
            continue
        name = ".".join(dict.fromkeys([kind, level.kind, medium]))
        members = level.members(len(chips))
        if op == "all_to_all":
            yield name, all_to_all(members, size_bytes)
            continue
        alike_bytes = 0 if level.kind == "ep" else expert_bytes
        yield name, _rings(fabric, chips, op, members, shared_bytes + alike_bytes)
        # Each member goes on with its shard.
        shared_bytes /= level.size
        expert_bytes -= alike_bytes * (1 - 1 / level.size)


def _rings(fabric: RailX, chips: Ints, op: str, members: Ints, size_bytes: float) -> Flows:
    node, chip = np.divmod(chips, fabric.nics_per_node)
    inside = (node[members] == node[members[:, :1]]).all()
    lines = np.divmod(chip, fabric.settings.mesh) if inside else np.divmod(node, fabric.width)
    count = members.shape[1]
    across = max(int(np.gcd.reduce(np.nonzero(np.diff(at[members]))[1] + 1, initial=count)) for at in lines)
    if across in (1, count):
        return _along(fabric, node, op, members, size_bytes)
    # Half goes along the rows and then, as shards, along the columns, while the other half does the reverse.
    grid, down = members.reshape(len(members), -1, across), count // across
    return Flows.together(
        [
            _along(fabric, node, op, grid.reshape(-1, across), size_bytes / 2 * (1 + 1 / down)),
            _along(
                fabric, node, op, grid.swapaxes(1, 2).reshape(-1, down), size_bytes / 2 * (1 + 1 / across)
            ),
        ]
    )


def _along(fabric: RailX, node: Ints, op: str, members: Ints, size_bytes: float) -> Flows:
    """Among nodes that are wired all-to-all, a ring would leave most rails idle: shards go straight home."""
    hops = fabric.view(fabric.nominal).distance[node[members[:, :1]], node[members[:, 1:]]]
    if members.shape[1] > 3 and (hops == 1).all():
        return all_to_all(members, RING_PASSES[op] * size_bytes)
    return two_way_rings(op, members, size_bytes, axis=1)
