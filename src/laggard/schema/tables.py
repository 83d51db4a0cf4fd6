"""The telemetry tables, format 1."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import polars as pl

FORMAT = 1
MAX_RANKS = 1 << 20

GROUP_KINDS = ("tp", "cp", "ep", "dp", "pp")
EVENTS = ("started", "finished", "crashed", "waiting")
PHASES = ("train", "warmup", "checkpoint", "eval")

_TEXT, _INT, _REAL, _FLAG = pl.String(), pl.Int64(), pl.Float64(), pl.Boolean()


@dataclass(frozen=True)
class Table:
    name: str
    columns: Mapping[str, pl.DataType]
    key: tuple[str, ...]
    """The columns by which a repeated row is known."""
    required: tuple[str, ...]

    def frame(self, data: pl.DataFrame | Mapping[str, Any] | None = None) -> pl.DataFrame:
        """Trusted data with every column of this table, in order and in its type. Scalars are repeated."""
        if data is None:
            return pl.DataFrame(schema=dict(self.columns))
        given = data if isinstance(data, pl.DataFrame) else pl.DataFrame(dict(data))
        absent = (
            pl.lit(DEFAULTS.get(name), dtype).alias(name)
            for name, dtype in self.columns.items()
            if name not in given.columns
        )
        return given.with_columns(absent).select(pl.col(n).cast(t) for n, t in self.columns.items())


DEFAULTS = {"attempt": 0, "count": 1, "samples": 1}


def job_table(name: str, key: str, required: str, /, **columns: pl.DataType) -> Table:
    """A table whose rows belong to one attempt of one job. `key` and `required` list names by spaces."""
    return Table(
        name,
        {"job": _TEXT, "attempt": _INT, **columns},
        ("job", "attempt", *key.split()),
        tuple(required.split()),
    )


# fmt: off
TABLES = {table.name: table for table in (
    job_table("ranks", "rank", "job rank node",
              rank=_INT, node=_TEXT, gpu=_INT, gpu_uuid=_TEXT, nic=_TEXT, role=_TEXT),
    job_table("groups", "group rank", "job group rank",
              group=_TEXT, rank=_INT, kind=_TEXT, group_rank=_INT),
    job_table("events", "time_ns event rank", "job time_ns event",
              time_ns=_INT, event=_TEXT, rank=_INT, world_size=_INT, message=_TEXT, reason=_TEXT,
              node=_TEXT, peer=_INT),
    job_table("steps", "rank step", "job step",
              rank=_INT, step=_INT, start_ns=_INT, end_ns=_INT, duration_ns=_INT, compute_ns=_INT,
              input_ns=_INT, gc_ns=_INT, tokens=_INT, phase=_TEXT),
    job_table("collectives", "group seq rank peer", "job group seq rank op start_ns end_ns",
              group=_TEXT, seq=_INT, rank=_INT, op=_TEXT, start_ns=_INT, end_ns=_INT, count=_INT,
              duration_ns=_INT, blocked_ns=_INT, bytes=_INT, step=_INT, peer=_INT),
    job_table("progress", "group rank time_ns p2p", "job group rank time_ns entered_seq finished_seq",
              group=_TEXT, rank=_INT, time_ns=_INT, entered_seq=_INT, finished_seq=_INT, p2p=_FLAG,
              op=_TEXT, step=_INT, phase=_TEXT, timed_out=_FLAG),
    job_table("transfers", "src_rank dst_rank connection time_ns",
              "job src_rank dst_rank time_ns bytes duration_ns",
              src_rank=_INT, dst_rank=_INT, connection=_TEXT, time_ns=_INT, bytes=_INT, duration_ns=_INT,
              step=_INT, path=_TEXT, group=_TEXT),
    job_table("gpus", "node gpu time_ns", "node gpu time_ns",
              node=_TEXT, gpu=_INT, time_ns=_INT, temperature_c=_REAL, sm_clock_mhz=_REAL, power_w=_REAL,
              utilization=_REAL, throttle_reasons=_INT, ecc_errors=_INT, xid=_INT),
    job_table("nics", "node nic time_ns", "node nic time_ns",
              node=_TEXT, nic=_TEXT, time_ns=_INT, tx_bytes=_INT, errors=_INT, link_up=_FLAG),
    job_table("stacks", "rank time_ns stack", "job rank time_ns stack",
              rank=_INT, time_ns=_INT, stack=_TEXT, samples=_INT, step=_INT),
    job_table("settings", "name rank", "job name value",
              name=_TEXT, value=_TEXT, rank=_INT),
)}
# fmt: on


@dataclass(frozen=True)
class Batch:
    """Valid rows of one table, with all its columns as `Table.frame` gives them."""

    table: str
    rows: pl.DataFrame

    @classmethod
    def of(cls, table: str, data: pl.DataFrame | Mapping[str, Any]) -> "Batch":
        return cls(table, TABLES[table].frame(data))


def is_constant(column: pl.Series) -> bool:
    """Whether a column that is not empty holds one value. Far cheaper to ask than for its distinct values."""
    first = column[0]
    return bool(first == column[-1] and column.eq_missing(first).all())


def split_by_attempt(rows: pl.DataFrame) -> dict[tuple[Any, ...], pl.DataFrame]:
    if rows.is_empty():
        return {}
    job, attempt = rows["job"], rows["attempt"]
    if is_constant(job) and is_constant(attempt):
        return {(job[0], attempt[0]): rows}
    # `as_dict` runs a query for each part's key.
    return {(part["job"][0], part["attempt"][0]): part for part in rows.partition_by("job", "attempt")}
