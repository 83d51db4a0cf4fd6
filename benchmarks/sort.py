"""Compares the external sort in `laggard.ingest.merge` with the same work done by DuckDB and by polars.

python -m benchmarks.sort [STEPS]

Each takes the `collectives` rows of a 16,384-rank job in runs, as readers deliver them, and gives them back
in step order, in batches. Each is a process of its own, whose time and memory include reading the input.
"""

import json
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import polars as pl

from benchmarks.replay import emulate, measure
from laggard.ingest.merge.order import RANGE_ROWS, AttemptRows
from laggard.ingest.merge.sink import RUN_ROWS
from laggard.ingest.merge.spool import Spool
from laggard.schema.tables import TABLES

STEPS = 87
DUCKDB_MEMORY = "400MB"


def ours(runs, scratch):
    with closing(Spool()) as spool:
        attempt = AttemptRows(spool, "train", 0)
        for rows in runs:
            attempt.add("collectives", rows)
        yield from (batch.rows for batch in attempt.batches())


def duckdb_order_by(runs, scratch):
    import duckdb

    database = duckdb.connect(config={"memory_limit": DUCKDB_MEMORY, "temp_directory": str(scratch)})
    database.from_arrow(TABLES["collectives"].frame().to_arrow()).create("rows")
    for rows in runs:
        database.from_arrow(rows.to_arrow()).insert_into("rows")
    yield from map(pl.from_arrow, database.sql("FROM rows ORDER BY step").to_arrow_reader(RANGE_ROWS))


def polars_sort(runs, scratch):
    for index, rows in enumerate(runs):
        rows.write_ipc(scratch / f"{index:06}.arrow", compression="lz4")
    ordered = pl.scan_ipc(scratch / "*.arrow").sort("step", maintain_order=True)
    yield from ordered.collect_batches(chunk_size=RANGE_ROWS, engine="streaming")


def polars_ranges(runs, scratch):
    """Our method on library parts: sorted runs in Parquet, read back by ranges of steps."""
    counts = []
    for index, rows in enumerate(runs):
        path = scratch / f"{index:06}.parquet"
        rows.sort("step", maintain_order=True).write_parquet(path, compression="lz4", row_group_size=16_384)
        counts.append(rows["step"].value_counts())
    steps = pl.concat(counts).group_by("step").sum().sort("step")
    for part in steps.with_columns(range=pl.col("count").cum_sum() // RANGE_ROWS).partition_by("range"):
        wanted = pl.col("step").is_between(part["step"].min(), part["step"].max())
        yield pl.scan_parquet(scratch / "*.parquet").filter(wanted).collect()


SORTS = {sort.__name__: sort for sort in (ours, duckdb_order_by, polars_sort, polars_ranges)}


def run_one(name, folder):
    """Prints the CPU time, and a digest of the rows that came back."""
    runs = map(pl.read_parquet, sorted(Path(folder).glob("*.parquet")))
    start, last_step, count, checksum = time.process_time(), -1, 0, 0
    with tempfile.TemporaryDirectory() as scratch:
        for rows in SORTS[name](runs, Path(scratch)):
            assert rows["step"].min() >= last_step
            last_step, count = rows["step"].max(), count + rows.height
            checksum += (rows["start_ns"] % 1_000_003).sum()
    print(json.dumps({"cpu_s": time.process_time() - start, "rows": [count, checksum]}))


def write_runs(recording, order, folder):
    rows = pl.read_parquet(f"{recording}/collectives*.parquet").drop_nulls("step")
    for index, run in enumerate(rows.sort(order, maintain_order=True).iter_slices(RUN_ROWS)):
        TABLES["collectives"].frame(run).write_parquet(f"{folder}/{index:06}.parquet")


def compare(scratch, steps):
    emulate(scratch / "job", steps, {"tables": ["ranks", "groups", "steps", "collectives"]})
    # A file for each rank, as the recorder writes them, is the hard case.
    for order in ("rank", "step"):
        (folder := scratch / order).mkdir()
        measure("-m", __spec__.name, "write_runs", scratch / "job", order, folder)
        first = None
        for name in SORTS:
            seconds, _, gigabytes, output = measure("-m", __spec__.name, "run_one", name, folder)
            said = json.loads(output) | {"gigabytes": gigabytes}
            first = first or said
            assert said["rows"] == first["rows"], name
            print(
                f"{said['rows'][0]:,} rows in {order} order, {name}: {seconds:.1f} s;"
                f" CPU {said['cpu_s']:.1f} s ({said['cpu_s'] / first['cpu_s']:.1f}x);"
                f" {gigabytes:.2f} GB ({gigabytes / first['gigabytes']:.1f}x)",
                flush=True,
            )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["run_one", *arguments]:
            run_one(*arguments)
        case ["write_runs", *arguments]:
            write_runs(*arguments)
        case steps:
            with tempfile.TemporaryDirectory() as scratch:
                compare(Path(scratch), int(steps[0]) if steps else STEPS)
