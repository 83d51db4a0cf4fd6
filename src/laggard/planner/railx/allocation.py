"""The split of a node's rails over TP, CP, EP, DP and PP that gives the shortest step.

A step is compute + max(overlappable compute, overlappable communication) + exposed communication. Gradients
and PP traffic can hide behind compute; TP, CP and EP traffic cannot.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations, count, product
from typing import Any

import numpy as np
from pydantic import Field

from laggard.fabric.arrays import Floats, Ints
from laggard.fabric.settings import Dimension, RailXSettings
from laggard.planner.railx.needs import Need, needs_of
from laggard.planner.workload import KINDS, Workload
from laggard.schema.errors import LaggardError
from laggard.schema.settings import Settings

_TIE_BREAK = 1e-9
"""Among equal step times, the split with the least communication leaves the most margin."""
_MOST_SPLITS = 600_000
"""Of one axis. That is every split of 63 rails among all five kinds; more rails are dealt in bundles."""


class Timing(Settings):
    chip_tflops: float = Field(default=500, ge=1e-3, le=1e6)
    overlap: float = Field(default=0.1, ge=0, le=1)
    """The share of compute that DP and PP traffic can hide behind: about the last microbatch or two."""
    reconfigure_ms: float = Field(default=1, ge=0, le=1e6)
    gap_ms: float | None = Field(default=None, ge=0, le=1e6)
    """Between CP and EP traffic. By default, the time of the projection that separates them."""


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
    bubbles_s: float
    """The pipeline's, on top of `step_s`."""
    shares: list[Share]
    traffic_s: dict[str, float]
    """By kind. DP's is that of the gradients, on whichever rails they are reduced."""
    settings: RailXSettings

    def rails(self, kind: str) -> int:
        return sum(share.rails for share in self.shares for need in share.lane if need.kind == kind)

    def dimensions(self) -> list[dict[str, Any]]:
        wired = {
            each.name: {"axis": axis, "size": each.size, "rails": each.rails, "shape": each.shape}
            for axis, dimensions in (("x", self.settings.x), ("y", self.settings.y))
            for each in dimensions
        }
        on_mesh = {"axis": "mesh", "size": 1, "rails": 0, "shape": "mesh"}
        borrows = {"axis": "shared", "shape": "ring"} if {"cp", "ep"} & wired.keys() else {}
        rows = {
            kind: on_mesh | (borrows if kind == "dp" else {}) for kind in self.traffic_s if kind not in wired
        }
        return [
            {"name": kind, **row, "seconds": self.traffic_s[str(kind)]}
            for kind, row in (rows | wired).items()
        ]

    def document(self) -> dict[str, Any]:
        seconds = {
            "step": self.step_s,
            "compute": self.compute_s,
            "traffic": sum(self.traffic_s.values()),
            "reconfiguring": self.reconfiguring_s,
            "bubbles": self.bubbles_s,
        }
        return {"seconds": seconds, "dimensions": self.dimensions()}


def allocate(
    hardware: RailXSettings,
    job: Workload,
    timing: Timing,
    reconfigure: bool,
    fits: Callable[[int, int], bool] = lambda rows, columns: True,
) -> Allocation:
    """The exact optimum among the splits whose grid `fits`, by enumerating the axes and their rails.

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
        # To EP and back in every layer, forward and then backward, where a projection takes twice as long.
        for work in (1, 2):
            gap_s = work * job.projection_flops / flops if timing.gap_ms is None else timing.gap_ms / 1e3
            reconfiguring_s += 2 * job.layer_passes * max(timing.reconfigure_ms / 1e3 - gap_s, 0)

    @cache
    def front(on_axis: tuple[int, ...]) -> _Front:
        return _Front([lanes[at] for at in on_axis], hardware.rails)

    on_mesh = [need for need in needs if need.nodes == 1]
    mesh_hidden_s, mesh_exposed_s = (
        float(times[0]) for times in _hidden_and_exposed(on_mesh, hardware.rails)
    )
    best_score, step_s, best = math.inf, math.inf, []
    for axes in product("xy", repeat=len(lanes)):
        x, y = (front(tuple(at for at, on in enumerate(axes) if on == name)) for name in "xy")
        if max(x.nodes, y.nodes) > hardware.radix // 2 or not fits(y.nodes, x.nodes):
            continue
        hidden_s = mesh_hidden_s + x.hidden_s[:, None] + y.hidden_s
        total_s = np.maximum(timing.overlap * compute_s, hidden_s) + x.exposed_s[:, None] + y.exposed_s
        score = total_s + _TIE_BREAK * hidden_s
        if score.min(initial=math.inf) < best_score * (1 - 1e-14):
            on_x, on_y = np.unravel_index(score.argmin(), score.shape)
            best_score, best = score.min(), x.shares("x", int(on_x)) + y.shares("y", int(on_y))
            step_s = (1 - timing.overlap) * compute_s + reconfiguring_s + mesh_exposed_s + total_s[on_x, on_y]
    if best_score == math.inf:
        spans = ", ".join(f"{need.kind} {need.nodes}" for lane in lanes for need in lane)
        together = " with CP and EP on the same one" if reconfigure else ""
        most = hardware.radix // 2
        limit = f"at most {most} nodes" if fits(most, most) else "no more nodes than the healthy grid"
        raise LaggardError(
            f"no split fits {job.layout}: its sizes in nodes ({spans}) must go on two axes{together}, "
            f"each with {limit} and {hardware.rails} rails"
        )
    traffic_s = _traffic_s(needs, best)
    in_layers_s = compute_s + reconfiguring_s + sum(traffic_s.get(kind, 0) for kind in ("tp", "cp", "ep"))
    bubbles_s = in_layers_s * (job.pp - 1) / job.microbatches
    settings = _settings(hardware, best, timing)
    return Allocation(float(step_s), compute_s, reconfiguring_s, bubbles_s, best, traffic_s, settings)


def _traffic_s(needs: Sequence[Need], shares: Sequence[Share]) -> dict[str, float]:
    rails = {need.kind: share.rails for share in shares for need in share.lane}
    seconds = {need.kind: float(need.seconds[rails.get(need.kind, 0)]) for need in needs}
    seconds["dp"] = float(sum(need.gradients_s[rails.get(need.kind, 0)] for need in needs))
    return {kind: seconds[kind] for kind in KINDS if seconds.get(kind)}


def _settings(hardware: RailXSettings, shares: Sequence[Share], timing: Timing) -> RailXSettings:
    axes: dict[str, list[Dimension]] = {"x": [], "y": []}
    for share in shares:
        for turn, need in enumerate(share.lane):
            axes[share.axis].append(need.dimension(share.rails).model_copy(update={"in_turn": turn > 0}))
    switching = timing.model_dump(include={"reconfigure_ms", "gap_ms"})
    return hardware.model_copy(update={"topology": "split", **axes, **switching})


def _hidden_and_exposed(needs: Sequence[Need], rails: int) -> tuple[Floats, Floats]:
    """By the number of rails that these needs have."""
    hidden_s, exposed_s = np.zeros((2, rails + 1))
    for need in needs:
        hidden_s += need.gradients_s
        (hidden_s if need.kind == "pp" else exposed_s)[:] += need.seconds
    return hidden_s, exposed_s


class _Front:
    """The Pareto front of one axis: the splits that no other beats in both classes of traffic."""

    def __init__(self, lanes: Sequence[Lane], rails: int):
        self._lanes = lanes
        self.nodes = math.prod(need.nodes for lane in lanes for need in lane)
        splits = _splits(rails, len(lanes))
        hidden_s, exposed_s = np.zeros((2, len(splits)))
        for lane, own in zip(lanes, splits.T, strict=True):
            its_hidden_s, its_exposed_s = _hidden_and_exposed(lane, rails)
            hidden_s, exposed_s = hidden_s + its_hidden_s[own], exposed_s + its_exposed_s[own]
        order = np.lexsort((exposed_s, hidden_s))
        kept = order[exposed_s[order] < np.minimum.accumulate(np.append(np.inf, exposed_s[order]))[:-1]]
        self._splits, self.hidden_s, self.exposed_s = splits[kept], hidden_s[kept], exposed_s[kept]

    def shares(self, axis: str, split: int) -> list[Share]:
        return [
            Share(lane, axis, int(own)) for lane, own in zip(self._lanes, self._splits[split], strict=True)
        ]


def _splits(rails: int, lanes: int) -> Ints:
    """Every way to give each lane at least one of the rails, and leave none."""
    if lanes < 2:
        return np.full((1, lanes), rails)
    bundle = next(size for size in count(1) if math.comb((rails - 1) // size, lanes - 1) <= _MOST_SPLITS)
    cuts = np.fromiter(combinations(range(bundle, rails, bundle), lanes - 1), np.dtype((np.int64, lanes - 1)))
    return np.diff(cuts.reshape(-1, lanes - 1), prepend=0, append=rails)
