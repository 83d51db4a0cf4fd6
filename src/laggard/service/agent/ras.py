"""Asks NCCL's RAS on this node how far each rank has got, while a job that runs here stands still."""

import ipaddress
import logging
import socket
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from laggard.files import limits
from laggard.ingest.live.tail import warn_once
from laggard.ingest.merge.sink import Owner
from laggard.ingest.readers.ras.reports import RasReport, parse_reports
from laggard.schema.errors import LaggardError
from laggard.schema.tables import Batch, split_by_attempt
from laggard.schema.wording import listed

log = logging.getLogger(__name__)

STALL_S = 30.0
"""It asks after this long without a finished step or operation."""
_AGAIN_S = 10.0
"""The answers stand in for heartbeats, so they come as often."""
_TIMEOUT_S = 30
# A version without JSON refuses the first line, and answers the second in text.
_REQUEST = b"SET FORMAT json\nVERBOSE STATUS\n"
_MOVING = ("steps", "collectives", "transfers")


def loopback_address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    host = "127.0.0.1" if host == "localhost" else host.strip("[]")
    try:
        if ipaddress.ip_address(host).is_loopback and 0 < int(port) < 1 << 16:
            return host, int(port)
    except ValueError:
        pass
    raise LaggardError(f"--ras {text}: give a loopback address and a port, such as localhost:28028")


@dataclass
class _Watched:
    moved_at_s: float
    asked_at_s: float = 0.0
    ranks: set[int] = field(default_factory=set)
    """Those on this node."""
    has_heartbeats: bool = False
    answers: list[str] = field(default_factory=list)

    @property
    def asks(self) -> bool:
        """Any node answers for the whole job, so only nodes 0, 1, 2, 4, 8 and so on ask."""
        place = min(self.ranks, default=0) // max(len(self.ranks), 1)
        return place & (place - 1) == 0


class RasWatch:
    """`notice` and `ask` may run in different threads."""

    def __init__(self, address: tuple[str, int], saved: Path, stall_s: float = STALL_S) -> None:
        """The last two answers of a stall are kept in the file `saved`, which `laggard replay` reads."""
        self._address, self._saved, self._stall_s = address, saved, stall_s
        self._jobs: dict[Owner, _Watched] = {}
        self._lock = threading.Lock()

    def notice(self, batches: Iterable[Batch]) -> None:
        """Takes the rows that this node's files gave."""
        with self._lock:
            for batch in batches:
                for (job, attempt), rows in split_by_attempt(batch.rows).items():
                    self._notice((job, attempt), batch.table, rows)

    def _notice(self, owner: Owner, table: str, rows: pl.DataFrame) -> None:
        if table == "events" and rows["event"].is_in(["finished", "crashed"]).any():
            self._jobs.pop(owner, None)
        if table not in (*_MOVING, "progress"):
            return
        watched = self._jobs.setdefault(owner, _Watched(time.monotonic()))
        watched.ranks.update(rows["src_rank" if table == "transfers" else "rank"].drop_nulls().unique())
        watched.has_heartbeats |= table == "progress"
        if table in _MOVING:
            watched.moved_at_s = time.monotonic()
            if watched.answers:
                watched.answers = []
                self._saved.unlink(missing_ok=True)

    def ask(self) -> list[Batch]:
        """Rows for the jobs that stand still and have no heartbeats of their own."""
        now_s = time.monotonic()
        with self._lock:
            due = {
                owner: watched
                for owner, watched in self._jobs.items()
                if watched.asks
                and now_s - watched.moved_at_s >= self._stall_s
                and now_s - watched.asked_at_s >= min(self._stall_s, _AGAIN_S)
            }
            for watched in due.values():
                watched.asked_at_s = now_s
        if not due:
            return []
        try:
            answer = self._answer()
        except ConnectionRefusedError:  # No NCCL process is left, or its NCCL has no RAS.
            with self._lock:
                self._jobs = {owner: watched for owner, watched in self._jobs.items() if owner not in due}
            return []
        except OSError as error:
            raise LaggardError(f"NCCL's RAS does not answer: {error}") from None
        if not (reports := parse_reports(answer)):
            raise LaggardError(f"NCCL's RAS gave no report: {answer.strip()[:80]!r}")
        silent = [f"process {process.pid} on {process.host}" for process in reports[-1].silent]
        jobs = listed([job for job, _ in due])
        warn_once(f"{jobs} stands still. Not answering NCCL's RAS: {listed(silent) or 'none'}")
        with self._lock:
            still = {owner: watched for owner, watched in due.items() if watched.moved_at_s <= now_s}
            for watched in still.values():
                watched.answers = [*watched.answers[-1:], answer]
                self._save(watched.answers)
        unheard = [owner for owner, watched in still.items() if not watched.has_heartbeats]
        return [batch for owner in unheard for batch in _as_heartbeats(reports[-1], owner)]

    def _answer(self) -> str:
        with socket.create_connection(self._address, _TIMEOUT_S) as connection:
            connection.sendall(_REQUEST)
            with connection.makefile("rb") as reply:
                return reply.read(limits.DOCUMENT_BYTES).decode(errors="replace")

    def _save(self, answers: list[str]) -> None:
        try:
            self._saved.write_text("\n".join(answers))
        except OSError as error:
            log.warning("%s: %s", self._saved, error.strerror)


def _as_heartbeats(report: RasReport, owner: Owner) -> list[Batch]:
    """RAS counts launches alone. No rank can have finished what some rank of its group has not launched."""
    job, attempt = owner
    # A job that is named after a communicator has that one's ranks.
    _, named, digits = job.rpartition("/0x")
    numbering = report.world
    if named:
        hashes = {
            each.name.partition(":")[0].removeprefix("0x").lstrip("0"): each for each in report.communicators
        }
        numbering = hashes.get(digits.lstrip("0"))
    if numbering is None:
        return []
    rank_of = {process: rank for rank, process in numbering.processes.items()}
    members, beats = [], []
    for communicator in report.communicators:
        ranks = {own: rank_of[each] for own, each in communicator.processes.items() if each in rank_of}
        if communicator is numbering:
            ranks = {own: own for own in range(communicator.size)}
        totals = communicator.totals()
        if set(ranks) != set(range(communicator.size)) or not totals:
            continue
        finished = max(min(totals.values()) - bool(communicator.missing), 0)
        members += [(communicator.name, rank) for rank in ranks.values()]
        beats += [(communicator.name, ranks[own_rank], count, finished) for own_rank, count in totals.items()]
    if not beats:
        return []
    whose = {"job": pl.lit(job), "attempt": pl.lit(attempt)}
    groups = pl.DataFrame(members, ["group", "rank"], orient="row").with_columns(**whose)
    progress = pl.DataFrame(beats, ["group", "rank", "entered_seq", "finished_seq"], orient="row")
    return [
        Batch.of("groups", groups),
        Batch.of("progress", progress.with_columns(time_ns=time.time_ns(), **whose)),
    ]
