"""Stage 4: orders what was said, and tells the first cause from its echoes."""

import re
import signal
from dataclasses import replace

from laggard.ingest.merge.quotes import Quote
from laggard.ingest.readers.job_output.ending import Ending, Event
from laggard.ingest.readers.job_output.hangs import hang
from laggard.ingest.readers.job_output.links import link_failure
from laggard.ingest.readers.job_output.placement import RankPlaces
from laggard.ingest.readers.job_output.records import AttemptLog, ErrorLine, Exit, Notice, Said
from laggard.schema.exit_reasons import ECHOES, ORDERED_STOPS, Reason

_SENT_SIGNALS = (-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP, 128 + signal.SIGTERM, 128 + signal.SIGINT)
_KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)
_PEER_HOST = re.compile(r"closed by (?:remote )?peer \[?([\w.\-]+)")
_NO_RANK = "The error does not say which rank it is from; launch with torchrun, whose summary does."


def conclude(log: AttemptLog, placement: RankPlaces) -> Ending:
    """The causes are tried from the surest to the vaguest."""
    if ending := _node_failure(log):
        return ending
    stop = _ordered_stop(log)
    log = _without_aftermath(log, stop)
    deaths = _Deaths(log, placement)
    return (
        deaths.own_error(("gpu_hardware",))
        or deaths.out_of_host_memory()
        or deaths.own_error(("software", "out_of_memory", "cuda", "killed"))
        or deaths.by_signal()
        or link_failure(log, placement)
        or deaths.own_error(("network",))
        or hang(log, placement)
        or deaths.by_exit_code()
        or _ordered_end(log, stop)
        or deaths.of_echoes()
        or _finish(log)
    )


def _node_failure(log: AttemptLog) -> Ending | None:
    """srun names the node. The host in slurmstepd's notice is only the step's first."""
    notices = [notice for notice in log.stops if notice.reason == "node_failure"]
    named = {notice.node: notice for notice in reversed(notices) if notice.node}
    shown = list(named.values()) or notices[:1]
    events = [Event("crashed", each.message, "node_failure", node=each.node) for each in shown]
    return Ending(events, [each.quote for each in shown]) if shown else None


def _ordered_stop(log: AttemptLog) -> Notice | None:
    """The notice that says most about why."""
    stops = [notice for notice in log.stops if notice.reason in ORDERED_STOPS]
    return min(stops, key=lambda each: (each.reason == "cancelled", each.time_ns is None), default=None)


def _without_aftermath(log: AttemptLog, stop: Notice | None) -> AttemptLog:
    """Leaves out what followed a cancellation or the end of training, and errors that the job survived."""
    exits = [each for each in log.exits if each.code not in _SENT_SIGNALS]
    if stop:
        # srun also cancels a step when one task fails, and that task's output may come later.
        exits = [each for each in exits if _came_first(each, log.stops)]
    errors = [error for error in log.errors if not (stop and not exits and _follows(error, log.stops))]

    def is_cleanup(error: ErrorLine) -> bool:
        return error.after_finish and (
            error.in_cleanup or error.reason in ECHOES or not (error.is_fatal or exits)
        )

    had_cleanup_errors = any(map(is_cleanup, errors))
    errors = [error for error in errors if not is_cleanup(error)]
    if not any(error.after_finish for error in errors):
        # Libraries often abort or segfault while the interpreter exits.
        exits = [
            each
            for each in exits
            if not each.after_finish or each.code in _KILLED or (each.code > 0 and not had_cleanup_errors)
        ]

    def is_over(error: ErrorLine) -> bool:
        finished = not exits and any(error.precedes(finish) for finish in log.finishes)
        if error.is_fatal:
            return error.survived and finished
        return error.survived or finished or bool(stop and not exits and not error.progress_before)

    standing = [error for error in errors if not is_over(error)]
    if not standing and not log.watchdog and any(each.code > 0 for each in exits):
        # Buffered standard output makes an error look as if training went on after it.
        standing = errors[-1:]
    in_time = (lambda said: not _follows(said, log.stops)) if stop and not exits else (lambda _: True)
    return replace(
        log,
        errors=standing,
        exits=exits,
        watchdog=list(filter(in_time, log.watchdog)),
        awaits=list(filter(in_time, log.awaits)),
        link_errors=list(filter(in_time, log.link_errors)),
    )


def _follows(said: Said, stops: list[Notice]) -> bool:
    return any(stop.precedes(said) for stop in stops[:16])


def _came_first(ended: Exit, stops: list[Notice]) -> bool:
    """Slurm kills what outlasts its SIGTERM, so a SIGKILL must be known to be earlier."""
    if _follows(ended, stops):
        return False
    return ended.code not in _KILLED or any(ended.precedes(stop) for stop in stops[:16])


def _ordered_end(log: AttemptLog, stop: Notice | None) -> Ending | None:
    lost = [error for error in log.errors if error.reason == "peer_lost"]
    if stop and not (log.exits and lost and stop.reason == "cancelled"):
        return Ending([Event("finished", stop.message, stop.reason)], [stop.quote])
    signalled = next((error for error in log.errors if error.reason == "terminated"), None)
    if signalled and not any(error.precedes(signalled) for error in lost):
        return Ending([Event("finished", signalled.message, "cancelled")], [signalled.quote])
    return None


def _finish(log: AttemptLog) -> Ending:
    if not log.finishes:
        return Ending()
    return Ending([Event("finished", log.finishes[-1].quote.text.strip())], [log.finishes[-1].quote])


class _Deaths:
    def __init__(self, log: AttemptLog, placement: RankPlaces) -> None:
        self._log, self._placement = log, placement
        self._echoes = [error for error in log.errors if error.reason in ("collective_timeout", "peer_lost")]
        timeouts = [line for line in log.watchdog if line.timed_out]
        self._timeouts: list[Said] = [
            *timeouts,
            *(e for e in self._echoes if e.reason == "collective_timeout"),
        ]
        self._first_echo: dict[int | None, Said] = {}
        for said in sorted([*self._echoes, *timeouts, *log.awaits], key=lambda said: said.quote.line):
            self._first_echo.setdefault(self._rank(said), said)
        self._own = [error for error in log.errors if error.reason not in ECHOES and not self._is_late(error)]
        # Where torchrun reports on ranks, srun and the shell report only on torchrun.
        summary = [each for each in log.exits if each.launcher == "torchrun"]
        by_rank = summary or [each for each in log.exits if each.speaker.local_rank is not None] or log.exits
        firsts = [each for each in by_rank if each.is_first and not self._is_bystander(each)]
        self._firsts = sorted(firsts, key=lambda each: (each.time_ns or 0) if summary else 0)

    def _rank(self, said: Said) -> int | None:
        if isinstance(said, Exit) and said.launcher == "spawn" and self._placement.may_be_one_node:
            return said.speaker.local_rank
        return self._placement.rank_of(said.speaker)

    def _is_late(self, error: ErrorLine) -> bool:
        """A rank that has timed out or lost a peer goes on with unwritten tensors and dead connections."""
        if error.reason == "gpu_hardware":
            return False
        if (rank := self._rank(error)) is None:
            return any(said.precedes(error) and said.speaker.may_be(error.speaker) for said in self._timeouts)
        return rank in self._first_echo and self._first_echo[rank].precedes(error)

    def _is_bystander(self, ended: Exit) -> bool:
        rank = self._rank(ended)
        has_own_error = rank is not None and any(self._rank(error) == rank for error in self._own)
        return rank is not None and rank in self._first_echo and not has_own_error

    def own_error(self, reasons: tuple[str, ...]) -> Ending | None:
        errors = [error for error in self._own if error.reason in reasons]
        if not errors:
            return None
        order = {self._rank(each): place for place, each in reversed(list(enumerate(self._firsts)))}
        order.pop(None, None)

        def precedence(error: ErrorLine) -> tuple[bool, bool, int]:
            rank = self._rank(error)
            return error.reason in ("cuda", "killed"), rank is None, order.get(rank, len(self._firsts))

        first = min(errors, key=precedence)
        reporter = None if self._rank(first) is not None else self._exit_after(first)
        rank = self._rank(reporter or first)
        node = None if rank is not None else self._placement.host_of((reporter or first).speaker)
        ending = Ending(
            [Event("crashed", first.message, first.reason, rank, node)],
            [first.quote, *first.related[-1:], *([reporter.quote] if reporter else [])],
            notes=[_NO_RANK] if rank is None else [],
            restart_helps=first.restart_helps,
        )
        # The same error on other nodes is no fault of this one.
        host = self._placement.host_of(first.speaker)
        alike = {
            self._rank(error): error
            for error in reversed(errors)
            if _shape(error.message) == _shape(first.message)
            and (not host or self._placement.host_of(error.speaker) not in (None, host))
        }
        others = sorted(other for other in alike if other not in (None, rank) and other is not None)
        if rank is not None and (host or not self._placement.may_be_one_node):
            ending.events += [Event("crashed", alike[other].message, first.reason, other) for other in others]
        return ending

    def _exit_after(self, error: ErrorLine) -> Exit | None:
        """The launcher's report of the process that printed an error without its rank."""
        fitting = [
            each
            for each in self._firsts
            if each.code not in (*_KILLED, -signal.SIGSEGV)
            and replace(each.speaker, pid=None).may_be(error.speaker)
            and not any(self._rank(other) == self._rank(each) is not None for other in self._log.errors)
        ]
        # Each launcher polls on its own, so the one whose rank only lost a peer may report first.
        has_victims = any(self._rank(echo) is None for echo in self._echoes)
        if len({self._rank(each) for each in fitting}) > 1 and (has_victims or fitting[0].launcher == "srun"):
            return None
        return fitting[0] if fitting else None

    def out_of_host_memory(self) -> Ending | None:
        log = self._log
        killed = [each for each in self._firsts if each.code in _KILLED]
        pids = {each.speaker.pid for each in log.exits}
        kills: list[Said] = [each for each in log.oom_kills if each.pid is None or each.pid in pids]
        kills += [each for each in log.exits if each.out_of_memory]
        workers = [error for error in self._own if "killed by signal: Killed" in error.message]
        # Slurm counts a kill at the end of the step, however long the job survived it.
        is_explained = bool(self._own or self._timeouts or log.finishes or log.stops)
        if not kills or (is_explained and not (killed or workers)):
            return None
        victim: Said | None = next(iter([*(e for e in killed if e.out_of_memory), *killed, *workers]), None)
        if not victim:
            return Ending(
                [Event("crashed", "killed for lack of host memory", "out_of_memory")], [kills[0].quote]
            )
        return self._death(victim, "killed for lack of host memory", "out_of_memory", [kills[0].quote])

    def by_signal(self) -> Ending | None:
        """A process that died without a word. A watchdog aborts its own, and launchers kill the rest."""
        is_echoed = bool(self._timeouts or None in self._first_echo or self._own or self._log.link_errors)
        for ended in self._firsts:
            is_cleanup = ended.code == -signal.SIGABRT and is_echoed
            # srun kills the other tasks after the first has failed.
            is_cleanup |= (
                ended.code in _KILLED and ended.launcher != "torchrun" and self._is_after_others(ended)
            )
            if (ended.code < 0 or ended.code in _KILLED) and not is_cleanup:
                return self._death(ended, ended.describe(), "killed" if ended.code in _KILLED else None, [])
        return None

    def _is_after_others(self, ended: Exit) -> bool:
        earlier = [each for each in self._log.exits if each.code not in _KILLED]
        return any(said.precedes(ended) for said in (*earlier, *self._timeouts))

    def by_exit_code(self) -> Ending | None:
        is_signalled = any(error.reason == "terminated" for error in self._log.errors)
        if not self._firsts or None in self._first_echo:
            return None
        ended = self._firsts[0]
        if self._rank(ended) is None and (self._echoes or is_signalled):
            return None
        if any(self._rank(error) == self._rank(ended) for error in self._log.errors):
            return None
        ending = self._death(ended, ended.describe(), None, [])
        ending.notes.append(
            "The process that ended first printed no error here; is its standard error missing?"
        )
        return ending

    def _death(self, said: Said, message: str, reason: Reason | None, quotes: list[Quote]) -> Ending:
        # srun lists in one line all the tasks that ended alike.
        is_shared = sum(each.quote is said.quote for each in self._log.exits) > 1
        rank = None if is_shared else self._rank(said)
        node = None if rank is not None else self._placement.host_of(said.speaker)
        return Ending([Event("crashed", message, reason or "killed", rank, node)], [said.quote, *quotes])

    def of_echoes(self) -> Ending | None:
        """Every rank that spoke had lost a peer."""
        if not self._echoes:
            ended = self._log.exits[:1]
            return (
                Ending([Event("crashed", e.describe(), "killed") for e in ended], [ended[0].quote])
                if ended
                else None
            )
        hosts = {self._placement.host_of(error.speaker) for error in self._echoes}
        peers = [found[1] for error in self._echoes if (found := _PEER_HOST.search(error.message))]
        lost = {self._placement.host_at(peer) for peer in peers if not peer.startswith("127.")} - hosts
        first = self._echoes[0]
        return Ending(
            [Event("crashed", first.message, "peer_lost", node=lost.pop() if len(lost) == 1 else None)],
            [first.quote, *first.related[-1:]],
            notes=["The ranks that printed errors had only lost a peer; add the output of the other nodes."],
        )


def _shape(message: str) -> str:
    return re.sub(r"\d+", "", message[:80])
