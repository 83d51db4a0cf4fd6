"""A line that a rule has matched, and the record that it stands for."""

import re
import signal
from dataclasses import dataclass, replace
from typing import Any

from laggard.ingest.merge.quotes import Quote
from laggard.ingest.readers.common.op_names import operation_name
from laggard.ingest.readers.common.timestamps import dated_ns
from laggard.ingest.readers.job_output.prefixes import Speaker, speaker_of
from laggard.ingest.readers.job_output.records import Awaits, Exit, NcclMember, Notice, WatchdogLine
from laggard.schema.exit_reasons import Reason
from laggard.schema.tables import MAX_RANKS

_SIGNAL_WORDS = {
    "Killed": "SIGKILL",
    "Segmentation": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus": "SIGBUS",
    "Illegal": "SIGILL",
    "Floating": "SIGFPE",
    "Terminated": "SIGTERM",
}
_LONGEST_RANGE = 1024


@dataclass(frozen=True)
class LineMatch:
    groups: dict[str, str]
    text: str
    prefix: str
    quote: Quote
    reason: Reason | None = None

    @classmethod
    def of(cls, found: re.Match[str], quote: Quote, reason: Reason | None = None) -> "LineMatch":
        groups = {name: value for name, value in found.groupdict().items() if value is not None}
        return cls(groups, found[0], quote.text[: found.start()], quote, reason)

    @property
    def speaker(self) -> Speaker:
        return speaker_of(self.prefix)

    @property
    def message(self) -> str:
        return self.groups.get("message", self.text).strip()

    @property
    def said(self) -> dict[str, Any]:
        """The fields that every record has."""
        return {"speaker": self.speaker, "quote": self.quote, "time_ns": dated_ns(self.prefix)}

    def number(self, name: str) -> int | None:
        written = self.groups.get(name, "")
        return int(written) if re.fullmatch(r"-?\d{1,18}", written) else None

    def rank(self, name: str) -> int | None:
        rank = self.number(name)
        return rank if rank is not None and 0 <= rank < MAX_RANKS else None

    def ranks(self, name: str) -> list[int]:
        """Written as `4,6-7` or `4, 6, 7`."""
        ranks: set[int] = set()
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", self.groups[name]):
            ranks.update(range(int(first), min(int(last or first) + 1, MAX_RANKS))[:_LONGEST_RANGE])
        return sorted(ranks)


def exits(match: LineMatch) -> list[Exit]:
    groups, is_oom = match.groups, match.reason == "out_of_memory"
    name = "SIGKILL" if is_oom else groups.get("signal", "")
    signal_number = match.number("signal") or signal.Signals.__members__.get(_SIGNAL_WORDS.get(name, name))
    code = -signal_number if signal_number else match.number("code") if "code" in groups else 1
    if not code:
        return []
    process = replace(
        match.speaker,
        rank=match.rank("rank") if "rank" in groups else match.speaker.rank,
        host=groups.get("node", match.speaker.host),
        local_rank=match.number("spawned" if "spawned" in groups else "local_rank"),
        pid=match.number("pid"),
    )
    ended = replace(Exit(**match.said, code=code, out_of_memory=is_oom), speaker=process)
    if "tasks" in groups:
        return [
            replace(ended, speaker=replace(process, task=t), launcher="srun") for t in match.ranks("tasks")
        ]
    return [replace(ended, launcher="spawn") if "spawned" in groups else ended]


def notice(match: LineMatch, reason: Reason) -> Notice:
    said: dict[str, Any] = match.said | {"time_ns": dated_ns(match.quote.text)}
    return Notice(
        **said, message=match.message, reason=reason, node=match.groups.get("node"), pid=match.number("pid")
    )


def watchdog_line(match: LineMatch) -> WatchdogLine | None:
    groups = match.groups
    if (group_rank := match.rank("group_rank")) is None:
        return None
    # Releases before 1.11 do not number operations.
    seq = match.number("seq") or 1
    return WatchdogLine(
        **match.said,
        group_rank=group_rank,
        group=groups.get("group"),
        entered=max(0, int(groups.get("entered", seq))),
        finished=max(0, int(groups.get("finished", seq - 1))),
        op=operation_name(groups["op"]) if "op" in groups else None,
        elements=match.number("elements"),
        timed_out="signal" not in groups.get("why", ""),
    )


def awaits(match: LineMatch) -> Awaits:
    return Awaits(
        **match.said, group_rank=match.rank("group_rank"), awaited=match.ranks("awaited"), message=match.text
    )


def nccl_member(match: LineMatch) -> NcclMember | None:
    rank, size, groups = match.rank("rank"), match.rank("size"), match.groups
    if rank is None or size is None or rank >= size:
        return None
    gpu = int(groups.get("nvml", groups["cuda"]))
    return NcclMember(groups["node"], int(groups["pid"]), rank, size, gpu, groups.get("bus"))


class FailureSummaries:
    """torchrun's summary, in which each process takes several lines."""

    def __init__(self) -> None:
        self._in_root_cause: dict[Speaker, bool] = {}
        self._entry: dict[Speaker, Exit] = {}

    def begin_part(self, match: LineMatch) -> None:
        self._in_root_cause[match.speaker] = "root" in match.groups

    def current_rank(self, launcher: Speaker) -> int | None:
        return self._entry[launcher].speaker.rank if launcher in self._entry else None

    def take_field(self, match: LineMatch) -> Exit | None:
        """The entry, once it is complete."""
        launcher, name, value = match.speaker, match.groups["field"], match.groups["value"]
        if name == "time" and launcher in self._in_root_cause:
            said: dict[str, Any] = match.said | {"time_ns": dated_ns(value)}
            self._entry[launcher] = Exit(**said, is_first=self._in_root_cause[launcher], launcher="torchrun")
        if not (entry := self._entry.get(launcher)):
            return None
        numbers = [int(number) for number in re.findall(r"-?\d{1,9}", value)]
        if name == "host":
            entry.speaker = replace(entry.speaker, host=value.strip() or None)
        elif name == "rank" and len(numbers) == 2 and 0 <= numbers[1] <= numbers[0] < MAX_RANKS:
            entry.speaker = replace(entry.speaker, rank=numbers[0], local_rank=numbers[1])
        elif name == "exitcode" and numbers:
            process = replace(entry.speaker, pid=numbers[1] if numbers[1:] else None)
            return replace(entry, speaker=process, code=numbers[0], quote=match.quote)
        return None
