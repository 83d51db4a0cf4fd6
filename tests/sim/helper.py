from collections import defaultdict

import polars as pl

from laggard.sim import Emulation, Scenario

QUIET = {"gpu_spread": 0, "jitter": 0, "host": 0, "job": 0, "spike_rate": 0, "wire": 0, "daily_drift": 0}


def emulation(*faults, nodes=8, steps=20, spares=0, job=None, telemetry=None, **more):
    """Without noise or clock offsets unless asked, so that effects can be checked exactly."""
    data = {
        "steps": steps,
        "cluster": {"nodes": nodes, "spares": spares},
        "noise": QUIET,
        "telemetry": {"clock_offset_s": 0, **(telemetry or {})},
        "jobs": [{"tp": 4, "pp": 2, **(job or {})}],
        "faults": faults,
    }
    return Emulation(Scenario.of(data | more))


def tables(batches):
    parts = defaultdict(list)
    for batch in batches:
        parts[batch.table].append(batch.rows)
    return {name: pl.concat(frames) for name, frames in parts.items()}


def run(*faults, **options):
    running = emulation(*faults, **options)
    return tables(running.batches()), running.truth()


def change(rows, value, by, at=10):
    """For each `by`, the mean from step `at` on over the mean before it."""
    after = pl.col("step") >= at
    ratio = pl.col(value).filter(after).mean() / pl.col(value).filter(~after).mean()
    return rows.group_by(by).agg(change=ratio).sort(by)


def last_beats(progress):
    return progress.sort("time_ns").unique(["rank", "group", "p2p"], keep="last")


def waiting(progress):
    return last_beats(progress).filter(pl.col("entered_seq") > pl.col("finished_seq"))
