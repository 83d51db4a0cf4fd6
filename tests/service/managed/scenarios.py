"""Small jobs, each with one fault to mend, and how to tell from their telemetry that they are back."""

import polars as pl

from laggard.sim import load_scenario

TABLES = ["ranks", "groups", "events", "steps", "collectives", "progress", "gpus", "transfers"]
SAVING = {"checkpoint_every": 10, "checkpoint_s": 1}


def one_job(*faults, steps=50, job=None, **cluster):
    return {
        "steps": steps,
        "cluster": {"nodes": 4, "gpus_per_node": 4, "restart_s": 10} | cluster,
        "telemetry": {"tables": TABLES},
        "jobs": [{"tp": 2, "parameters_b": 6, **SAVING, **(job or {})}],
        "faults": list(faults),
    }


HOT_GPU = {"kind": "heat", "node": 1, "factor": 1.6, "start": 15}
DEAD_NODE = {"kind": "node_down", "node": 2, "start": 25}
SLOW_LINK = {"kind": "link", "factor": 10, "start": 15}


def railx():
    scenario = load_scenario("railx-dead-node", steps=50).model_dump(exclude_unset=True)
    return scenario | {"telemetry": {"tables": TABLES}}


def over_healthy(step_times, job="train"):
    """The slowest stretch of steps and the last one, each over the first."""
    steps = step_times.filter(pl.col("job") == job, pl.col("phase") == "train").sort("end_ns")
    medians = steps["duration_ns"].rolling_median(7).drop_nulls()
    return medians.max() / medians[0], medians[-1] / medians[0]
