"""How an attempt ended, as rows of the telemetry tables."""

from dataclasses import dataclass, field

from laggard.ingest.merge.quotes import Quote
from laggard.ingest.readers.job_output.watchdog import GroupPosition
from laggard.schema.exit_reasons import Reason


@dataclass(frozen=True)
class Event:
    """A row of `events`."""

    event: str
    message: str
    reason: Reason | None = None
    rank: int | None = None
    node: str | None = None
    peer: int | None = None


@dataclass
class Ending:
    events: list[Event] = field(default_factory=list)
    quotes: list[Quote] = field(default_factory=list)
    positions: list[GroupPosition] = field(default_factory=list)
    members: dict[str, set[int]] = field(default_factory=dict)
    """Of the groups in `positions`, the silent ones included."""
    is_comparable: bool = True
    """False where too few ranks reported for their counters to show who is missing."""
    notes: list[str] = field(default_factory=list)
    restart_helps: bool | None = None
    """Where a user's rule says so."""
