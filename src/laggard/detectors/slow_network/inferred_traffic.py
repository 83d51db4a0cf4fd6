"""The table `traffic` for a job with no `transfers`: its connections, as its collectives imply them."""

from dataclasses import dataclass, field

import polars as pl

from laggard.detectors.context import REFRESH_STEPS, Context
from laggard.detectors.contract import ClosedSteps, JobDetector, Step
from laggard.detectors.signals.layout import Layout
from laggard.detectors.slow_network.exchanges import ring_connections
from laggard.detectors.slow_network.transfers import SlowTransferDetector
from laggard.schema.results import INFERRED

_SMALLEST_SHARE = 1e-4
"""Of the largest connection's bytes. Barriers and norms load no link."""
_LARGEST_ALL_TO_ALL = 16
"""A larger group has so many flows that hashing spreads them well."""


@dataclass
class InferredTraffic(JobDetector):
    """Stores one timed step's connections, once. It posts no finding."""

    done: bool = False
    _collectives: pl.DataFrame | None = field(default=None, init=False)

    def read(self, context: Context, closed: ClosedSteps) -> None:
        self._collectives = None if self.done else closed.window.collectives

    def update(self, context: Context, step: Step) -> None:
        if self.done or self._collectives is None or context.steps_seen < REFRESH_STEPS:
            return
        if context.detector(SlowTransferDetector).tracker.history.length:
            self.done = True
        elif step.sample.training and self._collectives.height:
            rows = self._collectives.filter(pl.col("step") == context.step)
            self.done = not rows.is_empty()
            if (rows := rows.filter(pl.col("bytes") > 0)).height:
                context.store("traffic", _between_nodes(context.layout, _connections(context.layout, rows)))


def _connections(layout: Layout, rows: pl.DataFrame) -> pl.DataFrame:
    op, size, members = pl.col("op"), pl.col("bytes").cast(pl.Float64), pl.col("members")
    sends = rows.filter(op != "recv", pl.col("peer").is_between(0, layout.size - 1))
    # A row of both directions holds twice the bytes of one.
    sends = sends.group_by(src_rank="rank", dst_rank="peer", exchange="group").agg(
        pl.when(op == "send").then(size).otherwise(size / 2).sum()
    )
    spans = layout.groups.with_columns(host=layout.host[layout.groups["rank"].to_numpy()])
    spans = spans.group_by("group").agg(members=pl.len(), hosts=pl.col("host").n_unique())
    passes = pl.when(op == "all_reduce").then(2).otherwise(1)
    groups = (
        rows.filter(pl.col("peer").is_null(), ~op.is_in(["send", "recv"]))
        .group_by("group", "rank")
        .agg((size * passes).sum(), direct=(op == "all_to_all").any())
        .group_by("group")
        .agg(size.max(), pl.col("direct").any())
        .join(spans.filter(pl.col("hosts") > 1), on="group")
    )
    rings = ring_connections(layout, dict.fromkeys(groups.filter(~pl.col("direct"))["group"], 0.0))
    rings = rings.join(groups, left_on="exchange", right_on="group")
    ends = layout.groups.select("group", "rank")
    pairs = groups.filter("direct", members <= _LARGEST_ALL_TO_ALL).rename({"group": "exchange"})
    for end in ("src_rank", "dst_rank"):
        pairs = pairs.join(ends.rename({"rank": end}), left_on="exchange", right_on="group")
    key = "src_rank", "dst_rank", "exchange"
    return pl.concat(
        [
            sends.select(*key, size),
            rings.select(*key, size * (pl.col("hosts") - 1) / members),
            pairs.select(*key, size / members),
        ],
        how="vertical_relaxed",
    )


def _between_nodes(layout: Layout, connections: pl.DataFrame) -> pl.DataFrame:
    for end in ("src", "dst"):
        places = layout.ranks.select("node", "nic")[connections[f"{end}_rank"]]
        connections = connections.with_columns(places.rename({"node": end, "nic": f"{end}_nic"}))
    size = pl.col("bytes")
    return (
        connections.filter(pl.col("src") != pl.col("dst"))
        .filter(size >= size.max() * _SMALLEST_SHARE)
        .with_columns(size.cast(pl.Int64, strict=False), connection=INFERRED + pl.col("exchange"))
        .sort("src_rank", "dst_rank", "connection")
    )
