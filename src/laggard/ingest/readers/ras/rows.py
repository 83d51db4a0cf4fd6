"""Turns RAS reports into rows. A process that does not answer is a hang; counts that differ are not yet."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import polars as pl

from laggard.files import limits
from laggard.files.input_file import InputFile
from laggard.ingest.merge.quotes import Quote
from laggard.ingest.merge.sink import Owner, RowSink
from laggard.ingest.readers.ras.reports import RasCommunicator, RasProcess, RasReport, parse_reports
from laggard.schema.errors import LaggardError
from laggard.schema.wording import rank_list

# Counts stand still for the length of a step in a healthy job.
_SHORTEST_HANG_NS = 5 * 10**9

Snapshot = tuple[InputFile, list[str], RasReport]


def read_reports(sources: list[InputFile], host_at: Mapping[str, str], out: RowSink) -> None:
    """`host_at` gives the names of the addresses by which RAS knows nodes."""
    snapshots: dict[Owner, list[Snapshot]] = defaultdict(list)
    for source in sources:
        with out.guard(source):
            if source.size > limits.DOCUMENT_BYTES:
                raise LaggardError(
                    f"a file with a RAS report is read up to {limits.DOCUMENT_BYTES >> 20} MiB"
                )
            text = "".join(source.chunks())
            lines = text.split("\n")
            snapshots[out.owner(source)] += [(source, lines, report) for report in parse_reports(text)]
    for owner, some in snapshots.items():
        if some:
            some.sort(key=lambda snapshot: snapshot[2].time_ns or 0)
            _Job(owner, some, host_at, out).emit()


class _Job:
    def __init__(
        self, owner: Owner, snapshots: list[Snapshot], host_at: Mapping[str, str], out: RowSink
    ) -> None:
        self._owner, self._host_at, self._out = owner, host_at, out
        self._source, self._lines, self._report = snapshots[-1]
        self._earlier = [report for _, _, report in snapshots[:-1]]
        self._time_ns = max(self._report.time_ns or 0, out.latest_ns(owner))
        self._rank_of: dict[RasProcess, int] = {}
        for communicator in self._report.communicators:
            if communicator.size >= self._report.gpus:
                self._rank_of = {each: rank for rank, each in communicator.processes.items()} | self._rank_of

    def emit(self) -> None:
        report, out = self._report, self._out
        places = {rank: (self._node(each), each.gpu) for each, rank in self._rank_of.items()}
        ranks = sorted({*range(report.gpus), *places})
        nodes, gpus = ([places.get(rank, (None, None))[part] for rank in ranks] for part in (0, 1))
        out.emit(self._source, "ranks", {"rank": ranks, "node": nodes, "gpu": gpus}, self._owner)
        out.world_sizes.setdefault(self._owner, report.gpus)
        uneven = [each for each in report.communicators if _is_uneven(each)]
        if report.silent:
            self._emit_silent()
        elif stuck := [each for each in uneven if self._stands_still(each)]:
            self._emit_counts(stuck)
        elif uneven:
            out.note(
                f"{self._source.path}:{uneven[0].line}: RAS counts differ: {self._difference(uneven[0])}. "
                "They do in a healthy job too, so add a report taken a minute later: only counts that "
                "stand still show a hang."
            )
        else:
            out.note("RAS reports no process that fails to answer, and no counts that differ.")

    def _node(self, process: RasProcess) -> str:
        return self._host_at.get(process.host, process.host)

    def _quote(self, *numbers: int) -> None:
        for number in numbers:
            self._out.quotes.endings[self._owner].append(
                Quote(self._source.path, number, self._lines[number - 1])
            )

    def _emit_silent(self) -> None:
        silent = self._report.silent
        events = {
            "event": "waiting",
            "reason": "peer_lost",
            "message": [f"process {each.pid} does not answer NCCL's RAS" for each in silent],
            "node": [self._node(each) for each in silent],
            "peer": [self._rank_of.get(each) for each in silent],
            "time_ns": [self._time_ns + index for index in range(len(silent))],
        }
        self._out.emit(self._source, "events", events, self._owner)
        self._quote(*silent.values())

    def _stands_still(self, communicator: RasCommunicator) -> bool:
        now_ns = self._report.time_ns
        for earlier in reversed(self._earlier):
            if not (now_ns and earlier.time_ns and now_ns - earlier.time_ns < _SHORTEST_HANG_NS):
                return any(
                    (each.name, each.launched) == (communicator.name, communicator.launched)
                    for each in earlier.communicators
                )
        return False

    def _emit_counts(self, stuck: list[RasCommunicator]) -> None:
        """No rank can have finished a collective that some rank has not launched."""
        rows, lone = [], []
        for communicator in stuck:
            totals = communicator.totals()
            is_world = communicator.size >= self._report.gpus
            for own, launched in totals.items():
                process = communicator.processes.get(own)
                rank = own if is_world else self._rank_of.get(process) if process else None
                rows.append((communicator.name.partition(":")[0], rank, launched, min(totals.values())))
            if len(set(totals.values())) < 2 or any(rank is None for _, rank, _, _ in rows):
                lone.append(communicator)
            self._quote(communicator.line)
        if lone:
            self._emit_unplaced(lone[0])
            return
        progress = pl.DataFrame(rows, ["group", "rank", "entered_seq", "finished_seq"], orient="row")
        self._out.emit(self._source, "groups", progress.select("group", "rank"), self._owner)
        progress = progress.with_columns(time_ns=pl.lit(self._time_ns, pl.Int64), timed_out=True)
        self._out.emit(self._source, "progress", progress, self._owner)

    def _emit_unplaced(self, communicator: RasCommunicator) -> None:
        """The report lists too few ranks, or no communicator gives their ranks in the job."""
        message = f"Two RAS reports show the same counts: {self._difference(communicator)}"
        event = {"event": ["waiting"], "reason": "collective_timeout", "message": message}
        self._out.emit(self._source, "events", {**event, "time_ns": self._time_ns}, self._owner)

    def _difference(self, communicator: RasCommunicator) -> str:
        totals = communicator.totals()
        usual = Counter(totals.values()).most_common(1)[0][0] if totals else 0
        parts = []
        for word, sign in (("behind", -1), ("ahead", 1)):
            if ranks := [rank for rank, count in totals.items() if (count - usual) * sign > 0]:
                hosts = {self._node(communicator.processes[r]) for r in ranks if r in communicator.processes}
                where = f" on {hosts.pop()}" if len(hosts) == 1 else ""
                parts.append(f"{rank_list(ranks)}{where} {'is' if len(ranks) == 1 else 'are'} {word}")
        return (
            f"in communicator {communicator.name}, {' and '.join(parts) or 'ranks launched different calls'}"
        )


def _is_uneven(communicator: RasCommunicator) -> bool:
    """A text report gives counts only where they differ."""
    return any(None in kind or len(set(kind.values())) != 1 for kind in communicator.launched.values())
