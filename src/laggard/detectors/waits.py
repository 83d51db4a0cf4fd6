"""Reduces `collectives` to what each rank waited in each group and step."""

import polars as pl

from laggard.detectors.layout import Layout

_CELL = ("step", "gid", "rank")
_GROUP = ("step", "gid")
# Gradient buckets start once the forward pass is done, which takes about a third of the work.
_BACKWARD_STARTS_AT = 0.25


def group_cells(collectives: pl.DataFrame, layout: Layout, untangle: bool) -> pl.DataFrame:
    """One row per step, group and rank, with `wire_ns`: the group's shortest time, which holds no waiting.

    With `untangle`, time in which a rank's operations overlap each other counts once.
    """
    names = collectives["group"].unique().sort()
    facts = names.to_frame().join(layout.group_facts, on="group", how="left", maintain_order="left")
    rows = collectives.lazy().select(
        "step",
        "rank",
        "start_ns",
        "end_ns",
        "count",
        "blocked_ns",
        "bytes",
        "duration_ns",
        gid=pl.col("group").cast(pl.Enum(names)).to_physical().cast(pl.UInt32),
        sends=(pl.col("op") == "send").fill_null(False),
        p2p=pl.col("peer").is_not_null() | pl.col("op").is_in(["send", "recv"]).fill_null(False),
    )
    rows = rows.filter(pl.col("duration_ns") >= 0).with_columns(busy_ns=pl.col("duration_ns"))
    cells = (
        (_untangled(rows) if untangle else rows)
        .group_by(_CELL)
        .agg(
            pl.col("duration_ns", "busy_ns", "count", "bytes", "blocked_ns").sum(),
            pl.col("start_ns").min(),
            pl.col("end_ns").max(),
            pl.col("p2p").max(),
            has_blocked=pl.col("blocked_ns").count() > 0,
            sending_ns=(pl.col("busy_ns") * pl.col("sends")).sum(),
        )
        .collect()
    )
    gid = cells["gid"]
    cells = cells.with_columns(facts.select(pl.all().gather(gid)))
    p2p = pl.col("p2p") | (pl.col("kind") == "pp").fill_null(False)
    # Members of a collective all make the same calls, so a shortfall is lost rows.
    scale = pl.when(p2p).then(1.0).otherwise(pl.col("count").max().over(_GROUP) / pl.col("count"))
    return (
        cells.lazy()
        .with_columns(pl.col("duration_ns", "busy_ns", "blocked_ns", "bytes") * scale, p2p=p2p)
        .with_columns(wire_ns=pl.col("duration_ns").min().over(_GROUP), reporting=pl.len().over(_GROUP))
        .collect()
    )


def _untangled(rows: pl.LazyFrame) -> pl.LazyFrame:
    # A summed row does not say when within its span the waits were.
    solid = pl.col("count") == 1
    covered = pl.when(solid).then("end_ns").cum_max().forward_fill().shift().over("step", "rank")
    exposed = (pl.col("end_ns") - pl.max_horizontal("start_ns", covered)).clip(0, pl.col("duration_ns"))
    return rows.sort("start_ns", "end_ns", "gid").with_columns(
        busy_ns=pl.when(solid).then(exposed).otherwise("duration_ns")
    )


def with_overlap_removed(cells: pl.DataFrame) -> pl.DataFrame:
    """Sets `busy_ns` where gradient traffic may run beside compute. Needs `step_start_ns` and `step_ns`.

    Such operations' durations say little about waiting. Their whole span is set aside instead, with the share
    of other groups' waits that falls inside it, and what is left of the step is a fair sample of own time.
    """
    late = (pl.col("start_ns") - pl.col("step_start_ns")) / pl.col("step_ns")
    buckets = (
        (pl.col("kind").fill_null("dp") == "dp")
        & ~pl.col("p2p")
        & (pl.col("count") > 1)
        & (late.max().over(_GROUP) >= _BACKWARD_STARTS_AT)
    ).fill_null(False)
    cells = cells.with_columns(buckets=buckets)
    if not cells["buckets"].any():
        return cells
    rank = ("step", "rank")
    begin = pl.col("start_ns").filter("buckets").min().over(rank)
    end = pl.col("end_ns").filter("buckets").max().over(rank)
    inside = (pl.min_horizontal("end_ns", end) - pl.max_horizontal("start_ns", begin)).clip(0)
    outside = 1 - inside / (pl.col("end_ns") - pl.col("start_ns")).clip(1)
    return cells.with_columns(
        busy_ns=pl.when("buckets")
        .then((end - begin) / pl.col("buckets").sum().over(rank))
        .when(begin.is_not_null())
        .then(pl.col("busy_ns") * outside)
        .otherwise("busy_ns")
    )
