import json

import numpy as np
import polars as pl

from laggard.ingest import read_logs
from laggard.schema.tables import TABLES

EPOCH_NS = 1_758_610_505_885_199_777
"""Odd, so that a trip through a float would change it."""
STEP_NS = 1_000_000_007


def read(*paths, **options):
    """Each table's rows, sorted by its key, and the report."""
    with read_logs(paths, **options) as logs:
        batches = list(logs.batches())
    tables = {
        name: pl.concat([table.frame(), *(b.rows for b in batches if b.table == name)]).sort(table.key)
        for name, table in TABLES.items()
    }
    return tables, logs.report


def job_tables(ranks=4, steps=6, job="llm", attempt=0):
    step, rank = (grid.ravel() for grid in np.mgrid[:steps, :ranks])
    start = EPOCH_NS + step * STEP_NS + rank
    every = np.arange(ranks)
    at = {"rank": rank, "step": step, "start_ns": start}
    tables = {
        "ranks": {"rank": every, "node": [f"nœud-{r // 2}" for r in every], "gpu": every % 2},
        "groups": {"group": "dp", "rank": every, "kind": "dp"},
        "events": {"time_ns": [EPOCH_NS], "event": "started", "world_size": ranks},
        "steps": {
            **at,
            "end_ns": start + STEP_NS - ranks,
            "compute_ns": 700_000_001 + rank,
            "phase": "train",
        },
        "collectives": {**at, "group": "dp", "seq": step, "op": "all_reduce", "end_ns": start + 999},
        "progress": {
            "group": "dp",
            "rank": rank,
            "time_ns": start + 5,
            "entered_seq": step + 1,
            "finished_seq": step,
            "p2p": rank % 2 == 0,
        },
        "gpus": {
            "node": [f"nœud-{r // 2}" for r in rank],
            "gpu": rank % 2,
            "time_ns": start,
            "temperature_c": 60.5 + step,
        },
    }
    return {n: TABLES[n].frame({**rows, "job": job, "attempt": attempt}) for n, rows in tables.items()}


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    {".parquet": rows.write_parquet, ".csv": rows.write_csv, ".jsonl": rows.write_ndjson}[path.suffix](path)
    return path


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def reasons(report):
    return " | ".join(file.reason for file in report.skipped_files)


def kinds(ran):
    """Each finding of a `replay --json` as its kind and culprit ranks."""
    return sorted((finding["kind"], finding["ranks"]) for finding in ran.json["findings"])


def verdicts(ran):
    return [job["verdict"] for job in ran.json["jobs"]]


def iteration(step, time_ms=1500.5, prefix=""):
    count = f"{prefix} iteration {step:8}/  900"
    return f"{count} | consumed samples: 64 | elapsed time per iteration (ms): {time_ms} |\n"
