"""Replays one job of 16,384 ranks, and compares it with DuckDB merely loading the same Parquet files.

python -m benchmarks.replay [speed] [growth]

Both run as whole processes, in turn, and the best of three counts. `growth` replays ten times the steps.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

NODES, ROUNDS = 2048, 3
TIMINGS = ["ranks", "groups", "events", "steps", "collectives"]
FAULT = {"kind": "gpu", "node": 700, "gpu": 3, "factor": 1.3, "start": 0.3}
# Steps are chosen to give about ten million rows.
RECORDINGS = {
    "every table": (46, {}),
    "steps and collectives": (87, {"tables": TIMINGS}),
    "the same, no compute_ns": (87, {"tables": TIMINGS, "compute_ns": False, "blocked_ns": False}),
}
EMULATE = "import json, sys, laggard; laggard.simulate(json.loads(sys.argv[1]), sys.argv[2])"
LOAD = """
import sys, duckdb, pathlib
folder, database = pathlib.Path(sys.argv[1]), duckdb.connect(sys.argv[2])
for table in {path.stem.split("-")[0] for path in folder.glob("*.parquet")}:
    database.execute(f'CREATE TABLE "{table}" AS FROM read_parquet(?)', [f"{folder}/{table}*.parquet"])
database.close()
"""


def measure(*arguments):
    """Seconds, peak gigabytes and output of one Python process."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9, output


def emulate(folder, steps, telemetry):
    job = {"tp": 8, "pp": 4, "parameters_b": 100}
    scenario = {"steps": steps, "cluster": {"nodes": NODES}, "jobs": [job], "faults": [FAULT]}
    measure("-c", EMULATE, json.dumps(scenario | {"telemetry": telemetry}), folder)


def replay(folder):
    seconds, gigabytes, output = measure("-m", "laggard", "replay", folder, "--json")
    said = json.loads(output)
    blamed = {rank for finding in said["findings"] for rank in finding["ranks"]}
    assert blamed == {FAULT["node"] * 8 + FAULT["gpu"]}, blamed
    return seconds, gigabytes, said["input"]["rows"]


def speed(scratch):
    for name, (steps, telemetry) in RECORDINGS.items():
        emulate(scratch / "job", steps, telemetry)
        loads, replays = [], []
        for _ in range(ROUNDS):
            loads.append(measure("-c", LOAD, scratch / "job", scratch / "load.duckdb")[0])
            (scratch / "load.duckdb").unlink()
            replays.append(replay(scratch / "job"))
        seconds, gigabytes, rows = min(replays)
        print(
            f"{name}: {rows:,} rows; replay {seconds:.1f} s and {gigabytes:.2f} GB;"
            f" DuckDB {min(loads):.1f} s; ratio {seconds / min(loads):.2f}",
            flush=True,
        )


def growth(scratch):
    steps, telemetry = RECORDINGS["steps and collectives"]
    runs = []
    for length in (steps, 10 * steps):
        emulate(scratch / "job", length, telemetry)
        runs.append(replay(scratch / "job"))
    (short_s, short_gb, _), (long_s, long_gb, rows) = runs
    print(
        f"ten times the steps, {rows:,} rows: {long_s:.1f} s, {long_s / short_s:.1f}x the time;"
        f" {long_gb:.2f} GB, {long_gb / short_gb:.2f}x the memory"
    )


if __name__ == "__main__":
    for part in (speed, growth):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as scratch:
                part(Path(scratch))
