"""Tells apart runs that share a job's name and attempt: one that starts again, or whose steps go back.

Rows go to the run in which their time falls, by each rank's own clock where that rank's new start is known.
"""

from dataclasses import dataclass, field

import numpy as np
import polars as pl

from laggard.detectors.stats.arrays import Ints, grown, no_ints
from laggard.pipeline.step_buffer import StepBuffer
from laggard.pipeline.watermark import LastSteps
from laggard.schema.tables import TABLES

_UNKNOWN = np.iinfo(np.int64).min
# Rows of neighbouring steps can swap places, so only a longer way back is a new run.
_STEPS_BACK = 3
# Every process may announce the whole job's start, and they come up over many seconds.
_SAME_START_NS, _SAME_JOB_START_NS = 10**9, 60 * 10**9

_MID_STEP_NS = pl.col("end_ns") - pl.coalesce("duration_ns", pl.col("end_ns") - pl.col("start_ns"), 0) // 2
_TIMES = {"steps": _MID_STEP_NS, "collectives": pl.col("start_ns")}
LAYOUT = ("ranks", "groups")


def time_of(table: str) -> pl.Expr | None:
    """When each row happened, or None for a table that has no times."""
    return _TIMES.get(table, pl.col("time_ns") if "time_ns" in TABLES[table].columns else None)


@dataclass
class Run:
    """Arrays are by rank plus one. The first place is for rows that speak for the whole job."""

    declared: int
    """The attempt that its rows name. Its results have another, if that one was taken."""
    begins_ns: int | None = None
    """None for the first run."""
    rank_begins_ns: Ints = field(default_factory=no_ints)
    started_ns: Ints = field(default_factory=no_ints)
    """The times of its `started` events."""
    furthest: dict[int, list[int]] = field(default_factory=dict)
    """For the few ranks that are followed, the highest step and the latest time."""
    inherited: dict[str, list[int]] = field(default_factory=dict)
    """By table, the ranks whose layout is still that of the run before."""
    next_ranks: pl.DataFrame = field(default_factory=TABLES["ranks"].frame)
    """Placements that contradict this run's, and so belong to a later one."""

    def __post_init__(self) -> None:
        self.next_ranks = TABLES["ranks"].frame(self.next_ranks)

    def holds(self, table: str, rows: pl.DataFrame) -> pl.Series:
        """Which rows come after this run's beginning. Those with no time do."""
        time_ns = time_of(table)
        if time_ns is None or self.begins_ns is None:
            return pl.repeat(True, rows.height, eager=True)
        own_ns = _at(self.rank_begins_ns, _slots(rows))
        begins_ns = pl.Series(np.where(own_ns == _UNKNOWN, self.begins_ns, own_ns))
        return (rows.select(time_ns).to_series() >= begins_ns).fill_null(True)

    def restarted(self, events: pl.DataFrame, earlier: "Run | None") -> "Run | None":
        """Takes note of the starts in `events`. Returns the next run, if a rank has started once more."""
        starts = events.filter(event="started").sort("time_ns", descending=True)
        slots, times_ns = _slots(starts), starts["time_ns"].to_numpy()
        slack_ns = np.where(slots == 0, _SAME_JOB_START_NS, _SAME_START_NS)
        if earlier is not None:
            # A rank that had no start in the run before may only be repeating an older one.
            before_ns = _at(earlier.started_ns, slots)
            floor_ns = np.where(before_ns == _UNKNOWN, earlier.begins_ns or _UNKNOWN, before_ns) + slack_ns
            slots, times_ns, slack_ns = (each[times_ns > floor_ns] for each in (slots, times_ns, slack_ns))
        first = _at(self.started_ns, slots) == _UNKNOWN
        self._set_starts(slots[first], times_ns[first])
        again = times_ns - slack_ns > _at(self.started_ns, slots)
        if not again.any():
            return None
        following = Run(self.declared, begins_ns=0)
        following._set_starts(slots[again], times_ns[again])
        known_ns = following.started_ns[following.started_ns != _UNKNOWN]
        following.begins_ns = int(np.sort(known_ns)[(known_ns.size - 1) // 2])
        return following

    def _set_starts(self, slots: Ints, times_ns: Ints) -> None:
        """Of several times for one rank, the last in the arrays counts."""
        size = int(slots.max(initial=-1)) + 1
        self.started_ns = grown(self.started_ns, size, _UNKNOWN)
        self.rank_begins_ns = grown(self.rank_begins_ns, size, _UNKNOWN)
        self.started_ns[slots] = self.rank_begins_ns[slots] = times_ns

    def went_back(self, steps: pl.DataFrame, last_steps: LastSteps) -> "Run | None":
        """The next run, if `steps` repeat earlier ones at a later time. One rank speaks for all."""
        slots = _slots(steps)
        slot = int(slots.min())
        own = steps.filter(slots == slot).drop_nulls("end_ns").unique(["step", "end_ns"]).sort("end_ns")
        known_step, known_ns = self.furthest.get(slot, (_UNKNOWN, _UNKNOWN))
        highest, latest_ns, seen = known_step, known_ns, set()
        for step, end_ns, mid_ns in own.select("step", "end_ns", mid_ns=_MID_STEP_NS).iter_rows():
            # A clock that is set back also puts lower steps after higher ones, but repeats none.
            repeats = step in seen or step <= known_step
            if end_ns > latest_ns and repeats and step <= highest - _STEPS_BACK:
                gap_ns = max(2 * mid_ns - end_ns - latest_ns, 0)
                self.furthest[slot] = [highest, latest_ns]
                begins_ns = _last_ends(steps, last_steps.frame, highest, gap_ns // 2)
                return Run(self.declared, latest_ns + gap_ns // 2, begins_ns)
            highest, latest_ns = max(highest, step), max(latest_ns, end_ns)
            seen.add(step)
        if own.height:
            self.furthest[slot] = [highest, latest_ns]
        return None

    def new_layout(self, table: str, rows: pl.DataFrame, buffer: StepBuffer) -> pl.DataFrame:
        """The rows that are this run's own. They replace what it inherited for their ranks."""
        if table not in LAYOUT:
            return rows
        if replaced := sorted(set(self.inherited.get(table, ())).intersection(rows["rank"])):
            buffer.buffers[table] = [buffer.pending(table).filter(~pl.col("rank").is_in(replaced))]
            self.inherited[table] = sorted(set(self.inherited[table]).difference(replaced))
        if table == "groups":
            return rows
        nodes = pl.concat([buffer.pending("ranks"), rows]).drop_nulls("node").unique("rank", keep="first")
        placed = rows.join(nodes.select("rank", placed="node"), on="rank", how="left", maintain_order="left")
        elsewhere = (placed["node"] != placed["placed"]).fill_null(False)
        if elsewhere.any():
            self.next_ranks = pl.concat([self.next_ranks, rows.filter(elsewhere)]).unique(maintain_order=True)
        return rows.filter(~elsewhere)

    def hand_on(
        self, buffer: StepBuffer, following: "Run", world_size: int
    ) -> list[tuple[str, pl.DataFrame]]:
        """The rows that `buffer` holds for the next run: its layout, and what came after its beginning."""
        moved = []
        fits = pl.col("rank") < (world_size or buffer.known_ranks.size)
        for table in LAYOUT:
            rows = buffer.pending(table).filter(fits)
            following.inherited[table] = rows["rank"].unique().sort().to_list()
            moved.append((table, rows))
        for table in [table for table in buffer.buffers if time_of(table) is not None and table != "steps"]:
            rows = buffer.pending(table)
            later = following.holds(table, rows)
            buffer.buffers[table] = [rows.filter(~later)]
            moved.append((table, rows.filter(later).select(*TABLES[table].columns)))
        return moved


def _slots(rows: pl.DataFrame) -> Ints:
    column = next((name for name in ("rank", "src_rank") if name in rows.columns), None)
    return rows[column].fill_null(-1).to_numpy() + 1 if column else np.zeros(rows.height, np.int64)


def _at(by_slot: Ints, slots: Ints) -> Ints:
    values: Ints = grown(by_slot, int(slots.max(initial=-1)) + 1, _UNKNOWN)[slots]
    return values


def _last_ends(steps: pl.DataFrame, last_steps: pl.DataFrame, last_step: int, margin_ns: int) -> Ints:
    """For each rank, just after it first finished the old run's last step."""
    columns = ["rank", "step", "end_ns"]
    rows = pl.concat([steps.select(columns), last_steps.select(columns)]).filter(step=last_step)
    ends = rows.drop_nulls("end_ns").group_by("rank").agg(pl.col("end_ns").min())
    slots = _slots(ends)
    begins_ns = np.full(int(slots.max(initial=-1)) + 1, _UNKNOWN)
    begins_ns[slots] = ends["end_ns"].to_numpy() + margin_ns
    return begins_ns
