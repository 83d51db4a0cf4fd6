"""Gives a step to rows that have only a time, by the clock of the host that wrote them."""

import polars as pl

from laggard.detectors.signals.layout import Layout

_OWNER = {
    "collectives": ("rank", "start_ns"),
    "transfers": ("src_rank", "time_ns"),
    "stacks": ("rank", "time_ns"),
}


def place_in_steps(
    table: str, rows: pl.DataFrame, steps: pl.DataFrame, layout: Layout
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The rows that fall in `steps`, with their step, and the rows that come after them."""
    ends = steps.drop_nulls(["rank", "end_ns"])
    if table in _OWNER:
        owner, time = _OWNER[table]
        bounds = ends.select(pl.col("rank").alias(owner), "step", _end="end_ns", _start="start_ns")
    else:
        owner, time = "node", "time_ns"
        bounds = (
            ends.with_columns(node=layout.ranks["node"].gather(ends["rank"]))
            .group_by("node", "step")
            .agg(_end=pl.col("end_ns").max())
        )
    # A clock that is set back repeats times. They go to the first step that has them.
    bounds = (
        bounds.sort("step")
        .with_columns(pl.col("_end").cum_max().over(owner))
        .unique([owner, "_end"], keep="first")
    )
    placed = (
        rows.drop("step")
        .sort(time)
        .join_asof(
            bounds.sort("_end"),
            left_on=time,
            right_on="_end",
            by=owner,
            strategy="forward",
            check_sortedness=False,
        )
    )
    later = pl.col("step").is_null()
    inside = ~later
    if table in _OWNER:
        # Where steps are sampled, what happened between them belongs to none.
        inside &= (pl.col(time) >= pl.col("_start")).fill_null(True)
    return placed.filter(inside).select(rows.columns), placed.filter(later).select(rows.columns)
