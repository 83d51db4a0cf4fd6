"""Rows of the result table `exchanges`: the connections that a job's groups and sends use."""

from collections.abc import Mapping

import polars as pl

from laggard.detectors.context import Context
from laggard.detectors.signals.layout import Layout
from laggard.schema.results import RESULT_TABLES

SLOW, NORMAL = 12.0, -6.0
"""The weights of an exchange that was found slow, and of one that plainly is not."""


def ring_connections(layout: Layout, weights: Mapping[str, float]) -> pl.DataFrame:
    """For these groups, as NCCL's channels run: the nth member on a node sends to the nth on the next."""
    groups = pl.DataFrame(
        {"group": list(weights), "weight": list(weights.values())}, {"group": pl.String, "weight": pl.Float64}
    )
    members = layout.groups.join(groups, on="group").sort("group", "rank")
    rank = pl.col("rank")
    return (
        members.with_columns(host=layout.host[members["rank"].to_numpy()])
        .with_columns(nth=pl.int_range(pl.len()).over("group", "host"))
        .select(
            exchange="group",
            src_rank=rank,
            dst_rank=rank.shift(-1).fill_null(rank.first()).over("group", "nth"),
            weight="weight",
        )
    )


def exchange_rows(context: Context, connections: pl.DataFrame, finding: str = "") -> pl.DataFrame:
    """`connections` have `exchange`, `src_rank`, `dst_rank` and `weight`."""
    ranks = context.layout.ranks
    places = ranks.select(pl.coalesce("node", pl.format("rank {}", "rank"))).to_series()
    rows = connections.with_columns(
        job=pl.lit(context.findings.job),
        attempt=context.findings.attempt,
        finding=pl.lit(finding),
        time_ns=pl.lit(context.now_ns, pl.Int64),
    )
    for end in ("src", "dst"):
        at = connections[f"{end}_rank"]
        rows = rows.with_columns(places.gather(at).alias(end), ranks["nic"].gather(at).alias(f"{end}_nic"))
    return RESULT_TABLES["exchanges"].frame(rows)
