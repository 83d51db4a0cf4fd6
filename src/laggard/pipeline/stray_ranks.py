"""Keeps out rows whose rank is far beyond the job's size.

The detectors keep about 2 kB for every rank up to the highest, so one damaged number could cost gigabytes.
"""

from dataclasses import dataclass, field

import numpy as np
import polars as pl

from laggard.detectors.stats.arrays import Ints, Mask
from laggard.detectors.stats.grouping import ints
from laggard.schema.tables import TABLES

_RANK_COLUMNS = {"transfers": ("src_rank", "dst_rank"), "gpus": (), "nics": ()}
# Any rank below these is believed. Logs may name only a few ranks of a large job, and not its size.
_FREE_IF_SIZE_STATED, _FREE = 1 << 10, 1 << 17
_MOST_PER_RANK_HEARD = 16


def ranks_in(table: str, rows: pl.DataFrame) -> list[Ints]:
    """One array for each column that names a rank, with -1 for null."""
    return [ints(rows[column], -1) for column in _RANK_COLUMNS.get(table, ("rank",))]


def stray_note(job: str) -> str:
    return (
        f"Rows of {job} were rejected: their rank is far beyond the job's size. If it is that large, give"
        " its `world_size` in a `started` event."
    )


@dataclass
class StrayRanks:
    """Such rows wait until a step closes, because the first to come from a huge job look just the same."""

    held: dict[str, pl.DataFrame] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        return sum(rows.height for rows in self.held.values())

    def sift(self, table: str, rows: pl.DataFrame, known: Mask, world_size: int) -> pl.DataFrame:
        """The rows that fit the job. The others are held."""
        named = ranks_in(table, rows)
        limit = max(known.size, world_size, _FREE_IF_SIZE_STATED if world_size else _FREE)
        if all(ranks.max() < limit for ranks in named):
            return rows
        waiting = (ranks for name, held in self.held.items() for ranks in ranks_in(name, held))
        heard = np.unique(np.concatenate([np.flatnonzero(known), *named, *waiting])).size
        stray = np.max(named, axis=0) >= max(limit, _MOST_PER_RANK_HEARD * heard)
        if stray.any():
            self.held[table] = pl.concat([*self._held_of(table), rows.filter(stray)])
        return rows.filter(~stray)

    def take(self) -> list[tuple[str, pl.DataFrame]]:
        taken = [(table, rows) for table in TABLES for rows in self._held_of(table)]
        self.held = {}
        return taken

    def _held_of(self, table: str) -> list[pl.DataFrame]:
        # Rows that were saved by an earlier release lack the columns added since.
        return [TABLES[table].frame(self.held[table])] if table in self.held else []
