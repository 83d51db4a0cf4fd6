"""The live paths that each connection could take."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from laggard.fabric.arrays import NO_LINK, Ints, mix, occurrences, widen
from laggard.fabric.clos import MAX_HOPS, Clos
from laggard.fabric.railx import RailX

MAX_CORE_PATHS = 1024
"""Where every spine meets every core, paths multiply; an even sample of this many is enough to balance."""
_RAIL_BLOCK = 256


class Choices(Protocol):
    width: int
    complete: bool
    """No path has been left out so far, so a bound over these holds for any plan."""

    def of(self, connection: int) -> Ints:
        """One padded row of links per path."""


class ClosChoices:
    """Every shortest path. Those that keep to one side of dual-port NICs come first."""

    width = MAX_HOPS

    def __init__(self, fabric: Clos, src: Ints, dst: Ints):
        self.complete = True
        self._fabric, self._src, self._dst = fabric, src.tolist(), dst.tolist()
        self._reach = fabric.view(fabric.capacity)
        self._parallels = fabric.live_parallels((fabric.capacity[::2] > 0) & (fabric.capacity[1::2] > 0))
        self._port_pairs = [(0, 0)] if fabric.port_leaf.shape[1] == 1 else [(0, 0), (1, 1), (0, 1), (1, 0)]
        self._over_cores: dict[tuple[int, int], tuple[Ints, Ints, Ints]] = {}

    def of(self, connection: int) -> Ints:
        fabric, src, dst = self._fabric, self._src[connection], self._dst[connection]
        parts = []
        for leaving, entering in self._port_pairs:
            if self._reach.port[src, leaving] and self._reach.port[dst, entering]:
                paths = self._between(fabric.port_leaf[src, leaving], fabric.port_leaf[dst, entering])
                paths[:, 0], paths[:, -1] = fabric.port_up[src, leaving], fabric.port_up[dst, entering] ^ 1
                parts.append(paths)
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _between(self, first: int, last: int) -> Ints:
        if first == last:
            return np.full((1, MAX_HOPS), NO_LINK)
        fabric, up = self._fabric, self._reach.leaf_spines.table
        rising = falling = (up[first] & up[last]).nonzero()[0]
        if len(rising):
            paths = np.full((len(rising), MAX_HOPS), NO_LINK)
        else:
            rising, falling, paths = self._core_paths(int(fabric.pods[first]), int(fabric.pods[last]))
            live = (up[first][rising] & up[last][falling]).nonzero()[0]
            live = live[:: 1 + len(live) // (MAX_CORE_PATHS + 1)]
            self.complete &= len(paths) <= MAX_CORE_PATHS
            rising, falling, paths = rising[live], falling[live], paths[live]
        paths[:, 1], paths[:, 4] = fabric.leaf_up[first][rising], fabric.leaf_up[last][falling] ^ 1
        return self._over_each_cable(paths) if fabric.has_parallel_cables else paths

    def _over_each_cable(self, paths: Ints) -> Ints:
        """`paths` has the first of each set of parallel links. The result has every live combination."""
        for hop in range(1, MAX_HOPS - 1):
            if (paths[:, hop] == NO_LINK).all():
                continue
            rows = np.repeat(np.arange(len(paths)), self._parallels[paths[:, hop]])
            paths = paths[rows]
            paths[:, hop] = self._reach.parallel(paths[:, hop], occurrences(rows))
            if len(paths) > MAX_CORE_PATHS:
                self.complete = False
                paths = paths[np.argsort(mix(np.arange(len(paths))))[:MAX_CORE_PATHS]]
        return paths

    def _core_paths(self, first_pod: int, last_pod: int) -> tuple[Ints, Ints, Ints]:
        """Every live way from a spine of one pod to a spine of another: both spines, and the links."""
        if (first_pod, last_pod) not in self._over_cores:
            fabric, up = self._fabric, self._reach.spine_cores.table
            here, there = (
                (fabric.leaf_up[fabric.pods == pod] >= 0).any(axis=0) for pod in (first_pod, last_pod)
            )
            rising, core = np.nonzero(up & here[:, None])
            way, falling = np.nonzero(up[there].T[core])
            rising, core, falling = rising[way], core[way], np.flatnonzero(there)[falling]
            paths = np.full((len(way), MAX_HOPS), NO_LINK)
            paths[:, 2], paths[:, 3] = fabric.spine_up[rising, core], fabric.spine_up[falling, core] ^ 1
            self._over_cores[first_pod, last_pod] = rising, falling, paths
        return self._over_cores[first_pod, last_pod]


class RailChoices:
    """A sample of the rails and detours between two chips. A re-plan needs few, so they come in blocks."""

    complete = False

    def __init__(self, fabric: RailX, src: Ints, dst: Ints, routed: Ints):
        self._fabric, self._src, self._dst, self._routed = fabric, src, dst, routed
        self._blocks: dict[int, Ints] = {}
        self.width = routed.shape[1] + 2 * fabric.settings.mesh  # One more rail, and a way across its node.

    def of(self, connection: int) -> Ints:
        block, row = divmod(connection, _RAIL_BLOCK)
        if block not in self._blocks:
            rows = slice(block * _RAIL_BLOCK, (block + 1) * _RAIL_BLOCK)
            self._blocks[block] = self._fabric.alternatives(
                self._src[rows], self._dst[rows], self._routed[rows]
            )
        paths = self._blocks[block][row]
        return np.asarray(paths[(paths[:, self.width :] == NO_LINK).all(axis=1), : self.width])


class ProbedChoices:
    """Only paths with a known source port, for the connections that were probed."""

    complete = False

    def __init__(self, probed: Mapping[int, Ints], others: Choices):
        self._probed, self._others = probed, others
        self.width = max([others.width, *(paths.shape[1] for paths in probed.values())])

    def of(self, connection: int) -> Ints:
        paths = self._probed[connection] if connection in self._probed else self._others.of(connection)
        return widen(paths, self.width)
