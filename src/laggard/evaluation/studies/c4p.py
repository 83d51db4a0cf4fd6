"""C4P's experiments: dual-port balance, concurrent jobs, a failed uplink, and whole training steps."""

from typing import Any

import numpy as np
import polars as pl

from laggard.evaluation.studies._report import Column, Experiment, Plot, Row, Study
from laggard.fabric import ClosSettings, collectives, finish_times
from laggard.fabric.arrays import Floats, Ints, pack
from laggard.fabric.build import build_clos
from laggard.fabric.settings import BYTES_PER_GBIT
from laggard.planner.demand import Demand, demand_from_rows
from laggard.planner.paths import choose_paths
from laggard.planner.planning import make_plan
from laggard.schema.plans import Plan
from laggard.schema.progress import OnProgress
from laggard.schema.wording import counted
from laggard.sim import Emulation, Scenario

NICS, CONNECTIONS, SIZE_BYTES = 8, 4, 1e9
LINE_RATE = 400 * BYTES_PER_GBIT
IDEAL_AFTER_FAILURE = 7 / 8
EIGHT_JOBS = np.arange(16).reshape(2, 8).T
"""Each job's two nodes are under different leaves, so all traffic crosses the spines."""

_TARGET = "The target is second-hand: it has not been checked against the paper's text."
_GAINS = [
    Column("name", "case"),
    Column("ecmp", "ECMP", ".1%"),
    Column("planned", "planned", ".1%"),
    Column("gain", "gain", "+.0%"),
    Column("target_gain", "target", "+.0%"),
    Column("ecmp_mean_connection", "ECMP, mean connection", ".1%"),
]
_GAIN_PLOT = Plot("name", ["gain", "target_gain"], "bus bandwidth gained over ECMP")


def run(quick: bool, on_progress: OnProgress) -> Study:
    parts = [_dual_ports, _concurrent_jobs, _failed_uplink, _training_steps]
    return Study.of("C4P: planned paths against ECMP", parts, quick, on_progress)


def _seeds(quick: bool) -> int:
    return 20 if quick else 200


class _Testbed:
    """16 nodes of eight dual-port NICs under four pairs of leaves. Each job all-reduces on a ring per NIC."""

    def __init__(self, jobs: Ints, oversubscription: float = 1):
        shape = {"leaves": 8, "spines": 8, "nodes_per_leaf": 4, "nics_per_node": NICS, "ports_per_nic": 2}
        settings = ClosSettings.model_validate(
            shape | {"link_gbps": 200, "oversubscription": oversubscription}
        )
        self.fabric = build_clos(settings)
        rings = (jobs[:, None, :] * NICS + np.arange(NICS)[:, None]).reshape(-1, jobs.shape[1])
        flows = collectives.ring("all_reduce", rings, SIZE_BYTES)
        sizes = (flows.bytes / CONNECTIONS).astype(np.int64)
        src, dst, sizes, self._job = (
            each.repeat(CONNECTIONS) for each in (flows.src, flows.dst, sizes, flows.group // NICS)
        )
        self.demand = Demand(src, dst, sizes, [None] * len(src))
        self._at_line_rate_s = flows.bytes[0] / LINE_RATE

    def _speeds(self, links: Ints, weights: Floats | float = 1) -> Floats:
        ends = finish_times(links, self.fabric.capacity, self.demand.sizes * weights)
        return np.asarray(self._at_line_rate_s / np.maximum(ends, 1e-12))

    def job_speeds(self, links: Ints, weights: Floats | float = 1) -> Floats:
        """Bus bandwidth over the line rate. An all-reduce ends with its slowest connection."""
        speeds = np.full(self._job.max() + 1, np.inf)
        np.minimum.at(speeds, self._job, self._speeds(links, weights))
        return speeds

    def hashed(self, seed: int, port_pairs: Ints | None = None) -> Ints:
        """The sender alternates between its ports, as a bonded NIC does; the switches hash the rest."""
        turns = np.random.default_rng(seed).integers(1 << 30, size=(len(self._job), 5))
        turns[:, 0] = np.arange(len(turns)) % 2 * 2 + turns[:, 0] % 2 if port_pairs is None else port_pairs
        live = self.fabric.view(self.fabric.capacity)
        return pack(self.fabric.paths(self.demand.src, self.demand.dst, turns, live)[0])

    def gains(self, name: str, seeds: int, target_gain: float) -> Row:
        draws = [self.hashed(seed) for seed in range(seeds)]
        ecmp = float(np.mean([self.job_speeds(links) for links in draws]))
        planned = float(self.job_speeds(choose_paths(self.fabric, self.demand).links).mean())
        mean_connection = float(np.mean([self._speeds(links) for links in draws]))
        return {
            "name": name,
            "ecmp": ecmp,
            "planned": planned,
            "gain": planned / ecmp - 1,
            "target_gain": target_gain,
            "ecmp_mean_connection": mean_connection,
        }


def _dual_ports(quick: bool) -> Experiment:
    rows = [
        _Testbed(np.arange(16).reshape(4, 4).T.reshape(1, -1)[:, :nodes], 0.25).gains(
            f"{nodes * NICS} GPUs", _seeds(quick), 0.5
        )
        for nodes in (2, 4, 8, 16)
    ]
    return Experiment(
        "dual_port",
        "Balance between a NIC's two ports",
        rows,
        _GAINS,
        _GAIN_PLOT,
        setup=f"One all-reduce, with {CONNECTIONS} connections between two NICs. The uplinks have four "
        "times the bandwidth needed, so what collides is the receiver's ports. Figures are bus bandwidth "
        f"over the line rate; ECMP is the mean of {_seeds(quick)} hash seeds.",
        paper=f"Keeping each connection on one side raises bus bandwidth. {_TARGET}",
        differences="Here each connection has a fixed share of the bytes, and an all-reduce waits for the "
        "slowest. The more NICs a job has, the surer it is that one of them gets all its connections on "
        "one port, which halves the speed. The last column shows what ECMP gives the average connection.",
    )


def _concurrent_jobs(quick: bool) -> Experiment:
    rows = [
        _Testbed(EIGHT_JOBS, ratio).gains(f"eight jobs at {ratio}:1", _seeds(quick), target_gain)
        for ratio, target_gain in ((1, 0.70), (2, 0.66))
    ]
    return Experiment(
        "concurrent_jobs",
        "Eight concurrent jobs",
        rows,
        _GAINS,
        _GAIN_PLOT,
        setup="Eight all-reduces of two nodes each, all across the spines. At 2:1 the most that any plan "
        f"can give is half the line rate. ECMP is the mean of {_seeds(quick)} hash seeds.",
        paper=f"Planning all jobs together raises their bus bandwidth. {_TARGET}",
        differences="The plan reaches the limit exactly, because the emulator has no headers, no "
        "congestion control and no PCIe limit. On hardware those cost the plan more than they cost ECMP.",
    )


def _failed_uplink(quick: bool) -> Experiment:
    bed = _Testbed(EIGHT_JOBS)
    before = choose_paths(bed.fabric, bed.demand).links
    for leaf in ("leaf0", "leaf1"):
        bed.fabric.set_speed(f"{leaf}>spine0", 0)
    after = choose_paths(bed.fabric, bed.demand, earlier=before)
    alive, seeds = bed.fabric.alive(before)[:, None], range(_seeds(quick))
    same_ports = 3 * (before[:, 0] == bed.fabric.port_up[bed.demand.src, 1])
    speeds = {
        "ECMP": [bed.job_speeds(bed.hashed(seed)) for seed in seeds],
        "old plan": [bed.job_speeds(np.where(alive, before, bed.hashed(seed, same_ports))) for seed in seeds],
        "re-planned": [bed.job_speeds(after.links)],
        "re-planned and reweighted": [bed.job_speeds(after.links, after.weights)],
    }
    rows: list[Row] = []
    for name, samples in speeds.items():
        slowest = float(np.min(samples, axis=1).mean())
        rows.append({"name": name, "mean": float(np.mean(samples)), "slowest": slowest})
        rows[-1] |= {"of_ideal": slowest / IDEAL_AFTER_FAILURE, "target_of_ideal": None}
    rows[-1]["target_of_ideal"] = 0.96
    moved = int((before != after.links).any(axis=1).sum())
    return Experiment(
        "failed_uplink",
        "One of eight uplinks fails",
        rows,
        [
            Column("name", "case"),
            Column("mean", "mean job", ".1%"),
            Column("slowest", "slowest job", ".1%"),
            Column("of_ideal", "slowest over 7/8", ".1%"),
            Column("target_of_ideal", "target", ".0%"),
        ],
        Plot("name", ["of_ideal", "target_of_ideal"], "share of the ideal 7/8"),
        setup="The same eight jobs at 1:1, after one pair of leaves loses its links to one spine. Under "
        f"the old plan the switches rehash the connections that were cut. The re-plan moves {moved} of "
        f"{len(before)} connections; {np.count_nonzero(~alive)} were cut.",
        paper=f"Shifting work to faster connections recovers most of the ideal 7/8. {_TARGET}",
        differences="Weights follow each connection's fair rate, so they help a pair only if one of its "
        "connections is on a less crowded link. The slowest job is the one with a pair that has none.",
    )


def eight_training_jobs(microbatches: int, connections: int = 1, **fabric_keys: Any) -> Emulation:
    """The whole emulator on 16 nodes with single-port NICs, under four leaves."""
    shape = {"leaves": 4, "spines": 8, "nodes_per_leaf": 4, "nics_per_node": NICS, "oversubscription": 1}
    layout = {"tp": 8, "microbatches": microbatches, "connections": connections}
    jobs = [layout | {"name": f"job{number}"} for number in range(len(EIGHT_JOBS))]
    scenario = {"steps": 8, "fabric": shape | fabric_keys, "jobs": jobs, "telemetry": {"tables": ["steps"]}}
    emulation = Emulation(Scenario.of(scenario))
    for job, nodes in zip(emulation.jobs.values(), EIGHT_JOBS, strict=True):
        job.nodes = nodes
        emulation.restart(job.name)
    return emulation


def plan_and_apply(emulation: Emulation, previous: Plan | None = None) -> Plan:
    assert isinstance(emulation.scenario.fabric, ClosSettings)
    fabric = build_clos(emulation.scenario.fabric)
    rows = (("the emulator", row) for row in emulation.connections().iter_rows(named=True))
    plan = make_plan(fabric, demand_from_rows(fabric, rows, "jobs"), previous=previous)
    emulation.apply_plan(plan.flows)
    return plan


def _step_seconds(microbatches: int, planned: bool, **fabric_keys: Any) -> float:
    emulation = eight_training_jobs(microbatches, **fabric_keys)
    if planned:
        plan_and_apply(emulation)
    steps = pl.concat(batch.rows for batch in emulation.batches() if batch.table == "steps")
    return float(np.mean((steps["end_ns"] - steps["start_ns"]).to_numpy())) / 1e9


def _training_steps(quick: bool) -> Experiment:
    seeds = 3 if quick else 20
    rows = []
    for microbatches in (16, 4, 2, 1) if quick else (32, 16, 8, 6, 4, 3, 2, 1):
        ecmp_s = float(np.mean([_step_seconds(microbatches, False, hash_seed=seed) for seed in range(seeds)]))
        planned_s = _step_seconds(microbatches, True)
        free_network_s = _step_seconds(microbatches, False, link_gbps=1e9)
        rows.append(
            {
                "name": counted(microbatches, "sequence"),
                "communication_share": 1 - free_network_s / ecmp_s,
                "ecmp_s": ecmp_s,
                "planned_s": planned_s,
                "gain": ecmp_s / planned_s - 1,
                "paper_gain": 0.15,
            }
        )
    return Experiment(
        "training_steps",
        "Whole training steps",
        rows,
        [
            Column("name", "batch per replica"),
            Column("communication_share", "share waiting for the fabric", ".1%"),
            Column("ecmp_s", "ECMP, s", ".3f"),
            Column("planned_s", "planned, s", ".3f"),
            Column("gain", "gain", "+.1%"),
            Column("paper_gain", "paper's gain", "+.0%"),
        ],
        Plot("communication_share", ["gain", "paper_gain"], "throughput gained over ECMP", "lines"),
        setup="Eight jobs train a 16B model with TP 8 and DP 2, and gradient traffic overlaps the backward "
        "pass. A smaller batch leaves less compute to hide it behind. The share is what a fabric of "
        f"unlimited speed would save under ECMP, which is the mean of {seeds} hash seeds.",
        paper="Run time down by about 15% in production.",
        differences="The gain is not one figure: it follows the share of the step that waits for the "
        "fabric. The paper's lies where the two lines cross.",
    )
