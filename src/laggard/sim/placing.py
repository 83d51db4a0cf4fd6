"""Resolves a fault's location to GPUs, NICs and links."""

from collections.abc import Collection

import numpy as np

from laggard.fabric import Fabric
from laggard.fabric.arrays import NO_LINK
from laggard.fabric.railx import RailX
from laggard.schema.errors import LaggardError
from laggard.sim.arrays import Ints
from laggard.sim.faults import FaultSite
from laggard.sim.hardware import Hardware
from laggard.sim.job import EmulatedJob
from laggard.sim.network import EmulatedNetwork
from laggard.sim.scenario import FABRIC_KINDS, STOP_KINDS, FaultSpec

_WHOLE_NODE_KINDS = ("cpu", "input", "node_down")


class Placer:
    def __init__(self, hardware: Hardware, network: EmulatedNetwork) -> None:
        self._hardware, self._network = hardware, network

    @property
    def _fabric(self) -> Fabric:
        return self._hardware.fabric

    def _named_node(self, spec: FaultSpec, job: EmulatedJob) -> int | None:
        if spec.rank is None:
            return None if spec.node is None else self._hardware.node_number(spec.node)
        if spec.rank >= job.layout.world:
            raise LaggardError(f"job '{job.name}' has no rank {spec.rank}: it has {job.layout.world} ranks")
        return int(job.nodes[spec.rank // self._hardware.gpus_per_node])

    def place(
        self, spec: FaultSpec, job: EmulatedJob, taken: Collection[int], rng: np.random.Generator
    ) -> FaultSite:
        """A node that is drawn at random is not among `taken`, while others remain."""
        if self._fabric.kind == "railx" and spec.kind in ("pcie", "nvlink", "nic_failover", "switch"):
            raise LaggardError(f"RailX has nothing that a fault of kind '{spec.kind}' could strike")
        if spec.kind in FABRIC_KINDS:
            return self._in_fabric(spec, job, rng)
        node = self._named_node(spec, job)
        if node is None:
            free = np.setdiff1d(job.nodes, list(taken))
            node = int(rng.choice(free if len(free) else job.nodes))
        gpus = self._gpus(spec, node, rng)
        if spec.kind in STOP_KINDS and spec.kind not in ("network_hang", "node_down") and not spec.hardware:
            ranks = np.flatnonzero(self._hardware.gpus_of(job.nodes) == gpus[0])
            if not len(ranks):
                raise LaggardError(f"job '{job.name}' does not run on {self._fabric.nodes[node]}")
            return FaultSite(rank=int(ranks[0]))
        return self._on_gpus(spec, gpus)

    def _gpus(self, spec: FaultSpec, node: int, rng: np.random.Generator) -> Ints:
        on_node = self._hardware.gpus_of(np.array([node]))
        gpu = spec.gpu if spec.rank is None else spec.rank % len(on_node)
        if gpu == "all" or (gpu is None and spec.kind in _WHOLE_NODE_KINDS):
            return on_node
        if gpu is None:
            return rng.choice(on_node, 1)
        if not 0 <= gpu < len(on_node):
            raise LaggardError(f"gpu = {gpu}, but a node has GPUs 0 to {len(on_node) - 1}")
        return on_node[[gpu]]

    def _on_gpus(self, spec: FaultSpec, gpus: Ints) -> FaultSite:
        hardware, network = self._hardware, self._network
        if spec.kind in ("nvlink", "pcie"):
            leaving = network.nvlinks(gpus) if spec.kind == "nvlink" else network.pcie_links(gpus)
            return FaultSite(gpus, links=_directed(leaving, "both"))
        if spec.kind not in ("nic", "nic_failover", "network_hang"):
            return FaultSite(gpus)
        nics = np.unique(hardware.nic_of(gpus))
        if spec.kind == "nic_failover" and len(nics) == hardware.nics_per_node:
            raise LaggardError("the node has no other NIC to fail over to")
        leaving = np.concatenate([self._fabric.nic_links(nic) for nic in nics])
        users = np.flatnonzero(np.isin(hardware.nic_of(np.arange(hardware.gpu_count)), nics))
        return FaultSite(users, links=_directed(leaving, spec.direction), nics=tuple(nics.tolist()))

    def _in_fabric(self, spec: FaultSpec, job: EmulatedJob, rng: np.random.Generator) -> FaultSite:
        name_of = self._fabric.link_name
        if spec.kind == "switch":
            switch = spec.switch or name_of(self._busy_link(job, rng)).partition(">")[0]
            leaving = self._fabric.switch_links(switch)
            if not leaving:
                raise LaggardError(f"the fabric has no switch '{switch}'")
            links = _directed(np.array(leaving), "both")
        else:
            named = self._fabric.find_links(spec.link) if spec.link else np.array([self._busy_link(job, rng)])
            links = _directed(named, "tx" if spec.kind == "congestion" else "both")
        return FaultSite(links=links, link_names=tuple(dict.fromkeys(map(name_of, links))))

    def _busy_link(self, job: EmulatedJob, rng: np.random.Generator) -> int:
        """One of the links that carry the job's large flows, other than a path's ends or a mesh's."""
        if job.state != "running":
            raise LaggardError(f"job '{job.name}' is not running, so say which link or switch")
        traffic, paths = job.attempt.traffic, self._network.wire(job.name).fabric_links
        lengths = (paths != NO_LINK).sum(axis=1, keepdims=True)
        hops = np.arange(paths.shape[1])
        between = (hops > 0) & (hops < lengths - 1)
        rows, columns = np.nonzero(
            paths >= self._fabric.mesh_links if isinstance(self._fabric, RailX) else between
        )
        if not len(rows):
            raise LaggardError(f"no traffic of job '{job.name}' passes between switches, so say which link")
        sizes = traffic.bytes[traffic.remote][rows]
        return int(rng.choice(paths[rows, columns][sizes == sizes.max()]))


def _directed(leaving: Ints, direction: str) -> tuple[int, ...]:
    ways = {"tx": [leaving], "rx": [leaving ^ 1], "both": [leaving, leaving ^ 1]}[direction]
    return tuple(np.concatenate(ways).tolist())
