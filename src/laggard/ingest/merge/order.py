"""Puts one attempt's rows, added in any order, into the order that a live job would send them in."""

from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from laggard.ingest.merge.spool import Ints, RunReader, SortedRun, Spool
from laggard.schema.tables import TABLES, Batch

RANGE_ROWS = 500_000
LAYOUT_TABLES = ("ranks", "groups", "settings", "events")

# In the order sent. `steps` is last, because its rows close steps.
_BY_STEP = ("collectives", "transfers", "stacks", "steps")
_TIME_COLUMN = {
    "gpus": "time_ns",
    "nics": "time_ns",
    "collectives": "start_ns",
    "transfers": "time_ns",
    "stacks": "time_ns",
    "progress": "time_ns",
}
_TIME_KEY = "time key"
_END = int(np.iinfo(np.int64).max)


class AttemptRows:
    """The rows of one attempt of one job, or those that belong to no job."""

    def __init__(self, spool: Spool, job: str | None, attempt: int) -> None:
        self.job, self.attempt = job, attempt
        self.layout: dict[str, list[pl.DataFrame]] = {table: [] for table in LAYOUT_TABLES}
        self.latest_ns = 0
        self.has_rank_steps = False
        self._spool = spool
        self._by_step: dict[str, list[Future[SortedRun]]] = {table: [] for table in _BY_STEP}
        self._by_time: dict[str, list[Future[SortedRun]]] = {table: [] for table in _TIME_COLUMN}
        self._step_ends = pl.DataFrame(schema={"step": pl.Int64, "end_ns": pl.Int64})

    @property
    def has_progress(self) -> bool:
        return bool(self._by_time["progress"])

    @property
    def has_timings(self) -> bool:
        return self.has_rank_steps or bool(self._by_step["collectives"] or self._by_time["collectives"])

    @property
    def has_collectives(self) -> bool:
        return bool(self._by_step["collectives"] or self._by_time["collectives"])

    def add(self, table: str, rows: pl.DataFrame) -> None:
        if table in ("events", "steps", "progress"):
            latest = rows.select(pl.col("end_ns" if table == "steps" else "time_ns").max()).item()
            self.latest_ns = max(self.latest_ns, latest or 0)
            self.has_rank_steps |= table == "steps" and rows["rank"].null_count() < rows.height
        if table in LAYOUT_TABLES:
            self.layout[table].append(rows)
            return
        rows = rows.drop("job", "attempt")
        if table in _BY_STEP:
            stepless = rows["step"].is_null()
            stepped, rows = (rows.filter(~stepless) if stepless.any() else rows), rows.filter(stepless)
            if stepped.height:
                self._by_step[table].append(self._spool.write(stepped, "step"))
            if table == "steps":
                ends = pl.concat([self._step_ends, stepped.select("step", "end_ns")])
                self._step_ends = ends.group_by("step").agg(pl.col("end_ns").max()).drop_nulls()
        if rows.height:
            keyed = rows.with_columns(pl.col(_TIME_COLUMN[table]).fill_null(0).alias(_TIME_KEY))
            self._by_time[table].append(self._spool.write(keyed, _TIME_KEY))

    def table(self, name: str) -> pl.DataFrame:
        """One of the layout tables."""
        return pl.concat([TABLES[name].frame(), *self.layout[name]])

    def sorted(self) -> "SortedAttempt":
        """Call it once all rows are added."""
        by_step, by_time = (
            {table: [run.result() for run in runs] for table, runs in tables.items()}
            for tables in (self._by_step, self._by_time)
        )
        layout = {name: self.table(name) for name in LAYOUT_TABLES}
        return SortedAttempt(self.job, self.attempt, layout, by_step, by_time, self._step_ends, self._spool)

    def batches(self) -> Iterator[Batch]:
        return self.sorted().batches()


@dataclass
class SortedAttempt:
    job: str | None
    attempt: int
    layout: dict[str, pl.DataFrame]
    by_step: dict[str, list[SortedRun]]
    by_time: dict[str, list[SortedRun]]
    step_ends: pl.DataFrame
    reader: RunReader

    @property
    def runs(self) -> list[SortedRun]:
        return [run for tables in (self.by_step, self.by_time) for runs in tables.values() for run in runs]

    def copied(self) -> "SortedAttempt":
        """With its rows in memory, so that it can be sent to another process."""
        return replace(self, reader=self.reader.copy(self.runs))

    def batches(self) -> Iterator[Batch]:
        for name, rows in self.layout.items():
            if rows.height:
                yield Batch(name, rows.sort("time_ns", maintain_order=True) if name == "events" else rows)
        stepped = [_Cursor(self, table, runs) for table, runs in self.by_step.items()]
        timed = [_Cursor(self, table, runs) for table, runs in self.by_time.items()]
        ends = self.step_ends.sort("step")
        steps, watermarks = ends["step"].to_numpy(), ends["end_ns"].cum_max().to_numpy()
        times, time_rows = _fences(self.by_time)
        time_bounds = _bounds(times, time_rows)

        # Rows without a step count towards the size of the range that their time falls in.
        falls_in = np.searchsorted(watermarks, times)
        inside = falls_in < len(steps)
        keys, key_rows = _fences(self.by_step)
        weighted = np.append(keys, steps[falls_in[inside]]), np.append(key_rows, time_rows[inside])

        def timed_up_to(watermark: int) -> Iterator[Batch]:
            while time_bounds and time_bounds[0] < watermark:
                yield from _take(timed, time_bounds.pop(0))
            yield from _take(timed, watermark)

        for last_step in _bounds(*weighted):
            if ended := int(np.searchsorted(steps, last_step, "right")):
                yield from timed_up_to(int(watermarks[ended - 1]))
            yield from _take(stepped, last_step)
        yield from timed_up_to(_END)


class _Cursor:
    """How far the runs of one table have been sent."""

    def __init__(self, owner: SortedAttempt, table: str, runs: list[SortedRun]) -> None:
        self._owner, self._reader, self._table, self._runs = owner, owner.reader, table, runs
        self._sent = [0] * len(runs)

    def take(self, key: int) -> Batch | None:
        slices = []
        for index, run in enumerate(self._runs):
            start = self._sent[index]
            if start < run.height and (stop := self._reader.rows_up_to(run, key)) > start:
                slices.append((run, start, stop))
                self._sent[index] = stop
        if not slices:
            return None
        rows = self._reader.read(slices, TABLES[self._table].columns)
        # A batch may be split into messages, so `steps` rows and timed rows must be sorted within it.
        by_time = self._runs[0].key == _TIME_KEY
        order = _TIME_COLUMN[self._table] if by_time else "step"
        if (by_time or self._table == "steps") and order in rows.columns and not rows[order].is_sorted():
            rows = rows.sort(order, maintain_order=True)
        owned = rows.with_columns(job=pl.lit(self._owner.job, pl.String), attempt=self._owner.attempt)
        return Batch.of(self._table, owned)


def _take(cursors: list[_Cursor], key: int) -> Iterator[Batch]:
    return (batch for cursor in cursors if (batch := cursor.take(key)))


def _fences(tables: dict[str, list[SortedRun]]) -> tuple[Ints, Ints]:
    """A sample of the keys, and the number of rows that each stands for."""
    runs = [run for runs in tables.values() for run in runs]
    none = np.empty(0, np.int64)
    return (
        np.concatenate([none, *(run.fences for run in runs)]),
        np.concatenate([none, *(run.fence_rows for run in runs)]),
    )


def _bounds(keys: Ints, rows: Ints) -> list[int]:
    """The last key of each range of about RANGE_ROWS rows."""
    order = np.argsort(keys)
    total = np.cumsum(rows[order])
    splits = np.searchsorted(total, np.arange(RANGE_ROWS, total[-1] if len(total) else 0, RANGE_ROWS))
    return sorted({*keys[order[splits]].tolist(), _END})
