"""How results are asked for, whether a database or a server answers."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Protocol

from laggard.schema.errors import LaggardError
from laggard.schema.findings import Finding, InputReport, JobSummary

if TYPE_CHECKING:
    import polars as pl

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


class NotFoundError(LaggardError):
    """Nothing stored has the name that was asked for."""


@dataclass(frozen=True)
class Selection:
    job: str | None = None
    node: str | None = None
    since: str | None = None
    """A date, a time or an age, as `parse_since` takes it."""
    open: bool = False


@dataclass
class Report:
    """What `replay` and `findings` print."""

    jobs: list[JobSummary]
    findings: list[Finding]
    input: InputReport


class ResultSource(Protocol):
    def report(self, selection: Selection) -> Report: ...

    def finding(self, id_prefix: str) -> Finding: ...

    def frame(self, table: str) -> "pl.DataFrame": ...


def parse_since(text: str) -> datetime:
    """UTC, without a zone, from an age such as `90m` or from an ISO date or time."""
    try:
        if age := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", text.strip()):
            moment = datetime.now(UTC) - timedelta(seconds=float(age[1]) * _UNIT_SECONDS[age[2]])
        else:
            moment = datetime.fromisoformat(text.strip())
        return (moment.astimezone(UTC) if moment.tzinfo else moment).replace(tzinfo=None)
    except (ValueError, OverflowError):
        raise LaggardError(
            f"--since {text!r}: give an age such as 90m, 12h or 7d, or a UTC time such as 2026-03-02T03:00"
        ) from None
