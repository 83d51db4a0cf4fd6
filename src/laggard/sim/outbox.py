"""Rows waiting to be emitted: held until due, and lost, delayed or repeated where the scenario says so."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from laggard.schema.tables import TABLES, Batch
from laggard.sim.arrays import Flags, Floats, stream
from laggard.sim.scenario import Telemetry

# A reader closes a step when it sees later ones, so only a job's end follows `steps`.
_ORDER = (
    "ranks",
    "groups",
    "started",
    "gpus",
    "nics",
    "progress",
    "transfers",
    "collectives",
    "stacks",
    "steps",
    "ended",
)
_TABLE_OF = {"started": "events", "ended": "events"}
_RELIABLE = ("ranks", "groups", "events")


@dataclass(frozen=True)
class _Parcel:
    rows: pl.DataFrame
    due_s: Floats

    def only(self, chosen: Flags) -> "_Parcel":
        return self if chosen.all() else _Parcel(self.rows.filter(pl.Series(chosen)), self.due_s[chosen])


class Outbox:
    def __init__(self, telemetry: Telemetry, seed: int) -> None:
        self._telemetry = telemetry
        self._rng = stream(seed, "delivery")
        self._held: dict[str, list[_Parcel]] = {slot: [] for slot in _ORDER}

    def wants(self, table: str) -> bool:
        return table in self._telemetry.tables

    def post(self, slot: str, rows: pl.DataFrame | Mapping[str, Any], due_s: Floats | float) -> None:
        """`slot` is a table, or `started` or `ended` for events. `due_s` is when the rows exist."""
        table = _TABLE_OF.get(slot, slot)
        if not self.wants(table):
            return
        frame = TABLES[table].frame(rows)
        parcel = _Parcel(frame, np.broadcast_to(due_s, len(frame)))
        self._held[slot] += [parcel] if table in _RELIABLE else self._mishandle(parcel)

    def _mishandle(self, parcel: _Parcel) -> list[_Parcel]:
        telemetry = self._telemetry
        if not (telemetry.lost or telemetry.late or telemetry.repeated):
            return [parcel]
        lost, late, repeated, delay = self._rng.random((4, len(parcel.rows)))
        delayed = _Parcel(parcel.rows, parcel.due_s + (late < telemetry.late) * delay * telemetry.late_s)
        kept = lost >= telemetry.lost
        return [delayed.only(kept), delayed.only(kept & (repeated < telemetry.repeated))]

    @property
    def last_due_s(self) -> float:
        """0 when nothing is held."""
        return max((p.due_s.max(initial=0) for held in self._held.values() for p in held), default=0.0)

    def release(self, until_s: float) -> Iterator[Batch]:
        for slot, held in self._held.items():
            ready = [parcel.only(parcel.due_s <= until_s).rows for parcel in held]
            held[:] = [p.only(p.due_s > until_s) for p in held if p.due_s.max(initial=0) > until_s]
            if any(len(rows) for rows in ready):
                yield Batch(_TABLE_OF.get(slot, slot), pl.concat(ready, rechunk=False))
