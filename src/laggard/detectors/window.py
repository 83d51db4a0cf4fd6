"""What a detector sees and what it says. These three names are public."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

import polars as pl

from laggard.schema.tables import TABLES

OWN_TIMES = pl.Schema(
    {
        "step": pl.Int64,
        "rank": pl.Int64,
        "node": pl.String,
        "peer_group": pl.Int64,
        "own_ns": pl.Float64,
        "fair_ns": pl.Float64,
    }
)
USER_WINDOW_STEPS = 4
"""A user's detector is given this many steps at a time, and its alarms count from the last of them."""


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
    own_times: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=OWN_TIMES))
    """What the built-in detectors and the baselines start from: a row for each rank and timed training step.

    `own_ns` is the time outside waiting for other ranks, and `fair_ns` what that would be with the peers'
    share of the tokens. Ranks with one `peer_group` do the same work.
    """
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
