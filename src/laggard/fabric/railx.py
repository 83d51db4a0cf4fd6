"""RailX at chip level: meshes of chips, whose edge ports are joined into rails by circuit switches."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import get_args

import numpy as np
from numpy.typing import ArrayLike

from laggard.fabric.arrays import NO_LINK, Flags, Floats, Ints, mix, pack, pick, stack, widen
from laggard.fabric.circuits import UNUSED, Circuits
from laggard.fabric.distances import FAR, Distances, MeshRoutes, mesh_cables, node_distances
from laggard.fabric.network import FIRST_SOURCE_PORT, Network, Routes, as_connections
from laggard.fabric.settings import BYTES_PER_GBIT, Parallelism, RailXSettings
from laggard.schema.errors import LaggardError

SIDES = ("east", "west", "north", "south")
"""The plus and minus ports of X, then those of Y."""

_PLACE = re.compile(rf"(.*)/(chip|{'|'.join(SIDES)})([0-9]{{1,6}})")
_CELLS_AT_ONCE = 1 << 22
_ADAPTIVE_ROUNDS = 64
_RAIL_CHOICES, _DETOUR_CHOICES = 8, 4


class RailX(Network[Distances]):
    """Nodes are numbered row by row. Port `side * slots + slot` of a node is named like `node5/east3`."""

    kind = "railx"

    def __init__(self, settings: RailXSettings, nodes: Sequence[str], circuits: Circuits):
        self.settings, self.circuits = settings, circuits
        self.height, self.slots, self.width = circuits.x.shape
        self.wired: Ints = circuits.rows[:, None] * self.width + circuits.columns
        """The nodes that have circuits, by the topology's row and column."""
        side, slots = settings.mesh, self.slots
        self._mesh_cables = mesh_cables(side)
        self.mesh_links = 2 * len(self._mesh_cables) * len(nodes)
        """The links below this number are inside nodes."""

        lane = np.arange(slots) % settings.rails // settings.ports
        self.port_chip = np.concatenate([lane * side + side - 1, lane * side, (side - 1) * side + lane, lane])
        self._link_port = self._rail_cables(circuits.x, circuits.y).ravel()
        self.port_link: Ints = np.full((len(nodes), 4 * slots), NO_LINK)
        """By node and port, the link that leaves there."""
        self.port_link.ravel()[self._link_port] = self.mesh_links + np.arange(len(self._link_port))

        chips = side * side
        in_meshes = (np.arange(len(nodes))[:, None] * chips + self._mesh_cables.ravel()).ravel()
        node, port = np.divmod(self._link_port, 4 * slots)
        self.link_start: Ints = np.concatenate([in_meshes, node * chips + self.port_chip[port]])
        """By link, its first chip's endpoint."""
        self.far_node, self._far_chip = np.divmod(self.link_start[self.port_link ^ 1], chips)

        speeds = np.full(len(self.link_start) // 2, settings.link_gbps * BYTES_PER_GBIT)
        speeds[: self.mesh_links // 2] *= settings.mesh_speedup * settings.ports
        super().__init__(nodes, chips, speeds, settings.hash_seed)
        self._in_first_mesh: dict[tuple[int, int], list[int]] = {}

    def _rail_cables(self, rows: Ints, columns: Ints) -> Ints:
        """The plus and minus port of each cable, numbered across all nodes."""
        cables = []
        for axis, (circuits, line_stride, stride) in enumerate(
            [(rows, self.width, 1), (columns, 1, self.width)]
        ):
            line, rail, position = np.nonzero(circuits != UNUSED)
            ends = np.stack([position, circuits[line, rail, position]], axis=1)
            node = line[:, None] * line_stride + ends * stride
            cables.append((node * 4 + 2 * axis + np.arange(2)) * self.slots + rail[:, None])
        return np.concatenate(cables)

    def rank_order(self) -> Ints:
        """The wired nodes, so that each named dimension joins its own groups; without names, row by row."""
        names = [each.name for each in (*self.settings.x, *self.settings.y)][::-1]
        if not names or None in names:
            return self.wired.ravel()
        sizes = [each.size for each in (*self.settings.x, *self.settings.y)][::-1]
        slowest_first = np.argsort([-get_args(Parallelism).index(name) for name in names], kind="stable")
        return self.wired.reshape(sizes).transpose(slowest_first).ravel()

    def link_turns(self) -> Ints:
        """By link, 1 or 2 where its port has two circuits in turn, and otherwise 0."""
        turns = np.zeros(len(self.nominal), np.int64)
        if self.slots > self.settings.rails:
            first, second = self.port_link.reshape(-1, 2, self.settings.rails).swapaxes(0, 1)
            shared = (first != NO_LINK) & (second != NO_LINK)
            turns[first[shared]], turns[second[shared]] = 1, 2
        return turns

    def links_in(self, rewired: "RailX", links: Ints) -> Ints:
        """The links that leave the same chips and ports under other circuits. A port may have none."""
        rails = rewired.port_link.ravel()[self._link_port[links[links >= self.mesh_links] - self.mesh_links]]
        return np.concatenate([links[links < self.mesh_links], rails[rails != NO_LINK]])

    def _survey(self, cables_up: Flags) -> Distances:
        meshes = MeshRoutes(
            self.settings.mesh, cables_up[: self.mesh_links // 2].reshape(len(self.nodes), -1)
        )
        port_up = (self.port_link != NO_LINK) & cables_up[self.port_link // 2]
        return Distances(meshes, port_up, node_distances(self.far_node, port_up))

    def node_distances(self) -> Ints:
        """Rail hops between every two nodes over live links; `FAR` where there is no way."""
        return self.view(self.capacity).distance

    def virtual_channels(self, links: Ints) -> Ints:
        """Each hop's channel: the number of rails crossed so far. That order rules out deadlock."""
        return np.cumsum(links >= self.mesh_links, axis=1)

    def route(self, src: ArrayLike, dst: ArrayLike, source_ports: ArrayLike = FIRST_SOURCE_PORT) -> Routes:
        """Consecutive source ports of one pair take parallel rails in turn."""
        src, dst, ports = as_connections(src, dst, source_ports)
        links, reachable = self._paths(src, dst, mix(self.hash_seed, src, dst) // 2 + ports, self.capacity)
        if self.settings.routing == "adaptive" and len(src):
            links = self._least_loaded(self.alternatives(src, dst, links))
        if len(cut := np.flatnonzero(~reachable)):
            dead, _ = self._paths(src[cut], dst[cut], ports[cut], self.nominal)
            links = widen(links, max(links.shape[1], dead.shape[1]))
            links[cut] = widen(dead, links.shape[1])
        return Routes(links, reachable)

    def alternatives(self, src: Ints, dst: Ints, first: Ints) -> Ints:
        """By connection, live paths: `first`, others with as few rails, and detours of one more."""
        found = [first]
        for choice in range(_RAIL_CHOICES + _DETOUR_CHOICES):
            hashes = mix(src, dst, np.arange(len(src))) // 2 + choice
            links, reachable = self._paths(
                src,
                dst,
                hashes,
                self.capacity,
                nearest=choice < _RAIL_CHOICES // 2,
                detour=choice >= _RAIL_CHOICES,
            )
            links, fallback = np.split(stack([links, first]), 2)
            found.append(np.where(reachable[:, None], links, fallback))
        return np.stack(np.split(stack(found), len(found)), axis=1)

    def _least_loaded(self, choices: Ints) -> Ints:
        """Greedy adaptive routing: connections start a few at a time, each on its least congested path."""
        with np.errstate(divide="ignore"):
            per_flow = np.append(self.nominal.min() / self.capacity, 0)
        flows = np.ones(len(per_flow))
        chosen = np.empty_like(choices[:, 0])
        for rows in np.array_split(np.argsort(mix(np.arange(len(choices)))), _ADAPTIVE_ROUNDS):
            cost = ((flows[choices[rows]] * per_flow[choices[rows]]) ** 4).sum(axis=2)
            chosen[rows] = choices[rows, cost.argmin(axis=1)]
            np.add.at(flows, chosen[rows], 1)
        return pack(chosen)

    def _paths(
        self, src: Ints, dst: Ints, hashes: Ints, capacity: Floats, nearest: bool = True, detour: bool = False
    ) -> tuple[Ints, Flags]:
        view = self.view(capacity)
        batches = np.array_split(np.arange(len(src)), 1 + len(src) * len(self.port_chip) // _CELLS_AT_ONCE)
        parts = [self._walk(src[rows], dst[rows], hashes[rows], view, nearest, detour) for rows in batches]
        return stack([links for links, _ in parts]), np.concatenate([found for _, found in parts])

    def _walk(
        self, src: Ints, dst: Ints, hashes: Ints, view: Distances, nearest: bool, detour: bool
    ) -> tuple[Ints, Flags]:
        """Through the mesh to a rail that leads closer, across it, and so on."""
        (node, chip), (goal, goal_chip) = (
            np.divmod(src, self.nics_per_node),
            np.divmod(dst, self.nics_per_node),
        )
        reachable = view.distance[goal, node] < FAR
        legs: list[Ints] = []
        while len(rows := np.flatnonzero(reachable & (node != goal))):
            here, there = node[rows], goal[rows, None]
            left, beyond = view.distance[there, here[:, None]], view.distance[there, self.far_node[here]]
            useful = (beyond <= left) & (beyond > 0) if detour and not legs else beyond < left
            row, port = np.nonzero(useful & view.port_up[here])
            # Mesh hops to the port, and from its far end to the goal if that is on the next node.
            at, flow = here[row], rows[row]
            hops = view.mesh.hops(at, chip[flow], self.port_chip[port])
            last = view.mesh.hops(goal[flow], self._far_chip[at, port], goal_chip[flow])
            cost = np.full(useful.shape, FAR, np.int16)
            cost[row, port] = hops + np.where(beyond[row, port] == 0, last, 0)
            allowed = cost < FAR
            if nearest:
                allowed &= cost == cost.min(axis=1, keepdims=True)
            port = pick(allowed, hashes[rows])
            reachable[rows[port < 0]] = False
            rows, here, port = rows[port >= 0], here[port >= 0], port[port >= 0]
            inside = view.mesh.walk(here, chip[rows], self.port_chip[port])
            legs.append(np.full((len(src), inside.shape[1] + 1), NO_LINK))
            legs[-1][rows] = np.column_stack([inside, self.port_link[here, port]])
            node[rows], chip[rows] = self.far_node[here, port], self._far_chip[here, port]
        reachable &= view.mesh.hops(node, chip, goal_chip) < FAR
        return pack(np.hstack([*legs, view.mesh.walk(node, chip, goal_chip)])), reachable

    def pin(self, src: int, dst: int, switches: Sequence[str]) -> list[int]:
        hops = [self._chip_name(src), *switches, self._chip_name(dst)]
        missing = LaggardError(f"the fabric has no path {'>'.join(hops)}")
        if len(switches) % 2:
            raise missing
        links: list[int] = []
        for at in range(0, len(hops), 2):
            inside = self._through_mesh(hops[at], hops[at + 1], around_damage=True)
            rail = self._rail_between(hops[at + 1], hops[at + 2]) if at + 2 < len(hops) else []
            if inside is None or rail is None:
                raise missing
            links += inside + rail
        return links

    def switch_path(self, links: Sequence[int]) -> list[str]:
        names, first = self._port_names, self.mesh_links
        return [names[end - first] for link in links if link >= first for end in (link, link ^ 1)]

    @cached_property
    def _port_names(self) -> list[str]:
        return [self._start_name(link) for link in range(self.mesh_links, len(self.nominal))]

    def _start_name(self, link: int) -> str:
        if link < self.mesh_links:
            return self._chip_name(int(self.link_start[link]))
        node_and_side, slot = divmod(int(self._link_port[link - self.mesh_links]), self.slots)
        return f"{self.nodes[node_and_side // 4]}/{SIDES[node_and_side % 4]}{slot % self.settings.rails}"

    def _chip_name(self, endpoint: int) -> str:
        return f"{self.nodes[endpoint // self.nics_per_node]}/chip{endpoint % self.nics_per_node}"

    def links_between(self, start: str, end: str) -> list[int]:
        """Two nodes name all rails between them; two places in one node name the way through its mesh."""
        if start in self.node_numbers and end in self.node_numbers:
            node = self.node_numbers[start]
            leaving = self.port_link[node][self.far_node[node] == self.node_numbers[end]]
            return list(leaving[leaving != NO_LINK].tolist())
        return self._rail_between(start, end) or self._through_mesh(start, end, around_damage=False) or []

    def _place(self, name: str) -> tuple[int, int, list[int]] | None:
        """A port's or a chip's node and chip, and the rail links that leave there: one for each turn."""
        match = _PLACE.fullmatch(name)
        if not match or match[1] not in self.node_numbers:
            return None
        node, number = self.node_numbers[match[1]], int(match[3])
        if match[2] == "chip":
            return (node, number, []) if number < self.nics_per_node else None
        if number >= self.settings.rails:
            return None
        first = SIDES.index(match[2]) * self.slots
        links = self.port_link[node, first + number : first + self.slots : self.settings.rails].tolist()
        return node, int(self.port_chip[first + number]), [link for link in links if link != NO_LINK]

    def _rail_between(self, start: str, end: str) -> list[int] | None:
        place = self._place(start)
        return ([link for link in place[2] if self._start_name(link ^ 1) == end] or None) if place else None

    def _through_mesh(self, start: str, end: str, around_damage: bool) -> list[int] | None:
        first, last = self._place(start), self._place(end)
        if not first or not last or first[0] != last[0]:
            return None
        node, chips = first[0], (first[1], last[1])
        if chips not in self._in_first_mesh:
            self._in_first_mesh[chips] = self._mesh_walk(self.nominal, 0, *chips)
        links = [node * self._mesh_cables.size + link for link in self._in_first_mesh[chips]]
        if around_damage and not all(self.capacity[link] and self.capacity[link ^ 1] for link in links):
            return self._mesh_walk(self.capacity, node, *chips) or links
        return links

    def _mesh_walk(self, capacity: Floats, node: int, start: int, end: int) -> list[int]:
        return list(self.view(capacity).mesh.walk(*np.array([[node], [start], [end]]))[0].tolist())

    def nic_links(self, endpoint: int) -> Ints:
        node, chip = divmod(endpoint, self.nics_per_node)
        inside = node * self._mesh_cables.size + np.flatnonzero(self._mesh_cables.ravel() == chip)
        rails = self.port_link[node, self.port_chip == chip]
        return np.concatenate([inside, rails[rails != NO_LINK]])
