"""Finds the node that most of the failed InfiniBand connections have in common."""

from collections import Counter

from laggard.ingest.readers.job_output.ending import Ending, Event
from laggard.ingest.readers.job_output.placement import RankPlaces
from laggard.ingest.readers.job_output.records import AttemptLog, LinkError

_QUOTES = 3


def link_failure(log: AttemptLog, placement: RankPlaces) -> Ending | None:
    """Either end of a connection may report its failure, so the reporter is as much a suspect as its peer."""
    errors = [error for error in log.link_errors if not _lost_an_aborted_peer(error, log, placement)]
    if not errors:
        return None
    # A port that flaps in a job that goes on is no cause of its end.
    completions = [error for error in errors if "completion" in error.message]
    if not (completions or log.errors or log.watchdog) or (log.finishes and not log.exits):
        return None
    ends: dict[tuple[str, ...], LinkError] = {}
    for error in errors:
        reporter, peer = placement.host_of(error.speaker), error.peer and placement.name_of(error.peer)
        ends.setdefault(tuple(host for host in (peer, reporter) if host), error)
    # PyTorch repeats NCCL's line without the host that printed it.
    peers_of_pairs = {hosts[0] for hosts in ends if len(hosts) == 2}
    ends = {
        hosts: error
        for hosts, error in ends.items()
        if hosts and not (len(hosts) == 1 and error.peer and hosts[0] in peers_of_pairs)
    }
    # As ranks abort, connections between sound nodes fail too.
    counts = Counter(host for hosts in ends for host in set(hosts))
    most = max(counts.values(), default=0)
    common = sorted(host for host, count in counts.items() if count == most and 2 * most > len(ends))
    first = (completions or errors)[0]
    events = [Event("crashed", first.message, "network", node=host) for host in common]
    events = events or [Event("crashed", first.message, "network")]
    return Ending(events, [error.quote for error in ends.values()][:_QUOTES] or [first.quote])


def _lost_an_aborted_peer(error: LinkError, log: AttemptLog, placement: RankPlaces) -> bool:
    """The peer had timed out and exited before its connection failed."""
    if not (error.peer and log.watchdog and log.watchdog[0].precedes(log.link_errors[0])):
        return False
    peer = placement.name_of(error.peer)
    return any(each.precedes(error) and placement.host_of(each.speaker) == peer for each in log.exits)
