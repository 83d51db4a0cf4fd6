"""What the lines of one attempt say, before any conclusion is drawn."""

import signal
from dataclasses import dataclass, field, fields
from typing import Literal

from laggard.ingest.merge.quotes import Quote
from laggard.ingest.readers.job_output.prefixes import Speaker
from laggard.ingest.readers.job_output.steps import StepLog
from laggard.schema.exit_reasons import Reason


@dataclass(kw_only=True, eq=False)
class Said:
    speaker: Speaker
    quote: Quote
    time_ns: int | None = None

    def precedes(self, other: "Said") -> bool:
        """Lines of two files are ordered only if both are dated."""
        if self.quote.path == other.quote.path:
            return self.quote.line < other.quote.line
        return bool(self.time_ns and other.time_ns and self.time_ns < other.time_ns)


@dataclass(kw_only=True, eq=False)
class ErrorLine(Said):
    message: str
    reason: Reason
    is_fatal: bool = False
    """The line itself shows that the process died. Programs also print errors that they survive."""
    is_caught: bool = False
    """Its traceback begins below the program's entry point, so a handler printed it."""
    in_cleanup: bool = False
    after_finish: bool = False
    progress_before: int = 0
    survived: bool = False
    """Training went on after it."""
    related: list[Quote] = field(default_factory=list)
    """The other exceptions of its chain, and its details."""
    by_user_rule: bool = False
    restart_helps: bool | None = None
    """Where a user's rule says so."""


@dataclass(kw_only=True, eq=False)
class Exit(Said):
    """A launcher's report. Its speaker is the process that ended."""

    code: int = 1
    """Negative for a signal."""
    is_first: bool = True
    """torchrun also lists the processes that ended after the first."""
    launcher: Literal["torchrun", "srun", "spawn", ""] = ""
    out_of_memory: bool = False
    after_finish: bool = False

    @property
    def was_killed(self) -> bool:
        """A shell reports a signal as 128 and its number."""
        return self.code in (-signal.SIGKILL, 128 + signal.SIGKILL)

    @property
    def was_told_to_stop(self) -> bool:
        sent = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
        return -self.code in sent or self.code - 128 in sent[:2]

    def describe(self) -> str:
        name = next((each.name for each in signal.Signals if each in (-self.code, self.code - 128)), None)
        return f"killed by {name}" if name else f"exited with status {self.code}"


@dataclass(kw_only=True, eq=False)
class Notice(Said):
    """The scheduler or the kernel ended the job, or one process."""

    message: str
    reason: Reason
    node: str | None = None
    pid: int | None = None


@dataclass(kw_only=True, eq=False)
class WatchdogLine(Said):
    """A timeout names the operation and no group. The counters that follow it name the group."""

    group_rank: int
    group: str | None = None
    entered: int
    finished: int
    op: str | None = None
    elements: int | None = None
    timed_out: bool = True
    """False for a rank that was only told to dump its state."""


@dataclass(kw_only=True, eq=False)
class Awaits(Said):
    group_rank: int | None
    awaited: list[int]
    """Ranks in the speaker's group."""
    message: str


@dataclass(kw_only=True, eq=False)
class LinkError(Said):
    peer: str | None
    message: str
    progress_before: int


@dataclass(frozen=True, slots=True)
class NcclMember:
    """A process's place in an NCCL communicator."""

    host: str
    pid: int
    rank: int
    size: int
    gpu: int
    bus: str | None


@dataclass(eq=False)
class AttemptLog:
    errors: list[ErrorLine] = field(default_factory=list)
    exits: list[Exit] = field(default_factory=list)
    stops: list[Notice] = field(default_factory=list)
    oom_kills: list[Notice] = field(default_factory=list)
    watchdog: list[WatchdogLine] = field(default_factory=list)
    awaits: list[Awaits] = field(default_factory=list)
    link_errors: list[LinkError] = field(default_factory=list)
    finishes: list[Said] = field(default_factory=list)
    killed_pids: set[int] = field(default_factory=set)
    """The processes that torchrun told to stop."""
    members: set[NcclMember] = field(default_factory=set)
    host_at_address: dict[str, str] = field(default_factory=dict)
    stated_sizes: set[int] = field(default_factory=set)
    deduplicated: bool = False
    """Ray has dropped lines that several ranks printed."""
    has_traceback: bool = False
    """Even a harmless one shows that a job ran."""
    steps: StepLog = field(default_factory=StepLog)

    @property
    def innermost_exits(self) -> list[Exit]:
        """Where torchrun reports on ranks, srun and the shell report only on torchrun."""
        summary = [each for each in self.exits if each.launcher == "torchrun"]
        summary.sort(key=lambda each: each.time_ns or 0)
        return summary or [each for each in self.exits if each.speaker.local_rank is not None] or self.exits

    @property
    def is_empty(self) -> bool:
        said = (
            self.errors,
            self.exits,
            self.stops,
            self.oom_kills,
            self.watchdog,
            self.awaits,
            self.link_errors,
        )
        has_run = self.has_traceback or self.finishes or self.members or self.host_at_address
        return not (any(said) or has_run or self.steps.series)

    def extend(self, other: "AttemptLog") -> None:
        for name in (each.name for each in fields(self)):
            mine, theirs = getattr(self, name), getattr(other, name)
            if isinstance(mine, list | StepLog):
                mine.extend(theirs)
            else:
                setattr(self, name, mine | theirs)
