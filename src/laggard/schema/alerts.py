"""What one destination has been told, and what it is still to be told."""

from dataclasses import dataclass, field
from typing import Literal

Level = Literal["warning", "failure", "success"]
"""Apprise's types of message. `success` closes the alert, where the service has such a thing."""


@dataclass
class Letter:
    key: str
    """The same in every message of one alert."""
    level: Level
    title: str
    body: str
    link: str = ""
    queued_s: float = 0.0
    is_start: bool = False


@dataclass
class Alert:
    key: str
    job: str
    attempt: int
    topic: str
    """`stopped`, `slowed`, or else the findings' kind."""
    findings: list[str]
    """The ids of all that it has stood for."""
    changed_s: float
    state: Literal["open", "failed", "closed"] = "open"
    """`failed`: the job died, and only a retraction can follow. `closed` is kept to prevent a repeat."""
    # These are as last seen, since a finding that is over no longer says whom it blamed.
    lead: str = ""
    headline: str = ""
    cost: str = ""


@dataclass
class Ledger:
    since_s: float
    """When the destination was first configured."""
    alerts: list[Alert] = field(default_factory=list)
    outbox: list[Letter] = field(default_factory=list)
