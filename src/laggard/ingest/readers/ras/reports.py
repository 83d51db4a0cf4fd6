"""Parses the status reports of NCCL's RAS, as `ncclras` prints them in text or JSON."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from laggard.ingest.readers.common.json_fields import checked_rank, integer, mapping, sequence, text
from laggard.ingest.readers.common.timestamps import dated_ns
from laggard.schema.errors import LaggardError

_JSON_START = re.compile(r'\{\s*"(?:nccl_version|rccl_version|timestamp|communicators(?:_count)?)"\s*:')
_TOTALS = re.compile(r"(?:^|\s)(?:\d+ +){2,4}(?P<gpus>\d{1,7})\s*$")
_GROUP_ROW = re.compile(
    r"(?<!\S)(?P<group>\d{1,7}) +\d+ +[\d-]+ +[\d-]+ +(?P<size>\d{1,7}) +\d+ +[A-Z,]+ +[A-Z,]+\s*$"
)
_HEADING = re.compile(r"#(?P<group>\d{1,7})-\d+ \((?P<hash>\w+)\) (?P<kind>[A-Z]+)")
_JOB_HEADING = re.compile(r"\b(INCOMPLETE|DEAD|TIMEOUT)\s*$")
_OPERATION = re.compile(r"have different (\w+) operation counts")
_LAUNCHED = re.compile(r"ha(?:s|ve) (?:launched up to operation (\d{1,18})|not launched any)")
_SEVERAL = re.compile(r"(\d{1,7}) ranks have ")
_RANK = re.compile(
    r"Rank (?P<rank>\d{1,7})\b.{0,80}? -- GPU (?P<gpu>\d{1,4})(?: \(NVML (?P<nvml>\d{1,4})\))? "
    r"managed by process (?P<pid>\d{1,9}) on node (?P<host>\S+)"
)
_PROCESS = re.compile(
    r"Process (?P<pid>\d{1,9}) on node (?P<host>\S+) managing GPUs? (?P<gpu>\d{1,4})[\d,]*"
    r"(?: \(NVML (?P<nvml>\d{1,4}))?"
)
_MISSING_RANKS = re.compile(r"The missing ranks?: ([\d, ]+)")


@dataclass(frozen=True)
class RasProcess:
    host: str
    """An IP address."""
    pid: int
    gpu: int | None = field(compare=False)


@dataclass
class RasCommunicator:
    """Ranks are ranks in the communicator. A text report lists only the outliers among them."""

    name: str
    size: int
    processes: dict[int, RasProcess] = field(default_factory=dict)
    missing: list[int] = field(default_factory=list)
    launched: dict[str, dict[int | None, int]] = field(default_factory=dict)
    """By kind of collective, then by rank. The key None stands for the ranks that are not listed."""
    line: int = field(default=1, compare=False)

    def totals(self) -> dict[int, int]:
        """How many collectives each rank that answered has launched, where the report tells."""
        if not self.launched:
            return {}
        answered = set(range(self.size)).difference(self.missing)
        kinds = self.launched.values()
        known = (rank for rank in sorted(answered) if all(rank in kind or None in kind for kind in kinds))
        return {rank: sum(kind.get(rank, kind.get(None, 0)) for kind in kinds) for rank in known}


@dataclass
class RasReport:
    time_ns: int | None = None
    """Only JSON has it: the node's local time, read as UTC."""
    gpus: int = 0
    communicators: list[RasCommunicator] = field(default_factory=list)
    silent: dict[RasProcess, int] = field(default_factory=dict)
    """The processes that did not answer, each with the number of the line that says so."""

    @property
    def world(self) -> RasCommunicator | None:
        """The communicator that spans the job, whose ranks are the job's own."""
        return next((each for each in self.communicators if each.size >= self.gpus), None)


def parse_reports(output: str) -> list[RasReport]:
    """Every report in the output, in order. Raises LaggardError for JSON that is damaged."""
    return list(_json_reports(output)) or list(_text_reports(output.split("\n")))


def _json_reports(output: str) -> Iterator[RasReport]:
    position, line = 0, 1
    while start := _JSON_START.search(output, position):
        line += output.count("\n", position, start.start())
        try:
            document, position = json.JSONDecoder().raw_decode(output, start.start())
        except (ValueError, RecursionError):
            raise LaggardError(f"the RAS report at line {line} is cut short or damaged") from None
        written = output[start.start() : position]
        if "communicators" in document:
            yield _json_report(document, written, line)
        line += written.count("\n")


def _json_report(document: Mapping[str, Any], written: str, line: int) -> RasReport:
    report = RasReport(dated_ns(text(document.get("timestamp"))))
    for entry in map(mapping, sequence(document["communicators"])):
        name = ":".join(filter(None, (text(entry.get("hash")), text(entry.get("secondary_hash")))))
        communicator = RasCommunicator(name, checked_rank(integer(entry.get("size")) or 0), line=line)
        report.communicators.append(communicator)
        for rank, process, member in _json_ranks(entry.get("ranks")):
            communicator.processes[rank] = process
            for kind, count in mapping(member.get("collective_counts")).items():
                communicator.launched.setdefault(kind, {})[rank] = max(0, integer(count) or 0)
        for rank, process, member in _json_ranks(entry.get("missing_ranks")):
            communicator.processes[rank] = process
            communicator.missing.append(rank)
            # A process that answered, and has left this communicator, is missing from it too.
            status = mapping(member.get("status"))
            if (status.get("unresponsive") or status.get("considered_dead")) and process not in report.silent:
                named = re.search(rf'"pid"\s*:\s*{process.pid}\b', written)
                report.silent[process] = line + written.count("\n", 0, named.start() if named else 0)
    devices = {(each, each.gpu) for one in report.communicators for each in one.processes.values()}
    report.gpus = max([len(devices), *(each.size for each in report.communicators)])
    return report


def _json_ranks(entries: object) -> Iterator[tuple[int, RasProcess, Mapping[str, Any]]]:
    for member in map(mapping, sequence(entries)):
        rank, gpu = integer(member.get("rank")), integer(member.get("nvml_dev", member.get("cuda_dev")))
        if rank is not None and (host := text(member.get("host"))):
            yield checked_rank(rank), RasProcess(host, integer(member.get("pid")) or 0, gpu), member


def _text_reports(lines: Iterable[str]) -> Iterator[RasReport]:
    parser = _TextParser()
    for number, line in enumerate(lines, 1):
        if "Job summary" in line:
            yield from parser.finish()
            parser = _TextParser()
        parser.take(number, line[:1000])
    yield from parser.finish()


class _TextParser:
    def __init__(self) -> None:
        self._report = RasReport()
        self._sizes: dict[str, int] = {}
        self._by_hash: dict[str, RasCommunicator] = {}
        self._communicator: RasCommunicator | None = None
        self._kind = ""
        self._in_totals = False
        self._operation = ""
        self._count: int | None = None
        self._unlisted: list[int] = []
        """The counts under this heading for which no rank has been listed."""

    def take(self, number: int, line: str) -> None:
        if "(total)" in line:
            self._in_totals = True
        elif row := _GROUP_ROW.search(line):
            self._sizes[row["group"]] = checked_rank(int(row["size"]))
        elif self._in_totals and (totals := _TOTALS.search(line)):
            self._report.gpus, self._in_totals = checked_rank(int(totals["gpus"])), False
        elif heading := _HEADING.search(line):
            self._close_counts()
            new = RasCommunicator(heading["hash"], self._sizes.get(heading["group"], 0), line=number)
            self._communicator, self._kind = self._by_hash.setdefault(new.name, new), heading["kind"]
        elif heading := _JOB_HEADING.search(line):
            self._close_counts()
            self._communicator, self._kind = None, heading[1]
        elif (process := _PROCESS.search(line)) and self._kind in ("INCOMPLETE", "DEAD"):
            self._report.silent.setdefault(_process(process), number)
        elif self._communicator:
            self._take_detail(self._communicator, number, line)

    def _take_detail(self, communicator: RasCommunicator, number: int, line: str) -> None:
        if operation := _OPERATION.search(line):
            self._close_counts()
            self._operation = operation[1]
        elif missing := _MISSING_RANKS.search(line):
            communicator.missing += [checked_rank(int(rank)) for rank in re.findall(r"\d{1,7}", missing[1])]
        if launched := _LAUNCHED.search(line):
            self._count = int(launched[1] or 0)
            if _SEVERAL.search(line):
                self._unlisted.append(self._count)
        if not (listed := _RANK.search(line)):
            return
        rank = checked_rank(int(listed["rank"]))
        communicator.processes[rank] = _process(listed)
        if self._kind == "INCOMPLETE":
            communicator.missing.append(rank)
            self._report.silent[_process(listed)] = number
        elif self._count is not None:
            communicator.launched.setdefault(self._operation, {})[rank] = self._count
            self._unlisted = [count for count in self._unlisted if count != self._count]

    def _close_counts(self) -> None:
        if self._communicator and self._count is not None:
            counts = self._communicator.launched.setdefault(self._operation, {})
            if len(self._unlisted) == 1:
                counts[None] = self._unlisted[0]
        self._count, self._unlisted = None, []

    def finish(self) -> Iterator[RasReport]:
        self._close_counts()
        report = self._report
        report.communicators = list(self._by_hash.values())
        report.gpus = report.gpus or max(self._sizes.values(), default=0)
        if self._sizes or report.communicators or report.silent:
            yield report


def _process(found: re.Match[str]) -> RasProcess:
    return RasProcess(found["host"], int(found["pid"]), int(found["nvml"] or found["gpu"]))
