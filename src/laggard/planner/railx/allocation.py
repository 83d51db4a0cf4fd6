"""The split of a node's rails over TP, CP, EP, DP and PP that gives the shortest step.

A step is compute + max(overlappable compute, overlappable communication) + exposed communication. DP and PP
traffic can hide behind compute; TP, CP and EP traffic cannot.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal

import numpy as np
from pydantic import Field

from laggard.fabric.arrays import Floats
from laggard.fabric.circuits import dimension_circuits
from laggard.fabric.rings import IMPOSSIBLE, MAX_NODES
from laggard.fabric.settings import BYTES_PER_GBIT, Dimension, RailXSettings
from laggard.planner.workload import GroupTraffic, Workload
from laggard.schema.errors import LaggardError
from laggard.schema.settings import Settings

OVERLAPPABLE = ("dp", "pp")
_PASSES = {"all_reduce": 2, "all_gather": 1, "all_to_all": 1}
_TIE_BREAK = 1e-9
"""Among equal step times, the split with the least communication leaves the most margin."""


class Timing(Settings):
    chip_tflops: float = Field(default=500, ge=1e-3, le=1e6)
    overlap: float = Field(default=0.1, ge=0, le=1)
    """The share of compute that DP and PP traffic can hide behind: about the last microbatch or two."""
    reconfigure_ms: float = Field(default=1, ge=0, le=1e6)
    gap_ms: float | None = Field(default=None, ge=0, le=1e6)
    """Between CP and EP traffic. By default, the time of the projection that separates them."""


@dataclass(frozen=True)
class Need:
    """One kind of parallelism: how many nodes a group spans, and its time by the number of rails."""

    kind: str
    nodes: int
    seconds: Floats
    all_to_all: list[bool]
    """By the number of rails, whether that beats a ring."""

    def dimension(self, rails: int) -> Dimension:
        shape: Literal["ring", "all_to_all"] = "all_to_all" if self.all_to_all[rails] else "ring"
        unused = rails % (self.nodes - 1) if self.all_to_all[rails] else 0
        return Dimension(size=self.nodes, rails=rails - unused, shape=shape)


Lane = tuple[Need, ...]
"""What uses one set of rails: one need, or CP and EP in turn."""


@dataclass(frozen=True)
class Share:
    lane: Lane
    axis: str
    rails: int


@dataclass(frozen=True)
class Allocation:
    step_s: float
    compute_s: float
    reconfiguring_s: float
    shares: list[Share]
    on_mesh_s: dict[str, float]
    """The kinds that never leave the mesh."""

    def rails(self, kind: str) -> int:
        return sum(share.rails for share in self.shares for need in share.lane if need.kind == kind)

    def dimensions(self) -> list[dict[str, Any]]:
        return [
            {"name": kind, "axis": "mesh", "size": 1, "rails": 0, "shape": "mesh", "seconds": seconds}
            for kind, seconds in self.on_mesh_s.items()
        ] + [
            {"name": need.kind, "axis": share.axis, **need.dimension(share.rails).model_dump()}
            | {"seconds": float(need.seconds[share.rails])}
            for share in self.shares
            for need in share.lane
        ]

    def document(self) -> dict[str, Any]:
        seconds = {"step": self.step_s, "compute": self.compute_s, "reconfiguring": self.reconfiguring_s}
        return {
            "seconds": seconds,
            "dimensions": self.dimensions(),
            "switches": self._port_maps("x") + self._port_maps("y"),
        }

    def _port_maps(self, axis: str) -> list[dict[str, Any]]:
        """One rail's switches are set alike in every row, or column. Position p has ports 2p and 2p + 1."""
        shares = [share for share in self.shares if share.axis == axis]
        sizes = [need.nodes for share in shares for need in share.lane]
        maps, first_rail, digit = [], 0, 0
        for share in shares:
            for need in share.lane:
                dimension, stride = need.dimension(share.rails), math.prod(sizes[:digit])
                circuits = dimension_circuits(dimension, stride, math.prod(sizes))
                for rail, following in enumerate(circuits.tolist(), first_rail):
                    ports = [[2 * at, 2 * to + 1] for at, to in enumerate(following)]
                    maps.append({"axis": axis, "rail": rail, "dimension": need.kind, "ports": ports})
                digit += 1
            first_rail += share.rails
        return maps


def needs_of(hardware: RailXSettings, job: Workload) -> list[Need]:
    """Ranks fill the mesh in rank order, so TP stays on it if it fits."""
    room, needs = hardware.mesh**2, []
    for kind, exchange in job.exchanges().items():
        local = math.gcd(job.degrees[kind], room)
        room //= local
        if job.degrees[kind] > 1:
            needs.append(_need(hardware, kind, exchange, local, job.degrees[kind] // local))
    if room > 1:
        raise LaggardError(
            f"{job.layout} is {job.ranks:,} chips, which do not fill nodes of {hardware.mesh**2}"
        )
    return needs


def _need(hardware: RailXSettings, kind: str, exchange: GroupTraffic, local: int, nodes: int) -> Need:
    """A group has `local` chips in each of `nodes` nodes."""
    port_speed = hardware.link_gbps * BYTES_PER_GBIT
    size = exchange.size_bytes
    if exchange.op == "send":
        inside, outside = 2 * size * (local > 1), 2 * size / local * (nodes > 1)
    else:
        size *= _PASSES[exchange.op]
        inside = size * (local - 1) / local
        outside = size * (nodes - 1) / nodes / (1 if exchange.op == "all_to_all" else local)
    mesh_s = inside / (2 * hardware.mesh_speedup * hardware.ports * port_speed)
    one_rail_s = outside * hardware.mesh**2 / (2 * port_speed)

    rails = np.arange(hardware.rails + 1, dtype=np.float64)
    direct = np.zeros(len(rails))
    if exchange.op == "all_to_all" and nodes > 1:
        if nodes not in IMPOSSIBLE and nodes <= MAX_NODES:
            direct = rails - rails % (nodes - 1)
        rails /= nodes**2 // 4 / (nodes - 1)  # On a ring, each byte crosses this many hops.
    with np.errstate(divide="ignore"):
        seconds = mesh_s + (one_rail_s / np.maximum(rails, direct) if nodes > 1 else 0 * rails)
    return Need(kind, nodes, seconds, (direct > rails).tolist())


def allocate(hardware: RailXSettings, job: Workload, timing: Timing, reconfigure: bool) -> Allocation:
    """The exact optimum, by enumerating the axes and min-plus convolution over the rails.

    With `reconfigure`, CP and EP take turns on the same rails.
    """
    needs = needs_of(hardware, job)
    lanes: list[Lane] = [(need,) for need in needs if need.nodes > 1]
    flops = timing.chip_tflops * 1e12
    compute_s, reconfiguring_s = job.step_flops / flops, 0.0
    if reconfigure:
        turns = tuple(need for (need,) in lanes if need.kind in ("cp", "ep"))
        if len(turns) < 2:
            raise LaggardError("reconfiguring helps only where both CP and EP cross nodes")
        lanes = [turns, *(lane for lane in lanes if lane[0].kind not in ("cp", "ep"))]
        gap_s = job.projection_flops / flops if timing.gap_ms is None else timing.gap_ms / 1e3
        # To EP and back in every layer, forward and backward.
        reconfiguring_s = 4 * job.layer_passes * max(timing.reconfigure_ms / 1e3 - gap_s, 0)

    on_mesh = {need.kind: float(need.seconds[0]) for need in needs if need.nodes == 1}
    mesh_hidden_s = sum(seconds for kind, seconds in on_mesh.items() if kind in OVERLAPPABLE)
    fixed_s = (1 - timing.overlap) * compute_s + reconfiguring_s + sum(on_mesh.values()) - mesh_hidden_s
    best_s, best = math.inf, []
    for axes in product("xy", repeat=len(lanes)):
        x, y = (
            _Axis(name, [lane for lane, on in zip(lanes, axes, strict=True) if on == name], hardware)
            for name in "xy"
        )
        if max(x.nodes, y.nodes) > hardware.radix // 2:
            continue
        hidden_s = mesh_hidden_s + x.hidden_s[:, None] + y.hidden_s
        total_s = np.maximum(timing.overlap * compute_s, hidden_s) + x.exposed_s[:, None] + y.exposed_s
        score = total_s + _TIE_BREAK * hidden_s
        if score.min() < best_s * (1 - 1e-14):
            on_x, on_y = np.unravel_index(score.argmin(), score.shape)
            best_s, step_s = score.min(), fixed_s + total_s[on_x, on_y]
            best = x.shares(int(on_x)) + y.shares(int(on_y))
    if best_s == math.inf:
        spans = ", ".join(f"{need.kind} {need.nodes}" for lane in lanes for need in lane)
        together = " with CP and EP on the same one" if reconfigure else ""
        raise LaggardError(
            f"no split fits {job.layout}: its sizes in nodes ({spans}) must go on two axes{together}, "
            f"each with at most {hardware.radix // 2} nodes and {hardware.rails} rails"
        )
    return Allocation(float(step_s), compute_s, reconfiguring_s, best, on_mesh)


class _Axis:
    """By the number of rails that go to overlappable traffic, the least time of each class of traffic."""

    def __init__(self, name: str, lanes: Sequence[Lane], hardware: RailXSettings):
        self._name, self._rails = name, hardware.rails
        self.nodes = math.prod(need.nodes for lane in lanes for need in lane)
        self._hidden = [lane for lane in lanes if lane[0].kind in OVERLAPPABLE]
        self._exposed = [lane for lane in lanes if lane[0].kind not in OVERLAPPABLE]
        self.hidden_s = self._least(self._hidden)
        self.exposed_s = self._least(self._exposed)[::-1]

    def _least(self, lanes: Sequence[Lane]) -> Floats:
        """By the number of rails that these lanes share."""
        if not lanes:
            return np.zeros(self._rails + 1)
        own, rest = _seconds(lanes[0]), self._least(lanes[1:])
        return np.array([(own[: rails + 1] + rest[rails::-1]).min() for rails in range(self._rails + 1)])

    def shares(self, hidden_rails: int) -> list[Share]:
        shares = []
        for lanes, rails in ((self._exposed, self._rails - hidden_rails), (self._hidden, hidden_rails)):
            for index, lane in enumerate(lanes, 1):
                own = int((_seconds(lane)[: rails + 1] + self._least(lanes[index:])[rails::-1]).argmin())
                shares.append(Share(lane, self._name, own))
                rails -= own
        return shares


def _seconds(lane: Lane) -> Floats:
    return np.asarray(np.sum([need.seconds for need in lane], axis=0))
