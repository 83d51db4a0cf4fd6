"""Traffic plans, format 1."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from os import PathLike
from pathlib import Path
from typing import Any

import polars as pl

from laggard.schema.errors import LaggardError
from laggard.schema.records import from_plain
from laggard.schema.text import read_text
from laggard.schema.wording import counted

FORMAT = 1

_TEXT, _INT, _REAL = pl.String(), pl.Int64(), pl.Float64()

# fmt: off
FLOWS = pl.Schema({
    "src": _TEXT, "dst": _TEXT, "bytes": _INT, "path": pl.List(_TEXT),
    "src_nic": _INT, "dst_nic": _INT, "job": _TEXT, "source_port": _INT, "weight": _REAL, "phase": _TEXT,
})
"""A row per connection. `path` runs from `src` to `dst`. The connection is to carry `bytes` x `weight`.
Connections of different phases do not run at the same time."""

LINKS = pl.Schema({
    "link": _TEXT, "start": _TEXT, "end": _TEXT, "tier": _TEXT, "gbps": _REAL, "nominal_gbps": _REAL,
    "ecmp_bytes": _REAL, "planned_bytes": _REAL,
})
"""A row per directed link that is loaded or damaged. `start` and `end` are nodes or switches, and `tier` is
host, leaf-spine, spine-core, mesh or rail. `ecmp_bytes` is for the hash seed with the median time."""
# fmt: on


@dataclass(frozen=True)
class Seconds:
    """How long the busiest link needs, summed over the phases."""

    planned: float
    ecmp: float
    """The mean over hash seeds."""
    lower_bound: float


@dataclass(kw_only=True, repr=False)
class _Head:
    id: str
    created_at: str
    demand: str
    """Where the connections came from: flows, jobs or store."""
    fabric: dict[str, Any]
    """`kind` and `nodes`; `leaves`, `spines` and `cores` for a Clos; `width`, `height`, `mesh` and `rails`
    for RailX, whose nodes are listed row by row."""
    seconds: Seconds
    moved: int | None = None
    """In a re-plan, the connections whose path changed."""
    notes: list[str] = field(default_factory=list)
    phases: dict[str, float] = field(default_factory=dict)
    """The planned seconds of each."""


@dataclass(kw_only=True, repr=False)
class Plan(_Head):
    """A path for every connection, and its predicted time. `flows` and `links` are polars frames."""

    flows: pl.DataFrame
    links: pl.DataFrame

    def summary(self) -> str:
        planned, ecmp, bound = self.seconds.planned, self.seconds.ecmp, self.seconds.lower_bound
        connections = counted(self.flows.height, "connection")
        if not planned:
            return f"{connections}; none puts a byte on the fabric."
        gap = planned / bound - 1
        verdict = (
            "No plan can do better"
            if gap < 1e-9
            else f"That is at most {max(gap, 1e-3):.1%} above the best possible"
        )
        return (
            f"{connections}: {planned:.4g} s as planned, {ecmp:.4g} s under ECMP "
            f"({ecmp / planned:.2f}x as long). {verdict}."
        )

    def __repr__(self) -> str:
        return f"Plan({self.summary()})"

    def head(self) -> dict[str, Any]:
        """All but the frames, as plain data."""
        head = {each.name: getattr(self, each.name) for each in fields(_Head)}
        return {"format": FORMAT} | head | {"seconds": asdict(self.seconds)}

    def document(self, with_links: bool = False) -> dict[str, Any]:
        """What `plan --json` prints. A connection has no key for what it lacks."""
        flows = [
            {key: value for key, value in row.items() if value is not None} for row in self.flows.to_dicts()
        ]
        return self.head() | {"flows": flows} | ({"links": self.links.to_dicts()} if with_links else {})

    @classmethod
    def from_head(cls, head: Mapping[str, Any], flows: pl.DataFrame, links: pl.DataFrame) -> "Plan":
        return cls(**vars(from_plain(_Head, head)), flows=flows, links=links)

    @classmethod
    def from_document(cls, document: Any, source: object) -> "Plan":
        try:
            if document["format"] > FORMAT:
                raise LaggardError(
                    f"{source}: a plan in format {document['format']}; upgrade Laggard to read it"
                )
            flows = pl.DataFrame(document["flows"], FLOWS)
            if flows.drop("job", "source_port", "phase").drop_nulls().height < flows.height:
                raise KeyError("flows")
            return cls.from_head(document, flows, pl.DataFrame(document.get("links", []), LINKS))
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError, pl.exceptions.PolarsError):
            raise LaggardError(f"{source}: not a plan as `laggard plan --json` prints it") from None


def load_plan(source: Plan | str | PathLike[str]) -> Plan:
    """A file has what `plan --json` prints."""
    if isinstance(source, Plan):
        return source
    try:
        document = json.loads(read_text(Path(source)))
    except (ValueError, RecursionError) as error:
        raise LaggardError(f"{source}: not valid JSON: {error}") from None
    return Plan.from_document(document, source)
