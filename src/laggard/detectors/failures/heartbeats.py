"""Each rank's latest place in each group, and how long it has been seen to stand there.

Counters only rise, so the state is the same whatever order rows come in. Every duration is a difference on
one rank's own clock.
"""

from dataclasses import dataclass, field

import polars as pl

_KEY = ["rank", "group", "p2p"]
# Grouping by one number is several times faster than by these three columns.
_KEY_HASH = pl.struct(_KEY).hash()
_FOLD_AT_ROWS = 500_000
# A longer gap between beats is a suspended process or a clock that jumped. Nothing was seen during it.
_LONGEST_BEAT_NS = 12 * 10**9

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
class Standstill:
    step: int | None
    length_ns: int
    now_ns: int | None
    timed_out: bool
    silent: set[int]
    lost: set[int]
    """The silent ranks that kept up with the job until it stopped."""
    late: set[int]
    """Ranks that last moved long after the others had stopped."""
    phases: dict[int, str]
    """Of the ranks that are in a labelled phase other than `train`."""
    training: bool
    """Every rank says `train`, in a job that also labels other phases."""


@dataclass
class Heartbeats:
    state: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=_STATE))
    """A row for each unbroken run of beats with the latest counters, from `since_ns` to `time_ns`."""
    unfolded: list[pl.DataFrame] = field(default_factory=list)
    labels_phases: bool = False
    """Some phase other than `train` has been seen, so `train` rules out a checkpoint."""

    def add(self, progress: pl.DataFrame) -> None:
        self.note_phases(progress)
        rows = progress.with_columns(pl.col("p2p", "timed_out").fill_null(False), since_ns="time_ns")
        self.unfolded.append(rows.select(list(_STATE)))
        if sum(frame.height for frame in self.unfolded) >= _FOLD_AT_ROWS or len(self.unfolded) >= 256:
            self._fold()

    def note_phases(self, rows: pl.DataFrame) -> None:
        self.labels_phases = self.labels_phases or bool((rows["phase"] != "train").any())

    @property
    def heard(self) -> bool:
        return bool(self.unfolded) or not self.state.is_empty()

    def latest(self) -> pl.DataFrame:
        """One row for each rank and group."""
        state = self._fold()
        return state.group_by(_KEY).agg(_merged()) if _has_repeats(state) else state

    def by_rank(self, last_steps: pl.DataFrame) -> pl.DataFrame:
        """One row per rank that beats.

        `still_ns` is how long it has been seen to make no progress, and `beating_ns` is the time from its
        last progress to its last beat, gaps included.
        """
        runs = self._fold().join(last_steps.select("rank", "end_ns", done="step"), on="rank", how="left")
        # Beats that name a later step came after the last step's end, whatever the clock says.
        after_the_end = (pl.col("step") > pl.col("done")).fill_null(False)
        began_ns = pl.when(after_the_end).then("since_ns").otherwise(pl.max_horizontal("since_ns", "end_ns"))
        runs = runs.with_columns(began_ns=began_ns, seen_ns=(pl.col("time_ns") - began_ns).clip(0))
        if _has_repeats(runs):
            runs = _bridged(runs)
        # The group that moved last shows how long the rank has stood still.
        moved_last = pl.col("began_ns") == pl.col("began_ns").max().over("rank")
        ranks = (
            runs.with_columns(seen_ns=pl.when(moved_last).then("seen_ns"))
            .group_by("rank")
            .agg(
                pl.col("time_ns", "timed_out", "step", "done").max(),
                pl.col("phase").get(pl.col("time_ns").arg_max()),
                moved_ns=pl.col("began_ns").max(),
                still_ns=pl.col("seen_ns").max(),
                waits=(pl.col("entered_seq") > pl.col("finished_seq")).any(),
            )
        )
        return ranks.with_columns(
            beating_ns=(pl.col("time_ns") - pl.col("moved_ns")).clip(0),
            in_step=pl.max_horizontal("step", pl.col("done") + 1),
        ).sort("rank")

    def _fold(self) -> pl.DataFrame:
        if self.unfolded:
            place, step = pl.col("entered_seq") + pl.col("finished_seq"), pl.col("step")
            rows = (
                pl.concat([self.state, *self.unfolded], rechunk=True)
                .with_columns(key=_KEY_HASH)
                .filter(place == place.max().over("key"))
                .filter((step == step.max().over("key")).fill_null(True))
            )
            self.state, self.unfolded = _joined(rows, "key"), []
            # Counters mostly move within seconds, and then there can be no gap.
            if (self.state["time_ns"] - self.state["since_ns"] > _LONGEST_BEAT_NS).any():
                rows = rows.sort("key", "since_ns")
                gap_ns = pl.col("since_ns") - pl.col("time_ns").cum_max().over("key").shift()
                run = (gap_ns > _LONGEST_BEAT_NS).fill_null(False).cum_sum()
                self.state = _joined(rows.with_columns(run=run), "key", "run")
        return self.state


def _joined(rows: pl.DataFrame, *by: str) -> pl.DataFrame:
    return rows.group_by(by).agg(pl.col(_KEY).first(), *_merged()).drop(by)


def _has_repeats(runs: pl.DataFrame) -> bool:
    return bool(runs.select(_KEY_HASH.n_unique()).item() < runs.height)


def _merged() -> list[pl.Expr]:
    # A source that only knows of a timeout may not know all the counters, so the flag always stays.
    return [
        pl.col("entered_seq").max(),
        pl.col("finished_seq").min(),
        pl.col("since_ns").min(),
        pl.col("time_ns").max(),
        pl.col("op").max(),
        pl.col("step").max(),
        pl.col("phase").get(pl.col("time_ns").arg_max()),
        pl.col("timed_out").max(),
    ]


def _bridged(runs: pl.DataFrame) -> pl.DataFrame:
    """Joins each group's runs. A lone beat between two gaps shows a source that seldom beats: gaps count."""
    time_ns = pl.col("time_ns")
    is_inner = (time_ns > time_ns.min().over(_KEY)) & (time_ns < time_ns.max().over(_KEY))
    joined = (
        runs.with_columns(lone=is_inner & (pl.col("since_ns") == time_ns))
        .group_by(_KEY)
        .agg(*_merged(), pl.col("began_ns", "done").min(), pl.col("seen_ns").sum(), pl.col("lone").any())
    )
    whole_ns = (time_ns - pl.col("began_ns")).clip(0)
    return joined.with_columns(seen_ns=pl.when("lone").then(whole_ns).otherwise("seen_ns"))
