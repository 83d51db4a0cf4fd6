"""Two- and three-tier Clos fabrics, routed by ECMP."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, product

import numpy as np
from numpy.typing import ArrayLike

from laggard.fabric.arrays import NO_LINK, Flags, Floats, Ints, components, mix, pack, pick
from laggard.fabric.network import FIRST_SOURCE_PORT, Network, Routes, as_connections
from laggard.fabric.settings import BYTES_PER_GBIT, ClosSettings
from laggard.schema.errors import LaggardError

MAX_HOPS = 6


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


class Neighbours:
    """For each switch, a set of others. Most have the same set, so each distinct one is kept once."""

    def __init__(self, table: Flags):
        self.table = table
        kinds: dict[bytes, int] = {}
        self._kind = np.array([kinds.setdefault(row.tobytes(), len(kinds)) for row in table], np.int64)
        self._sets = table[np.unique(self._kind, return_index=True)[1]]

    def pick_common(self, switch: Ints, other: "Neighbours", other_switch: Ints, turns: Ints) -> Ints:
        """A switch that is in both sets, or -1."""
        pairs = self._kind[switch] * len(other._sets) + other._kind[other_switch]
        pairs, row = np.unique(pairs, return_inverse=True)
        ours, theirs = np.divmod(pairs, len(other._sets))
        return pick(self._sets[ours] & other._sets[theirs], turns, row)


class Reach:
    """Where each switch can forward, given the cables that are up."""

    def __init__(self, port: Flags, leaf_spine: Flags, spine_core: Flags):
        self.port = port
        leaf_core = _joined(leaf_spine, spine_core)
        self.leaf_leaf = _joined(leaf_spine, leaf_spine.T) | _joined(leaf_core, leaf_core.T)
        np.fill_diagonal(self.leaf_leaf, True)
        self.leaf_spines, self.leaf_cores = Neighbours(leaf_spine), Neighbours(leaf_core)
        self.spine_cores, self.core_spines = Neighbours(spine_core), Neighbours(spine_core.T)
        self.spines_by_core = Neighbours(_joined(leaf_core, spine_core.T))
        """For each leaf, the spines that reach it by going up to a core."""


class Clos(Network[Reach]):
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

    def _survey(self, cables_up: Flags) -> Reach:
        up = np.append(np.repeat(cables_up, 2), False)
        return Reach(up[self.port_up], up[self.leaf_up], up[self.spine_up])

    def route(self, src: ArrayLike, dst: ArrayLike, source_ports: ArrayLike = FIRST_SOURCE_PORT) -> Routes:
        """ECMP: each switch hashes the connection over its next hops. A failure moves only those it cuts."""
        src, dst, ports = as_connections(src, dst, source_ports)
        hashes = mix(mix(self.hash_seed, src, dst, ports)[:, None], np.arange(4))
        links, reachable = self.paths(src, dst, hashes, self.view(self.nominal))
        broken = np.flatnonzero(~self.alive(links))
        if len(broken):
            detours, found = self.paths(
                src[broken], dst[broken], mix(hashes[broken]), self.view(self.capacity)
            )
            links[broken[found]] = detours[found]
            reachable[broken] = found
        return Routes(pack(links), reachable)

    def paths(self, src: Ints, dst: Ints, turns: Ints, reach: Reach) -> tuple[Ints, Flags]:
        """Links, one column per tier and direction, and whether there is a path.

        `turns` has four numbers per connection. Modulo the choices that there are, they select the pair of
        ports, the spine on the way up, the core, and the spine on the way down.
        """
        links = np.full((len(src), MAX_HOPS), NO_LINK)
        ports = self.port_leaf.shape[1]
        usable = reach.leaf_leaf[self.port_leaf[src][:, :, None], self.port_leaf[dst][:, None, :]]
        usable &= reach.port[src][:, :, None] & reach.port[dst][:, None, :]
        pair = pick(usable.reshape(len(src), ports * ports), turns[:, 0])
        rows = np.flatnonzero((pair >= 0) & (src != dst))
        leaving, entering = (src[rows], pair[rows] // ports), (dst[rows], pair[rows] % ports)
        links[rows, 0], links[rows, -1] = self.port_up[leaving], self.port_up[entering] ^ 1
        first, last = self.port_leaf[leaving], self.port_leaf[entering]
        apart = np.flatnonzero(first != last)
        links[rows[apart], 1:-1] = self._between_leaves(first[apart], last[apart], turns[rows[apart]], reach)
        return links, (pair >= 0) | (src == dst)

    def _between_leaves(self, first: Ints, last: Ints, turns: Ints, reach: Reach) -> Ints:
        links = np.full((len(first), 4), NO_LINK)
        rising = reach.leaf_spines.pick_common(first, reach.leaf_spines, last, turns[:, 1])
        falling = rising.copy()
        far = np.flatnonzero(rising < 0)
        if len(far):
            start, end = first[far], last[far]
            rising[far] = reach.leaf_spines.pick_common(start, reach.spines_by_core, end, turns[far, 1])
            core = reach.spine_cores.pick_common(rising[far], reach.leaf_cores, end, turns[far, 2])
            falling[far] = reach.core_spines.pick_common(core, reach.leaf_spines, end, turns[far, 3])
            links[far, 1] = self.spine_up[rising[far], core]
            links[far, 2] = self.spine_up[falling[far], core] ^ 1
        links[:, 0], links[:, 3] = self.leaf_up[first, rising], self.leaf_up[last, falling] ^ 1
        return links

    @cached_property
    def leaf_groups(self) -> Ints:
        """By leaf, a label that leaves share if one NIC is cabled to both."""
        endpoint, port = np.nonzero(self.port_leaf >= 0)
        return components(len(self.leaves), self.port_leaf[endpoint, port], endpoint)

    @cached_property
    def pods(self) -> Ints:
        """By leaf, a label that leaves share if they are joined below the cores."""
        leaf, spine = np.nonzero(self.leaf_up >= 0)
        return components(len(self.leaves), self.leaf_groups[leaf], spine)[self.leaf_groups]

    def pin(self, src: int, dst: int, switches: Sequence[str]) -> list[int]:
        if src == dst and not switches:
            return []
        hops = [self._nic_names[src], *switches, self._nic_names[dst]]
        try:
            return [self._link_numbers[hop] for hop in pairwise(hops)]
        except KeyError:
            raise LaggardError(f"the fabric has no path {'>'.join(hops)}") from None

    def switch_path(self, links: Sequence[int]) -> list[str]:
        return [self._start_names[link] for link in links[1:] if link != NO_LINK]

    def _start_name(self, link: int) -> str:
        return self._start_names[link]

    @cached_property
    def _nic_names(self) -> list[str]:
        if self.nics_per_node == 1:
            return self.nodes
        return [f"{node}/nic{nic}" for node in self.nodes for nic in range(self.nics_per_node)]

    @cached_property
    def _start_names(self) -> list[str]:
        names = [self.places[place] for place in self.link_start.tolist()]
        names[: self.host_links : 2] = [self._nic_names[nic] for nic in self._port_endpoint.tolist()]
        return names

    @cached_property
    def _link_numbers(self) -> dict[tuple[str, str], int]:
        names = self._start_names
        return {(name, names[link ^ 1]): link for link, name in enumerate(names)}

    def links_between(self, start: str, end: str) -> list[int]:
        """A node's name stands for all its NICs."""
        hops = product(self._with_nics(start), self._with_nics(end))
        return [self._link_numbers[hop] for hop in hops if hop in self._link_numbers]

    def _with_nics(self, name: str) -> list[str]:
        if name not in self.node_numbers:
            return [name]
        first = self.node_numbers[name] * self.nics_per_node
        return self._nic_names[first : first + self.nics_per_node]

    def nic_links(self, endpoint: int) -> Ints:
        links: Ints = self.port_up[endpoint]
        return np.asarray(links[links != NO_LINK])


def _joined(first: Flags, second: Flags) -> Flags:
    return np.asarray(first.astype(np.float32) @ second.astype(np.float32) > 0)
