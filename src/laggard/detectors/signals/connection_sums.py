"""Reduces `transfers` to what each connection moved in each step."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from laggard.detectors.stats.arrays import Floats, Ints
from laggard.detectors.stats.grouping import (
    coded,
    factorize,
    ints,
    largest_by,
    least_by,
    rows_by_step,
    sums_by,
)
from laggard.schema.tables import MAX_RANKS


@dataclass
class TransferSample:
    """One step's transfers, summed by connection."""

    unit: Ints
    bytes: Floats
    duration_ns: Floats
    path: Ints


@dataclass
class ConnectionSums:
    connections: pl.DataFrame
    """`src_rank`, `dst_rank`, `connection`, and the first `step` of each in this window."""
    paths: list[str]
    """In order."""
    samples: list[TransferSample]
    """By step. `unit` and `path` are places in the two lists above."""


def connection_sums(transfers: pl.DataFrame, steps: Ints) -> ConnectionSums:
    rows = transfers
    if min(ints(rows["bytes"]).min(), ints(rows["duration_ns"]).min()) <= 0:
        rows = rows.filter(pl.col("bytes") > 0, pl.col("duration_ns") > 0)
    (name, names), (path, paths) = (coded(rows[column].fill_null("")) for column in ("connection", "path"))
    src, dst, step = ints(rows["src_rank"]), ints(rows["dst_rank"]), ints(rows["step"])
    unit, one = factorize((name * MAX_RANKS + src) * MAX_RANKS + dst)
    connections = {
        "src_rank": src[one],
        "dst_rank": dst[one],
        "connection": names.gather(name[one]),
        "step": least_by(step, unit, one.size),
    }
    moved, duration_ns, samples = ints(rows["bytes"]), ints(rows["duration_ns"]), []
    for part in rows_by_step(np.searchsorted(steps, step), steps.size):
        units = unit[part]
        taken = largest_by(path[part], units, one.size)
        active = np.flatnonzero(taken >= 0)
        total_bytes, total_ns = (
            sums_by(values[part], units, one.size)[active].astype(np.float64)
            for values in (moved, duration_ns)
        )
        samples.append(TransferSample(active, total_bytes, total_ns, taken[active]))
    return ConnectionSums(pl.DataFrame(connections), paths.to_list(), samples)
