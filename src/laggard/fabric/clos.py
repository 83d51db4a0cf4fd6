"""Two- and three-tier Clos fabrics, routed by ECMP."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
from numpy.typing import ArrayLike

from laggard.fabric.arrays import NO_LINK, Flags, Floats, Ints, components, mix, occurrences, pack, pick
from laggard.fabric.network import FIRST_SOURCE_PORT, Network, Routes, as_connections
from laggard.fabric.settings import BYTES_PER_GBIT, ClosSettings, SwitchedSettings
from laggard.schema.errors import LaggardError

MAX_HOPS = 6


@dataclass(frozen=True)
class Cables:
    """Those between two tiers of switches, sorted by the lower switch and then the upper."""

    lower: Ints
    upper: Ints
    label: Ints
    """Tells parallel cables apart: the port of the lower switch, where that is known."""
    gbps: Floats

    @classmethod
    def of(cls, gbps: Floats, parallel: int = 1) -> "Cables":
        """From a table of one cable's speed by lower and upper switch, in which 0 is no cable."""
        lower, upper = (switch.repeat(parallel) for switch in np.nonzero(gbps))
        return cls(lower, upper, np.arange(len(lower)) % parallel, gbps[lower, upper])


@dataclass(frozen=True)
class Wiring:
    """What is cabled to what. Speeds are in Gb/s."""

    nodes: Sequence[str]
    leaves: Sequence[str]
    spines: Sequence[str]
    cores: Sequence[str]
    port_leaf: Ints
    """By node, NIC and port: the leaf, or -1."""
    port_gbps: float | Floats
    leaf_spine: Cables
    spine_core: Cables
    nic_names: Sequence[Sequence[str]] | None = None
    measured: bool = False
    """The speeds are those at which the cables run, so one that is below its neighbours is damaged."""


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
        Cables.of(same_pod * s.leaf_uplink_gbps, s.uplink_cables),
        Cables.of(same_plane * (s.core_gbps or s.leaf_uplink_gbps * s.uplink_cables)),
        rail_names(s, len(nodes), s.nics_per_node),
    )


def rail_names(settings: SwitchedSettings, nodes: int, nics_per_node: int) -> list[list[str]] | None:
    if settings.nics and len(settings.nics) != nics_per_node:
        raise LaggardError(
            f"nics has {len(settings.nics)} names, and a node has {nics_per_node} (see nics_per_node)"
        )
    return [settings.nics] * nodes if settings.nics else None


class Neighbours:
    """For each switch, how many cables lead to each other one. Each distinct row is kept once."""

    def __init__(self, cables: Ints | Flags):
        self.cables = cables
        self.table: Flags = cables > 0
        kinds: dict[bytes, int] = {}
        self._kind = np.array([kinds.setdefault(row.tobytes(), len(kinds)) for row in cables], np.int64)
        self._sets = cables[np.unique(self._kind, return_index=True)[1]]
        self._most = int(cables.max(initial=1))

    def pick_common(
        self, switch: Ints, other: "Neighbours", other_switch: Ints, turns: Ints
    ) -> tuple[Ints, Ints]:
        """One of the cables that lead to a switch in both sets: that switch or -1, and which cable to it."""
        pairs = self._kind[switch] * len(other._sets) + other._kind[other_switch]
        pairs, row = np.unique(pairs, return_inverse=True)
        ours, theirs = np.divmod(pairs, len(other._sets))
        counts = self._sets[ours] * (other._sets[theirs] > 0)
        allowed = (np.arange(self._most) < counts[:, :, None]).reshape(
            len(pairs), counts.shape[1] * self._most
        )
        return np.divmod(pick(allowed, turns, row), self._most)


class Reach:
    """Where each switch can forward, given the cables that are up."""

    def __init__(self, cables_up: Flags, port: Flags, leaf_spine: Ints, spine_core: Ints):
        self.port = port
        self._live = np.flatnonzero(cables_up)
        self._live_before: Ints = np.cumsum(cables_up) - cables_up
        leaf_core = _joined(leaf_spine, spine_core)
        self.leaf_leaf = _joined(leaf_spine, leaf_spine.T) | _joined(leaf_core, leaf_core.T)
        np.fill_diagonal(self.leaf_leaf, True)
        self.leaf_spines, self.leaf_cores = Neighbours(leaf_spine), Neighbours(leaf_core)
        self.spine_cores, self.core_spines = Neighbours(spine_core), Neighbours(spine_core.T)
        self.spines_by_core = Neighbours(_joined(leaf_core, spine_core.T))
        """For each leaf, the spines that reach it by going up to a core."""

    def parallel(self, first: Ints, nth: Ints) -> Ints:
        """The nth live one of the parallel links that begin with `first`, in the same direction."""
        return np.asarray(2 * self._live[self._live_before[first // 2] + nth] + first % 2)


class Clos(Network[Reach]):
    kind = "clos"

    def __init__(self, wiring: Wiring, hash_seed: int = 0):
        self.leaves, self.spines, self.cores = list(wiring.leaves), list(wiring.spines), list(wiring.cores)
        self.port_leaf = wiring.port_leaf.reshape(-1, wiring.port_leaf.shape[2])
        self.nic_names = wiring.nic_names
        self._port_endpoint, port = np.nonzero(self.port_leaf >= 0)
        port_gbps = np.broadcast_to(wiring.port_gbps, wiring.port_leaf.shape).reshape(self.port_leaf.shape)
        port_leaf = self.port_leaf[self._port_endpoint, port]
        low, high = wiring.leaf_spine, wiring.spine_core
        gbps = np.concatenate([port_gbps[self._port_endpoint, port], low.gbps, high.gbps])
        super().__init__(wiring.nodes, wiring.port_leaf.shape[1], gbps * BYTES_PER_GBIT, hash_seed)

        self.host_links = 2 * len(port)
        """The links below this number join a NIC to a leaf."""
        self.first_core_link = self.host_links + 2 * len(low.gbps)
        self.uplinks: Ints = np.arange(self.host_links, self.first_core_link, 2)
        self.uplink_leaf = low.lower
        self.core_links: Ints = np.arange(self.first_core_link, len(self.nominal), 2)
        self.core_link_spine = high.lower
        # Each table holds the upward link of a cable, or -1. Of parallel cables it holds the first.
        self.port_up = np.full(self.port_leaf.shape, NO_LINK)
        self.port_up[self._port_endpoint, port] = np.arange(0, self.host_links, 2)
        self.leaf_up = _first_links(low, self.uplinks, (len(self.leaves), len(self.spines)))
        self.spine_up = _first_links(high, self.core_links, (len(self.spines), len(self.cores)))
        first = [
            self.port_up[self.port_up >= 0],
            self.leaf_up[low.lower, low.upper],
            self.spine_up[high.lower, high.upper],
        ]
        self._bundle: Ints = np.concatenate(first) // 2
        """By cable, the first of those that are parallel to it."""
        self.has_parallel_cables = bool((self._bundle != np.arange(len(gbps))).any())
        self._labels = np.concatenate([port, low.label, high.label])

        self.places = [*self.nodes, *self.leaves, *self.spines, *self.cores]
        first_leaf, first_spine, first_core = np.cumsum([len(self.nodes), len(self.leaves), len(self.spines)])
        lower = [self._port_endpoint // self.nics_per_node, first_leaf + low.lower, first_spine + high.lower]
        upper = [first_leaf + port_leaf, first_spine + low.upper, first_core + high.upper]
        self.link_start: Ints = np.stack([np.concatenate(lower), np.concatenate(upper)], axis=1).ravel()
        """By link, an index into `places`."""
        if wiring.measured:
            usual = [
                _usual(gbps[: len(port)], port_leaf),
                _usual(low.gbps, low.lower),
                _usual(high.gbps, high.lower),
            ]
            self.nominal = np.repeat(np.maximum(gbps, np.concatenate(usual)) * BYTES_PER_GBIT, 2)

    def live_parallels(self, cables_up: Flags) -> Ints:
        """By link: for the first of parallel links, how many of them are up. The last slot is for padding."""
        counts = np.bincount(self._bundle, cables_up, len(cables_up)).astype(np.int16)
        return np.append(np.repeat(counts, 2), np.int16(0))

    def _survey(self, cables_up: Flags) -> Reach:
        up = self.live_parallels(cables_up)
        return Reach(cables_up, up[self.port_up] > 0, up[self.leaf_up], up[self.spine_up])

    def route(self, src: ArrayLike, dst: ArrayLike, source_ports: ArrayLike = FIRST_SOURCE_PORT) -> Routes:
        """ECMP: each switch hashes the connection over its next hops. A failure moves only those it cuts."""
        src, dst, ports = as_connections(src, dst, source_ports)
        hashes = mix(mix(self.hash_seed, src, dst, ports)[:, None], np.arange(5))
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

        `turns` has five numbers per connection. Modulo the choices that there are, they select the pair of
        ports, and the cables up to a spine, up to a core, down to a spine and down to the leaf.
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
        rising, up = reach.leaf_spines.pick_common(first, reach.leaf_spines, last, turns[:, 1])
        falling = rising.copy()
        far = np.flatnonzero(rising < 0)
        if len(far):
            start, end = first[far], last[far]
            rising[far], up[far] = reach.leaf_spines.pick_common(
                start, reach.spines_by_core, end, turns[far, 1]
            )
            core, nth = reach.spine_cores.pick_common(rising[far], reach.leaf_cores, end, turns[far, 2])
            links[far, 1] = reach.parallel(self.spine_up[rising[far], core], nth)
            falling[far], nth = reach.core_spines.pick_common(core, reach.leaf_spines, end, turns[far, 3])
            links[far, 2] = reach.parallel(self.spine_up[falling[far], core] ^ 1, nth)
        down = turns[:, 4] % reach.leaf_spines.cables[last, falling]
        links[:, 0] = reach.parallel(self.leaf_up[first, rising], up)
        links[:, 3] = reach.parallel(self.leaf_up[last, falling] ^ 1, down)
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
        links, here = [], hops[0]
        for hop in hops[1:]:
            found = self._link_numbers.get((here, hop), [])
            if len(found) != 1:
                cause = f": say which cable, as in {self.link_name(found[0])}" if found else ""
                raise LaggardError(f"the fabric has no path {'>'.join(hops)}{cause}")
            links.append(found[0])
            here = self._start_names[found[0] ^ 1]
        return links

    def switch_path(self, links: Sequence[int]) -> list[str]:
        return [self._end_names[link] for link in links if link != NO_LINK][:-1]

    def link_name(self, link: int) -> str:
        return f"{self._start_names[link]}>{self._end_names[link]}"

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
    def _end_names(self) -> list[str]:
        """Where several cables lead there, the name says which: `spine1#2`."""
        names = [self._start_names[link ^ 1] for link in range(len(self.nominal))]
        for cable in np.flatnonzero(np.bincount(self._bundle)[self._bundle] > 1).tolist():
            for link in (2 * cable, 2 * cable + 1):
                names[link] += f"#{self._labels[cable]}"
        return names

    @cached_property
    def _link_numbers(self) -> dict[tuple[str, str], list[int]]:
        starts, numbers = self._start_names, defaultdict(list)
        for link, end in enumerate(self._end_names):
            numbers[starts[link], end].append(link)
            if end != starts[link ^ 1]:
                numbers[starts[link], starts[link ^ 1]].append(link)
        return dict(numbers)

    def links_between(self, start: str, end: str) -> list[int]:
        """A node's name stands for all its NICs, and two switches for all the cables between them."""
        hops = product(self._with_nics(start), self._with_nics(end))
        return [link for hop in hops for link in self._link_numbers.get(hop, ())]

    def _with_nics(self, name: str) -> list[str]:
        node, _, nic = name.rpartition("/")
        if self.nic_names and node in self.node_numbers and nic in self.nic_names[self.node_numbers[node]]:
            return [self._with_nics(node)[self.nic_names[self.node_numbers[node]].index(nic)]]
        if name not in self.node_numbers:
            return [name]
        first = self.node_numbers[name] * self.nics_per_node
        return self._nic_names[first : first + self.nics_per_node]

    def switch_links(self, name: str) -> list[int]:
        if name in self.node_numbers or name not in self.places:
            return []
        return list(np.flatnonzero(self.link_start == self.places.index(name)).tolist())

    def leaves_by_rail(self) -> dict[str, list[str]]:
        """For each node, the leaf of each NIC's first port; empty for a NIC that has no cable."""
        names = np.array([*self.leaves, ""])[self.port_leaf[:, 0]].reshape(len(self.nodes), -1)
        return dict(zip(self.nodes, names.tolist(), strict=True))

    def nic_links(self, endpoint: int) -> Ints:
        links: Ints = self.port_up[endpoint]
        return np.asarray(links[links != NO_LINK])


def _first_links(cables: Cables, links: Ints, shape: tuple[int, int]) -> Ints:
    table = np.full(shape, NO_LINK)
    first = occurrences(cables.lower * shape[1] + cables.upper) == 0
    table[cables.lower[first], cables.upper[first]] = links[first]
    return table


def _usual(gbps: Floats, switch: Ints) -> Floats:
    """For each cable, the upper median of the speeds of its switch's cables."""
    ordered, counts = gbps[np.lexsort((gbps, switch))], np.bincount(switch)
    return np.asarray(ordered[(np.cumsum(counts) - counts + counts // 2)[switch]])


def _joined(first: Ints | Flags, second: Ints | Flags) -> Flags:
    return np.asarray(first.astype(np.float32) @ second.astype(np.float32) > 0)
