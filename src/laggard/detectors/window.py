"""What a detector sees and what it says. These three names are public."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

import polars as pl

from laggard.schema.tables import TABLES


@dataclass(frozen=True, kw_only=True)
class Window:
    """The telemetry of one job attempt for the steps just closed, as polars frames.

    `ranks` and `groups` are the whole layout. `progress`, `events` and `settings` are the rows that arrived
    since the last window. The other tables hold no repeated rows, and `step` is filled in all of them, though
    in `stacks` it may lie outside the window. `duration_ns` is filled wherever a start and an end give it.
    A window with no steps has None for both bounds.
    """

    job: str
    attempt: int
    first_step: int | None
    last_step: int | None
    ranks: pl.DataFrame
    groups: pl.DataFrame
    events: pl.DataFrame
    steps: pl.DataFrame
    collectives: pl.DataFrame
    progress: pl.DataFrame
    transfers: pl.DataFrame
    gpus: pl.DataFrame
    nics: pl.DataFrame
    stacks: pl.DataFrame = field(default_factory=TABLES["stacks"].frame)
    settings: pl.DataFrame = field(default_factory=TABLES["settings"].frame)


@dataclass(frozen=True)
class Alarm:
    """`node` is unhealthy, judging by the data up to `step`. A higher `score` means surer."""

    node: str
    step: int
    score: float = 1.0


class Detector(Protocol):
    """Made once per job with no arguments, then given each window in order."""

    def update(self, window: Window) -> Iterable[Alarm]: ...
