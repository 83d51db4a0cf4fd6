"""Compares `goodput` with the emulator's own account, and counts `compare`'s false alarms.

python -m benchmarks.goodput [goodput] [compare]

The emulator's account is the time that the same job takes with no fault, pause or restart, over the time
that it took. A job that hangs, crashes or is told to restart goes on from its last checkpoint.
"""

import sys
import tempfile

import numpy as np

import laggard
from laggard.pipeline import Pipeline
from laggard.schema.goodput import with_goodput
from laggard.sim import Emulation, load_scenario

CASES, SEEDS = 40, 20
TABLES = ["ranks", "groups", "events", "steps", "collectives", "progress", "gpus", "nics"]
FAULTS = {
    "none": [],
    "slow GPU": [{"kind": "gpu", "factor": 1.4}],
    "passing heat": [{"kind": "heat", "factor": 1.3, "shape": "passing"}],
    "bursts": [{"kind": "gpu", "factor": 1.5, "shape": "intermittent"}],
    "slow NIC": [{"kind": "nic", "factor": 8}],
    "hang": [{"kind": "rank_hang", "start": 0.55}],
    "crash": [{"kind": "crash", "start": 0.7}],
    "slow GPU, crash": [{"kind": "gpu", "factor": 1.3, "start": 0.2}, {"kind": "crash", "start": 0.7}],
}
WORKLOADS = {
    "even": {},
    "pipeline": {"pp": 2},
    "uneven batches": {"sequence_skew": 0.1},
    "checkpoints": {"checkpoint_every": 25, "warmup_steps": 3},
}
RESTART_S = 90


def run_to_the_end(scenario):
    """The last attempt's summary, and the emulated seconds until the job finished."""
    emulation, pipeline = Emulation(load_scenario(scenario)), Pipeline()
    (job,) = emulation.jobs.values()
    while True:
        for batch in emulation.batches():
            pipeline.feed(batch)
        if job.state == "finished":
            return with_goodput(pipeline.finish().jobs)[-1], job.time_s
        emulation.restart(job.name, RESTART_S)


def goodput_error(faults, seed, labelled=True):
    plain = {"seed": seed, "steps": 200, "cluster": {"nodes": 4}, "jobs": [{"pp": 1 + seed % 2}]}
    job = plain["jobs"][0] | {"checkpoint_every": 40, "warmup_steps": 3, "timeout_s": 120}
    troubled = plain | {"jobs": [job], "faults": faults, "telemetry": {"tables": TABLES, "phases": labelled}}
    summary, seconds = run_to_the_end(troubled)
    healthy = Emulation(load_scenario(plain))
    for _ in healthy.batches():
        pass
    return summary.goodput - healthy.jobs["train"].time_s / seconds


def goodput():
    for name, faults in FAULTS.items():
        errors = 100 * np.array(
            [goodput_error(faults, seed, seed % 3 > 0) for seed in range(CASES // len(FAULTS))]
        )
        print(
            f"{name}: {(np.abs(errors) <= 1).sum()} of {errors.size} within a point; {errors.round(1)}",
            flush=True,
        )


def compare():
    for name, workload in WORKLOADS.items():
        scenario = {
            "steps": 60,
            "cluster": {"nodes": 2},
            "jobs": [workload],
            "telemetry": {"tables": TABLES[:5]},
        }
        alarms = 0
        with tempfile.TemporaryDirectory() as scratch:
            for seed in range(SEEDS):
                runs = [
                    laggard.simulate(scenario, f"{scratch}/{side}", seed=2 * seed + side) for side in (0, 1)
                ]
                alarms += bool(laggard.compare(*runs).regression)
        print(f"{name}: a regression between {alarms} of {SEEDS} pairs of healthy runs", flush=True)


if __name__ == "__main__":
    for part in (goodput, compare):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
