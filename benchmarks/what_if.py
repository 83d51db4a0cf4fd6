"""Compares a culprit's `job_slowdown` with the same emulated job run without the fault.

python -m benchmarks.what_if [CASES]

Each case draws a layout, a fault, its size and its stage. The telemetry has no `transfers`.
"""

import sys
import tempfile
from collections import defaultdict

import numpy as np
import polars as pl

import laggard

TOLERANCE = 0.03
NODES = 8
TABLES = ["ranks", "groups", "events", "steps", "collectives"]
WORKLOADS = {
    "even": {},
    "light stage": {"pp": 4, "last_stage": 1.4},
    "heavy stage": {"pp": 4, "last_stage": 1.4},
    "uneven batches": {"sequence_skew": 0.1},
    "uneven, packed": {"sequence_skew": 0.1, "packed": True},
}
TIMED_EVERY = (1, 8, 32)


def draw(workload, timed_every, seed):
    rng = np.random.default_rng(seed)
    job = {"tp": int(rng.choice([1, 2, 8])), "pp": int(rng.choice([1, 2, 4]))}
    job |= {"microbatches": int(rng.choice([4, 8, 24])), "parameters_b": 8} | WORKLOADS[workload]
    stage_ranks = NODES * 8 // job["pp"]
    stages = {"light stage": range(job["pp"] - 1), "heavy stage": [job["pp"] - 1]}
    stage = rng.choice(stages.get(workload, range(job["pp"])))
    fault = {
        "kind": str(rng.choice(["gpu", "cpu", "input"])),
        "rank": int(stage * stage_ranks + rng.integers(stage_ranks)),
        "factor": float(rng.uniform(1.15, 1.8)),
        "start": 0.3,
    }
    healthy = {"seed": seed, "steps": 80 + 30 * timed_every, "cluster": {"nodes": NODES}, "jobs": [job]}
    return healthy | {"telemetry": {"tables": TABLES, "timed_every": timed_every}}, fault


def mean_step(folder, since):
    rows = pl.scan_parquet(f"{folder}/steps*.parquet").filter(pl.col("step") >= since, rank=0)
    return rows.select((pl.col("end_ns") - pl.col("start_ns")).mean()).collect().item()


def error(healthy, fault):
    """None if the culprit is not found."""
    with tempfile.TemporaryDirectory() as scratch:
        laggard.simulate(healthy, f"{scratch}/healthy")
        (*_, truth) = laggard.simulate(healthy | {"faults": [fault]}, f"{scratch}/slow").truth
        slow_ns, healthy_ns = (mean_step(f"{scratch}/{run}", truth.first_step) for run in ("slow", "healthy"))
        findings = laggard.replay(f"{scratch}/slow").findings.to_dicts()
    found = [one for one in findings if one["kind"] == "rank_slow" and fault["rank"] in one["ranks"]]
    return found[-1]["job_slowdown"] - slow_ns / healthy_ns if found else None


def main(cases):
    errors = defaultdict(list)
    for seed in range(cases):
        workload, timed_every = list(WORKLOADS)[seed % len(WORKLOADS)], TIMED_EVERY[seed % len(TIMED_EVERY)]
        off = error(*draw(workload, timed_every, seed))
        for group in (workload, f"one step in {timed_every} timed", "all"):
            errors[group].append(off)
    for group, offs in sorted(errors.items()):
        priced = np.abs([off for off in offs if off is not None])
        print(
            f"{group}: {(priced <= TOLERANCE).sum()} of {priced.size} within {TOLERANCE};"
            f" median error {np.median(priced):.3f}; {len(offs) - priced.size} not found"
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 90)
