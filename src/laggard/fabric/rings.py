"""Rail rings: a Hamiltonian decomposition of the complete directed graph on K nodes.

Its K - 1 cycles use every ordered pair once. One exists for every K but 4 and 6 (Tillson, 1980).
"""

import random
from functools import cache
from itertools import pairwise

from laggard.schema.errors import LaggardError

MAX_NODES = 129
"""A circuit switch of radix 256 serves 128 nodes."""
IMPOSSIBLE = (4, 6)
_MOVES_PER_NODE = 100

Ring = tuple[int, ...]


@cache
def rail_rings(nodes: int) -> tuple[Ring, ...]:
    """Each ring starts at node 0."""
    if not 2 <= nodes <= MAX_NODES:
        raise LaggardError(f"rail rings are built for 2 to {MAX_NODES} nodes, not {nodes}")
    if nodes in IMPOSSIBLE:
        raise LaggardError(
            f"{nodes} nodes cannot be made all-to-all on {nodes - 1} rings: the complete directed graph "
            f"on 4 or 6 nodes does not split into Hamiltonian cycles. Use {nodes - 1} or {nodes + 1} nodes"
        )
    rings = _zigzags(nodes) if nodes % 2 else _with_one_more(_zigzags(nodes - 1))
    return tuple(tuple(ring[ring.index(0) :] + ring[: ring.index(0)]) for ring in rings)


def _zigzags(nodes: int) -> list[list[int]]:
    """Walecki's construction: zigzags across a circle, closed through a hub, each in both directions."""
    hub = nodes - 1
    rings = []
    for turn in range(hub // 2):
        ring = [hub, *((turn + (step + 1) // 2 * (1 if step % 2 else -1)) % hub for step in range(hub))]
        rings += [ring, ring[::-1]]
    return rings


def _with_one_more(rings: list[list[int]]) -> list[list[int]]:
    """Puts a new node into one arc of each ring. Those arcs form a path, which it closes as the last ring."""
    new = len(rings) + 1
    chance = random.Random(new)
    path = None
    while path is None:
        path = _path_through_every_ring(rings, new, chance)
    arcs = set(pairwise(path))
    for ring in rings:
        ring.insert(next(at for at in range(new) if (ring[at - 1], ring[at]) in arcs), new)
    return [*rings, [new, *path]]


def _path_through_every_ring(rings: list[list[int]], nodes: int, chance: random.Random) -> list[int] | None:
    """Hill-climbing. An arc needs a free start, end and ring; each move has two, and evicts for the third."""
    ring_of = {(ring[at - 1], ring[at]): index for index, ring in enumerate(rings) for at in range(nodes)}
    after: dict[int, int] = {}
    arc_using: list[dict[int, tuple[int, int]]] = [{}, {}, {}]
    free = [list(range(nodes)), list(range(nodes)), list(range(len(rings)))]

    def fragment(node: int) -> list[int]:
        rest = [node]
        while rest[-1] in after:
            rest.append(after[rest[-1]])
        return rest

    for _ in range(_MOVES_PER_NODE * nodes):
        if len(after) == len(rings):
            return fragment(free[1][0])
        start, end, index = (chance.choice(unused) for unused in free)
        ring, move = rings[index], chance.randrange(3)
        if move == 0:
            start = ring[ring.index(end) - 1]
        elif move == 1:
            end = ring[(ring.index(start) + 1) % nodes]
        if start in fragment(end):
            continue
        needs = (start, end, ring_of[start, end])
        if clash := arc_using[move].get(needs[move]):
            del after[clash[0]]
            for part, held in enumerate((*clash, ring_of[clash])):
                del arc_using[part][held]
                free[part].append(held)
        after[start] = end
        for part, needed in enumerate(needs):
            arc_using[part][needed] = (start, end)
            free[part].remove(needed)
    return None
