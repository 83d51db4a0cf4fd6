"""Reads everything under some paths, and gives it back as one ordered stream."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import groupby
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from laggard.files.discovery import find_sources
from laggard.ingest.hosts import Hosts, load_hosts
from laggard.ingest.merge.order import AttemptRows, SortedAttempt
from laggard.ingest.merge.sink import RowSink
from laggard.ingest.merge.spool import Spool
from laggard.ingest.readers import read_sources
from laggard.ingest.readers.common.first_error import first_error
from laggard.schema.config.log_rules import LogRule
from laggard.schema.errors import LaggardError
from laggard.schema.findings import Finding, InputReport
from laggard.schema.kinds import KINDS
from laggard.schema.progress import OnProgress, no_progress
from laggard.schema.restarts import restart_helps, with_restart_answer
from laggard.schema.tables import TABLES, Batch

_REASONS_SHOWN = 5


@dataclass(eq=False)
class JobRows:
    """The attempts of one job, or the samples from nodes that run none."""

    attempts: list[SortedAttempt]

    @property
    def rows(self) -> int:
        return sum(run.height for attempt in self.attempts for run in attempt.runs)

    @property
    def steps(self) -> int:
        return sum(attempt.step_ends.height for attempt in self.attempts)

    def copied(self) -> "JobRows":
        """One that can be sent to another process."""
        return JobRows([attempt.copied() for attempt in self.attempts])

    def batches(self) -> Iterator[Batch]:
        """Attempt by attempt: its layout, then ranges of whole steps, each with its `steps` rows last.

        Rows without a step come in time order, before the first range that ends after them.
        """
        for attempt in self.attempts:
            yield from attempt.batches()


class Logs:
    def __init__(self, out: RowSink, report: InputReport) -> None:
        self.report, self._out = report, out
        attempts = sorted(out.attempts.values(), key=lambda each: (each.job is None, each.job, each.attempt))
        self.jobs = [
            JobRows([attempt.sorted() for attempt in own])
            for _, own in groupby(attempts, lambda each: each.job)
        ]
        """In the order of their names. Samples from nodes that run no job come last, with a null job."""

    def batches(self) -> Iterator[Batch]:
        for job in self.jobs:
            yield from job.batches()

    def annotate(self, finding: Finding) -> Finding:
        """Adds the lines behind a finding from these rows, and whether a plain restart is likely to help."""
        if not (quotes := self._out.quotes.behind(finding)):
            # A recording gives the same findings replayed as streamed.
            return finding
        owner = finding.job, finding.attempt
        attempt = self._out.attempts.get(owner) if finding.kind == "rank_crash" else None
        helps = restart_helps(finding, *first_error(attempt)) if finding.status == "open" else None
        if KINDS[finding.kind].stops_job:
            helps = self._out.restart_helps.get(owner, helps)
        return with_restart_answer(replace(finding, quotes=quotes), helps)


@contextmanager
def read_logs(
    paths: Iterable[str | PathLike[str]],
    job: str | None = None,
    hosts: str | PathLike[str] | None = None,
    nodelist: str | None = None,
    on_progress: OnProgress = no_progress,
    log_rules: Sequence[LogRule] = (),
) -> Iterator[Logs]:
    """Raises LaggardError if nothing is usable. `job`, `hosts` and `nodelist` fill in what files lack."""
    given = [Path(path) for path in paths]
    hosts_file = None if hosts is None else Path(hosts)
    named_hosts = load_hosts(hosts_file, nodelist)
    with closing(Spool()) as spool, TemporaryDirectory(prefix="laggard-") as scratch:
        out = RowSink(spool, job, on_progress, named_hosts, log_rules)
        read_sources(find_sources(given, Path(scratch), out.skip, hosts_file), out)
        out.flush()
        for attempt in out.attempts.values():
            _merge_ranks(attempt, named_hosts, out)
        _share_node_samples(out)
        report = out.report()
        if not report.rows:
            raise LaggardError(_nothing_usable(given, report))
        yield Logs(out, report)


def _merge_ranks(attempt: AttemptRows, hosts: Hosts | None, out: RowSink) -> None:
    """Leaves one row per rank and run. Several sources may each know a part; recordings are read first."""
    if attempt.job is None:
        return
    if hosts is not None:
        _place_on_hosts(attempt, (attempt.job, attempt.attempt), hosts, out)
    ranks = attempt.table("ranks")
    if ranks["rank"].is_duplicated().any():
        starts = (
            attempt.table("events").filter(event="started").drop_nulls("rank").unique(["rank", "time_ns"])
        )
        # A name that was used again has a placement for each run, in the order of the files.
        node = pl.col("node").fill_null(pl.col("node").first(ignore_nulls=True).over("rank"))
        run = node if starts["rank"].is_duplicated().any() else pl.lit("")
        ranks = ranks.group_by("job", "attempt", "rank", run=run, maintain_order=True).agg(
            pl.col("node", "gpu").first(ignore_nulls=True),
            pl.col("gpu_uuid", "nic", "role").last(ignore_nulls=True),
        )
    attempt.layout["ranks"] = [TABLES["ranks"].frame(ranks).sort("rank", maintain_order=True)]
    if hosts is None and ranks["node"].has_nulls():
        out.note(
            f"The logs of {attempt.job} do not say which node runs each rank; give --hosts or --nodelist."
        )


def _place_on_hosts(attempt: AttemptRows, owner: tuple[str, int], hosts: Hosts, out: RowSink) -> None:
    placed = set(attempt.table("ranks").drop_nulls("node")["rank"])
    seen = sorted(out.seen_ranks.get(owner, set()))
    if placed.issuperset(seen):
        return
    size = max(attempt.table("events")["world_size"].drop_nulls(), default=out.world_sizes.get(owner))
    if not size and not hosts.can_place(seen):
        seen = [rank for rank in seen if rank == 0]
        out.note(
            f"The logs of {owner[0]} name too few ranks to show the job's size, so {hosts.origin} cannot say "
            "where they ran. Give --hosts with a line such as `gpu-001 slots=8` for each node."
        )
    if seen:
        named = hosts.place(seen, size).filter(~pl.col("rank").is_in(placed))
        attempt.add(
            "ranks", TABLES["ranks"].frame(named.with_columns(job=pl.lit(owner[0]), attempt=owner[1]))
        )


def _share_node_samples(out: RowSink) -> None:
    """Gives GPU and NIC samples that name no job to every attempt on their node."""
    jobs_on_node = pl.concat(
        [TABLES["ranks"].frame(), *(each.table("ranks") for each in out.attempts.values())]
    )
    jobs_on_node = jobs_on_node.select("node", "job", "attempt").drop_nulls().unique(maintain_order=True)
    for jobless in [out.attempts.pop(owner) for owner in list(out.attempts) if owner[0] is None]:
        for batch in jobless.batches():
            shared = batch.rows.drop("job", "attempt").join(
                jobs_on_node, "node", "left", maintain_order="left"
            )
            out.hold(
                batch.table, TABLES[batch.table].frame(shared.with_columns(pl.col("attempt").fill_null(0)))
            )
    out.flush()


def _nothing_usable(paths: list[Path], report: InputReport) -> str:
    reasons = [f"{file.path}: {file.reason}" for file in report.skipped_files] + report.notes
    shown = reasons[:_REASONS_SHOWN] or ["there are no files, or they hold no rows"]
    if len(reasons) > len(shown):
        shown.append(f"and {len(reasons) - len(shown)} more")
    where = str(paths[0]) if len(paths) == 1 else f"the {len(paths)} paths given"
    return f"nothing usable in {where}:\n" + "\n".join(f"  {reason}" for reason in shown)
