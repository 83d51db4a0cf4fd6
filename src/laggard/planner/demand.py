"""The connections to plan."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from laggard.fabric import Fabric
from laggard.fabric.arrays import Floats, Ints
from laggard.fabric.rails import RailMap
from laggard.files.rows import located
from laggard.schema.errors import LaggardError

MAX_BYTES = 1 << 62


@dataclass(frozen=True)
class Demand:
    src: Ints
    dst: Ints
    """Endpoints."""
    bytes: Ints
    jobs: Sequence[str | None]
    origin: str = "flows"
    observed: Ints | None = None
    """The links that each connection was seen to take, where that is known for all of them."""
    notes: Sequence[str] = ()
    phases: Sequence[str | None] | None = None
    """Connections of one phase run together, and the phases one after another. None is all at once."""
    striped: bool = False
    """A RailX collective deals each phase's connections over the rails."""

    def part(self, rows: Ints) -> "Demand":
        observed = None if self.observed is None else self.observed[rows]
        jobs = [self.jobs[row] for row in rows.tolist()]
        return Demand(
            self.src[rows], self.dst[rows], self.bytes[rows], jobs, observed=observed, striped=self.striped
        )

    def rows_by_phase(self) -> dict[str, Ints]:
        if not self.phases:
            return {"": np.arange(len(self.src))}
        names = np.array([phase or "" for phase in self.phases])
        return {str(name): np.flatnonzero(names == name) for name in dict.fromkeys(names.tolist())}

    @property
    def sizes(self) -> Floats:
        return self.bytes.astype(np.float64)

    def pairs(self) -> Ints:
        """A label that connections share if they stripe one transfer: the same job, NICs and size."""
        labels: dict[tuple[str | None, int, int, int], int] = {}
        keys = zip(self.jobs, self.src.tolist(), self.dst.tolist(), self.bytes.tolist(), strict=True)
        return np.array([labels.setdefault(key, len(labels)) for key in keys], np.int64)


def demand_from_rows(fabric: Fabric, rows: Iterable[tuple[str, Mapping[str, Any]]], origin: str) -> Demand:
    """Each row comes with its place. `src_nic`, `dst_nic`, `job` and `phase` are optional."""
    rows, numbers, jobs = list(rows), [], []
    # Where telemetry names no NIC it gives the GPU's index, and several GPUs may share one NIC.
    rails = rail_map(fabric, [row for _, row in rows], fold=origin == "store")
    for place, row in rows:
        with located(place):
            numbers.append((*endpoints(rails, row), _size(row["bytes"])))
        jobs.append(str(row["job"]) if row.get("job") else None)
    src, dst, sizes = np.array(numbers, np.int64).reshape(-1, 3).T
    phases = [str(row["phase"]) if row.get("phase") else None for _, row in rows]
    return Demand(src, dst, sizes, jobs, origin, notes=rails.notes, phases=phases if any(phases) else None)


def rail_map(fabric: Fabric, rows: Sequence[Mapping[str, Any]], fold: bool = False) -> RailMap:
    return RailMap(
        fabric, ((row[end], row.get(f"{end}_nic")) for row in rows for end in ("src", "dst")), fold
    )


def endpoints(rails: RailMap, row: Mapping[str, Any]) -> tuple[int, int]:
    return rails.endpoint(row["src"], row.get("src_nic")), rails.endpoint(row["dst"], row.get("dst_nic"))


def _size(value: Any) -> int:
    try:
        size = int(value) if str(value).isdecimal() else round(float(value))
    except (TypeError, ValueError, OverflowError):
        size = -1
    if not 0 <= size < MAX_BYTES:
        raise LaggardError(f"bytes is '{value}', not a number from 0 to {MAX_BYTES:.1e}")
    return size
