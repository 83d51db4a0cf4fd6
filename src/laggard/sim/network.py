"""Wire times: the jobs' collectives become flows, which share the links at max-min fair rates."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from laggard.fabric import FIRST_SOURCE_PORT, finish_times, max_min_rates
from laggard.fabric.arrays import NO_LINK, link_loads, stack
from laggard.fabric.clos import Clos
from laggard.fabric.railx import RailX
from laggard.fabric.settings import BYTES_PER_GBIT
from laggard.fabric.striping import striped_routes
from laggard.schema.errors import LaggardError
from laggard.sim.arrays import Flags, Floats, Ints
from laggard.sim.hardware import Hardware
from laggard.sim.traffic import Traffic

_SOLUTIONS_KEPT = 40


@dataclass(frozen=True)
class Damage:
    """What a fault does to the network while it is active."""

    links: tuple[int, ...] = ()
    factor: float = 1.0
    """The links carry their usual load this many times slower. Infinity takes them down."""
    dead_nics: tuple[int, ...] = ()
    """Their GPUs use the next NIC of the node."""


@dataclass(frozen=True)
class Pin:
    """One connection's path. Without switches, the fabric hashes it with the source port."""

    switches: tuple[str, ...]
    source_port: int | None
    weight: float
    """Scales its bytes, where a plan shifts work between the connections of a pair."""


Pins = Mapping[tuple[int, int], Sequence[Pin]]
"""By source and destination endpoint, for the connections between them in order, and then over again."""


@dataclass(frozen=True)
class ConnectionRoutes:
    """By connection."""

    links: Ints
    fabric_links: Ints
    nics: Ints
    """The NIC that sends."""
    weights: Floats

    def __getitem__(self, rows: slice) -> "ConnectionRoutes":
        return ConnectionRoutes(
            self.links[rows], self.fabric_links[rows], self.nics[rows], self.weights[rows]
        )


class Wire:
    """One attempt's connections in one state of the network."""

    def __init__(
        self, traffic: Traffic, hardware: Hardware, routing: ConnectionRoutes, rates: Floats
    ) -> None:
        self._fabric, remote = hardware.fabric, traffic.remote
        self.fabric_links = routing.fabric_links[remote]
        self.bytes: Floats = traffic.bytes * routing.weights
        self.connection_s: Floats = self.bytes / rates
        self.nic_bytes = np.bincount(routing.nics[remote], self.bytes[remote], len(hardware.nic_sent))
        self.rank_s: dict[str, Floats] = {kind: np.zeros(traffic.world) for kind in traffic.latency_s}
        """By kind of traffic, each rank's slowest outgoing connection, summed over the phases."""
        self.turns: dict[str, int] = {}
        """By kind of traffic, the setting of RailX's switches that it needs, or 0 for any."""
        turns = np.append(self._fabric.link_turns(), 0) if isinstance(self._fabric, RailX) else None
        for kind, rows in traffic.phases:
            slowest_s = np.zeros(traffic.world)
            np.maximum.at(slowest_s, traffic.src[rows], self.connection_s[rows])
            self.rank_s[kind] += slowest_s
            if turns is not None:
                self.turns[kind] = int(turns[routing.links[rows]].max(initial=self.turns.get(kind, 0)))

    @cached_property
    def paths(self) -> pl.Series:
        """Of the connections between nodes."""
        path = self._fabric.switch_path
        return pl.Series([">".join(path(row)) for row in self.fabric_links.tolist()], dtype=pl.String)


class EmulatedNetwork:
    """The fabric's links, then a way out and a way in for each GPU's NVLink and for its PCIe slot."""

    def __init__(self, hardware: Hardware, nvlink_gbps: float) -> None:
        self._hardware, self._nvlink_gbps = hardware, nvlink_gbps
        self._jobs: dict[str, Traffic] = {}
        self.take_fabric()

    def take_fabric(self) -> None:
        """Starts afresh on the hardware's fabric, which may have new circuits. The jobs stay."""
        hardware, nvlink_gbps = self._hardware, self._nvlink_gbps
        self._fabric = hardware.fabric
        self._first_nvlink = len(self._fabric.capacity)
        self._first_pcie = self._first_nvlink + 2 * hardware.gpu_count
        # A PCIe slot is as fast as a NIC.
        nic_speed = self._fabric.nominal[self._fabric.nic_links(0)].sum()
        inside = np.repeat([nvlink_gbps * BYTES_PER_GBIT, nic_speed], 2 * hardware.gpu_count)
        self._healthy: Floats = np.concatenate([self._fabric.capacity, inside])
        self._pins: Pins = {}
        self._solved: dict[tuple[Damage, ...], dict[str, Wire]] = {}
        self._usual_load = np.zeros(len(self._healthy))

    def healthy_fabric(self) -> Clos | RailX:
        fabric = self._fabric.copy()
        fabric.capacity[:] = self._healthy[: self._first_nvlink]
        return fabric

    def nvlinks(self, gpus: Ints) -> Ints:
        """The ways out. XOR with 1 gives the ways in, as for all links."""
        return self._first_nvlink + 2 * gpus

    def pcie_links(self, gpus: Ints) -> Ints:
        return self._first_pcie + 2 * gpus

    def carry(self, job: str, traffic: Traffic | None) -> None:
        """Puts a job's flows on the network, or with None takes them off."""
        self._jobs.pop(job, None)
        if traffic is not None:
            self._jobs[job] = traffic
        self._solved.clear()

    def pin(self, pins: Pins) -> None:
        for (src, dst), wanted in pins.items():
            for pin in wanted:
                if pin.switches:
                    self._fabric.pin(src, dst, pin.switches)
        self._pins = pins
        self._solved.clear()

    def wire(self, job: str, damage: tuple[Damage, ...] = ()) -> Wire:
        if len(self._solved) > _SOLUTIONS_KEPT:
            self._solved.clear()
        # The healthy state comes first, because damage is measured against its loads.
        for state in ((), damage):
            if state not in self._solved:
                self._solved[state] = self._solve(state)
        return self._solved[damage][job]

    def probe(self, src_gpus: Ints, dst_gpus: Ints, cohort: Ints, damage: tuple[Damage, ...]) -> Floats:
        """Bytes per second of test connections, of which those with one `cohort` run together."""
        capacity = self._capacity(damage)
        routing = self._route(src_gpus, dst_gpus, np.zeros_like(src_gpus), capacity, damage)
        return _rates(routing.links, capacity, cohort)

    def _solve(self, damage: tuple[Damage, ...]) -> dict[str, Wire]:
        """Each phase of the traffic is solved for all jobs together, as if they were in step."""
        src, dst, lanes, names, cohort, sizes = (
            np.concatenate([getattr(traffic, name) for traffic in self._jobs.values()])
            for name in ("src_gpu", "dst_gpu", "lane", "phase", "cohort", "bytes")
        )
        capacity = self._capacity(damage)
        phases = [np.flatnonzero(names == name) for name in np.unique(names)]
        routing = self._route(src, dst, lanes, capacity, damage, phases)
        rates, load = np.zeros(len(src)), np.zeros(len(capacity))
        for rows in phases:
            # Stripes differ in size, and the large ones inherit the rails that the small ones leave.
            to_end = (sizes * routing.weights)[rows] if isinstance(self._fabric, RailX) else None
            rates[rows] = _rates(routing.links[rows], capacity, cohort[rows], to_end)
            load = np.maximum(load, link_loads(routing.links[rows], rates[rows], len(capacity)))
        self._check_connected(src, dst, rates <= 0)
        if not damage:
            self._usual_load = np.minimum(load, capacity)
        wires, first = {}, 0
        for job, traffic in self._jobs.items():
            own = slice(first, first := first + len(traffic.src))
            wires[job] = Wire(traffic, self._hardware, routing[own], rates[own])
        return wires

    def _check_connected(self, src: Ints, dst: Ints, cut: Flags) -> None:
        if cut.any():
            a, b = (self._fabric.nodes[gpus[cut][0] // self._hardware.gpus_per_node] for gpus in (src, dst))
            raise LaggardError(
                f"no path is left from {a} to {b}; to hang a job, use the fault 'network_hang'"
            )

    def _capacity(self, damage: tuple[Damage, ...]) -> Floats:
        capacity = self._healthy.copy()
        for each in damage:
            links = np.array(each.links, np.int64)
            usual = np.where(self._usual_load[links] > 0, self._usual_load[links], self._healthy[links])
            capacity[links] = np.minimum(capacity[links], usual / each.factor)
        return capacity

    def _route(
        self,
        src: Ints,
        dst: Ints,
        lanes: Ints,
        capacity: Floats,
        damage: tuple[Damage, ...],
        phases: Sequence[Ints] = (),
    ) -> ConnectionRoutes:
        """`src` and `dst` are GPUs. On RailX, the rows of each of `phases` are striped over the rails."""
        hardware = self._hardware
        self._fabric.capacity[:] = capacity[: self._first_nvlink]
        working = np.arange(len(hardware.nic_sent))
        for nic in (nic for each in damage for nic in each.dead_nics):
            working[nic] = nic - nic % hardware.nics_per_node + (nic + 1) % hardware.nics_per_node
        src_nic, dst_nic = working[hardware.nic_of(src)], working[hardware.nic_of(dst)]
        local = src // hardware.gpus_per_node == dst // hardware.gpus_per_node
        if self._fabric.kind == "railx":
            links, weights = self._cross(src_nic, dst_nic, lanes, ~local, phases)
            return ConnectionRoutes(links, links, src_nic, weights)
        links, weights = self._cross(src_nic, np.where(local, src_nic, dst_nic), lanes, ~local)
        leaving = np.where(local, self.nvlinks(src), self.pcie_links(src))
        entering = np.where(local, self.nvlinks(dst), self.pcie_links(dst)) ^ 1
        return ConnectionRoutes(np.column_stack([leaving, entering, links]), links, src_nic, weights)

    def _cross(
        self, src: Ints, dst: Ints, lanes: Ints, remote: Flags, phases: Sequence[Ints] = ()
    ) -> tuple[Ints, Floats]:
        """Pinned paths while they are up, and the fabric's own choice for the rest; and the weights."""
        ports, weights, pinned = FIRST_SOURCE_PORT + lanes, np.ones(len(src)), {}
        unused = {pair: itertools.cycle(pins) for pair, pins in self._pins.items()}
        for row in np.flatnonzero(remote).tolist() if unused else ():
            pair = int(src[row]), int(dst[row])
            if pair in unused and (pin := next(unused[pair], None)):
                ports[row], weights[row] = pin.source_port or ports[row], pin.weight
                path = np.array(self._fabric.pin(*pair, pin.switches) if pin.switches else [], np.int64)
                if len(path) and self._fabric.alive(path):
                    pinned[row] = path[None]
        if isinstance(fabric := self._fabric, RailX) and phases:
            links = stack([striped_routes(fabric, src[rows], dst[rows]).links for rows in phases])
            links = links[np.argsort(np.concatenate(phases))]
        else:
            links = fabric.route(src, dst, ports).links
        if pinned:
            both = stack([links, *pinned.values()])
            links = both[: len(src)]
            links[list(pinned)] = both[len(src) :]
        return links, weights


def _rates(links: Ints, capacity: Floats, cohort: Ints, sizes: Floats | None = None) -> Floats:
    """Each cohort gets its own copy of the links, so that cohorts do not compete.

    These are the first rates, or with `sizes` the means until each connection has moved its bytes.
    """
    if cohort.any():
        used = links != NO_LINK
        copies, numbers = np.unique((links + cohort[:, None] * len(capacity))[used], return_inverse=True)
        links, capacity = links.copy(), capacity[copies % len(capacity)]
        links[used] = numbers
    rates = max_min_rates(links, capacity)
    if sizes is not None and rates.all():
        rates = sizes / finish_times(links, capacity, sizes)
    return np.where(np.isfinite(rates), rates, 0)
