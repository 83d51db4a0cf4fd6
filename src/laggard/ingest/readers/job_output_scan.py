"""Picks out of a job's output what it says about crashes, timeouts and hosts."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from laggard.files.input_file import InputFile
from laggard.ingest.readers.common.attempts import REQUEUE_MARKS, attempt_lines
from laggard.ingest.readers.common.op_names import operation_name
from laggard.ingest.readers.common.timestamps import dated_ns

MARKS = (
    "Watchdog caught collective",
    "ast enqueued",
    "Traceback (most recent call last)",
    "Root Cause (first observed failure)",
    "terminated with exception",
    " - Init COMPLETE",
    *REQUEUE_MARKS,
)
_MAX_LINE_CHARS = 4096
_LAST_WORDS_LINES = 50

# What is put before a process's line by srun -l, pdsh, torchrun --tee or PyTorch, and mpirun --tag-output.
_PREFIX = re.compile(r"(?:\s*\d+: ?|[a-z][a-z0-9.\-]*\d: |\[\w+\]: ?|\[\d+,\d+\]<std\w+>:)*")
_RANK = re.compile(r"\[rank(\d{1,7})\]")
_EXCEPTION = re.compile(r"[A-Za-z_][\w.]*(Error|Exception|Interrupt|Exit|Failure)\w*(:.*)?")
_TIMEOUT = re.compile(r"\[Rank (\d{1,7})\] Watchdog caught collective.*?SeqNum=(\d{1,18}), OpType=(\w+)")
_COUNTERS = re.compile(
    r"[Ll]ast enqueued (?:NCCL )?work: (-?\d{1,18}), last completed (?:NCCL )?work: (-?\d{1,18})"
)
_GROUP_TAG = re.compile(r"\[PG (?:ID \d+ PG GUID )?(?P<group>\w+) ?(?:\([^)]*\))? Rank (?P<rank>\d{1,7})\]")
_COMMUNICATOR = re.compile(
    r"(?P<host>[\w.\-]++):(?P<pid>\d+):\d+ \[\d+\] NCCL INFO .*?"
    r"comm \S+ rank (?P<rank>\d{1,7}) nranks (?P<size>\d{1,7}) "
    r"cudaDev (?P<cuda>\d{1,4})(?: nvmlDev (?P<nvml>\d{1,4}))?(?: busId (?P<bus>[0-9a-f]{1,12}))?"
)
_WORLD_SIZE = re.compile(r"using world size: (\d{1,7})")
_SUMMARY_FIELD = re.compile(r"\s+(time|host|rank|exitcode) *: (.*)")
_LAUNCHER_SAW_DEATH = re.compile(
    r"failed \(exitcode|srun: error: .*task|exits with return code|exited on signal"
)


@dataclass
class Error:
    """The last line of a traceback."""

    rank: int | None
    message: str
    line: int
    fatal: bool
    """Programs also print errors that they survive."""


@dataclass
class Exit:
    """An entry of torchrun's failure summary."""

    is_root: bool
    rank: int | None = None
    gpu: int | None = None
    host: str | None = None
    time_ns: int | None = None
    code: int | None = None


@dataclass
class WatchdogReport:
    """What a watchdog said about one rank in one group."""

    rank: int | None
    group_rank: int
    group: str | None
    entered: int
    finished: int
    op: str | None = None


@dataclass(frozen=True)
class NcclMember:
    """A process's place in an NCCL communicator."""

    host: str
    pid: str
    rank: int
    gpu: int
    bus: str | None


@dataclass
class Scan:
    """One attempt."""

    errors: list[Error] = field(default_factory=list)
    exits: list[Exit] = field(default_factory=list)
    waits: list[WatchdogReport] = field(default_factory=list)
    members: dict[int, set[NcclMember]] = field(default_factory=lambda: defaultdict(set))
    """By the communicator's size."""
    world_size: int | None = None
    requeue: str | None = None

    def extend(self, other: "Scan") -> None:
        self.errors += other.errors
        self.exits += other.exits
        self.waits += other.waits
        for size, members in other.members.items():
            self.members[size] |= members
        self.world_size, self.requeue = self.world_size or other.world_size, self.requeue or other.requeue


def scan_output(source: InputFile) -> dict[int, Scan]:
    """By the number of restarts before the attempt."""
    scanners: dict[int, _Scanner] = defaultdict(_Scanner)
    for restarts, line in attempt_lines(source):
        scanners[restarts].take(line[:_MAX_LINE_CHARS])
    for scanner in scanners.values():
        scanner.confirm_errors()
    return {restarts: scanner.scan for restarts, scanner in scanners.items()}


class _Scanner:
    def __init__(self) -> None:
        self.scan = Scan()
        self._lines = 0
        self._open: set[str] = set()
        """The prefixes under which a traceback has begun and not ended."""
        self._latest: dict[str, Error] = {}
        self._summary_part: str | None = None

    def take(self, line: str) -> None:
        self._lines += 1
        text = _PREFIX.sub("", line, count=1)
        prefix = line[: len(line) - len(text)].strip()
        rank = int(found[1]) if (found := _RANK.search(prefix)) else None
        if "Traceback (most recent call last)" in text:
            self._open.add(prefix)
        elif prefix in self._open and _EXCEPTION.fullmatch(text.rstrip()):
            self._open.remove(prefix)
            self._error(prefix, rank, text.strip())
        elif "Watchdog caught collective" in text or "ast enqueued" in text:
            self._watchdog(rank, text)
        elif "terminated with exception: " in text:
            self.scan.errors.append(
                Error(rank, text.partition("with exception: ")[2].strip(), self._lines, True)
            )
        elif "NCCL INFO" in text:
            self._communicator(line)
        elif any(mark in text for mark in REQUEUE_MARKS):
            self.scan.requeue = text[text.find("***") :].strip("* ") if "***" in text else text.strip()
        elif "time per iteration" in text:
            self._latest.clear()
        elif found := _WORLD_SIZE.search(text):
            self.scan.world_size = int(found[1])
        elif _LAUNCHER_SAW_DEATH.search(text):
            self.confirm_errors()
        else:
            self._summary(text)

    def confirm_errors(self) -> None:
        """An error shortly before a reported death, or before the end of the output, counts as fatal."""
        for error in self._latest.values():
            error.fatal |= self._lines - error.line <= _LAST_WORDS_LINES

    def _error(self, prefix: str, rank: int | None, message: str) -> None:
        if not message.partition(":")[0].endswith(
            ("ChildFailedError", "SignalException", "CalledProcessError")
        ):
            # PyTorch puts the rank only before a traceback that nothing caught.
            self._latest[prefix] = Error(rank, message, self._lines, fatal=rank is not None)
            self.scan.errors.append(self._latest[prefix])

    def _watchdog(self, rank: int | None, text: str) -> None:
        if (counters := _COUNTERS.search(text)) and (tag := _GROUP_TAG.search(text)):
            entered, finished = (max(0, int(number)) for number in counters.groups())
            self.scan.waits.append(WatchdogReport(rank, int(tag["rank"]), tag["group"], entered, finished))
        elif timeout := _TIMEOUT.search(text):
            seq = int(timeout[2])
            self.scan.waits.append(
                WatchdogReport(rank, int(timeout[1]), None, seq, max(0, seq - 1), operation_name(timeout[3]))
            )

    def _communicator(self, line: str) -> None:
        if "Init COMPLETE" in line and (found := _COMMUNICATOR.search(line)):
            gpu = int(found["nvml"] or found["cuda"])
            self.scan.members[int(found["size"])].add(
                NcclMember(found["host"], found["pid"], int(found["rank"]), gpu, found["bus"])
            )

    def _summary(self, text: str) -> None:
        if text.startswith(("Failures:", "Root Cause (first observed failure)")):
            self._summary_part = text[:4]
        elif self._summary_part and (found := _SUMMARY_FIELD.match(text)):
            name, value = found.groups()
            numbers = [int(number) for number in re.findall(r"-?\d{1,9}", value)]
            if name == "time":
                self.scan.exits.append(Exit(self._summary_part == "Root", time_ns=dated_ns(value)))
            elif self.scan.exits and name == "host":
                self.scan.exits[-1].host = value.strip()
            elif self.scan.exits and name == "rank" and len(numbers) == 2:
                self.scan.exits[-1].rank, self.scan.exits[-1].gpu = numbers
            elif self.scan.exits and name == "exitcode" and numbers:
                self.scan.exits[-1].code = numbers[0]
