"""Replays one job of 16,384 ranks, and compares it with DuckDB merely loading the same Parquet files.

python -m benchmarks.replay [wide] [narrow] [jobs] [growth]

Both run as whole processes, in turn, and the best of three counts. `wide` has six `collectives` rows for each
rank and step. `narrow` has three, with two of `transfers`, and stores its results. `jobs` replays many small
jobs on all cores and on one. `growth` replays ten times the steps.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import polars as pl

NODES, ROUNDS = 2048, 3
TIMINGS = ["ranks", "groups", "events", "steps", "collectives"]
FAULT = {"kind": "gpu", "node": 700, "gpu": 3, "factor": 1.3, "start": 0.3}
WIDE_JOB = {"tp": 8, "pp": 4, "parameters_b": 100}
NARROW_JOB = {"tp": 8, "parameters_b": 25, "connections": 2}
# Steps are chosen to give about ten million rows.
RECORDINGS = {
    "every table": (46, {}),
    "steps and collectives": (87, {"tables": TIMINGS}),
    "the same, no compute_ns": (87, {"tables": TIMINGS, "compute_ns": False, "blocked_ns": False}),
}
# With fewer columns DuckDB has less to load, and the detectors as much to do.
FEW_COLUMNS = {
    "steps": "job rank step start_ns end_ns compute_ns",
    "collectives": "job group seq rank op start_ns end_ns bytes step",
    "transfers": "job src_rank dst_rank connection time_ns bytes duration_ns step",
}
SMALL_JOBS, SMALL_STEPS = 24, 200
EMULATE = "import json, sys, laggard; laggard.simulate(json.loads(sys.argv[1]), sys.argv[2])"
LOAD = """
import sys, duckdb, pathlib
folder, database = pathlib.Path(sys.argv[1]), duckdb.connect(sys.argv[2])
for table in {path.stem.split("-")[0] for path in folder.glob("*.parquet")}:
    database.execute(f'CREATE TABLE "{table}" AS FROM read_parquet(?)', [f"{folder}/{table}*.parquet"])
database.close()
"""


class Run(NamedTuple):
    seconds: float
    cpu_s: float
    gigabytes: float
    output: bytes


def measure(*arguments, **environment):
    """One Python process."""
    start = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | environment)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    seconds = time.perf_counter() - start
    return Run(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9, output)


def emulate(folder, steps, telemetry, job=WIDE_JOB):
    scenario = {"steps": steps, "cluster": {"nodes": NODES}, "jobs": [job], "faults": [FAULT]}
    measure("-c", EMULATE, json.dumps(scenario | {"telemetry": telemetry}), folder)


def replay(folder, *options):
    run = measure("-m", "laggard", "replay", folder, "--json", *options)
    blamed = {rank for finding in json.loads(run.output)["findings"] for rank in finding["ranks"]}
    assert blamed == {FAULT["node"] * 8 + FAULT["gpu"]}, blamed
    return run


def rows_of(run):
    return json.loads(run.output)["input"]["rows"]


def compare(name, scratch, store=False):
    loads, replays, database = [], [], scratch / "scratch.duckdb"
    for _ in range(ROUNDS):
        loads.append(measure("-c", LOAD, scratch / "job", database))
        database.unlink()
        replays.append(replay(scratch / "job", *(["--db", database] if store else [])))
        database.unlink(missing_ok=True)
    load, run = min(loads), min(replays)
    print(
        f"{name}: {rows_of(run):,} rows; replay {run.seconds:.1f} s and {run.gigabytes:.2f} GB;"
        f" DuckDB {load.seconds:.1f} s; ratio {run.seconds / load.seconds:.2f},"
        f" and in CPU time {run.cpu_s / load.cpu_s:.2f}",
        flush=True,
    )


def wide(scratch):
    for name, (steps, telemetry) in RECORDINGS.items():
        emulate(scratch / "job", steps, telemetry)
        compare(name, scratch)


def narrow(scratch):
    emulate(scratch / "job", 100, {"tables": [*TIMINGS, "transfers"]}, NARROW_JOB)
    compare("narrow, with --db", scratch, store=True)
    for table, columns in FEW_COLUMNS.items():
        for path in (scratch / "job").glob(f"{table}-*"):
            pl.read_parquet(path.read_bytes(), columns=columns.split()).write_parquet(path, compression="lz4")
    compare("the same, with few columns", scratch, store=True)


def jobs(scratch):
    small = [{"name": f"job{number}", "nodes": 4} for number in range(SMALL_JOBS)]
    scenario = {"steps": SMALL_STEPS, "cluster": {"nodes": 4 * SMALL_JOBS}, "jobs": small}
    measure("-c", EMULATE, json.dumps(scenario), scratch / "jobs")
    command = ["-m", "laggard", "replay", scratch / "jobs", "--json"]
    one, every = measure(*command, LOKY_MAX_CPU_COUNT="1"), measure(*command)
    assert one.output == every.output
    print(
        f"{SMALL_JOBS} jobs of 32 ranks and {SMALL_STEPS} steps: {one.seconds:.1f} s in one process, and"
        f" {every.seconds:.1f} s on {os.cpu_count()} cores; {one.seconds / every.seconds:.2f}x as fast"
    )


def growth(scratch):
    steps, telemetry = RECORDINGS["steps and collectives"]
    runs = []
    for length in (steps, 10 * steps):
        emulate(scratch / "job", length, telemetry)
        runs.append(replay(scratch / "job"))
    short, long = runs
    print(
        f"ten times the steps, {rows_of(long):,} rows: {long.seconds:.1f} s,"
        f" {long.seconds / short.seconds:.1f}x the time;"
        f" {long.gigabytes:.2f} GB, {long.gigabytes / short.gigabytes:.2f}x the memory"
    )


if __name__ == "__main__":
    for part in (wide, narrow, jobs, growth):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as scratch:
                part(Path(scratch))
