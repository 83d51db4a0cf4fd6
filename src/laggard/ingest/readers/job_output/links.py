"""Finds the node that the failed InfiniBand connections have in common."""

from laggard.ingest.readers.job_output.ending import Ending, Event
from laggard.ingest.readers.job_output.placement import RankPlaces
from laggard.ingest.readers.job_output.records import AttemptLog, LinkError

_QUOTES = 3


def link_failure(log: AttemptLog, placement: RankPlaces) -> Ending | None:
    """Either end of a connection may report its failure, so the reporter is as much a suspect as its peer."""
    if not log.link_errors:
        return None
    # A port that flaps in a job that goes on is no cause of its end.
    completions = [error for error in log.link_errors if "completion" in error.message]
    if not (completions or log.errors or log.watchdog) or (log.finishes and not log.exits):
        return None
    ends: dict[tuple[str, ...], LinkError] = {}
    for error in log.link_errors:
        reporter, peer = placement.host_of(error.speaker), error.peer and placement.name_of(error.peer)
        ends.setdefault(tuple(host for host in (peer, reporter) if host), error)
    # PyTorch repeats NCCL's line without the host that printed it.
    peers_of_pairs = {hosts[0] for hosts in ends if len(hosts) == 2}
    ends = {
        hosts: error
        for hosts, error in ends.items()
        if hosts and not (len(hosts) == 1 and error.peer and hosts[0] in peers_of_pairs)
    }
    common = [host for host in next(iter(ends), ()) if all(host in hosts for hosts in ends)]
    first = (completions or log.link_errors)[0]
    events = [Event("crashed", first.message, "network", node=host) for host in common]
    events = events or [Event("crashed", first.message, "network")]
    return Ending(events, [error.quote for error in ends.values()][:_QUOTES] or [first.quote])
