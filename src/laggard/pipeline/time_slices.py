"""Stands in for the `steps` table of a job that reports only its collectives or transfers."""

from dataclasses import dataclass, field

import polars as pl

from laggard.schema.tables import TABLES

_OP = ["group", "seq"]
_ALIGN_ROUNDS = 6
_MOST_SLICES = 512
_MIN_OPS = 16


@dataclass
class TimeSlicer:
    """Rows that carry no step are cut into slices of time, each a little longer than the job's rhythm."""

    slice_ns: int = 0
    origin_ns: int = 0
    offsets: pl.DataFrame = field(
        default_factory=lambda: pl.DataFrame(schema={"rank": pl.Int64, "offset": pl.Int64})
    )
    previous: pl.DataFrame = field(
        default_factory=lambda: pl.DataFrame(schema=dict.fromkeys(("rank", "step", "end_ns"), pl.Int64))
    )

    def slice(self, collectives: pl.DataFrame, transfers: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
        if not self.slice_ns:
            self._calibrate(collectives, transfers)
        # All members' rows of one operation must land in the same slice.
        time = self._aligned("rank", "end_ns")
        time = pl.when(pl.col("peer").is_null()).then(time.min().over(_OP)).otherwise(time)
        # They end together too. Some tools say only when a line was printed, and the first is nearest.
        late_ns = pl.when(pl.col("step").is_null()).then(self._aligned("rank", "end_ns") - time).otherwise(0)
        return (
            collectives.with_columns(
                pl.col("start_ns", "end_ns") - late_ns,
                step=pl.coalesce("step", (time - self.origin_ns) // self.slice_ns),
            ),
            transfers.with_columns(
                step=pl.coalesce(
                    "step", (self._aligned("src_rank", "time_ns") - self.origin_ns) // self.slice_ns
                )
            ),
        )

    def _aligned(self, rank: str, time: str) -> pl.Expr:
        if self.offsets.is_empty():
            return pl.col(time)
        return pl.col(time) - pl.col(rank).replace_strict(
            self.offsets["rank"], self.offsets["offset"], default=0
        )

    def _calibrate(self, collectives: pl.DataFrame, transfers: pl.DataFrame) -> None:
        ops = (
            collectives.filter(pl.col("peer").is_null()).select(*_OP, "rank", "end_ns").unique([*_OP, "rank"])
        )
        # Members finish an operation together, which shows how their clocks differ.
        for _ in range(_ALIGN_ROUNDS):
            ahead = pl.col("end_ns") - self._aligned("rank", "end_ns").min().over(_OP)
            self.offsets = (
                ops.with_columns(offset=ahead)
                .group_by("rank")
                .agg(pl.col("offset").sort().get(pl.len() // 2))
            )
        times = pl.concat(
            [
                collectives.select(
                    series=pl.format("{}/{}", "group", "rank"), at=self._aligned("rank", "end_ns")
                ),
                transfers.select(
                    series=pl.format("{}>{}", "src_rank", "dst_rank"), at=self._aligned("src_rank", "time_ns")
                ),
            ]
        ).unique()
        rhythm = times.group_by("series").agg(pl.len(), gap=pl.col("at").sort().diff().quantile(0.95))
        regular = rhythm.filter(pl.col("len") >= min(_MIN_OPS, rhythm["len"].sort()[-1]))
        self.origin_ns, last_ns = times.select(first=pl.col("at").min(), last=pl.col("at").max()).row(0)
        longest_gap = regular.select(pl.col("gap").max()).item() or 0
        self.slice_ns = max(int(1.5 * longest_gap), (last_ns - self.origin_ns) // _MOST_SLICES, 1)

    def steps(self, collectives: pl.DataFrame, transfers: pl.DataFrame, numbered: bool) -> pl.DataFrame:
        """A rank's step runs from the end of its last operation in the step before."""
        timed = collectives.select("rank", "step", "end_ns")
        if timed.is_empty():
            timed = transfers.select(rank="src_rank", step="step", end_ns="time_ns")
        ends = timed.group_by("rank", "step").agg(pl.col("end_ns").max())
        both = pl.concat([self.previous.with_columns(new=False), ends.with_columns(new=True)]).sort("step")
        self.previous = both.unique("rank", keep="last").drop("new")
        elapsed = pl.col("end_ns").diff().over("rank")
        duration = elapsed // pl.col("step").diff().over("rank") if numbered else elapsed
        return TABLES["steps"].frame(
            both.with_columns(duration_ns=duration).filter("new").drop_nulls("duration_ns")
        )
