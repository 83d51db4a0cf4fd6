"""Buffers one job attempt's rows, and hands them on as windows of closed steps."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from laggard.detectors.signals.layout import Layout
from laggard.detectors.stats.arrays import Mask, grown
from laggard.detectors.stats.grouping import NEVER, ints
from laggard.detectors.window import Window
from laggard.pipeline.assign_steps import place_in_steps
from laggard.pipeline.stray_ranks import StrayRanks, ranks_in
from laggard.pipeline.time_slices import TimeSlicer
from laggard.pipeline.watermark import LastSteps, closed_before
from laggard.schema.config.detection import DetectionConfig
from laggard.schema.tables import TABLES

_COUNTERS = ("gpus", "nics")
_STEPPED = ("steps", "collectives", "transfers")
# A window's arrays are steps by ranks. This keeps each at a few megabytes.
_WINDOW_CELLS = 1 << 19
# A job is taken to have no `steps` table once it has sent this much, or this often, without one.
_CROWDED_ROWS = 1_500_000
_STEPLESS_FLUSHES = 300
_STEPLESS_LAG = 3
_KEPT_SAMPLES = 8
_CROWDED_STACKS = 200_000

_EMPTY = {name: table.frame() for name, table in TABLES.items()}
_EMPTY |= {name: _EMPTY[name].with_columns(step=pl.lit(None, pl.Int64)) for name in _COUNTERS}
# A send and a receive between one pair can share a number.
_KEYS = {name: [*table.key[2:], *(["op"] if name == "collectives" else [])] for name, table in TABLES.items()}


@dataclass
class StepBuffer:
    job: str
    attempt: int
    buffers: dict[str, list[pl.DataFrame]] = field(default_factory=dict)
    last_steps: LastSteps = field(default_factory=LastSteps)
    closed: int | None = None
    """Every step below this one is closed."""
    late_rows: int = 0
    known_ranks: Mask = field(default_factory=lambda: np.zeros(0, bool))
    world_size: int = 0
    stepless: TimeSlicer | None = None
    stepless_flushes: int = 0
    numbered: bool = True
    placements_changed: bool = False
    strays: StrayRanks = field(default_factory=StrayRanks)
    rejected_rows: int = field(default=0, init=False)
    """For their rank, since the pipeline last asked."""
    _layout: Layout | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        # Rows that were saved by an earlier release lack the columns added since.
        for table, frames in self.buffers.items():
            frames[:] = [pl.concat([_EMPTY[table], rows], how="diagonal") for rows in frames]

    def add(self, table: str, rows: pl.DataFrame) -> None:
        if rows.is_empty():
            return
        if table == "events":
            self.world_size = max(self.world_size, int(ints(rows["world_size"], 0).max()))
        rows = self.strays.sift(table, rows, self.known_ranks, self.world_size)
        if table in _COUNTERS:
            rows = rows.with_columns(step=pl.lit(None, pl.Int64))
        elif table in ("steps", "collectives") and rows["duration_ns"].null_count():
            rows = rows.with_columns(pl.col("duration_ns").fill_null(pl.col("end_ns") - pl.col("start_ns")))
        if table == "steps" and not self.numbered:
            self.late_rows += rows.height
            return
        if table in _STEPPED and self.closed is not None:
            late = ints(rows["step"], NEVER) < self.closed
            if late.any():
                self.late_rows += int(late.sum())
                rows = rows.filter(~late)
        if rows.is_empty():
            return
        for ranks in ranks_in(table, rows):
            self.known_ranks = grown(self.known_ranks, int(ranks.max()) + 1, False)
            self.known_ranks[ranks[ranks >= 0]] = True
        if table == "steps":
            self.last_steps.add(rows)
            self.stepless = None
        elif table in ("ranks", "groups"):
            self._layout = None
            self.placements_changed |= table == "ranks"
        self.buffers.setdefault(table, []).append(rows)

    def pending(self, table: str) -> pl.DataFrame:
        frames = self.buffers.get(table)
        if not frames:
            return _EMPTY[table]
        if len(frames) > 1:
            frames[:] = [pl.concat(frames, rechunk=sum(frame.n_chunks() for frame in frames) > 64)]
        return frames[0]

    @property
    def crowded(self) -> bool:
        return sum(frame.height for frames in self.buffers.values() for frame in frames) > _CROWDED_ROWS

    def rank_count(self) -> int:
        return max(int(self.known_ranks.sum()), self.world_size)

    def layout(self) -> Layout:
        if self._layout is None or self._layout.size != self.known_ranks.size:
            for table, key in (("ranks", ["rank"]), ("groups", ["group", "rank"])):
                # Sources know different things about one rank, and each adds what it knows.
                merged = self.pending(table).group_by(key).agg(pl.all().max()).sort(key)
                self.buffers[table] = [merged.select(_EMPTY[table].columns)]
            self._layout = Layout(self.pending("ranks"), self.pending("groups"), self.known_ranks.size)
        return self._layout

    def windows(
        self, config: DetectionConfig, everything: bool, most_steps: int | None = None
    ) -> Iterator[Window]:
        """The windows that have closed. With `everything`, the input has ended and all steps close."""
        for table, rows in self.strays.take():
            self.add(table, rows)
        if not self.last_steps.positions.size:
            bound = self._stand_in_for_steps(everything)
        elif everything:
            bound = None
        else:
            bound = closed_before(
                self.last_steps, self.pending("steps"), self.closed, self.rank_count(), config
            )
        closing = {}
        if everything or (bound is not None and (self.closed is None or bound > self.closed)):
            closing = {table: self._take(table, bound) for table in (*_STEPPED, "stacks")}
            self._place_timed_rows(closing, everything)
            closing["transfers"] = self._with_job_ranks(closing["transfers"])
            self.closed = bound
        if closing or self.strays.rows > _CROWDED_ROWS:
            self.rejected_rows += sum(rows.height for _, rows in self.strays.take())
        if self.crowded:
            self._thin_counters()
        if self.pending("stacks").height > _CROWDED_STACKS:
            self._thin_stacks()
        yield from self._cut(closing, most_steps or max(1, _WINDOW_CELLS // max(self.known_ranks.size, 1)))

    def _take(self, table: str, bound: int | None) -> pl.DataFrame:
        rows = self.pending(table)
        closing = ints(rows["step"], NEVER) < (NEVER if bound is None else bound)
        if not closing.any():
            return _EMPTY[table]
        # Rows come roughly in step order, so only those where the steps mix need be copied.
        start = rows.height if closing.all() else int(closing.argmin())
        stop = rows.height - int(closing[::-1].argmax())
        if start == stop:
            self.buffers[table] = [rows[stop:]]
            return rows[:start]
        mixed, closing = rows[start:stop], closing[start:stop]
        self.buffers[table] = [mixed.filter(~closing), rows[stop:]]
        return pl.concat([rows[:start], mixed.filter(closing)])

    def _place_timed_rows(self, closing: dict[str, pl.DataFrame], everything: bool) -> None:
        steps = closing["steps"]
        for table in ("collectives", "transfers", "stacks", *_COUNTERS):
            rows, taken = self.pending(table), closing.get(table, _EMPTY[table])
            if rows["step"].null_count():
                timed = rows["step"].is_null()
                placed, later = place_in_steps(table, rows.filter(timed), steps, self.layout())
                if everything and table in _COUNTERS:
                    # What no step can date still says something about the hardware.
                    last = pl.lit(steps["step"].max() if steps.height else (self.closed or 1) - 1, pl.Int64)
                    placed, later = pl.concat([placed, later.with_columns(step=last)]), later.clear()
                self.buffers[table], taken = [rows.filter(~timed), later], pl.concat([taken, placed])
            closing[table] = taken

    def _with_job_ranks(self, transfers: pl.DataFrame) -> pl.DataFrame:
        """A row with a `group` gives its receiver's rank in that group. It is dropped if that is nobody's."""
        if transfers["group"].null_count() == transfers.height:
            return transfers
        members = self.layout().groups.select("group", dst_rank="group_rank", member="rank")
        return (
            transfers.join(members.unique(["group", "dst_rank"]), ["group", "dst_rank"], "left")
            .with_columns(dst_rank=pl.when(pl.col("group").is_null()).then("dst_rank").otherwise("member"))
            .drop_nulls("dst_rank")
            .drop("member")
        )

    def _stand_in_for_steps(self, everything: bool) -> int | None:
        collectives, transfers = self.pending("collectives"), self.pending("transfers")
        self.stepless_flushes += 1
        due = everything or self.crowded or self.stepless_flushes > _STEPLESS_FLUSHES
        if not (due or self.stepless) or not (collectives.height or transfers.height):
            return None
        self.stepless = self.stepless or TimeSlicer()
        if not self.numbered or not (collectives["step"].count() or transfers["step"].count()):
            self.numbered = False
            collectives, transfers = self.stepless.slice(collectives, transfers)
            self.buffers["collectives"], self.buffers["transfers"] = [collectives], [transfers]
        newest = int(pl.concat([collectives["step"], transfers["step"]]).drop_nulls().to_numpy().max())
        bound = newest + 1 if everything else newest - _STEPLESS_LAG
        closing = pl.col("step").is_between(self.closed or -(1 << 62), bound - 1)
        steps = self.stepless.steps(collectives.filter(closing), transfers.filter(closing), self.numbered)
        self.buffers["steps"] = [steps]
        return bound

    def _thin_counters(self) -> None:
        """While no step closes, as in a long hang, only each device's latest samples are worth keeping."""
        for table, part in zip(_COUNTERS, ("gpu", "nic"), strict=True):
            rows = self.pending(table)
            if rows.height > _CROWDED_ROWS / 3:
                age = pl.col("time_ns").rank("dense", descending=True).over("node", part)
                self.buffers[table] = [rows.filter(age <= _KEPT_SAMPLES)]

    def _thin_stacks(self) -> None:
        """Ranks that stand still go on reporting, and only their latest rows are needed."""
        is_latest = pl.col("time_ns") == pl.col("time_ns").max().over("rank")
        self.buffers["stacks"] = [self.pending("stacks").filter(is_latest)]

    def _cut(self, closing: dict[str, pl.DataFrame], most_steps: int) -> Iterator[Window]:
        closing = {table: _distinct(table, rows) for table, rows in closing.items() if rows.height}
        arrived = {table: self.pending(table) for table in ("events", "progress", "settings")}
        self.buffers.update({table: [] for table in arrived})
        # A stack does not make a step: it may be from one that never finished, or that closed long ago.
        arrived["stacks"] = closing.pop("stacks", _EMPTY["stacks"])
        if not closing:
            if any(rows.height for rows in arrived.values()):
                yield self._window(None, None, arrived)
            return
        steps = pl.concat([rows["step"].unique() for rows in closing.values()]).unique().sort()
        if steps.len() > most_steps:
            closing = {table: rows.sort("step") for table, rows in closing.items()}
        for start in range(0, steps.len(), most_steps):
            first, last = steps[start], steps[min(start + most_steps, steps.len()) - 1]
            tables = closing
            if steps.len() > most_steps:
                tables = {table: _between(rows, first, last) for table, rows in closing.items()}
            yield self._window(first, last, tables | arrived)
            arrived = {}

    def _window(self, first: int | None, last: int | None, tables: dict[str, pl.DataFrame]) -> Window:
        self.layout()
        frames = _EMPTY | {"ranks": self.pending("ranks"), "groups": self.pending("groups")} | tables
        return Window(job=self.job, attempt=self.attempt, first_step=first, last_step=last, **frames)


def _between(rows: pl.DataFrame, first: int, last: int) -> pl.DataFrame:
    start, end = rows["step"].search_sorted(first, "left"), rows["step"].search_sorted(last, "right")
    return rows.slice(start, end - start)


def _distinct(table: str, rows: pl.DataFrame) -> pl.DataFrame:
    # Repeats are rare, and equal hashes are far cheaper to rule out than equal keys.
    key = [name for name in _KEYS[table] if rows[name].null_count() < rows.height]
    return rows.unique(key) if rows.select(key).hash_rows().n_unique() < rows.height else rows
