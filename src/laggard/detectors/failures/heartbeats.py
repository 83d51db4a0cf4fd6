"""Each rank's latest place in each group, and how long it has stood there.

Counters only rise, so the state is the same whatever order rows come in. Every duration is a difference on
one rank's own clock.
"""

from dataclasses import dataclass, field

import polars as pl

_KEY = ["rank", "group", "p2p"]
_FOLD_AT_ROWS = 500_000

_STATE = {
    "rank": pl.Int64,
    "group": pl.String,
    "p2p": pl.Boolean,
    "entered_seq": pl.Int64,
    "finished_seq": pl.Int64,
    "since_ns": pl.Int64,
    "time_ns": pl.Int64,
    "op": pl.String,
    "step": pl.Int64,
    "phase": pl.String,
    "timed_out": pl.Boolean,
}


@dataclass
class Heartbeats:
    state: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=_STATE))
    """`since_ns` and `time_ns` are the first and the last beat with these counters."""
    unfolded: list[pl.DataFrame] = field(default_factory=list)
    labels_phases: bool = False
    """Some phase other than `train` has been seen, so `train` rules out a checkpoint."""

    def add(self, progress: pl.DataFrame) -> None:
        self.note_phases(progress)
        rows = progress.with_columns(pl.col("p2p", "timed_out").fill_null(False), since_ns="time_ns")
        self.unfolded.append(rows.select(list(_STATE)))
        if sum(frame.height for frame in self.unfolded) >= _FOLD_AT_ROWS or len(self.unfolded) >= 256:
            self.latest()

    def note_phases(self, rows: pl.DataFrame) -> None:
        self.labels_phases = self.labels_phases or bool((rows["phase"] != "train").any())

    @property
    def heard(self) -> bool:
        return bool(self.unfolded) or not self.state.is_empty()

    def latest(self) -> pl.DataFrame:
        if self.unfolded:
            # A source that only knows of a timeout may not know all the counters, so the flag always stays.
            place = pl.col("entered_seq") + pl.col("finished_seq")
            newest = pl.col("time_ns").arg_max()
            self.state = (
                pl.concat([self.state, *self.unfolded])
                .lazy()
                .filter(place == place.max().over(_KEY))
                .group_by(_KEY)
                .agg(
                    pl.col("entered_seq").max(),
                    pl.col("finished_seq").min(),
                    pl.col("since_ns").min(),
                    pl.col("time_ns").max(),
                    pl.col("op").max(),
                    pl.col("step").max(),
                    pl.col("phase").get(newest),
                    pl.col("timed_out").max(),
                )
                .collect()
            )
            self.unfolded = []
        return self.state

    def by_rank(self, last_steps: pl.DataFrame) -> pl.DataFrame:
        """One row per rank that beats. `still_ns` is how long it has been seen to make no progress."""
        ranks = (
            self.latest()
            .group_by("rank")
            .agg(
                pl.col("since_ns", "time_ns", "timed_out").max(),
                pl.col("phase").sort_by("time_ns", "group").last(),
                in_step=pl.col("step").max(),
                waits=(pl.col("entered_seq") > pl.col("finished_seq")).any(),
            )
            .join(last_steps, on="rank", how="left")
        )
        moved_ns = pl.max_horizontal("since_ns", "end_ns")
        return ranks.with_columns(
            moved_ns=moved_ns,
            still_ns=(pl.col("time_ns") - moved_ns).clip(0),
            in_step=pl.max_horizontal("in_step", pl.col("step") + 1),
        ).sort("rank")
