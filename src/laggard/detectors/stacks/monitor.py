"""Keeps each rank's latest stack samples, for the detectors that have found a rank to ask about."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from laggard.detectors.context import Context
from laggard.detectors.contract import ClosedSteps, JobDetector, OpenStep
from laggard.detectors.stacks import profiles, standstill
from laggard.detectors.stacks.difference import StackDifference
from laggard.detectors.stacks.profiles import Profile
from laggard.detectors.stats.arrays import mean, median
from laggard.detectors.stats.grouping import factorize

_ROWS_IN_ALL = 400_000
_ROWS_OF_A_RANK = (24, 1024)
_PEERS_COMPARED = 64
_COLUMNS = ("rank", "step", "time_ns", "samples", "id")


def _no_rows() -> pl.DataFrame:
    return pl.DataFrame(schema=dict.fromkeys(_COLUMNS, pl.Int64))


@dataclass
class StackMonitor(JobDetector):
    rows: pl.DataFrame = field(default_factory=_no_rows)
    """Of `stacks`, with an id for the text, because all ranks repeat the same few stacks."""
    texts: dict[int, str] = field(default_factory=dict)
    _open_step: OpenStep | None = field(default=None, init=False)

    def read(self, context: Context, closed: ClosedSteps) -> None:
        stacks = closed.window.stacks
        if stacks.height:
            ids = {text: _id_of(text) for text in stacks["stack"].unique()}
            self.texts |= {id_: text for text, id_ in ids.items()}
            added = stacks.with_columns(id=pl.col("stack").replace_strict(ids, return_dtype=pl.Int64))
            self.rows = pl.concat([self.rows, added.select(_COLUMNS)])

    def refresh(self, context: Context) -> None:
        if self.rows.is_empty():
            return
        most = int(np.clip(_ROWS_IN_ALL // max(context.layout.size, 1), *_ROWS_OF_A_RANK))
        rows = self.rows[factorize(self.rows["rank", "time_ns", "id"].hash_rows().to_numpy())[1]]
        if np.bincount(rows["rank"].to_numpy()).max() > most:
            closed = pl.col("step") <= context.step
            # The rows of one report have one time, and are kept or dropped together.
            age = pl.when(closed).then(pl.col("time_ns")).rank("min", descending=True).over("rank")
            rows = rows.filter(~closed | (age <= most))
        self.rows = rows.rechunk()
        self.texts = {id_: self.texts[id_] for id_ in self.rows["id"].unique()}

    def check(self, context: Context, open_step: OpenStep) -> None:
        self._open_step = open_step

    def slow(self, context: Context, ranks: Sequence[int], first_step: int) -> StackDifference | None:
        """How ranks that are slow since `first_step` spend their time. None if there are no samples."""
        if self.rows.is_empty():
            return None
        peers = _peers(context, ranks)
        since = pl.col("step").is_between(first_step, context.step)
        own = self._samples(ranks, since)
        usual = self._samples(peers, since) if peers else self._samples(ranks, pl.col("step") < first_step)
        if not (own and usual):
            return None
        return profiles.compare(Profile(own), Profile(usual), _lateness(context, ranks, peers, first_step))

    def stuck(self, context: Context, ranks: Sequence[int]) -> StackDifference | None:
        """Where `ranks` and all the others are, in a job that stands still. None if no rank says.

        Call it from `check`. `ranks` is empty where nobody is known to hold the job up.
        """
        ranks_by_stack = self._standing()
        if not ranks_by_stack:
            return None
        usual = self._samples(_peers(context, ranks), pl.lit(True)) if ranks else {}
        return standstill.group(ranks_by_stack, set(ranks), Profile(usual))

    def _samples(self, ranks: Sequence[int], steps: pl.Expr) -> dict[str, int]:
        rows = self.rows.filter(pl.col("rank").is_in(list(ranks)), steps).unique(["rank", "time_ns", "id"])
        sums = rows.group_by("id").agg(pl.col("samples").sum())
        return {self.texts[id_]: samples for id_, samples in sums.iter_rows()}

    def _standing(self) -> dict[str, list[int]]:
        """Each rank's latest stack, if it was seen after the rank's last step. A frozen process has none."""
        if self._open_step is None or not (self.rows.height or self._open_step.stacks.height):
            return {}
        columns = ["rank", "time_ns", "samples", "stack"]
        is_latest = pl.col("time_ns") == pl.col("time_ns").max().over("rank")
        texts = pl.DataFrame(list(self.texts.items()), {"id": pl.Int64, "stack": pl.String}, orient="row")
        kept = self.rows.filter(is_latest).join(texts, on="id").select(columns)
        ends = self._open_step.last_steps.select("rank", "end_ns")
        standing = (
            pl.concat([kept, self._open_step.stacks.select(columns)])
            .filter(is_latest)
            .join(ends, on="rank", how="left")
            .filter((pl.col("time_ns") > pl.col("end_ns")).fill_null(True))
            .sort("samples", "stack")
            .unique("rank", keep="last")
        )
        return dict(standing.group_by("stack").agg("rank").iter_rows())


def _id_of(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest())


def _peers(context: Context, ranks: Sequence[int]) -> list[int]:
    """An even sample of the other ranks that do the same work."""
    others = context.layout.peers.of(ranks[0])
    others[list(ranks)] = False
    found = np.flatnonzero(others)
    peers: list[int] = found[:: max(1, found.size // _PEERS_COMPARED)].tolist()
    return peers


def _lateness(context: Context, ranks: Sequence[int], peers: list[int], first_step: int) -> float:
    """How much more of a step the ranks take than their peers. 0 where own times do not show it."""
    recent = context.recent
    slots = recent.slots(since=first_step)
    if not (peers and slots.size) or max(*ranks, *peers) >= recent.own.shape[1]:
        return 0.0
    step_ns = recent.step_ns[slots, None]
    own = mean((recent.times(recent.own, slots, list(ranks)) / step_ns).ravel())
    usual = median((recent.times(recent.own, slots, peers) / step_ns).ravel())
    return own - usual if own > usual else 0.0
