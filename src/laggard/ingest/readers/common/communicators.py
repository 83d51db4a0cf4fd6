"""What NCCL's profiler plugins have in common: they know a process only by its ranks in communicators."""

from collections.abc import Iterable

import polars as pl

from laggard.ingest.readers.common.op_names import OPERATIONS

PROCESS = "node", "pid"
_SEQ_STRIDE = 16


def numbered_by_kind(seq: pl.Expr, op: pl.Expr) -> pl.Expr:
    """NCCL counts each kind of operation apart, so the kind goes into the number."""
    kinds = {name: number for number, name in enumerate(OPERATIONS)}
    return seq * _SEQ_STRIDE + op.replace_strict(kinds, default=len(kinds), return_dtype=pl.Int64)


def ranks_in_whole_job(members: pl.DataFrame, process: Iterable[str] = PROCESS) -> pl.DataFrame | None:
    """Each process's rank in a communicator that holds them all, if there is one.

    `members` has a row for each process and communicator, with `group` and `group_rank`.
    """
    count = members.select(process).n_unique()
    whole = members.filter(
        pl.len().over("group") == count, pl.col("group_rank").n_unique().over("group") == count
    )
    if whole.is_empty():
        return None
    return whole.filter(pl.col("group") == pl.col("group").min()).select(*process, rank="group_rank")


def union_length(spans: Iterable[tuple[float, float]]) -> float:
    """Several steps of a connection are on the wire at once, so their spans overlap."""
    total, covered_to = 0.0, -float("inf")
    for start, end in sorted(spans):
        total += max(end - max(start, covered_to), 0)
        covered_to = max(covered_to, end)
    return total
