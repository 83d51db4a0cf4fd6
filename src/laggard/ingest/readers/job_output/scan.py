"""Applies the rules to one file, and splits what they find into attempts."""

import re
import signal
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from laggard.files.input_file import InputFile
from laggard.ingest.merge.quotes import Quote
from laggard.ingest.readers.common.op_names import operation_name
from laggard.ingest.readers.common.timestamps import dated_ns
from laggard.ingest.readers.job_output import records
from laggard.ingest.readers.job_output.lines import marked_lines
from laggard.ingest.readers.job_output.prefixes import Speaker, speaker_of
from laggard.ingest.readers.job_output.records import AttemptLog, ErrorLine, Exit, Notice
from laggard.ingest.readers.job_output.rules import EXCEPTION_MARKS, RULES, MessageRule
from laggard.ingest.readers.job_output.step_counts import StepCounts
from laggard.ingest.readers.job_output.steps import MLLOG, STEP_MARKS, TQDM, StepParser
from laggard.ingest.readers.job_output.tracebacks import Tracebacks
from laggard.schema.config.log_rules import LogRule
from laggard.schema.exit_reasons import Reason, classify
from laggard.schema.tables import MAX_RANKS

_MARKS = tuple(dict.fromkeys([*(rule.mark for rule in RULES), *EXCEPTION_MARKS, *STEP_MARKS]))
_SIGNAL_WORDS = {
    "Killed": "SIGKILL",
    "Segmentation": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus": "SIGBUS",
    "Illegal": "SIGILL",
    "Floating": "SIGFPE",
    "Terminated": "SIGTERM",
}
_REQUEUED = re.compile("REQUEUE|PREEMPTION|NODE FAILURE")
_NCCL_ERROR = re.compile(r"(?i)\bnccl ?\w*error|NCCL communicator was aborted")
# Another rank may end the step that it is in after one has died.
_PROGRESS_TO_SURVIVE = 3
_DETAIL_REACH = 64
_classify = lru_cache(maxsize=4096)(classify)


@dataclass
class FileLog:
    attempts: list[AttemptLog] = field(default_factory=lambda: [AttemptLog()])
    slurm_job: int | None = None
    is_requeued: bool = False
    """It ends with a requeue, and holds nothing of the next attempt."""
    has_ras_report: bool = False
    has_driver_messages: bool = False


@dataclass(frozen=True)
class _Match:
    """A line that a rule has matched."""

    groups: dict[str, str]
    text: str
    prefix: str
    quote: Quote
    reason: Reason | None = None

    @property
    def speaker(self) -> Speaker:
        return speaker_of(self.prefix)

    def number(self, name: str) -> int | None:
        return int(self.groups[name]) if self.groups.get(name, "").removeprefix("-").isdecimal() else None

    def rank(self, name: str) -> int | None:
        rank = self.number(name)
        return rank if rank is not None and 0 <= rank < MAX_RANKS else None

    @property
    def message(self) -> str:
        return self.groups.get("message", self.text).strip()


def scan_file(source: InputFile, user_rules: Sequence[LogRule]) -> FileLog:
    scanner = _Scanner(user_rules)
    for number, line in marked_lines(source, _MARKS, [rule.pattern for rule in user_rules]):
        scanner.take(Quote(source.path, number, line))
    scanner.close_attempt()
    return scanner.file


def _match(found: re.Match[str], quote: Quote, reason: Reason | None = None) -> _Match:
    groups = {name: value for name, value in found.groupdict().items() if value is not None}
    return _Match(groups, found[0], quote.text[: found.start()], quote, reason)


class _Scanner:
    """Each method named `_on_...` handles the rules of one meaning."""

    def __init__(self, user_rules: Sequence[LogRule]) -> None:
        self.file = FileLog()
        self._user_rules = [(rule, re.compile(rule.pattern)) for rule in user_rules]
        self._handlers: list[tuple[MessageRule, Callable[[_Match], None]]] = [
            (rule, getattr(self, f"_on_{rule.meaning}")) for rule in RULES
        ]
        self._step_parser = StepParser()
        self._restarts_left: str | None = None
        self._reset()

    def _reset(self) -> None:
        self._log = self.file.attempts[-1]
        self._tracebacks = Tracebacks()
        self._step_counts = StepCounts()
        self._progress = 0
        self._in_root_cause: dict[Speaker, bool] = {}
        self._summary_entry: dict[Speaker, Exit] = {}
        self._first_pid_of_rank: dict[tuple[str, int], int] = {}

    def close_attempt(self) -> None:
        for error in self._log.errors:
            error.survived = self._progress - error.progress_before >= _PROGRESS_TO_SURVIVE
        links = self._log.link_errors
        links[:] = [each for each in links if self._progress - each.progress_before < _PROGRESS_TO_SURVIVE]
        self._log.steps.batch_size = self._step_parser.batch_size

    def _next_attempt(self) -> None:
        self.close_attempt()
        self.file.attempts.append(AttemptLog())
        self.file.is_requeued = False
        self._reset()

    def _saw_a_start(self) -> None:
        """Dying ranks go on printing after a requeue, so the next attempt begins with a sign of life."""
        if self.file.is_requeued:
            self._next_attempt()

    def take(self, quote: Quote) -> None:
        line = quote.text
        user_rule, user_match = next(
            ((rule, found) for rule, pattern in self._user_rules if (found := pattern.search(line))),
            (None, None),
        )
        if not user_rule:
            self._take_step(quote)
        exception = None if "NCCL INFO" in line else self._tracebacks.find_exception(line)
        if exception:
            self._on_exception(_match(exception, quote), user_rule)
        elif user_rule and user_match:
            self._on_user_rule(_match(user_match, quote), user_rule)
        if user_rule:
            return
        for rule, handle in self._handlers:
            is_repeat = exception and rule.meaning in ("fatal", "detail", "progress")
            if rule.mark in line and not is_repeat and (found := rule.pattern.search(line)):
                handle(_match(found, quote, rule.reason))

    def _take_step(self, quote: Quote) -> None:
        if not (parsed := self._step_parser.parse(quote)):
            return
        step, speaker = parsed[0], speaker_of(parsed[1])
        if self._step_counts.is_repeat(speaker, step):
            return
        has_ended = bool(self._log.exits or self._log.stops)
        if self.file.is_requeued or self._step_counts.went_back(speaker, step, has_ended):
            self._next_attempt()
        self._log.steps.add(self._step_counts.count(speaker, step))
        self._progress += 1
        # An evaluation draws a bar, and MLPerf logs its totals, after training is over.
        if step.format not in (TQDM, MLLOG):
            self._log.finishes.clear()

    def _error(self, match: _Match, message: str, is_fatal: bool) -> ErrorLine:
        return ErrorLine(
            speaker=match.speaker,
            quote=match.quote,
            time_ns=dated_ns(match.prefix),
            message=message,
            reason=match.reason or _classify(message),
            is_fatal=is_fatal,
            after_finish=bool(self._log.finishes),
            progress_before=self._progress,
        )

    def _on_exception(self, match: _Match, user_rule: LogRule | None) -> None:
        error = self._error(match, match.text.strip(), is_fatal=False)
        if user_rule and user_rule.reason:
            error.reason, error.restart_helps = user_rule.reason, user_rule.restart_helps
        is_ignored = bool(user_rule and not user_rule.reason)
        if new := self._tracebacks.end(error, match.groups["name"], is_ignored):
            self._log.errors.append(new)

    def _on_user_rule(self, match: _Match, rule: LogRule) -> None:
        if rule.means == "finished":
            self._on_finished(match)
        if not rule.reason:
            return
        message = match.quote.text[len(match.prefix) :].strip() or match.quote.text
        match = replace(match, groups=match.groups | {"message": message}, reason=rule.reason)
        if rule.reason in ("node_failure", "time_limit", "preempted", "cancelled"):
            self._on_stop(match)
            return
        error = self._error(match, message, is_fatal=False)
        rank = match.rank("rank")
        host = match.groups.get("node", error.speaker.host)
        error.speaker = replace(error.speaker, rank=error.speaker.rank if rank is None else rank, host=host)
        error.restart_helps = rule.restart_helps
        self._log.errors.append(error)

    def _on_traceback(self, match: _Match) -> None:
        entry = self._summary_entry.get(match.speaker) if "recorded" in match.groups else None
        rank = entry.speaker.rank if entry else None
        self._tracebacks.begin(match.speaker, match.prefix, "inner" in match.groups, rank)

    def _on_chained(self, match: _Match) -> None:
        self._tracebacks.expect_chained(match.speaker)

    def _on_harmless_traceback(self, match: _Match) -> None:
        self._tracebacks.expect_harmless(match.speaker)

    def _on_cleanup_frame(self, match: _Match) -> None:
        self._tracebacks.mark_cleanup(match.speaker)

    def _on_fatal(self, match: _Match) -> None:
        errors = self._log.errors
        if not (errors and errors[-1].quote is match.quote):
            errors.append(self._error(match, match.message, is_fatal=True))

    def _on_detail(self, match: _Match) -> None:
        """NCCL's errors are vague, and give their cause some lines later."""
        if "NCCL INFO" in match.prefix or "NCCL WARN" in match.prefix:
            return
        for error in reversed(self._log.errors[-_DETAIL_REACH:]):
            if error.speaker.may_be(match.speaker) and _NCCL_ERROR.search(error.message):
                if match.message not in error.message and len(error.related) < 3:
                    error.message += f"; {match.message}"
                    error.reason = _classify(error.message)
                    error.related.append(match.quote)
                return

    def _on_exit(self, match: _Match) -> None:
        name = match.groups.get("signal", "")
        known = signal.Signals.__members__.get(_SIGNAL_WORDS.get(name, name))
        signal_number = match.number("signal") or known
        code = -signal_number if signal_number else match.number("code")
        if code == 0 or (self._log.exits and self._log.exits[-1].quote is match.quote):
            return
        ended = replace(
            match.speaker,
            rank=match.rank("rank") if "rank" in match.groups else match.speaker.rank,
            host=match.groups.get("node", match.speaker.host),
            local_rank=match.number("spawned" if "spawned" in match.groups else "local_rank"),
            pid=match.number("pid"),
        )
        for task in _numbers(match.groups["tasks"]) if "tasks" in match.groups else [ended.task]:
            self._log.exits.append(
                Exit(
                    speaker=replace(ended, task=task),
                    quote=match.quote,
                    time_ns=dated_ns(match.prefix),
                    code=code or (-signal.SIGKILL if match.reason == "out_of_memory" else 1),
                    out_of_memory=match.reason == "out_of_memory",
                    after_finish=bool(self._log.finishes),
                    launcher="srun"
                    if "tasks" in match.groups
                    else "spawn"
                    if "spawned" in match.groups
                    else "",
                )
            )

    def _on_summary_part(self, match: _Match) -> None:
        self._in_root_cause[match.speaker] = "root" in match.groups

    def _on_summary_field(self, match: _Match) -> None:
        launcher, name, value = match.speaker, match.groups["field"], match.groups["value"]
        if launcher not in self._in_root_cause:
            return
        if name == "time":
            self._summary_entry[launcher] = Exit(
                speaker=launcher,
                quote=match.quote,
                time_ns=dated_ns(value),
                is_first=self._in_root_cause[launcher],
                launcher="torchrun",
                after_finish=bool(self._log.finishes),
            )
        if not (entry := self._summary_entry.get(launcher)):
            return
        numbers = [int(number) for number in re.findall(r"-?\d{1,9}", value)]
        if name == "host":
            entry.speaker = replace(entry.speaker, host=value.strip() or None)
        elif name == "rank" and len(numbers) == 2 and 0 <= min(numbers) <= max(numbers) < MAX_RANKS:
            entry.speaker = replace(entry.speaker, rank=numbers[0], local_rank=numbers[1])
        elif name == "exitcode" and numbers:
            entry.speaker = replace(entry.speaker, pid=numbers[1] if numbers[1:] else None)
            entry.code, entry.quote = numbers[0], match.quote
            self._log.exits.append(entry)

    def _on_launcher_kill(self, match: _Match) -> None:
        self._log.killed_pids.add(int(match.groups["pid"]))

    def _notice(self, match: _Match, reason: Reason) -> Notice:
        return Notice(
            speaker=match.speaker,
            quote=match.quote,
            time_ns=dated_ns(match.text) or dated_ns(match.prefix),
            message=match.message,
            reason=reason,
            node=match.groups.get("node"),
            pid=match.number("pid"),
        )

    def _on_oom_kill(self, match: _Match) -> None:
        self._log.oom_kills.append(self._notice(match, "out_of_memory"))

    def _on_stop(self, match: _Match) -> None:
        self._log.stops.append(self._notice(match, match.reason or _classify(match.message)))
        self.file.slurm_job = self.file.slurm_job or match.number("job")
        self.file.is_requeued |= bool(_REQUEUED.search(match.message))

    def _on_restart(self, match: _Match) -> None:
        # The launcher of every node says so.
        if match.groups["left"] != self._restarts_left:
            self._restarts_left = match.groups["left"]
            self._next_attempt()

    def _on_finished(self, match: _Match) -> None:
        said = records.Said(speaker=match.speaker, quote=match.quote, time_ns=dated_ns(match.prefix))
        self._log.finishes.append(said)

    def _on_progress(self, match: _Match) -> None:
        # A bar is drawn again as its process dies, and its steps are counted already.
        self._progress += "%|" not in match.prefix

    def _on_timeout(self, match: _Match) -> None:
        seq, group_rank = match.number("seq") or 1, match.rank("group_rank")
        if group_rank is not None:
            self._log.watchdog.append(
                records.WatchdogLine(
                    speaker=match.speaker,
                    quote=match.quote,
                    time_ns=dated_ns(match.prefix),
                    group_rank=group_rank,
                    entered=seq,
                    finished=seq - 1,
                    op=operation_name(match.groups["op"]),
                    elements=match.number("elements"),
                )
            )

    def _on_counters(self, match: _Match) -> None:
        if (group_rank := match.rank("group_rank")) is not None:
            self._log.watchdog.append(
                records.WatchdogLine(
                    speaker=match.speaker,
                    quote=match.quote,
                    group_rank=group_rank,
                    group=match.groups["group"],
                    entered=max(0, int(match.groups["entered"])),
                    finished=max(0, int(match.groups["finished"])),
                    timed_out="signal" not in match.groups["why"],
                )
            )

    def _on_awaits(self, match: _Match) -> None:
        self._log.awaits.append(
            records.Awaits(
                speaker=match.speaker,
                quote=match.quote,
                time_ns=dated_ns(match.prefix),
                group_rank=match.rank("group_rank"),
                awaited=_numbers(match.groups["awaited"]),
                message=match.text,
            )
        )

    def _on_link_error(self, match: _Match) -> None:
        self._log.link_errors.append(
            records.LinkError(
                speaker=match.speaker,
                quote=match.quote,
                time_ns=dated_ns(match.prefix),
                peer=match.groups.get("peer"),
                message=match.text,
                progress_before=self._progress,
            )
        )

    def _on_deduplicated(self, _: _Match) -> None:
        self._log.deduplicated = True

    def _on_communicator(self, match: _Match) -> None:
        self._saw_a_start()
        rank, size, groups = match.rank("rank"), match.rank("size"), match.groups
        if rank is None or size is None or rank >= size:
            return
        host, pid, gpu = groups["node"], int(groups["pid"]), int(groups.get("nvml", groups["cuda"]))
        has_ended = bool(self._log.exits or self._log.stops)
        if self._first_pid_of_rank.setdefault((host, gpu), pid) != pid and has_ended:
            # Another process has the GPU, so a later run was appended to this file.
            self._next_attempt()
        self._log.members.add(records.NcclMember(host, pid, rank, size, gpu, groups.get("bus")))

    def _on_address(self, match: _Match) -> None:
        self._saw_a_start()
        if host := match.speaker.host:
            self._log.host_at_address[match.groups["address"]] = host

    def _on_world_size(self, match: _Match) -> None:
        self._saw_a_start()
        size = match.number("size") or (match.number("peers") or 0) + 1
        self._log.stated_sizes.add(min(size, MAX_RANKS))

    def _on_ras_report(self, _: _Match) -> None:
        self.file.has_ras_report = True

    def _on_driver_message(self, _: _Match) -> None:
        self.file.has_driver_messages = True


def _numbers(written: str) -> list[int]:
    """`4,6-7` or `4, 6, 7`."""
    numbers: set[int] = set()
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", written):
        numbers.update(range(int(first), min(int(last or first) + 1, int(first) + 4096, MAX_RANKS)))
    return sorted(numbers)
