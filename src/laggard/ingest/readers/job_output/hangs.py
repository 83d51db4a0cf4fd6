"""Whom the ranks that timed out were waiting for."""

import re
from collections import Counter

from laggard.ingest.readers.flight_recorder_dump import DEFAULT_GROUP
from laggard.ingest.readers.job_output import watchdog
from laggard.ingest.readers.job_output.ending import Ending, Event
from laggard.ingest.readers.job_output.placement import RankPlaces
from laggard.ingest.readers.job_output.records import AttemptLog, Awaits, ErrorLine
from laggard.ingest.readers.job_output.watchdog import POINT_TO_POINT
from laggard.schema.wording import rank_list

_JOINED = re.compile(r"(\d+/\d+) clients joined")
_MOST_SILENT = 0.25
_SMALLEST_NODE = 4
_DUMPS_SAY_MORE = (
    "Timeouts come from the ranks that wait, and a culprit may print nothing. Flight Recorder dumps say "
    "more: set TORCH_FR_BUFFER_SIZE=2000 and TORCH_NCCL_DUMP_ON_TIMEOUT=1."
)


def hang(log: AttemptLog, placement: RankPlaces) -> Ending | None:
    """Ranks that a message names come first, then the watchdog's counters, then silence."""
    timeouts = [error for error in log.errors if error.reason == "collective_timeout"]
    if not (timeouts or log.watchdog or log.awaits):
        return None
    positions = watchdog.positions(log, placement)
    ending = _named(log, placement, positions)
    if ending is None and positions:
        ending = _from_counters(log, placement, positions)
    if ending is None:
        ending = _from_errors(log, placement, timeouts)
    said = [*log.awaits, *log.watchdog, *timeouts]
    ending.quotes = ending.quotes or [said[0].quote]
    ending.events.append(Event("crashed", timeouts[0].message if timeouts else "", "collective_timeout"))
    ending.notes.append(_DUMPS_SAY_MORE)
    return ending


def _named(log: AttemptLog, placement: RankPlaces, positions: list[watchdog.GroupPosition]) -> Ending | None:
    reporters = [(each.group_rank, placement.rank_of(each.speaker)) for each in log.awaits]
    reporters = [pair for pair in reporters if pair[0] is not None] or [
        (p.group_rank, p.rank) for p in positions
    ]
    known = {own: own if rank is None else rank for own, rank in reporters if own is not None}
    ranks_are_own = all(own == rank for own, rank in known.items())
    ending = Ending()
    named: dict[int, Awaits] = {}
    for each in log.awaits:
        for rank in each.awaited if ranks_are_own else watchdog.job_ranks(known, each.awaited):
            named.setdefault(rank, each)
    # In a monitored barrier all wait for rank 0, which names the rank that it waits for.
    relays = {known[each.group_rank] for each in log.awaits if each.group_rank == 0 and 0 in known}
    culprits = sorted(named.keys() - relays - {each.rank for each in positions if each.timed_out})
    if not culprits:
        return None
    for rank in culprits:
        ending.events.append(Event("waiting", named[rank].message, "collective_timeout", peer=rank))
        ending.quotes.append(named[rank].quote)
    return ending


def _from_counters(log: AttemptLog, placement: RankPlaces, positions: list[watchdog.GroupPosition]) -> Ending:
    ending = Ending(positions=positions)
    heard = {each.rank for each in positions}
    # A rank that lost a peer, or whose watchdog's line is garbled, is not silent.
    alive = {placement.rank_of(error.speaker) for error in log.errors if _shows_waiting(error)} - heard
    is_sized, differ = False, False
    for group, some in watchdog.by_group(positions).items():
        known = {each.group_rank: each.rank for each in some}
        size = watchdog.group_size(group, some, log, placement)
        listed = list(range(max(size or 0, max(known) + 1)))
        members = listed if group == DEFAULT_GROUP else watchdog.job_ranks(known, listed)
        ending.members[group] = {*members, *known.values()} - alive
        is_sized |= size is not None
        stands = {
            (each.finished, each.entered > each.finished) for each in some if each.op not in POINT_TO_POINT
        }
        differ |= watchdog.mark_different_calls(some) or len(stands) > 1
    silent = set().union(*ending.members.values()) - heard
    # One of each kind of line, with the rarest first.
    kinds = Counter((each.op, each.finished, each.timed_out) for each in positions)
    examples = {(each.op, each.finished, each.timed_out): each.quote for each in reversed(positions)}
    ending.quotes = [examples[kind] for kind in sorted(kinds, key=lambda kind: (kinds[kind], not kind[2]))]

    is_telling = _silence_tells(silent, heard, log, placement) if silent else is_sized
    if not is_telling:
        ending.members = {group: members & heard for group, members in ending.members.items()}
    if not (is_telling or differ):
        first = next(each for each in positions if each.timed_out)
        what = f"{first.op or 'operation'} {first.finished + 1}"
        ending.events.append(Event("waiting", _inconclusive(heard, what, silent, log), "collective_timeout"))
        ending.is_comparable = False
    return ending


def _from_errors(log: AttemptLog, placement: RankPlaces, timeouts: list[ErrorLine]) -> Ending:
    """gloo and the store say that a rank timed out, and not in what."""
    if not timeouts:
        message = (
            log.awaits[0].message if log.awaits else "A collective timed out on a rank whose line is not here"
        )
        return Ending([Event("waiting", message, "collective_timeout")])
    waits = filter(_shows_waiting, timeouts)
    waiting = {placement.rank_of(error.speaker) for error in waits}
    spoke = {placement.rank_of(error.speaker) for error in log.errors if error.reason != "terminated"}
    heard = {rank for rank in spoke if rank is not None}
    size = placement.size or placement.launched_ranks() or max(heard, default=-1) + 1
    silent = set(range(size)) - heard
    message = timeouts[0].message
    if joined := _JOINED.search(message):
        message = f"The job never started: only {joined[1]} launchers or ranks joined its store"
    if waiting - {None} and None not in waiting and silent and _silence_tells(silent, heard, log, placement):
        return Ending([Event("waiting", message, peer=rank) for rank in sorted(silent)], [timeouts[0].quote])
    return Ending([Event("waiting", message, "collective_timeout")], [timeouts[0].quote])


def _shows_waiting(error: ErrorLine) -> bool:
    """A watchdog that is stuck itself shows nothing about who waits for whom."""
    is_stuck = "got stuck" in error.message or "Heartbeat monitor" in error.message
    return error.reason in ("collective_timeout", "peer_lost") and not is_stuck


def _silence_tells(silent: set[int], heard: set[int], log: AttemptLog, placement: RankPlaces) -> bool:
    """The first rank to abort gets the others killed, often before they print.

    So only one silent rank stands out, or whole nodes that are a small part of the job and were not stopped.
    """
    if log.deduplicated:
        return False
    if len(silent) == 1:
        return True
    if len(silent) > _MOST_SILENT * len(silent | heard):
        return False
    hosts = {placement.places[rank][0] for rank in silent if rank in placement.places}
    if hosts & placement.stopped_hosts():
        return False
    if hosts:
        return not any(rank in heard for rank, (host, _) in placement.places.items() if host in hosts)
    is_block = max(silent) - min(silent) + 1 == len(silent) and min(silent) % len(silent) == 0
    return is_block and len(silent) >= _SMALLEST_NODE


def _inconclusive(heard: set[int], what: str, silent: set[int], log: AttemptLog) -> str:
    text = f"{rank_list(heard).capitalize()} timed out in {what}"
    if log.deduplicated:
        return f"{text}. Ray hid the other ranks' lines: set RAY_DEDUP_LOGS=0"
    if silent:
        return (
            f"{text}. Nothing came from {rank_list(silent)}, which may have been killed before they "
            "could print, or whose output is not here"
        )
    return f"{text}. The log does not say how many ranks should have joined"
