"""The emulator as a live source."""

import time
from collections.abc import Iterator

import polars as pl

from laggard.schema.tables import Batch
from laggard.sim import Emulation, Scenario

# As an agent does. At speeds that the emulator cannot reach, the batches grow no further than a minute.
_SHIP_EVERY_S = 1.0
_LONGEST_BATCH_S = 60.0


def batch_seconds(speed: float) -> float:
    return min(speed * _SHIP_EVERY_S, _LONGEST_BATCH_S)


def unique_suffix() -> str:
    return time.strftime("-%m%d-%H%M%S")


def emulated_batches(scenario: Scenario, speed: float | None, unique_jobs: bool) -> Iterator[Batch]:
    """With a speed, the data's clock starts now. Without, the rows are those that `--out` would write."""
    suffix = unique_suffix() if unique_jobs else ""
    emulation = Emulation(scenario) if speed is None else Emulation(scenario, time.time_ns())
    started = time.monotonic()
    for batch in emulation.batches(speed and batch_seconds(speed)):
        if speed:
            time.sleep(max(0.0, started + emulation.now_s / speed - time.monotonic()))
        yield Batch(batch.table, batch.rows.with_columns(pl.col("job") + suffix))
