"""Reduces `collectives` to what each rank waited in each group and step."""

import numpy as np
import polars as pl

from laggard.detectors.signals.layout import Layout
from laggard.detectors.stats.arrays import Floats, Ints, extremes_by, floats

# Gradient buckets start once the forward pass is done, which takes about a third of the work.
_BACKWARD_STARTS_AT = 0.25


def group_cells(collectives: pl.DataFrame, steps: Ints, layout: Layout, untangle: bool) -> pl.DataFrame:
    """One row per step, group and rank, with `wire_ns`: the group's shortest time, which holds no waiting.

    `index` is the step's place in `steps`, and `meeting` labels a step and group. With `untangle`, time in
    which a rank's operations overlap each other counts once.
    """
    names = collectives["group"].unique().sort()
    facts = names.to_frame().join(layout.group_facts, on="group", how="left", maintain_order="left")
    gid = collectives["group"].cast(pl.Enum(names)).to_physical().to_numpy().astype(np.int64)
    meeting = np.searchsorted(steps, collectives["step"].to_numpy()) * names.len() + gid
    rows = collectives.lazy().select(
        *("step", "rank", "start_ns", "end_ns", "count", "blocked_ns", "bytes", "duration_ns"),
        # One number groups several times as fast as three columns.
        cell=pl.Series(meeting * layout.size + collectives["rank"].to_numpy()),
        busy_ns="duration_ns",
        sends=(pl.col("op") == "send").fill_null(False),
        p2p=pl.col("peer").is_not_null() | pl.col("op").is_in(["send", "recv"]).fill_null(False),
    )
    rows = rows.filter(pl.col("duration_ns") >= 0)
    cells = (
        (_untangled(rows) if untangle else rows)
        .with_columns(
            sending_ns=pl.col("busy_ns") * pl.col("sends"), has_blocked=pl.col("blocked_ns").is_not_null()
        )
        .group_by("cell")
        .agg(
            pl.col("duration_ns", "busy_ns", "sending_ns", "count", "bytes", "blocked_ns").sum(),
            pl.col("start_ns").min(),
            pl.col("end_ns", "p2p", "has_blocked").max(),
        )
        .collect()
    )
    meeting, rank = np.divmod(cells["cell"].to_numpy(), layout.size)
    index, gid = np.divmod(meeting, names.len())
    facts = facts.with_columns(
        pipeline=(pl.col("kind") == "pp").fill_null(False), may_be_dp=pl.col("kind").fill_null("dp") == "dp"
    )
    cells = cells.with_columns(
        facts[gid], step=steps[index], index=index, gid=gid, rank=rank, meeting=meeting
    )
    p2p, count = (cells["p2p"] | cells["pipeline"]).to_numpy(), floats(cells["count"])
    # Members of a collective all make the same calls, so a shortfall is lost rows.
    scale = pl.Series(np.where(p2p, 1.0, extremes_by(np.fmax, count, meeting)[meeting] / count))
    cells = cells.with_columns(pl.col("duration_ns", "busy_ns", "blocked_ns", "bytes") * scale, p2p=p2p)
    return cells.with_columns(
        wire_ns=extremes_by(np.fmin, floats(cells["duration_ns"]), meeting)[meeting],
        reporting=np.bincount(meeting)[meeting],
    )


def _untangled(rows: pl.LazyFrame) -> pl.LazyFrame:
    # A summed row does not say when within its span the waits were.
    solid = pl.col("count") == 1
    covered = pl.col("end_ns").cum_max().shift().over("step", "rank")
    exposed = (pl.col("end_ns") - pl.max_horizontal("start_ns", covered)).clip(0, pl.col("duration_ns"))
    singles = rows.filter(solid).sort("start_ns", "end_ns", "cell").with_columns(busy_ns=exposed)
    return pl.concat([singles, rows.filter(~solid)])


def overlap(
    cells: pl.DataFrame, owner: Ints, step_end_ns: pl.Series, step_ns: Floats
) -> tuple[Floats, Floats]:
    """Where gradient traffic may run beside compute: the share of each cell's time to count, and time to add.

    Such operations' durations say little about waiting. Their whole span is set aside instead, with the share
    of other groups' waits that falls inside it, and what is left of the step is a fair sample of own time.
    `owner` labels each cell's step and rank.
    """
    start, end = (floats(cells[name] - step_end_ns) for name in ("start_ns", "end_ns"))
    meeting = cells["meeting"].to_numpy()
    late = extremes_by(np.fmax, 1 + start / step_ns, meeting)[meeting] >= _BACKWARD_STARTS_AT
    buckets = (
        late & (cells["may_be_dp"] & ~cells["p2p"] & (cells["count"] > 1)).to_numpy() & np.isfinite(start)
    )
    first = extremes_by(np.fmin, np.where(buckets, start, np.nan), owner)[owner]
    last = extremes_by(np.fmax, np.where(buckets, end, np.nan), owner)[owner]
    inside = np.fmax(np.minimum(end, last) - np.maximum(start, first), 0) / np.fmax(end - start, 1)
    span = (last - first) / np.maximum(np.bincount(owner, buckets)[owner], 1)
    return np.where(buckets, 0, 1 - inside), np.where(buckets, span, 0)
