"""The connections to plan."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from laggard.fabric import Fabric
from laggard.fabric.arrays import Floats, Ints
from laggard.planner.tables import located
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

    @property
    def sizes(self) -> Floats:
        return self.bytes.astype(np.float64)

    def pairs(self) -> Ints:
        """A label that connections share if they stripe one transfer: the same job, NICs and size."""
        labels: dict[tuple[str | None, int, int, int], int] = {}
        keys = zip(self.jobs, self.src.tolist(), self.dst.tolist(), self.bytes.tolist(), strict=True)
        return np.array([labels.setdefault(key, len(labels)) for key in keys], np.int64)


def demand_from_rows(fabric: Fabric, rows: Iterable[tuple[str, Mapping[str, Any]]], origin: str) -> Demand:
    """Each row comes with its place. `src_nic`, `dst_nic` and `job` are optional."""
    numbers, jobs = [], []
    for place, row in rows:
        with located(place):
            numbers.append((endpoint(fabric, row, "src"), endpoint(fabric, row, "dst"), _size(row["bytes"])))
        jobs.append(str(row["job"]) if row.get("job") else None)
    src, dst, sizes = np.array(numbers, np.int64).reshape(-1, 3).T
    return Demand(src, dst, sizes, jobs, origin)


def endpoint(fabric: Fabric, row: Mapping[str, Any], end: str) -> int:
    node, nic = fabric.node_number(str(row[end])), nic_number(row.get(f"{end}_nic"))
    if nic >= fabric.nics_per_node:
        raise LaggardError(
            f"{row[end]} has no NIC '{row[f'{end}_nic']}': the fabric gives each node "
            f"{fabric.nics_per_node}, counted from 0 (see nics_per_node)"
        )
    return node * fabric.nics_per_node + nic


def nic_number(name: object) -> int:
    """The number that ends a name such as `3` or `mlx5_3`; 0 for none."""
    if name is None or name == "":
        return 0
    if not (match := re.search(r"(?<![-.0-9])[0-9]{1,9}$", str(name))):
        raise LaggardError(f"NIC '{name}' does not end in its number")
    return int(match[0])


def _size(value: Any) -> int:
    try:
        size = int(value) if str(value).isdecimal() else round(float(value))
    except (TypeError, ValueError, OverflowError):
        size = -1
    if not 0 <= size < MAX_BYTES:
        raise LaggardError(f"bytes is '{value}', not a number from 0 to {MAX_BYTES:.1e}")
    return size
