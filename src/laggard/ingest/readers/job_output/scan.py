"""Applies the rules to one file, and splits what they find into attempts."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from laggard.files.input_file import InputFile
from laggard.ingest.merge.quotes import Quote
from laggard.ingest.readers.job_output import matches
from laggard.ingest.readers.job_output.lines import marked_lines
from laggard.ingest.readers.job_output.matches import FailureSummaries, LineMatch
from laggard.ingest.readers.job_output.prefixes import speaker_of
from laggard.ingest.readers.job_output.records import AttemptLog, ErrorLine, Exit, LinkError, Said
from laggard.ingest.readers.job_output.rules import EXCEPTION_MARKS, RULES, MessageRule
from laggard.ingest.readers.job_output.step_counts import StepCounts
from laggard.ingest.readers.job_output.steps import MLLOG, STEP_MARKS, TQDM, StepParser
from laggard.ingest.readers.job_output.tracebacks import Tracebacks
from laggard.schema.config.log_rules import LogRule
from laggard.schema.exit_reasons import classify
from laggard.schema.tables import MAX_RANKS

_MARKS = tuple(dict.fromkeys([*(rule.mark for rule in RULES), *EXCEPTION_MARKS, *STEP_MARKS]))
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


def scan_file(source: InputFile, user_rules: Sequence[LogRule]) -> FileLog:
    scanner = _Scanner(user_rules)
    for number, line in marked_lines(source, _MARKS, [rule.pattern for rule in user_rules]):
        scanner.take(Quote(source.path, number, line))
    scanner.close_attempt()
    return scanner.file


class _Scanner:
    """Each method named `_on_...` handles the rules of one meaning."""

    def __init__(self, user_rules: Sequence[LogRule]) -> None:
        self.file = FileLog()
        self._user_rules = [(rule, re.compile(rule.pattern)) for rule in user_rules]
        self._handlers: list[tuple[MessageRule, Callable[[LineMatch], None]]] = [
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
        self._summaries = FailureSummaries()
        self._first_pid_on: dict[tuple[str, int], int] = {}

    @property
    def _has_ended(self) -> bool:
        return bool(self._log.exits or self._log.stops)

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
        user_rule, user_match = self._first_user_rule(line)
        if not user_rule:
            self._take_step(quote)
        exception = None if "NCCL INFO" in line else self._tracebacks.find_exception(line)
        if exception:
            self._on_exception(LineMatch.of(exception, quote), user_rule)
        elif user_rule and user_match:
            self._on_user_rule(LineMatch.of(user_match, quote), user_rule)
        if user_rule:
            return
        for rule, handle in self._handlers:
            if rule.mark in line and not (exception and rule.meaning in ("fatal", "detail", "progress")):
                # Ranks that print at the same moment share a line.
                for found in rule.pattern.finditer(line):
                    handle(LineMatch.of(found, quote, rule.reason))

    def _first_user_rule(self, line: str) -> tuple[LogRule, re.Match[str]] | tuple[None, None]:
        for rule, pattern in self._user_rules:
            if found := pattern.search(line):
                return rule, found
        return None, None

    def _take_step(self, quote: Quote) -> None:
        if not (parsed := self._step_parser.parse(quote)):
            return
        step, speaker = parsed[0], speaker_of(parsed[1])
        if self._step_counts.is_repeat(speaker, step):
            return
        if self.file.is_requeued or self._step_counts.went_back(speaker, step, self._has_ended):
            self._next_attempt()
        self._log.steps.add(self._step_counts.count(speaker, step))
        self._progress += 1
        # An evaluation draws a bar, and MLPerf logs its totals, after training is over.
        if step.format not in (TQDM, MLLOG):
            self._log.finishes.clear()

    def _error(self, match: LineMatch, message: str, is_fatal: bool) -> ErrorLine:
        rank, speaker = match.rank("rank"), match.speaker
        host = match.groups.get("node", speaker.host)
        return ErrorLine(
            speaker=replace(speaker, rank=speaker.rank if rank is None else rank, host=host),
            quote=match.quote,
            time_ns=match.said["time_ns"],
            message=message,
            reason=match.reason or _classify(message),
            is_fatal=is_fatal,
            after_finish=bool(self._log.finishes),
            progress_before=self._progress,
        )

    def _on_exception(self, match: LineMatch, user_rule: LogRule | None) -> None:
        error = self._error(match, match.text.strip(), is_fatal=False)
        if user_rule and user_rule.reason:
            error.reason, error.restart_helps = user_rule.reason, user_rule.restart_helps
        is_ignored = bool(user_rule and not user_rule.reason)
        if new := self._tracebacks.end(error, match.groups["name"], match.prefix, is_ignored):
            self._log.errors.append(new)

    def _on_user_rule(self, match: LineMatch, rule: LogRule) -> None:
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
        error.by_user_rule, error.restart_helps = True, rule.restart_helps
        self._log.errors.append(error)

    def _on_traceback(self, match: LineMatch) -> None:
        self._log.has_traceback = True
        rank = self._summaries.current_rank(match.speaker) if "recorded" in match.groups else None
        self._tracebacks.begin(match.speaker, match.prefix, "inner" in match.groups, rank)

    def _on_chained(self, match: LineMatch) -> None:
        self._tracebacks.expect_chained(match.speaker)

    def _on_harmless_traceback(self, match: LineMatch) -> None:
        self._tracebacks.expect_harmless(match.speaker)

    def _on_cleanup_frame(self, match: LineMatch) -> None:
        self._tracebacks.mark_cleanup(match.speaker)

    def _on_fatal(self, match: LineMatch) -> None:
        errors = self._log.errors
        # The C++ runtime repeats what a watchdog thread died of, without the rank.
        _, is_repeat, said = match.message.partition("terminated with exception: ")
        if is_repeat and any(error.message.startswith(said) for error in errors[-_DETAIL_REACH:]):
            return
        if not (errors and errors[-1].quote is match.quote):
            errors.append(self._error(match, match.message, is_fatal=True))

    def _on_detail(self, match: LineMatch) -> None:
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

    def _on_exit(self, match: LineMatch) -> None:
        if not (self._log.exits and self._log.exits[-1].quote is match.quote):
            self._add_exits(matches.exits(match))

    def _add_exits(self, exits: list[Exit]) -> None:
        self._log.exits += [replace(each, after_finish=bool(self._log.finishes)) for each in exits]

    def _on_summary_part(self, match: LineMatch) -> None:
        self._summaries.begin_part(match)

    def _on_summary_field(self, match: LineMatch) -> None:
        if entry := self._summaries.take_field(match):
            self._add_exits([entry])

    def _on_launcher_kill(self, match: LineMatch) -> None:
        self._log.killed_pids.add(int(match.groups["pid"]))

    def _on_oom_kill(self, match: LineMatch) -> None:
        self._log.oom_kills.append(matches.notice(match, "out_of_memory"))

    def _on_stop(self, match: LineMatch) -> None:
        self._log.stops.append(matches.notice(match, match.reason or _classify(match.message)))
        self.file.slurm_job = self.file.slurm_job or match.number("job")
        self.file.is_requeued |= bool(_REQUEUED.search(match.message))

    def _on_restart(self, match: LineMatch) -> None:
        # The launcher of every node says so.
        if match.groups["left"] != self._restarts_left:
            self._restarts_left = match.groups["left"]
            self._next_attempt()

    def _on_finished(self, match: LineMatch) -> None:
        self._log.finishes.append(Said(**match.said))

    def _on_progress(self, match: LineMatch) -> None:
        # A bar is drawn again as its process dies, and its steps are counted already.
        self._progress += "%|" not in match.prefix and "loss" not in match.prefix

    def _on_watchdog(self, match: LineMatch) -> None:
        if line := matches.watchdog_line(match):
            self._log.watchdog.append(line)

    def _on_awaits(self, match: LineMatch) -> None:
        self._log.awaits.append(matches.awaits(match))

    def _on_link_error(self, match: LineMatch) -> None:
        peer = match.groups.get("peer")
        error = LinkError(**match.said, peer=peer, message=match.text, progress_before=self._progress)
        self._log.link_errors.append(error)

    def _on_deduplicated(self, _: LineMatch) -> None:
        self._log.deduplicated = True

    def _on_communicator(self, match: LineMatch) -> None:
        self._saw_a_start()
        if not (member := matches.nccl_member(match)):
            return
        if (
            self._first_pid_on.setdefault((member.host, member.gpu), member.pid) != member.pid
            and self._has_ended
        ):
            # Another process has the GPU, so a later run was appended to this file.
            self._next_attempt()
        self._log.members.add(member)

    def _on_address(self, match: LineMatch) -> None:
        self._saw_a_start()
        if host := match.speaker.host:
            self._log.host_at_address[match.groups["address"]] = host

    def _on_world_size(self, match: LineMatch) -> None:
        self._saw_a_start()
        size = match.number("size") or (match.number("peers") or 0) + 1
        self._log.stated_sizes.add(min(size, MAX_RANKS))

    def _on_ras_report(self, _: LineMatch) -> None:
        self.file.has_ras_report = True

    def _on_driver_message(self, _: LineMatch) -> None:
        self.file.has_driver_messages = True
