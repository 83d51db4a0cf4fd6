"""Finds the process that died first, from the errors that ranks printed and the exits that launchers saw."""

import re
import signal
from dataclasses import replace

from laggard.ingest.readers.job_output.ending import Ending, Event
from laggard.ingest.readers.job_output.placement import RankPlaces
from laggard.ingest.readers.job_output.records import AttemptLog, ErrorLine, Exit, Said
from laggard.schema.exit_reasons import ECHOES, Reason

_PEER_HOST = re.compile(r"(?:closed by (?:remote )?peer|Read error) \[?([\w.\-]+)")
_HOST_MEMORY = "killed for lack of host memory"
_NO_RANK = "The error does not say which rank it is from; launch with torchrun, whose summary does."
_NO_ERROR = "The process that ended first printed no error here; is its standard error missing?"
_ONLY_ECHOES = "The ranks that printed errors had only lost a peer; add the output of the other nodes."


class Deaths:
    def __init__(self, log: AttemptLog, placement: RankPlaces) -> None:
        self._log, self._placement = log, placement
        self._lost = [error for error in log.errors if error.reason == "peer_lost"]
        timeouts: list[Said] = [line for line in log.watchdog if line.timed_out]
        timeouts += [error for error in log.errors if error.reason == "collective_timeout"]
        timeouts += log.awaits
        timeouts.sort(key=lambda said: said.quote.line)
        self._first_timeouts = list({said.quote.path: said for said in reversed(timeouts)}.values())
        """Of each file."""
        self._first_echo: dict[int | None, Said] = {}
        for said in sorted([*timeouts, *self._lost], key=lambda said: said.quote.line):
            self._first_echo.setdefault(self._rank(said), said)
        self._own = [error for error in log.errors if error.reason not in ECHOES and not self._is_late(error)]
        self._with_error = {self._rank(error) for error in log.errors} - {None}
        bystanders = self._first_echo.keys() - {self._rank(error) for error in self._own} - {None}
        exits = log.innermost_exits
        self._firsts = [each for each in exits if each.is_first and self._rank(each) not in bystanders]

    def _rank(self, said: Said) -> int | None:
        if isinstance(said, Exit) and said.launcher == "spawn" and self._placement.may_be_one_node:
            return said.speaker.local_rank
        return self._placement.rank_of(said.speaker)

    def _is_late(self, error: ErrorLine) -> bool:
        """A rank that has timed out or lost a peer goes on with unwritten tensors and dead connections."""
        if error.reason == "gpu_hardware":
            return False
        if (rank := self._rank(error)) is None:
            return any(timeout.precedes(error) for timeout in self._first_timeouts)
        return rank in self._first_echo and self._first_echo[rank].precedes(error)

    def _death(self, said: Said, message: str, reason: Reason) -> Ending:
        rank = self._rank(said)
        if isinstance(said, Exit) and sum(each.quote is said.quote for each in self._log.exits) > 1:
            rank = None  # srun lists in one line all the tasks that ended alike.
        node = self._placement.host_of(said.speaker) if rank is None else None
        return Ending([Event("crashed", message, reason, rank, node)], [said.quote])

    def own_error(self, *reasons: Reason) -> Ending | None:
        errors = [error for error in self._own if error.reason in reasons]
        if not errors:
            return None
        order = {self._rank(each): place for place, each in reversed(list(enumerate(self._firsts)))}
        order.pop(None, None)

        def precedence(error: ErrorLine) -> tuple[bool, int]:
            rank = self._rank(error)
            return rank is None, order.get(rank, len(self._firsts))

        first = min(errors, key=precedence)
        report = self._exit_of(first) if self._rank(first) is None else None
        ending = self._death(report or first, first.message, first.reason)
        ending.quotes = [first.quote, *first.related[-1:], *([report.quote] if report else [])]
        ending.restart_helps = first.restart_helps
        if ending.events[0].rank is None:
            ending.notes.append(_NO_RANK)
        elif not report:
            ending.events += self._same_error_elsewhere(first, errors)
        return ending

    def _same_error_elsewhere(self, first: ErrorLine, errors: list[ErrorLine]) -> list[Event]:
        """An error that other nodes raise too is no fault of the first one."""
        host = self._placement.host_of(first.speaker)
        if not host and self._placement.may_be_one_node:
            return []
        events = {}
        for error in errors:
            rank, its_host = self._rank(error), self._placement.host_of(error.speaker)
            is_elsewhere = its_host not in (None, host) if host else rank != self._rank(first)
            if rank is not None and is_elsewhere and _shape(error.message) == _shape(first.message):
                events[rank] = Event("crashed", error.message, first.reason, rank)
        return [events[rank] for rank in sorted(events)]

    def _exit_of(self, error: ErrorLine) -> Exit | None:
        """The launcher's report of the process that printed an error without its rank."""
        fitting = [
            each
            for each in self._firsts
            if not (each.was_killed or self._rank(each) in self._with_error)
            and (each.code != -signal.SIGSEGV or error.is_fatal)
            and replace(each.speaker, pid=None).may_be(error.speaker)
        ]
        # Each launcher polls on its own, so the one whose rank only lost a peer may report first.
        is_unordered = None in self._first_echo or any(each.launcher == "srun" for each in fitting)
        if not fitting or (is_unordered and len({each.speaker for each in fitting}) > 1):
            return None
        # This error condemns a node, so the report must not be that of a peer on another one.
        if error.reason == "gpu_hardware" and not error.speaker.host:
            has_victims = None in self._first_echo and not self._is_whole_job_on_one_node(fitting[0])
            if has_victims or len({each.speaker.host for each in fitting}) > 1:
                return None
        return fitting[0]

    def _is_whole_job_on_one_node(self, report: Exit) -> bool:
        return report.launcher != "srun" and self._placement.may_be_one_node

    def mismatch(self) -> Ending | None:
        """The rank that notices that calls differ need not be the odd one."""
        error = next((error for error in self._own if error.reason == "mismatch"), None)
        return Ending([Event("crashed", error.message, "mismatch")], [error.quote]) if error else None

    def out_of_host_memory(self) -> Ending | None:
        log = self._log
        pids = {each.speaker.pid for each in log.exits}
        kills: list[Said] = [each for each in log.oom_kills if each.pid is None or each.pid in pids]
        kills += [each for each in log.exits if each.out_of_memory]
        killed = [each for each in self._firsts if each.was_killed]
        victims: list[Said] = [*sorted(killed, key=lambda each: not each.out_of_memory)]
        victims += [error for error in self._own if "killed by signal: Killed" in error.message]
        if not kills:
            return None
        if victims:
            ending = self._death(victims[0], _HOST_MEMORY, "out_of_memory")
            ending.quotes.append(kills[0].quote)
            return ending
        # Slurm counts a kill at the end of the step, however long the job survived it.
        is_ordered = any(stop.reason != "cancelled" for stop in log.stops)
        if self._own or self._first_timeouts or log.finishes or is_ordered:
            return None
        return Ending([Event("crashed", _HOST_MEMORY, "out_of_memory")], [kills[0].quote])

    def by_signal(self) -> Ending | None:
        """A process that died without a word."""
        has_said_why = self._first_timeouts or None in self._first_echo or self._own or self._log.link_errors
        earlier = [*self._first_timeouts, *[each for each in self._log.exits if not each.was_killed][:1]]
        unplaced = any(self._rank(error) is None for error in self._own if error.reason == "cuda")
        for ended in self._firsts:
            # A peer's death makes CUDA fail over NVLink, but an error may also be this process's own.
            rank = self._rank(ended)
            if unplaced or (self._own and rank is None) or any(self._rank(e) == rank for e in self._own):
                continue
            # A watchdog aborts its own process, and srun kills the other tasks after the first has failed.
            if ended.code == -signal.SIGABRT and has_said_why:
                continue
            if ended.was_killed and ended.launcher != "torchrun" and any(s.precedes(ended) for s in earlier):
                continue
            if ended.code < 0 or ended.was_killed:
                return self._death(ended, ended.describe(), "killed")
        return None

    def by_exit_code(self) -> Ending | None:
        if not self._firsts or None in self._first_echo:
            return None
        ended = self._firsts[0]
        rank = self._rank(ended)
        if rank in self._with_error or (rank is None and self._log.errors):
            return None
        return replace(self._death(ended, ended.describe(), "killed"), notes=[_NO_ERROR])

    def unexplained(self) -> Ending | None:
        """The job failed, and every rank that spoke had only lost a peer."""
        if not self._lost:
            ended = next(iter(self._log.exits), None)
            return Ending([Event("crashed", ended.describe(), "killed")], [ended.quote]) if ended else None
        reporters = {self._placement.host_of(error.speaker) for error in self._lost}
        peers = [found[1] for error in self._lost if (found := _PEER_HOST.search(error.message))]
        gone = {self._placement.name_of(peer) for peer in peers if not peer.startswith("127.")} - reporters
        first = self._lost[0]
        event = Event("crashed", first.message, "peer_lost", node=gone.pop() if len(gone) == 1 else None)
        return Ending([event], [first.quote, *first.related[-1:]], notes=[_ONLY_ECHOES])


def _shape(message: str) -> str:
    return re.sub(r"\d+", "", message[:80])
