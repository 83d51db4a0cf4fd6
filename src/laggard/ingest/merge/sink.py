"""Where readers put what they read: rows, notes, and the files that they had to skip."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import polars as pl

from laggard.files.input_file import READ_ERRORS, InputFile, folder_name, printable
from laggard.ingest.hosts import Hosts
from laggard.ingest.merge.order import AttemptRows
from laggard.ingest.merge.quotes import Quotes
from laggard.ingest.merge.spool import Spool, SpoolError
from laggard.schema.config.log_rules import LogRule
from laggard.schema.errors import LaggardError
from laggard.schema.findings import InputReport, SkippedFile
from laggard.schema.progress import OnProgress
from laggard.schema.tables import TABLES, split_by_attempt
from laggard.schema.validation import Problem, conform

RUN_ROWS = 250_000
"""Rows are held until there are this many, so that small files cost no more than large ones."""
_MAX_KINDS_SHOWN = 30

Parsed = TypeVar("Parsed")
Owner = tuple[str, int]
"""A job and one of its attempts."""


@dataclass
class _Tally:
    first: Problem
    place: str
    rows: int = 0


class RowSink:
    def __init__(
        self,
        spool: Spool,
        job: str | None,
        on_progress: OnProgress,
        hosts: Hosts | None,
        log_rules: Sequence[LogRule] = (),
    ) -> None:
        self.given_job, self.log_rules = job, log_rules
        self.quotes = Quotes()
        self.restart_helps: dict[Owner, bool] = {}
        """Where a user's rule says so."""
        self.yearless_end_ns: int | None = None
        """When a job ended whose output gives no year, as `yearless_ns` reads it."""
        self.attempts: dict[tuple[str | None, int], AttemptRows] = {}
        self.seen_ranks: dict[Owner, set[int]] = {}
        self.recorded: dict[Path, set[Owner]] = {}
        """The attempts that recordings name, by the folder that the user gave."""
        self.gpu_at_slot: dict[tuple[str, str], int] = {}
        """A GPU's index by its node and PCI address."""
        self.world_sizes: dict[Owner, int] = {}
        """For sources that know the job's size without seeing it start."""
        self.last: list[Callable[[], None]] = []
        """Reading that waits until every reader has had its turn."""
        self.total_bytes = 0
        self._spool, self._on_progress, self._hosts = spool, on_progress, hosts
        self._report = InputReport()
        self._skipped: dict[Path, str] = {}
        self._unread: dict[Path, str] = {}
        self._read: set[Path] = set()
        self._tallies: dict[tuple[str, bool], _Tally] = {}
        self._held: dict[str, list[pl.DataFrame]] = {}
        self._held_rows = self._done_bytes = 0

    def owner(self, source: InputFile) -> Owner:
        """Whose rows these are, for a format that does not say: the job recorded beside it, or its folder."""
        recorded = self.recorded.get(source.folder) or set().union(*self.recorded.values())
        jobs = {job for job, _ in recorded}
        job = self.given_job or (jobs.pop() if len(jobs) == 1 else folder_name(source.folder))
        return job, max((attempt for name, attempt in recorded if name == job), default=0)

    def add(self, table: str, rows: pl.DataFrame) -> None:
        """Takes valid rows."""
        self._report.rows += rows.height
        self.hold(table, rows)

    def emit(
        self,
        source: InputFile,
        table: str,
        data: pl.DataFrame | Mapping[str, Any],
        owner: Owner | None = None,
    ) -> None:
        """Takes rows made from another tool's output, which may not know a rank's node or a GPU's index."""
        rows = data if isinstance(data, pl.DataFrame) else pl.DataFrame(dict(data), strict=False)
        if rows.is_empty():
            return
        self._read.add(source.path)
        if owner is not None:
            rows = rows.with_columns(job=pl.lit(owner[0]), attempt=owner[1])
        conformed = conform(table, rows, optional=("node",) if table == "ranks" else ("gpu",))
        for problem in conformed.problems:
            self.complain(problem, str(source.path))
        self.add(table, conformed.rows)

    def hold(self, table: str, rows: pl.DataFrame) -> None:
        if rows.height:
            self._held.setdefault(table, []).append(rows)
            self._held_rows += rows.height
        if self._held_rows >= RUN_ROWS:
            self.flush()

    def flush(self) -> None:
        held, self._held, self._held_rows = self._held, {}, 0
        for table, frames in held.items():
            for (job, attempt), rows in split_by_attempt(pl.concat(frames)).items():
                if (job, attempt) not in self.attempts:
                    self.attempts[job, attempt] = AttemptRows(self._spool, job, attempt)
                self.attempts[job, attempt].add(table, rows)
                if self._hosts and job is not None:
                    seen = self.seen_ranks.setdefault((job, attempt), set())
                    for name in {"rank", "src_rank", "dst_rank"} & TABLES[table].columns.keys():
                        seen.update(rows[name].drop_nulls().unique())

    def nodes(self) -> set[str]:
        """The nodes that ranks are known to run on so far."""
        self.flush()
        placed = {node for each in self.attempts.values() for node in each.table("ranks")["node"] if node}
        return placed | set(self._hosts.names if self._hosts else ())

    def has_steps(self, owner: Owner) -> bool:
        """Whether some source has timed the steps of single ranks."""
        self.flush()
        return owner in self.attempts and self.attempts[owner].has_rank_steps

    def has_collectives(self, owner: Owner) -> bool:
        self.flush()
        return owner in self.attempts and self.attempts[owner].has_collectives

    def placed_ranks(self, owner: Owner) -> pl.DataFrame:
        """The `rank` and `node` of those whose node is known so far."""
        self.flush()
        ranks = self.attempts[owner].table("ranks") if owner in self.attempts else TABLES["ranks"].frame()
        return ranks.select("rank", "node").drop_nulls().unique("rank")

    def has_timings(self, owner: Owner) -> bool:
        """Whether some source has timed single ranks' steps or collectives."""
        self.flush()
        return owner in self.attempts and self.attempts[owner].has_timings

    def has_rows(self, job: str) -> bool:
        self.flush()
        return any(name == job for name, _ in self.attempts)

    def has_progress(self, owner: Owner) -> bool:
        self.flush()
        return owner in self.attempts and self.attempts[owner].has_progress

    def latest_ns(self, owner: Owner | None = None) -> int:
        """The last time at which this attempt, or any, is known to have run; or 0."""
        self.flush()
        jobs = (each for key, each in self.attempts.items() if key[0] is not None and owner in (None, key))
        return max((each.latest_ns for each in jobs), default=0)

    def ranks_known(self, owner: Owner) -> int:
        """The least number of ranks that the attempt can have, from what was read so far."""
        self.flush()
        ranks: list[int] = (
            self.attempts[owner].table("ranks")["rank"].to_list() if owner in self.attempts else []
        )
        return max(ranks, default=-1) + 1

    def learn_gpus(self, rows: pl.DataFrame) -> None:
        """From rows with `node`, `gpu` and `pci_slot`."""
        for node, slot, gpu in rows.select("node", "pci_slot", "gpu").drop_nulls().unique().iter_rows():
            self.gpu_at_slot[node, slot] = gpu

    def note(self, text: str) -> None:
        if text not in self._report.notes:
            self._report.notes.append(text)

    def complain(self, problem: Problem, place: str) -> None:
        """Counts rows with one defect. The first place stands for all in the notes."""
        self._tallies.setdefault(
            (problem.reason, problem.rejected), _Tally(problem, place)
        ).rows += problem.rows
        self._report.rejected_rows += problem.rows * problem.rejected

    def skip(self, path: Path, reason: str) -> None:
        self._skipped.setdefault(path, reason)

    def skip_unless_read(self, source: InputFile, reason: str) -> None:
        """For a file in which another reader may find something."""
        self._unread[source.path] = reason

    @contextmanager
    def guard(self, source: InputFile) -> Iterator[None]:
        """A file that cannot be read is listed, and the others are still read."""
        rows_before = self._report.rows
        try:
            yield
        except SpoolError:
            raise
        except READ_ERRORS as error:
            kept = self._report.rows - rows_before
            self.skip(
                source.path, _reason(error) + (f"; the {kept:,} rows before that were kept" if kept else "")
            )

    def each(
        self, sources: Iterable[InputFile], parse: Callable[[InputFile], Parsed]
    ) -> Iterator[tuple[InputFile, Parsed]]:
        """Every file that `parse` can read, with its result."""
        for source in sources:
            parsed = []
            with self.guard(source):
                parsed.append((source, parse(source)))
            self.advance(source.size)
            yield from parsed

    def advance(self, read_bytes: int) -> None:
        self._done_bytes += read_bytes
        self._on_progress("Reading", min(self._done_bytes, self.total_bytes), self.total_bytes)

    def report(self) -> InputReport:
        tallies = sorted(self._tallies.values(), key=lambda tally: (not tally.first.rejected, -tally.rows))
        problems = [
            f"{tally.rows:,} {'row' if tally.rows == 1 else 'rows'} "
            f"{'rejected' if tally.first.rejected else 'kept in part'}: {tally.first}, first in {tally.place}"
            for tally in tallies[:_MAX_KINDS_SHOWN]
        ]
        reasons = {path: why for path, why in self._unread.items() if path not in self._read} | self._skipped
        skipped = [SkippedFile(printable(str(path)), why) for path, why in sorted(reasons.items())]
        notes = [printable(note) for note in problems + self._report.notes]
        return replace(self._report, skipped_files=skipped, notes=notes)


def _reason(error: BaseException) -> str:
    if isinstance(error, LaggardError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return f"it is cut short or damaged ({str(error).strip().partition(chr(10))[0][:120]})"
