"""2,048 ranks in the 12,288 files that their recorders write, against the same rows in six files.

python -m benchmarks.recorder_files [replay] [poll]

`replay` compares the CPU time of whole processes, in turn, and the best of three counts. `poll` follows the
folder as `serve --follow` does, once it has been read.
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import polars as pl

from benchmarks.replay import measure
from laggard.ingest.live.recordings import FollowedFolder
from laggard.recorder.files import Files
from laggard.sim import Emulation, load_scenario

NODES, STEPS, ROUNDS, POLLS = 256, 40, 3, 40
TABLES = ["ranks", "groups", "events", "steps", "collectives", "progress"]
SCENARIO = {
    "steps": STEPS,
    "cluster": {"nodes": NODES},
    "jobs": [{"tp": 8, "parameters_b": 25}],
    "faults": [{"kind": "gpu", "node": 70, "gpu": 3, "factor": 1.3, "start": 0.3}],
    "telemetry": {"tables": TABLES},
}


def record(apart, merged):
    batches = list(Emulation(load_scenario(SCENARIO)).batches())
    ranks = pl.DataFrame({"rank": range(NODES * 8)})
    writers = [Files(apart, f"{rank}-{4000 + rank % 8}", {}, 1 << 30) for rank in ranks["rank"]]
    merged.mkdir()
    for table in TABLES:
        rows = pl.concat(batch.rows for batch in batches if batch.table == table)
        if table == "events":  # The emulator speaks for the job, and a recorder for its rank.
            rows = rows.select("job", "attempt", pl.exclude("job", "attempt", "rank")).join(
                ranks, how="cross"
            )
        for (rank,), own in rows.partition_by("rank", as_dict=True).items():
            writers[rank].append(table, own.to_dicts())
        text = b"".join(path.read_bytes() for path in sorted(apart.glob(f"{table}-*")))
        (merged / f"{table}.jsonl").write_bytes(text)


def replay(apart, merged):
    runs = [
        [measure("-m", "laggard", "replay", one, "--json") for one in (apart, merged)] for _ in range(ROUNDS)
    ]
    assert len({run.output for pair in runs for run in pair}) == 1
    apart_s, merged_s = (min(run.cpu_s for run in column) for column in zip(*runs, strict=True))
    print(
        f"{json.loads(runs[0][0].output)['input']['rows']:,} rows: {apart_s:.1f} CPU s in"
        f" {len(list(apart.iterdir())):,} files, {merged_s:.1f} merged; ratio {apart_s / merged_s:.2f}"
    )


def poll(apart, merged):
    folder, files = FollowedFolder(apart, {}), sorted(apart.glob("steps-*"))
    while folder.read().batches():
        pass

    def timed():
        start = time.perf_counter()
        found = folder.read().batches()
        return (time.perf_counter() - start) * 1000, found

    def repeat_a_row(path):
        with path.open("ab") as file:
            file.write(path.read_bytes().splitlines(keepends=True)[-1])

    idle_ms, waits = [timed()[0] for _ in range(POLLS)], []
    for path in files[:: len(files) // 16]:
        repeat_a_row(path)
        waits.append(next(polls for polls in range(1, POLLS) if timed()[1]))
        timed()
    for path in (*files, *apart.glob("collectives-*"), *apart.glob("progress-*")):
        repeat_a_row(path)
    print(
        f"An idle poll: median {statistics.median(idle_ms):.1f} ms, worst {max(idle_ms):.1f} ms."
        f" A lone new row is read within {max(waits)} polls."
        f" With a new row in {3 * len(files):,} files: {timed()[0]:.0f} ms"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folders = Path(scratch, "apart"), Path(scratch, "merged")
        record(*folders)
        for part in (replay, poll):
            if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
                part(*folders)
