"""Whether `railx allocate`, `plan` and the emulator agree on a step's traffic, with a failed node bypassed.

Each reads only the files that `allocate --out` writes. The emulator's time is read from its telemetry.

    python -m benchmarks.railx_agreement
"""

import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import polars as pl

import laggard
from laggard.schema.settings import read_toml
from laggard.sim import Emulation, Scenario

SPLITS = [
    "--tp 16 --cp 2 --ep 3 --dp 4 --pp 2",
    "--tp 16 --cp 2 --ep 3 --dp 4 --pp 2 --split reconfigured",
    "--tp 16 --cp 1 --ep 1 --dp 24 --pp 1",
    "--tp 16 --cp 4 --ep 8 --dp 1 --pp 1 --experts 32",
    "--tp 16 --cp 8 --ep 1 --dp 2 --pp 4 --sequence-length 131072",
    "--tp 8 --cp 4 --ep 4 --dp 3 --pp 2",
    "--tp 4 --cp 1 --ep 8 --dp 5 --pp 4 --sequence-length 4096",
    "--tp 32 --cp 1 --ep 1 --dp 4 --pp 4",
    "--tp 4 --cp 3 --ep 5 --dp 2 --pp 2 --mesh 2 --ports 4 --split reconfigured --reconfigure-ms 4",
    "--tp 9 --cp 2 --ep 6 --dp 3 --pp 1 --mesh 3 --ports 5",
    "--tp 2 --cp 2 --ep 1 --dp 16 --pp 5 --mesh-speedup 4",
    "--tp 1 --cp 2 --ep 7 --dp 2 --pp 2 --mesh 1 --ports 12 --sequence-length 8192",
]


def planned(folder: Path) -> dict[str, float]:
    seconds: dict[str, float] = defaultdict(float)
    for phase, its_s in laggard.plan(folder / "fabric.toml", jobs=folder / "jobs.toml").phases.items():
        seconds[phase.partition(".")[0]] += its_s
    return seconds


def emulated(folder: Path) -> tuple[dict[str, float], float]:
    """Seconds by kind, switching included, and of a step. With no noise, no rank waits for a late one."""
    quiet = dict.fromkeys(("gpu_spread", "jitter", "host", "job", "spike_rate", "wire"), 0)
    keys = {"steps": 1, "noise": quiet, "telemetry": {"tables": ["groups", "steps", "collectives"]}}
    emulation = Emulation(Scenario.of(read_toml(folder / "scenario.toml") | keys))
    # A send's duration is mostly the pipeline's waiting, so its time is that of the slowest connection.
    seconds = {"pp": _sends_s(emulation)}
    tables = defaultdict(list)
    for batch in emulation.batches():
        tables[batch.table].append(batch.rows)
    collectives = pl.concat(tables["collectives"], how="diagonal")
    wire = collectives.group_by("group").agg(pl.col("duration_ns").min() / 1e9)
    by_kind = wire.group_by(pl.col("group").str.extract("^(tp|cp|ep|dp)")).agg(pl.col("duration_ns").max())
    seconds |= dict(by_kind.drop_nulls().rows())
    return seconds, pl.concat(tables["steps"])["duration_ns"].to_numpy().mean() / 1e9


def _sends_s(emulation: Emulation) -> float:
    sends = emulation.connections().filter(pl.col("kind").is_in(["forward", "backward"]))
    return float(sends["seconds"].to_numpy().max(initial=0))


def compare(printed: dict, folder: Path, options: str) -> dict[str, tuple[float, float, float]]:
    """By kind, in all, and for the step: the seconds of `allocate`, `plan` and the emulator."""
    split = printed["reconfigured" if "reconfigured" in options else printed["best"]]
    predicted = {row["name"]: row["seconds"] for row in split["dimensions"]}
    plan, (emulator, step_s), seconds = planned(folder), emulated(folder), split["seconds"]
    # Only the emulator has the wait for the switches inside CP's and EP's times.
    waiting = {"cp": seconds["reconfiguring"] / 2, "ep": seconds["reconfiguring"] / 2}
    rows = {
        kind: (own_s + waiting.get(kind, 0), plan[kind] + waiting.get(kind, 0), emulator[kind])
        for kind, own_s in predicted.items()
    }
    total = tuple(sum(column) for column in zip(*rows.values(), strict=True))
    whole_s = seconds["step"] + seconds["bubbles"]
    return rows | {"traffic": total, "step": (whole_s, whole_s, step_s)}


def spread(times: tuple[float, ...]) -> float:
    return max(times) / min(times) - 1


def main() -> None:
    print("allocate   plan  emulator  apart  worst kind  step apart  options")
    for options in sys.argv[1:] or SPLITS:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "laggard", "railx", "allocate", *options.split()]
            done = subprocess.run(
                [*command, "--failed", "0,1", "--out", folder, "--json"], stdout=subprocess.PIPE, check=True
            )
            rows = compare(json.loads(done.stdout), Path(folder), options)
        total, step = rows.pop("traffic"), rows.pop("step")
        worst = max(rows, key=lambda kind: spread(rows[kind]))
        print(
            f"{total[0]:8.3f} {total[1]:6.3f} {total[2]:9.3f} {spread(total):6.1%} {worst:>4} "
            f"{spread(rows[worst]):6.1%} {spread(step):11.1%}  {options}"
        )


if __name__ == "__main__":
    main()
