"""Suite 1: jobs of 8 to 64 nodes, with every step timed, and most with counters and `transfers`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from laggard.evaluation.suites.draws import Span, log_uniform, weighted


@dataclass(frozen=True)
class SuitePart:
    first_seed: int
    jobs: int
    layouts: tuple[tuple[int, int, int], ...]
    """TP, EP and PP."""
    nodes: tuple[int, ...]
    jitter: Span
    host_noise: Span
    faults: dict[str, float]
    shapes: dict[str, float]
    steps: int = 160
    faulty_nodes: float = 0.18
    fault_free_jobs: float = 0.1
    look_alikes: bool = True
    slowdown: float | None = None
    """By default log-uniform up to 100%: from 5% if it starts mid-run, and from 10% if chronic."""


_KNOWN_FAULTS = {"heat": 22.0, "power": 16, "cpu": 14, "input": 12, "gpu": 22, "nic": 8, "nvlink": 4}
_SHAPES = {"sudden": 42.0, "chronic": 25, "creeping": 11, "intermittent": 11, "passing": 11}
_TEST_LAYOUTS = ((8, 1, 2), (4, 1, 1), (2, 1, 4), (1, 1, 2), (4, 2, 1), (8, 1, 1))
_TEST_NOISE: dict[str, Any] = {"jitter": (0.005, 0.03), "host_noise": (0.002, 0.008)}

PARTS = {
    "train": SuitePart(
        first_seed=100_000,
        jobs=160,
        layouts=((1, 1, 1), (4, 1, 2), (8, 1, 4), (2, 4, 1)),
        nodes=(8, 16, 32),
        jitter=(0.004, 0.05),
        host_noise=(0.002, 0.012),
        faults=_KNOWN_FAULTS,
        shapes=_SHAPES,
    ),
    "tune": SuitePart(
        first_seed=200_000,
        jobs=100,
        layouts=((2, 1, 1), (4, 1, 4), (2, 1, 2), (1, 4, 2)),
        nodes=(8, 16, 32),
        jitter=(0.008, 0.025),
        host_noise=(0.003, 0.01),
        faults=_KNOWN_FAULTS,
        shapes=_SHAPES,
    ),
    "test": SuitePart(
        first_seed=300_000,
        jobs=300,
        layouts=_TEST_LAYOUTS,
        nodes=(12, 20, 28, 40),
        faults=_KNOWN_FAULTS | {"pcie": 3, "nic_failover": 3},
        shapes=_SHAPES,
        **_TEST_NOISE,
    ),
    "quiet": SuitePart(
        first_seed=400_000,
        jobs=40,
        layouts=_TEST_LAYOUTS,
        nodes=(20, 28),
        jitter=(0.003, 0.01),
        host_noise=(0.001, 0.004),
        faults={"gpu": 1},
        shapes={"sudden": 1},
        fault_free_jobs=0,
        look_alikes=False,
        slowdown=0.03,
    ),
    "fault-free": SuitePart(
        first_seed=500_000,
        jobs=24,
        layouts=_TEST_LAYOUTS,
        nodes=(40, 64),
        faults={},
        shapes={},
        steps=1500,
        fault_free_jobs=1,
        **_TEST_NOISE,
    ),
}

_WIRE_FAULTS = ("nic", "nvlink", "pcie", "nic_failover")
_PARAMETERS_B_PER_SHARD = 3.3


def scenario(part_name: str, seed: int) -> dict[str, Any]:
    part, rng = PARTS[part_name], np.random.default_rng([1, seed])
    tp, ep, pp = part.layouts[rng.integers(len(part.layouts))]
    nodes = int(rng.choice(part.nodes))
    job = {"name": f"{part_name}-{seed}", "tp": tp, "ep": ep, "pp": pp}
    job["parameters_b"] = _PARAMETERS_B_PER_SHARD * tp * pp
    telemetry = _telemetry(rng)
    faults = []
    if rng.random() >= part.fault_free_jobs:
        faulty = rng.choice(nodes, max(1, rng.binomial(nodes, part.faulty_nodes)), replace=False)
        faults = [_fault(part, int(node), tp, "transfers" in telemetry["tables"], rng) for node in faulty]
    if part.look_alikes:
        job |= _look_alikes(ep, pp, rng)
        well = sorted(set(range(nodes)) - {fault["node"] for fault in faults})
        if rng.random() < 0.25:
            faults.append({"kind": "hot_gpu", "node": int(rng.choice(well))})
        if rng.random() < 0.15 and nodes > 16 and part.faults:
            kind = str(rng.choice(["link", "congestion"]))
            faults.append({"kind": kind, "factor": rng.uniform(2, 4), "start": rng.uniform(0.2, 0.6)})
    return {
        "seed": seed,
        "steps": part.steps,
        "cluster": {"nodes": nodes},
        "noise": {"jitter": log_uniform(rng, *part.jitter), "host": log_uniform(rng, *part.host_noise)},
        "telemetry": telemetry,
        "jobs": [job],
        "faults": faults,
    }


def _telemetry(rng: np.random.Generator) -> dict[str, Any]:
    tables = ["ranks", "groups", "events", "steps", "collectives", "progress"]
    tables += ["gpus", "nics"] * (rng.random() < 0.8) + ["transfers"] * (rng.random() < 0.7)
    lossy = 0.01 * (rng.random() < 0.2)
    return {
        "tables": tables,
        "compute_ns": rng.random() < 0.7,
        "blocked_ns": rng.random() < 0.6,
        "roles": rng.random() < 0.5,
        "phases": rng.random() < 0.4,
        "paths": rng.random() < 0.5,
        "lost": lossy,
        "repeated": lossy,
    }


def _look_alikes(ep: int, pp: int, rng: np.random.Generator) -> dict[str, Any]:
    chances = {
        "last_stage": (0.5 * (pp > 1), rng.uniform(1.1, 1.5)),
        "sequence_skew": (0.25, rng.uniform(0.05, 0.15)),
        "packed": (0.25, True),
        "expert_imbalance": (0.7 * (ep > 1), rng.uniform(0.03, 0.12)),
        "gc_every": (0.3, int(rng.integers(40, 200))),
        "checkpoint_every": (0.4, int(rng.integers(25, 90))),
        "warmup_steps": (0.6, int(rng.integers(1, 6))),
        "batch_changes": (
            0.15,
            [{"step": rng.uniform(0.2, 0.8), "scale": rng.choice([0.5, 1.5, 2.0]).item()}],
        ),
    }
    return {key: value for key, (chance, value) in chances.items() if rng.random() < chance}


def _fault(
    part: SuitePart, node: int, tp: int, has_transfers: bool, rng: np.random.Generator
) -> dict[str, Any]:
    # Only `transfers` can tie a slow wire to one node, and NVLink carries next to nothing without TP.
    possible = {
        kind: weight
        for kind, weight in part.faults.items()
        if (has_transfers or kind not in _WIRE_FAULTS) and (kind != "nvlink" or tp > 1)
    }
    kind, shape = weighted(rng, possible), weighted(rng, part.shapes)
    fault: dict[str, Any] = {"kind": kind, "node": node, "shape": shape}
    slowdown = part.slowdown or log_uniform(rng, 0.10 if shape == "chronic" else 0.05, 1.0)
    if kind != "nic_failover":
        fault["factor"] = 1 + slowdown
    if shape != "chronic":
        fault["start"] = rng.uniform(0.2, 0.6)
    if kind == "nic":
        fault |= {"direction": str(rng.choice(["tx", "rx", "both"])), "counters": rng.random() < 0.5}
    return fault
