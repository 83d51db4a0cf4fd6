"""Each rank's latest place in each group, and how long it has been seen to stand there.

Counters only rise, so the state is the same whatever order rows come in. Every duration is a difference on
one rank's own clock.
"""

from dataclasses import dataclass, field

import numpy as np
import polars as pl

from laggard.detectors.stats.arrays import Ints
from laggard.detectors.stats.grouping import (
    MISSING,
    coded,
    factorize,
    ints,
    largest_by,
    least_by,
    nullable,
    sums_by,
)

_KEY = ["rank", "group", "p2p"]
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
        filled = {name: progress[name].fill_null(False) for name in ("p2p", "timed_out")}
        filled["since_ns"] = progress["time_ns"].alias("since_ns")
        self.unfolded.append(pl.DataFrame([filled[n] if n in filled else progress[n] for n in _STATE]))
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
        return _joined(state, _keys(state))

    def by_rank(self, last_steps: pl.DataFrame) -> pl.DataFrame:
        """One row per rank that beats.

        `still_ns` is how long it has been seen to make no progress, and `beating_ns` is the time from its
        last progress to its last beat, gaps included.
        """
        runs = self._fold()
        rank, stepping = ints(runs["rank"]), ints(last_steps["rank"])
        size = int(max(rank.max(initial=-1), stepping.max(initial=-1))) + 1
        done, end_ns = (largest_by(ints(last_steps[name]), stepping, size) for name in ("step", "end_ns"))
        # Beats that name a later step came after the last step's end, whatever the clock says.
        after_the_end = (ints(runs["step"]) > done[rank]) & (done[rank] != MISSING)
        began_ns = np.maximum(ints(runs["since_ns"]), np.where(after_the_end, MISSING, end_ns[rank]))
        seen_ns = np.maximum(ints(runs["time_ns"]) - began_ns, 0)
        if (key := _keys(runs)).max(initial=-1) + 1 < runs.height:
            runs, began_ns, seen_ns = _bridged(runs, key, began_ns, seen_ns)

        ranks, label = np.unique(ints(runs["rank"]), return_inverse=True)
        latest = _latest_rows(runs, label, ranks.size)
        time_ns, done = ints(runs["time_ns"])[latest], done[ranks]
        waits = ints(runs["entered_seq"]) > ints(runs["finished_seq"])
        # The group that moved last shows how long the rank has stood still.
        moved_ns, step = (largest_by(values, label, ranks.size) for values in (began_ns, ints(runs["step"])))
        return pl.DataFrame(
            {
                "rank": ranks,
                "time_ns": time_ns,
                "timed_out": largest_by(runs["timed_out"].to_numpy(), label, ranks.size) > 0,
                "phase": runs["phase"].gather(latest),
                "moved_ns": moved_ns,
                "still_ns": largest_by(seen_ns * (began_ns == moved_ns[label]), label, ranks.size),
                "waits": largest_by(waits, label, ranks.size) > 0,
                "beating_ns": np.maximum(time_ns - moved_ns, 0),
                "in_step": nullable(np.maximum(step, done + (done != MISSING))),
            }
        )

    def _fold(self) -> pl.DataFrame:
        if self.unfolded:
            rows = pl.concat([self.state, *self.unfolded])
            key, place = _keys(rows), ints(rows["entered_seq"]) + ints(rows["finished_seq"])
            kept = place == largest_by(place, key, rows.height)[key]
            step = np.where(kept, ints(rows["step"]), MISSING)
            kept &= (step == MISSING) | (step == largest_by(step, key, rows.height)[key])
            rows, key = rows.filter(kept), key[kept]
            self.state, self.unfolded = _joined(rows, key), []
            # Counters mostly move within seconds, and then there can be no gap.
            if (ints(self.state["time_ns"]) - ints(self.state["since_ns"]) > _LONGEST_BEAT_NS).any():
                rows = rows.with_columns(key=key).sort("key", "since_ns")
                gap_ns = pl.col("since_ns") - pl.col("time_ns").cum_max().over("key").shift()
                begins = (gap_ns > _LONGEST_BEAT_NS) | (pl.col("key").diff() > 0)
                run = rows.select(begins.fill_null(False).cum_sum().cast(pl.Int64)).to_series()
                self.state = _joined(rows.drop("key"), ints(run))
        return self.state


def _keys(rows: pl.DataFrame) -> Ints:
    """A dense label for each rank's group."""
    return factorize(rows[_KEY].hash_rows().to_numpy())[0]


def _latest_rows(rows: pl.DataFrame, label: Ints, size: int) -> Ints:
    time_ns = ints(rows["time_ns"])
    latest = np.flatnonzero(time_ns == largest_by(time_ns, label, size)[label])
    return least_by(latest, label[latest], size)


def _joined(rows: pl.DataFrame, label: Ints) -> pl.DataFrame:
    """One row for each label. They are in the labels' order, unless each had one row already."""
    size = int(label.max(initial=-1)) + 1
    if size == rows.height:
        return rows
    op, names = coded(rows["op"])
    merged = {
        "entered_seq": largest_by(ints(rows["entered_seq"]), label, size),
        "finished_seq": least_by(ints(rows["finished_seq"]), label, size),
        "since_ns": least_by(ints(rows["since_ns"]), label, size),
        "op": names.gather(largest_by(op, label, size)),
        "step": nullable(largest_by(ints(rows["step"]), label, size)),
        # A source that only knows of a timeout may not know all the counters, so the flag always stays.
        "timed_out": largest_by(rows["timed_out"].to_numpy(), label, size) > 0,
    }
    return pl.DataFrame(rows[_latest_rows(rows, label, size)].to_dict() | merged)


def _bridged(runs: pl.DataFrame, key: Ints, began_ns: Ints, seen_ns: Ints) -> tuple[pl.DataFrame, Ints, Ints]:
    """Joins each group's runs. A lone beat between two gaps shows a source that seldom beats: gaps count."""
    joined, time_ns = _joined(runs, key), ints(runs["time_ns"])
    size, last_ns = joined.height, ints(joined["time_ns"])
    is_inner = (time_ns > least_by(time_ns, key, size)[key]) & (time_ns < last_ns[key])
    lone = largest_by(is_inner & (ints(runs["since_ns"]) == time_ns), key, size) > 0
    began_ns = least_by(began_ns, key, size)
    return joined, began_ns, np.where(lone, np.maximum(last_ns - began_ns, 0), sums_by(seen_ns, key, size))
