"""Two- and three-tier Clos fabrics, routed by ECMP."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from laggard.fabric.arrays import NO_LINK, Flags, Floats, Ints, mix, pack, pick
from laggard.fabric.network import FIRST_SOURCE_PORT, Fabric, Routes, as_connections
from laggard.fabric.settings import BYTES_PER_GBIT, ClosSettings
from laggard.schema.errors import LaggardError

MAX_HOPS = 6
_CELLS_AT_ONCE = 1 << 23


@dataclass(frozen=True)
class Wiring:
    """What is cabled to what. Speeds are in Gb/s, and 0 is no cable."""

    nodes: Sequence[str]
    leaves: Sequence[str]
    spines: Sequence[str]
    cores: Sequence[str]
    port_leaf: Ints
    """By node, NIC and port: the leaf, or -1."""
    port_gbps: float
    leaf_spine_gbps: Floats
    spine_core_gbps: Floats


def regular_wiring(settings: ClosSettings, nodes: Sequence[str]) -> Wiring:
    s = settings
    leaves, spines = np.arange(s.pods * s.leaves), np.arange(s.pods * s.spines)
    node, nic, port = np.indices((s.node_count, s.nics_per_node, s.ports_per_nic))
    rail = nic if s.rail_optimised else 0
    same_pod = leaves[:, None] // s.leaves == spines // s.spines
    same_plane = spines[:, None] % s.spines == np.arange(s.cores) % s.spines
    return Wiring(
        nodes,
        [f"leaf{number}" for number in leaves],
        [f"spine{number}" for number in spines],
        [f"core{number}" for number in range(s.cores)],
        node // s.nodes_per_leaf * s.leaves_per_node + rail * s.ports_per_nic + port,
        s.link_gbps,
        same_pod * s.leaf_uplink_gbps,
        same_plane * (s.core_gbps or s.leaf_uplink_gbps),
    )


@dataclass(frozen=True)
class Reach:
    """Where each switch can forward, given the cables that are up."""

    port: Flags
    leaf_spine: Flags
    spine_core: Flags
    leaf_core: Flags
    leaf_spine_by_core: Flags
    """Whether the spine reaches the leaf by going up to a core."""
    leaf_leaf: Flags


class Clos(Fabric):
    kind = "clos"

    def __init__(self, wiring: Wiring, hash_seed: int = 0):
        self.leaves, self.spines, self.cores = list(wiring.leaves), list(wiring.spines), list(wiring.cores)
        self.port_leaf = wiring.port_leaf.reshape(-1, wiring.port_leaf.shape[2])
        tiers = ((self.port_leaf >= 0) * wiring.port_gbps, wiring.leaf_spine_gbps, wiring.spine_core_gbps)
        speeds = np.concatenate([tier[tier > 0] for tier in tiers])
        super().__init__(wiring.nodes, wiring.port_leaf.shape[1], speeds * BYTES_PER_GBIT, hash_seed)

        # Each table holds the upward link of a cable, or -1.
        tables, cables = [], 0
        for tier in tiers:
            table = np.full(tier.shape, NO_LINK)
            table[tier > 0] = 2 * (cables + np.arange(np.count_nonzero(tier)))
            cables += int(np.count_nonzero(tier))
            tables.append(table)
        self.port_up, self.leaf_up, self.spine_up = tables

        self.places = [*self.nodes, *self.leaves, *self.spines, *self.cores]
        first_leaf, first_spine, first_core = np.cumsum([len(self.nodes), len(self.leaves), len(self.spines)])
        (self._port_endpoint, port), (leaf, above), (spine, core) = (np.nonzero(t >= 0) for t in tables)
        lower = [self._port_endpoint // self.nics_per_node, first_leaf + leaf, first_spine + spine]
        upper = [
            first_leaf + self.port_leaf[self._port_endpoint, port],
            first_spine + above,
            first_core + core,
        ]
        self.link_start: Ints = np.stack([np.concatenate(lower), np.concatenate(upper)], axis=1).ravel()
        """By link, an index into `places`."""
        self.host_links = 2 * len(port)
        """The links below this number join a NIC to a leaf."""

    def reach(self, capacity: Floats) -> Reach:
        """A cable that is dead in one direction is out of use in both, as when a port goes down."""
        up = np.append(np.repeat((capacity.reshape(-1, 2) > 0).all(axis=1), 2), False)
        leaf_spine, spine_core = up[self.leaf_up], up[self.spine_up]
        leaf_core = _joined(leaf_spine, spine_core)
        leaf_leaf = _joined(leaf_spine, leaf_spine.T) | _joined(leaf_core, leaf_core.T)
        np.fill_diagonal(leaf_leaf, True)
        by_core = _joined(leaf_core, spine_core.T)
        return Reach(up[self.port_up], leaf_spine, spine_core, leaf_core, by_core, leaf_leaf)

    @cached_property
    def _reach_as_built(self) -> Reach:
        return self.reach(self.nominal)

    def route(self, src: ArrayLike, dst: ArrayLike, source_ports: ArrayLike = FIRST_SOURCE_PORT) -> Routes:
        """Each switch hashes the connection over its next hops. A failure moves only those that crossed it."""
        src, dst, ports = as_connections(src, dst, source_ports)
        hashes = mix(self.hash_seed, src, dst, ports)
        links, reachable = self._hash_paths(src, dst, hashes, self._reach_as_built)
        broken = np.flatnonzero(~self.alive(links))
        if len(broken):
            live = self.reach(self.capacity)
            detours, found = self._hash_paths(src[broken], dst[broken], mix(hashes[broken], 1), live)
            links[broken[found]] = detours[found]
            reachable[broken] = found
        return Routes(pack(links), reachable)

    def _hash_paths(self, src: Ints, dst: Ints, hashes: Ints, reach: Reach) -> tuple[Ints, Flags]:
        links = np.full((len(src), MAX_HOPS), NO_LINK)
        ports = self.port_leaf.shape[1]
        usable = reach.leaf_leaf[self.port_leaf[src][:, :, None], self.port_leaf[dst][:, None, :]]
        usable &= reach.port[src][:, :, None] & reach.port[dst][:, None, :]
        pair = pick(usable.reshape(len(src), ports * ports), hashes)
        rows = np.flatnonzero((pair >= 0) & (src != dst))
        leaving, entering = (src[rows], pair[rows] // ports), (dst[rows], pair[rows] % ports)
        links[rows, 0], links[rows, -1] = self.port_up[leaving], self.port_up[entering] ^ 1
        first, last = self.port_leaf[leaving], self.port_leaf[entering]
        apart = np.flatnonzero(first != last)
        batches = 1 + len(apart) * max(len(self.spines), len(self.cores)) // _CELLS_AT_ONCE
        for part in np.array_split(apart, batches):
            links[rows[part], 1:-1] = self._between_leaves(first[part], last[part], hashes[rows[part]], reach)
        return links, (pair >= 0) | (src == dst)

    def _between_leaves(self, first: Ints, last: Ints, hashes: Ints, reach: Reach) -> Ints:
        links = np.full((len(first), 4), NO_LINK)
        rising = pick(reach.leaf_spine[first] & reach.leaf_spine[last], mix(hashes, 2))
        falling = rising.copy()
        far = np.flatnonzero(rising < 0)
        if len(far):
            start, end, keys = first[far], last[far], hashes[far]
            rising[far] = pick(reach.leaf_spine[start] & reach.leaf_spine_by_core[end], mix(keys, 2))
            core = pick(reach.spine_core[rising[far]] & reach.leaf_core[end], mix(keys, 3))
            falling[far] = pick(reach.spine_core.T[core] & reach.leaf_spine[end], mix(keys, 4))
            links[far, 1], links[far, 2] = (
                self.spine_up[rising[far], core],
                self.spine_up[falling[far], core] ^ 1,
            )
        links[:, 0], links[:, 3] = self.leaf_up[first, rising], self.leaf_up[last, falling] ^ 1
        return links

    def pin(self, src: int, dst: int, switches: Sequence[str]) -> list[int]:
        if src == dst and not switches:
            return []
        hops = [self._nic_name(src), *switches, self._nic_name(dst)]
        links = [self.links_between(start, end) for start, end in pairwise(hops)]
        if not all(links):
            raise LaggardError(f"the fabric has no path {'>'.join(hops)}")
        return [found[0] for found in links]

    def switch_path(self, links: Sequence[int]) -> list[str]:
        return [self.places[self.link_start[link]] for link in links[1:] if link != NO_LINK]

    def _start_name(self, link: int) -> str:
        if link < self.host_links and link % 2 == 0:
            return self._nic_name(int(self._port_endpoint[link // 2]))
        return self.places[int(self.link_start[link])]

    def _nic_name(self, endpoint: int) -> str:
        node, nic = divmod(endpoint, self.nics_per_node)
        return self.nodes[node] if self.nics_per_node == 1 else f"{self.nodes[node]}/nic{nic}"

    @cached_property
    def _links_by_name(self) -> dict[str, list[int]]:
        """A host link goes by its NIC's name and by its node's."""
        named: dict[str, list[int]] = {}
        starts = [self.places[place] for place in self.link_start.tolist()]
        for link, start in enumerate(starts):
            for name in {self.link_name(link), f"{start}>{starts[link ^ 1]}"}:
                named.setdefault(name, []).append(link)
        return named

    def links_between(self, start: str, end: str) -> list[int]:
        return self._links_by_name.get(f"{start}>{end}", [])

    def nic_links(self, endpoint: int) -> Ints:
        links: Ints = self.port_up[endpoint]
        return links[links != NO_LINK]


def _joined(first: Flags, second: Flags) -> Flags:
    return np.asarray(first.astype(np.float32) @ second.astype(np.float32) > 0)
