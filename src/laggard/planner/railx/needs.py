"""How long each kind of parallelism takes on RailX, in closed form, by the number of rails that it gets."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from laggard.fabric.arrays import Floats
from laggard.fabric.rings import IMPOSSIBLE, MAX_NODES
from laggard.fabric.settings import BYTES_PER_GBIT, Dimension, Parallelism, RailXSettings
from laggard.planner.workload import GRADIENT_KINDS, GroupTraffic, Workload
from laggard.schema.errors import LaggardError

_PASSES = {"all_reduce": 2, "all_gather": 1}


@dataclass(frozen=True)
class Need:
    """One kind of parallelism. A group has `local` chips, `stride` apart, in each of `nodes` nodes."""

    kind: Parallelism
    local: int
    stride: int
    nodes: int
    all_to_all: list[bool]
    """By the number of rails, whether that beats a ring."""
    seconds: Floats
    """Of its own traffic."""
    gradients_s: Floats
    """Of the gradients that are reduced among its groups."""

    def dimension(self, rails: int) -> Dimension:
        shape: Literal["ring", "all_to_all"] = "all_to_all" if self.all_to_all[rails] else "ring"
        unused = rails % (self.nodes - 1) if self.all_to_all[rails] else 0
        return Dimension(size=self.nodes, rails=rails - unused, shape=shape, name=self.kind)


def needs_of(hardware: RailXSettings, job: Workload) -> list[Need]:
    """Ranks fill the mesh in rank order, so TP stays on it if it fits."""
    chips, stride, needs = hardware.mesh**2, 1, []
    none = np.zeros(hardware.rails + 1)
    for kind, exchange in job.exchanges().items():
        local = math.gcd(job.degrees[kind], chips // stride)
        nodes = job.degrees[kind] // local
        need = Need(kind, local, stride, nodes, _wired_all_to_all(hardware, exchange.op, nodes), none, none)
        if job.degrees[kind] > 1:
            needs.append(need if kind == "dp" else replace(need, seconds=_own_s(hardware, need, exchange)))
        stride *= local
    if stride < chips:
        raise LaggardError(f"{job.layout} is {job.ranks:,} chips, which do not fill nodes of {chips}")
    gradients_s = _gradients_s(hardware, needs, job.exchanges()["dp"])
    return [replace(need, gradients_s=gradients_s.get(need.kind, none)) for need in needs]


def _own_s(hardware: RailXSettings, need: Need, exchange: GroupTraffic) -> Floats:
    op, size = exchange.op, exchange.size_bytes
    mesh_s = _mesh_s(hardware, need, op, size)
    if op == "send":
        return np.maximum(mesh_s, _rails_s(hardware, need, op, size / need.local))
    return mesh_s + _rails_s(hardware, need, op, size if op == "all_to_all" else size / need.local)


def _gradients_s(hardware: RailXSettings, needs: list[Need], gradients: GroupTraffic) -> dict[str, Floats]:
    """They are reduced on the mesh, then over DP's rails, EP's and CP's. Each step leaves a smaller shard."""
    spanned = [need for need in needs if need.kind in GRADIENT_KINDS]
    shared, experts = gradients.size_bytes - gradients.expert_bytes, gradients.expert_bytes
    seconds: dict[str, Floats] = {need.kind: np.zeros(hardware.rails + 1) for need in spanned}
    for on_mesh, need in [(True, need) for need in spanned] + [(False, need) for need in spanned[::-1]]:
        size = shared if need.kind == "ep" else shared + experts
        seconds[need.kind] += (_mesh_s if on_mesh else _rails_s)(hardware, need, gradients.op, size)
        members = need.local if on_mesh else need.nodes
        shared, experts = shared / members, experts if need.kind == "ep" else experts / members
    return seconds


def _mesh_s(hardware: RailXSettings, need: Need, op: str, size: float) -> float:
    """A group is a grid of chips, and the groups that are interleaved with it share its links.

    A mesh has no link that closes a ring, so a row's links carry both of its ring's directions each way.
    """
    wide = math.gcd(need.local, max(hardware.mesh // need.stride, 1))
    tall = need.local // wide
    loads = [0.0]
    for length, other, groups in (
        (wide, tall, need.stride),
        (tall, wide, max(need.stride // hardware.mesh, 1)),
    ):
        if length == 1:
            continue
        if op == "all_to_all":
            loads.append(groups * (length**2 // 4) * other / need.local)
        elif op == "send":
            loads.append(groups)
        else:
            loads.append(groups * _PASSES[op] * (1 - 1 / length) * (1 + 1 / other) / 2)
    return max(loads) * size / (hardware.mesh_speedup * hardware.ports * hardware.link_gbps * BYTES_PER_GBIT)


def _rails_s(hardware: RailXSettings, need: Need, op: str, size: float) -> Floats:
    """Every chip of a node moves `size` bytes, over both ports of each rail."""
    rails, nodes = np.arange(hardware.rails + 1, dtype=np.float64), need.nodes
    if nodes == 1:
        return 0 * rails
    if op == "send":
        # Only on a ring of two do both ports lead to the next stage.
        crossing = size * (1 if nodes == 2 else 2)
    else:
        crossing = size * _PASSES.get(op, 1) * (nodes - 1) / nodes
    useful = np.where(need.all_to_all, rails - rails % (nodes - 1), rails / _ring_hops(op, nodes))
    if hardware.mesh > 1:
        # Each edge chip's rails are fed by one mesh link.
        fed = hardware.mesh_speedup * hardware.ports * np.ceil(rails / hardware.ports)
        useful *= np.minimum(fed / np.maximum(rails, 1), 1)
    with np.errstate(divide="ignore"):
        return crossing * hardware.mesh**2 / (2 * hardware.link_gbps * BYTES_PER_GBIT * useful)


def _ring_hops(op: str, nodes: int) -> float:
    """The mean number of rails that a byte crosses."""
    return nodes**2 // 4 / (nodes - 1) if op == "all_to_all" else 1


def _wired_all_to_all(hardware: RailXSettings, op: str, nodes: int) -> list[bool]:
    possible = op == "all_to_all" and 1 < nodes <= MAX_NODES and nodes not in IMPOSSIBLE
    return [
        possible and rails - rails % (nodes - 1) > rails / _ring_hops(op, nodes)
        for rails in range(hardware.rails + 1)
    ]
