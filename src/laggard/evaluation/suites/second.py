"""Suite 2: small and large jobs with the habits of real training loops, as a default install sees them."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from laggard.evaluation.suites.draws import Span, log_uniform, weighted

_PARAMETERS_B_PER_SHARD = 3.3
# By `timed_every`. A sparsely timed job runs for longer, and still has fewer timed steps.
_STEPS = {1: 160, 2: 280, 4: 480, 8: 800, 32: 2048}
_COMPUTE_FAULTS = {"heat": 24.0, "power": 16, "cpu": 16, "input": 12, "gpu": 29}
_WIRE_FAULTS = {"nic": 8.0, "pcie": 3, "nic_failover": 3}
_SHAPES = {"sudden": 42.0, "chronic": 25, "creeping": 11, "intermittent": 11, "passing": 11}
_SMALL = (0.02, 0.05)


@dataclass(frozen=True)
class JobMix:
    """The defaults are the test part's. A single number is a chance, per job unless it says otherwise."""

    first_seed: int
    jobs: int
    nodes: dict[int, float] = field(
        default_factory=lambda: {2: 10, 3: 4, 4: 14, 8: 20, 12: 8, 16: 18, 24: 8, 32: 11, 48: 3, 64: 4}
    )
    gpus_per_node: dict[int, float] = field(default_factory=lambda: {8: 70, 4: 20, 1: 10})
    layouts: dict[tuple[int, int, int], float] = field(
        default_factory=lambda: {
            (1, 1, 1): 35,
            (4, 1, 1): 12,
            (8, 1, 1): 12,
            (8, 1, 2): 12,
            (2, 1, 4): 10,
            (1, 1, 2): 9,
            (4, 2, 1): 10,
        }
    )
    """TP, EP and PP."""
    timed_every: dict[int, float] = field(default_factory=lambda: {1: 40, 2: 15, 4: 25, 8: 15, 32: 5})
    steps: int | None = None
    jitter: Span = (0.005, 0.03)
    host_noise: Span = (0.002, 0.008)
    skew: Span = (0.05, 0.15)
    very_noisy: float = 0.04
    """S5: own times jitter by 8% to 15%."""
    recorder: float = 1.0
    """The other jobs have another tool's telemetry, which may lack `compute_ns`, `blocked_ns` and roles."""
    counters: float = 0.5
    tokens: float = 0.4
    transfers: bool = False

    fault_free: float = 0.15
    faulty_nodes: float = 0.18
    small_faults: float = 0.05
    """Per fault: a lasting slowdown of 2% to 5% that starts in mid-run."""
    end_rank_faults: float = 0.15
    together: float = 0.1
    """S4: a quarter to 60% of the nodes slow in the same step."""
    fabric_faults: float = 0.15

    habits: float = 0.25
    """Of each of S1 to S3."""
    chore_size: Span = (0.08, 0.2)
    storage_steps: Span = (25, 25)
    storage_share: Span = (0.25, 0.25)
    document_steps: Span = (15, 15)
    unusual: bool = False
    """Habits and faults also take rarer forms, so that a model is not fitted to the usual ones."""
    strange_habits: bool = False
    """Habits that no other part has, as on a cluster that the model does not know."""


_WIDE = JobMix(
    first_seed=1_100_000,
    jobs=1200,
    nodes={2: 11, 3: 7, 4: 15, 6: 5, 8: 19, 16: 22, 32: 16, 64: 5},
    gpus_per_node={8: 50, 4: 25, 2: 7, 1: 18},
    layouts={
        (1, 1, 1): 40.0,
        (2, 1, 1): 8,
        (4, 1, 1): 8,
        (8, 1, 1): 10,
        (4, 1, 2): 9,
        (8, 1, 4): 5,
        (2, 1, 2): 6,
        (1, 1, 4): 6,
        (2, 4, 1): 5,
        (1, 4, 2): 3,
    },
    timed_every={1: 68, 2: 12, 4: 12, 8: 7, 32: 1},
    jitter=(0.002, 0.05),
    host_noise=(0.001, 0.012),
    skew=(0.04, 0.3),
    very_noisy=0.08,
    recorder=0.7,
    fault_free=0.12,
    faulty_nodes=0.2,
    together=0.12,
    small_faults=0.12,
    end_rank_faults=0.2,
    fabric_faults=0,
    habits=0.33,
    chore_size=(0.06, 0.27),
    storage_steps=(12, 30),
    storage_share=(0.1, 0.6),
    document_steps=(8, 20),
    unusual=True,
)
_TEST = JobMix(first_seed=1_300_000, jobs=400)

PARTS = {
    "train": _WIDE,
    "tune": replace(_TEST, first_seed=1_200_000, jobs=300),
    "test": _TEST,
    "quiet": replace(
        _TEST,
        first_seed=1_400_000,
        jobs=40,
        jitter=(0.003, 0.01),
        very_noisy=0,
        fault_free=0,
        small_faults=1,
        together=0,
        fabric_faults=0,
        habits=0,
    ),
    "fault-free": replace(
        _TEST,
        first_seed=1_500_000,
        jobs=40,
        timed_every={1: 1, 4: 1},
        steps=1500,
        fault_free=1,
        fabric_faults=0,
    ),
    "small": replace(_TEST, first_seed=1_600_000, jobs=100, fault_free=0, small_faults=1, together=0),
    "transfers": replace(_TEST, first_seed=1_700_000, jobs=80, transfers=True, fabric_faults=0.8),
    "strange": replace(
        _TEST,
        first_seed=1_800_000,
        jobs=160,
        nodes={4: 1, 8: 2, 16: 1},
        timed_every={1: 3, 2: 1},
        faulty_nodes=0.05,
        fault_free=0.5,
        together=0,
        fabric_faults=0,
        strange_habits=True,
    ),
}


def scenario(part: str, seed: int) -> dict[str, Any]:
    mix, rng = PARTS[part], np.random.default_rng([2, seed])
    nodes, per_node = weighted(rng, mix.nodes), weighted(rng, mix.gpus_per_node)
    tp, ep, pp = weighted(rng, _layouts(mix, nodes, per_node))
    telemetry = _telemetry(mix, pp, rng)
    steps = mix.steps or _STEPS[telemetry["timed_every"]]
    job: dict[str, Any] = {"name": f"{part}-{seed}", "tp": tp, "ep": ep, "pp": pp}
    job["parameters_b"] = _PARAMETERS_B_PER_SHARD * tp * pp
    job |= _look_alikes(mix, ep, pp, rng)
    job["habits"] = _habits(mix, steps, nodes * per_node, rng)
    if "groups" not in telemetry["tables"]:
        job["last_stage"] = rng.uniform(1.15, 1.5)
    noise = {
        "jitter": log_uniform(rng, *((0.08, 0.15) if rng.random() < mix.very_noisy else mix.jitter)),
        "host": log_uniform(rng, *mix.host_noise),
        "job": rng.uniform(0.01, 0.02),
    }
    if mix.unusual:
        noise |= _unusual_noise(rng)
    faults = [] if rng.random() < mix.fault_free else _node_faults(mix, nodes, per_node, tp, rng)
    if rng.random() < 0.25 and (well := sorted(set(range(nodes)) - {fault["node"] for fault in faults})):
        faults.append({"kind": "hot_gpu", "node": int(rng.choice(well))})
    if rng.random() < mix.fabric_faults and nodes >= 8:
        kind = str(rng.choice(["link", "switch", "congestion"]))
        faults.append({"kind": kind, "factor": rng.uniform(2, 4), "start": rng.uniform(0.2, 0.6)})
    return {
        "seed": seed,
        "steps": steps,
        "cluster": {"nodes": nodes, "gpus_per_node": per_node},
        "noise": noise,
        "telemetry": telemetry,
        "jobs": [job],
        "faults": faults,
    }


def _layouts(mix: JobMix, nodes: int, per_node: int) -> dict[tuple[int, int, int], float]:
    """Those that fit. A stage on one node has no peers, and only the training part has such jobs."""
    least_nodes_per_stage = 1 if mix.unusual else 2
    return {
        (tp, ep, pp): weight
        for (tp, ep, pp), weight in mix.layouts.items()
        if tp <= per_node
        and nodes % pp == 0
        and nodes // pp >= least_nodes_per_stage
        and nodes * per_node % (tp * ep * pp) == 0
    }


def _telemetry(mix: JobMix, pp: int, rng: np.random.Generator) -> dict[str, Any]:
    tables = ["ranks", "groups", "events", "steps", "collectives", "progress"]
    tables += ["gpus", "nics"] * (rng.random() < mix.counters) + ["transfers"] * mix.transfers
    lossy = 0.01 * (rng.random() < 0.2)
    telemetry = {
        "tables": tables,
        "timed_every": weighted(rng, mix.timed_every),
        "tokens": rng.random() < mix.tokens,
        "phases": rng.random() < 0.4,
        "counters_s": weighted(rng, {10: 1, 30: 2, 60: 1}),
        "counters_lag_s": weighted(rng, {0: 2, 30: 1, 90: 1}),
        "lost": lossy,
        "repeated": lossy,
    }
    if rng.random() >= mix.recorder:
        telemetry |= {name: rng.random() < 0.4 for name in ("compute_ns", "blocked_ns", "roles")}
    if pp > 1 and rng.random() < 0.15 and not mix.transfers:
        # S7: a table of steps, and nothing that says which ranks form a stage.
        telemetry |= {"tables": ["ranks", "steps"], "roles": False, "compute_ns": True}
    return telemetry


def _look_alikes(mix: JobMix, ep: int, pp: int, rng: np.random.Generator) -> dict[str, Any]:
    scale = rng.choice([0.5, 1.5, 2.0]).item()
    chances = {
        "last_stage": (0.5 * (pp > 1), rng.uniform(1.1, 1.5)),
        "sequence_skew": (0.25, log_uniform(rng, *mix.skew)),
        "skew_memory_steps": (0.6 * mix.unusual, log_uniform(rng, 0.1, 4)),
        "packed": (0.25, True),
        "expert_imbalance": (0.7 * (ep > 1), rng.uniform(0.03, 0.12)),
        "gc_every": (0.3, int(rng.integers(10 if mix.unusual else 40, 200))),
        "checkpoint_every": (0.4, int(rng.integers(10 if mix.unusual else 25, 90))),
        "warmup_steps": (0.6, int(rng.integers(1, 6))),
        "batch_changes": (0.15, [{"step": rng.uniform(0.2, 0.8), "scale": scale}]),
    }
    return {key: value for key, (chance, value) in chances.items() if rng.random() < chance}


def _unusual_noise(rng: np.random.Generator) -> dict[str, float]:
    return {
        "job": log_uniform(rng, 0.002, 0.04),
        "gpu_spread": weighted(rng, {0.1: 1, 0.5: 1, 1: 5, 1.2: 1}),
        "memory_steps": log_uniform(rng, 5, 50),
        "spike_rate": log_uniform(rng, 0.0001, 0.02),
        "spike_size": log_uniform(rng, 0.05, 0.6),
    }


def _habits(mix: JobMix, steps: int, ranks: int, rng: np.random.Generator) -> list[dict[str, Any]]:
    def length(span: Span) -> int:
        return round(rng.uniform(*span))

    def sometimes(chance: float) -> bool:
        return mix.unusual and rng.random() < chance

    chore = {"kind": "chore", "size": rng.uniform(*mix.chore_size), "rank": int(rng.choice([0, 0, -1]))}
    chore["reads"] = rng.random() < 0.3
    if sometimes(0.3):
        chore |= {"start": rng.uniform(0.1, 0.6), "size": rng.uniform(0.08, 0.22)}
    if sometimes(0.3):
        every = int(rng.integers(4, 60))
        chore |= {
            "every": every,
            "steps": int(rng.integers(1, 2 + every // 4)),
            "size": log_uniform(rng, 0.1, 5),
        }

    storage = {"kind": "storage", "size": log_uniform(rng, 0.15, 1), "start": rng.uniform(0.15, 0.75)}
    storage |= {"steps": length(mix.storage_steps), "share": rng.uniform(*mix.storage_share)}
    if sometimes(0.3):
        storage |= {"every": int(rng.integers(50, 100)), "start": rng.uniform(0, 0.4)}

    turn_steps = length(mix.document_steps)
    documents = {"kind": "long_documents", "steps": turn_steps}
    documents["size"] = rng.uniform(0.12, 0.28) if mix.unusual else 0.25
    documents["start"] = 0 if rng.random() < 0.5 else rng.uniform(0.1, 0.5)
    if sometimes(0.4):
        documents["every"] = turn_steps + int(rng.integers(5, 60))

    habits = [habit for habit in (chore, storage, documents) if rng.random() < mix.habits]
    if sometimes(0.3):
        burst = {"kind": "bursts", "size": rng.uniform(0.05, 0.3), "steps": int(rng.integers(2, 8))}
        habits.append(burst | {"every": int(rng.integers(8, 80)), "start": rng.uniform(0, 0.4)})
    if mix.strange_habits:
        habits.append(_strange_habit(steps, ranks, rng))
    return habits


def _strange_habit(steps: int, ranks: int, rng: np.random.Generator) -> dict[str, Any]:
    """A rank in the middle of the job reads for the others, or one replica's long documents last."""
    if rng.random() < 0.5:
        rank = int(rng.integers(1, ranks - 1))
        return {"kind": "chore", "size": rng.uniform(0.1, 0.25), "rank": rank, "reads": True}
    return {"kind": "long_documents", "steps": steps // 3, "every": steps, "start": rng.uniform(0.2, 0.5)}


def _node_faults(
    mix: JobMix, nodes: int, per_node: int, tp: int, rng: np.random.Generator
) -> list[dict[str, Any]]:
    if nodes >= 4 and rng.random() < mix.together:
        return _slow_together(nodes, rng)
    count = int(np.clip(rng.binomial(nodes, mix.faulty_nodes), 1, nodes // 2))
    faulty = rng.choice(nodes, count, replace=False).tolist()
    end_gpus = {}
    if rng.random() < mix.end_rank_faults:
        node, gpu = (0, 0) if rng.random() < 0.5 else (nodes - 1, per_node - 1)
        faulty, end_gpus = list(dict.fromkeys([node, *faulty[1:]])), {node: gpu}
    kinds = _COMPUTE_FAULTS | ({"nvlink": 3.0} if tp > 1 else {}) | (_WIRE_FAULTS if mix.transfers else {})
    if per_node == 1:
        kinds.pop("nic_failover", None)
    faults = [_fault(mix, kinds, node, rng) for node in faulty]
    for fault in faults:
        if fault["node"] in end_gpus and fault["kind"] in ("heat", "power", "gpu"):
            fault["gpu"] = end_gpus[fault["node"]]
    return faults


def _fault(mix: JobMix, kinds: dict[str, float], node: int, rng: np.random.Generator) -> dict[str, Any]:
    if rng.random() < mix.small_faults:
        kind, shape, slowdown = weighted(rng, _COMPUTE_FAULTS), "sudden", rng.uniform(*_SMALL)
    else:
        kind, shape = weighted(rng, kinds), weighted(rng, _SHAPES)
        slowdown = log_uniform(rng, 0.10 if shape == "chronic" else 0.05, 2 if mix.unusual else 1)
    fault: dict[str, Any] = {"kind": kind, "node": node, "shape": shape}
    if kind != "nic_failover":
        fault["factor"] = 1 + slowdown
    if shape != "chronic":
        fault["start"] = rng.uniform(0.08 if mix.unusual else 0.2, 0.6)
    if kind in ("heat", "power", "cpu", "nic"):
        fault["counters"] = rng.random() < 0.7
    if kind in ("heat", "power", "gpu") and rng.random() < 0.15:
        fault["gpu"] = "all"
    if shape == "intermittent" and mix.unusual:
        fault |= {"period": round(log_uniform(rng, 3, 40)), "duty": rng.uniform(0.3, 0.7)}
    return fault


def _slow_together(nodes: int, rng: np.random.Generator) -> list[dict[str, Any]]:
    """As when a row's cooling or power fails. The nodes are neighbours in half of the cases."""
    count = max(2, round(nodes * rng.uniform(0.25, 0.6)))
    order = np.roll(np.arange(nodes), rng.integers(nodes)) if rng.random() < 0.5 else rng.permutation(nodes)
    shared = {"kind": str(rng.choice(["heat", "power"])), "gpu": "all", "start": rng.uniform(0.2, 0.6)}
    shared["counters"] = rng.random() < 0.7
    slowdown = log_uniform(rng, 0.1, 0.5)
    return [
        shared | {"node": int(node), "factor": 1 + slowdown * rng.uniform(0.85, 1.15)}
        for node in order[:count]
    ]
