"""When the agent ships: seldom while jobs step as usual, and every second when one may be stuck."""

from collections import defaultdict
from collections.abc import Iterable

import polars as pl

from laggard.ingest.live.rows import LiveRows
from laggard.schema.tables import Batch
from laggard.schema.validation import Conformed

_LONGEST_HOLD_S = 5.0
# Well short of a stall, which takes three steps' time.
_OVERDUE_STEPS = 1.5
# Rows that can wait for the end of their step.
_ROUTINE = ("collectives", "transfers", "progress", "stacks", "gpus", "nics")


class Shipment:
    """Rows are never held past the end of a step. A node that dies loses them, and if it were several steps
    behind its peers, it would pass for one whose agent had stopped.
    """

    def __init__(self) -> None:
        self._held: dict[str, list[pl.DataFrame]] = defaultdict(list)
        self._hold_until_s = self._shipped_s = 0.0
        self._pressing = False

    def add(self, batches: Iterable[Batch], now_s: float) -> None:
        for batch in batches:
            self._held[batch.table].append(batch.rows)
            self._pressing |= _is_pressing(batch)
            if batch.table == "steps":
                duration_ns = pl.coalesce("duration_ns", pl.col("end_ns") - pl.col("start_ns"), 0)
                step_s = batch.rows.select(duration_ns.min()).item() / 1e9
                self._hold_until_s = now_s + _OVERDUE_STEPS * step_s

    def is_due(self, now_s: float) -> bool:
        return self._pressing or now_s >= min(self._hold_until_s, self._shipped_s + _LONGEST_HOLD_S)

    def take(self, now_s: float) -> list[Batch]:
        """One batch for each table."""
        live = LiveRows()
        for table, frames in self._held.items():
            rows = pl.concat(frames)
            live.add(table, Conformed(_thinned(rows) if table == "progress" else rows, []))
        self._held, self._shipped_s, self._pressing = defaultdict(list), now_s, False
        return live.batches()


def _is_pressing(batch: Batch) -> bool:
    """A fault in a sample may be the last that the node says."""
    if batch.table == "gpus":
        return bool(batch.rows["xid"].max())
    if batch.table == "nics":
        return not batch.rows["link_up"].all()
    return batch.table not in _ROUTINE


def _thinned(beats: pl.DataFrame) -> pl.DataFrame:
    """Without the heartbeats that a later one has just overtaken, which the detectors would drop too."""
    key = ["job", "attempt", "rank", "group", "p2p"]
    place, time_ns = pl.col("entered_seq") + pl.col("finished_seq"), pl.col("time_ns")
    age_s = (time_ns.max().over(key) - time_ns) / 1e9
    overtaken = (place < place.get(time_ns.arg_max()).over(key)) & (age_s <= 2 * _LONGEST_HOLD_S)
    is_plain = (pl.col("phase").fill_null("train") == "train") & ~pl.col("timed_out").fill_null(False)
    return beats.filter(~(overtaken & is_plain))
