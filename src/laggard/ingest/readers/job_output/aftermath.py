"""Leaves out what cannot be a cause: what followed a cancellation or success, and what the job survived."""

import signal
from dataclasses import replace
from typing import TypeVar

from laggard.ingest.readers.job_output.records import AttemptLog, ErrorLine, Exit, Notice, Said
from laggard.schema.exit_reasons import ECHOES

_OF_THE_PROGRAM = ("software", "out_of_memory")

Line = TypeVar("Line", bound=Said)


def possible_causes(log: AttemptLog) -> AttemptLog:
    log = replace(log, exits=[each for each in log.exits if not each.was_told_to_stop])
    log = _before_cancellation(log)
    log = _without_cleanup(log)
    log = _without_survived(log)
    log = _without_handled(log)
    has_timeout = any(line.group is None for line in log.watchdog) or any(
        error.reason == "collective_timeout" for error in log.errors
    )
    # The watchdog also prints its counters after an error that is no timeout.
    return log if has_timeout or not log.errors else replace(log, watchdog=[])


def _before_cancellation(log: AttemptLog) -> AttemptLog:
    stops: list[Notice] = list({stop.quote.path: stop for stop in reversed(log.stops)}.values())
    if not stops:
        return log

    def before(lines: list[Line]) -> list[Line]:
        return [line for line in lines if not any(stop.precedes(line) for stop in stops)]

    # Slurm kills what outlasts its SIGTERM, so a SIGKILL must be known to be earlier.
    exits = [each for each in before(log.exits) if not each.was_killed or any(map(each.precedes, stops))]
    if exits:
        # srun also cancels a step when one task fails, and that task's output may come later.
        return replace(log, exits=exits)
    return replace(
        log,
        exits=[],
        errors=before(log.errors),
        watchdog=before(log.watchdog),
        awaits=before(log.awaits),
        link_errors=before(log.link_errors),
    )


def _without_cleanup(log: AttemptLog) -> AttemptLog:
    """After training, ranks lose peers that have left, and libraries abort while the interpreter exits."""

    def is_cleanup(error: ErrorLine) -> bool:
        is_deadly = error.is_fatal or bool(log.exits)
        if error.in_cleanup and error.is_caught and not is_deadly:
            return True
        return error.after_finish and (error.in_cleanup or error.reason in ECHOES or not is_deadly)

    errors = [error for error in log.errors if not is_cleanup(error)]
    if any(error.after_finish for error in errors):
        return replace(log, errors=errors)

    def is_failure(ended: Exit) -> bool:
        is_unexplained = ended.code > 0 and len(errors) == len(log.errors)
        return not ended.after_finish or ended.was_killed or is_unexplained

    return replace(log, errors=errors, exits=list(filter(is_failure, log.exits)))


def _without_survived(log: AttemptLog) -> AttemptLog:
    """Programs print the tracebacks of errors that they handle."""
    exited = any(each.code > 0 and each.launcher != "srun" for each in log.exits)
    # Had an exception killed a rank, its line would carry the rank, or its launcher would say so.
    deaths_show = bool(log.exits) or any(line.speaker.rank is not None for line in log.watchdog)

    def is_survived(error: ErrorLine) -> bool:
        finished = not log.exits and any(map(error.precedes, log.finishes[-1:]))
        if error.is_fatal:
            return error.survived and finished
        if error.survived or finished:
            return True
        if error.by_user_rule or error.reason != "software":
            return False
        if log.watchdog and deaths_show and not exited and error.speaker.rank is None:
            return True
        return bool(log.stops) and not log.exits and not error.progress_before

    standing = [error for error in log.errors if not is_survived(error)]
    if not standing and not log.watchdog and any(each.code > 0 for each in log.exits):
        # Buffered standard output makes an error look as if training went on after it.
        standing = log.errors[-1:]
    return replace(log, errors=standing)


def _without_handled(log: AttemptLog) -> AttemptLog:
    """A handler may print an exception and exit, so a caught one goes only if the end has another cause."""
    caught = [
        error
        for error in log.errors
        if error.is_caught and not (error.is_fatal or error.by_user_rule) and error.reason in _OF_THE_PROGRAM
    ]
    if not caught:
        return log
    uncaught = [error for error in log.errors if error.is_fatal or not error.is_caught]
    own = [error for error in uncaught if error.reason not in ECHOES]
    exits = [each for each in log.innermost_exits if each.is_first]
    with_error = {error.speaker.rank for error in uncaught} - {None}
    unexplained = [
        each
        for each in exits
        if each.code > 0
        and each.speaker.rank not in with_error
        and not any(_may_be_one_process(error, each) for error in own)
    ]
    # A watchdog aborts its own process, whatever it waited for.
    signalled = [
        each for each in exits if each.code < 0 and (each.code != -signal.SIGABRT or log.link_errors)
    ]
    last_timeouts = {line.speaker.rank: line for line in log.watchdog if line.timed_out}

    def is_handled(error: ErrorLine) -> bool:
        rank = error.speaker.rank
        if rank is not None and rank in last_timeouts and error.precedes(last_timeouts[rank]):
            return True
        if any(_may_be_one_process(error, each) for each in unexplained):
            return False
        has_later_error = any(error.precedes(later) for later in own)
        another_died = any(rank is None or rank != each.speaker.rank for each in signalled)
        return has_later_error or another_died or bool(log.stops and not exits)

    handled = set(filter(is_handled, caught))
    return replace(log, errors=[error for error in log.errors if error not in handled])


def _may_be_one_process(error: ErrorLine, ended: Exit) -> bool:
    return replace(ended.speaker, pid=None).may_be(error.speaker)
