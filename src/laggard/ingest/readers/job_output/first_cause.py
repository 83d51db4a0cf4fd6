"""Stage 4: orders what was said, and tells the first cause from its echoes."""

from contextlib import suppress

from laggard.ingest.hosts import expand_nodelist
from laggard.ingest.readers.job_output.aftermath import possible_causes
from laggard.ingest.readers.job_output.deaths import Deaths
from laggard.ingest.readers.job_output.ending import Ending, Event
from laggard.ingest.readers.job_output.hangs import hang
from laggard.ingest.readers.job_output.links import link_failure
from laggard.ingest.readers.job_output.placement import RankPlaces
from laggard.ingest.readers.job_output.records import AttemptLog, Exit, Notice
from laggard.schema.errors import LaggardError
from laggard.schema.exit_reasons import ORDERED_STOPS


def conclude(log: AttemptLog, placement: RankPlaces) -> Ending:
    """The causes are tried from the surest to the vaguest."""
    stopped = [each for each in log.exits if each.was_told_to_stop]
    log = possible_causes(log)
    deaths = Deaths(log, placement)
    return (
        _node_failure(log, placement)
        or deaths.own_error("gpu_hardware")
        or deaths.out_of_host_memory()
        or deaths.mismatch()
        or deaths.own_error("software", "out_of_memory")
        or deaths.by_signal()
        or deaths.own_error("cuda", "killed")
        or link_failure(log, placement)
        or deaths.own_error("network")
        or hang(log, placement)
        or deaths.by_exit_code()
        or _ordered_stop(log)
        or deaths.unexplained()
        or _finish(log)
        or _signalled(stopped)
    )


def _node_failure(log: AttemptLog, placement: RankPlaces) -> Ending | None:
    """srun names the node. The host in slurmstepd's notice is only the step's first."""
    notices = [notice for notice in log.stops if notice.reason == "node_failure"]
    if not notices:
        return None
    named: dict[str, Notice] = {}
    for notice in reversed(notices):
        with suppress(LaggardError):
            named |= dict.fromkeys(expand_nodelist(notice.node or "", "srun"), notice)
    events = [
        Event("crashed", notice.message, "node_failure", node=placement.name_of(node))
        for node, notice in sorted(named.items())
    ]
    quotes = [notice.quote for notice in named.values() or notices[:1]]
    return Ending(events or [Event("crashed", notices[0].message, "node_failure")], quotes)


def _ordered_stop(log: AttemptLog) -> Ending | None:
    stops = [notice for notice in log.stops if notice.reason in ORDERED_STOPS]
    stop = min(stops, key=lambda each: (each.reason == "cancelled", each.time_ns is None), default=None)
    # srun cancels a step by itself when a task has failed.
    if stop and not (log.exits and stop.reason == "cancelled"):
        return Ending([Event("finished", stop.message, stop.reason)], [stop.quote])
    signalled = next((error for error in log.errors if error.reason == "terminated"), None)
    lost = (error for error in log.errors if error.reason == "peer_lost")
    if signalled and not any(error.precedes(signalled) for error in lost):
        return Ending([Event("finished", signalled.message, "cancelled")], [signalled.quote])
    return None


def _finish(log: AttemptLog) -> Ending | None:
    if not log.finishes:
        return None
    last = log.finishes[-1].quote
    return Ending([Event("finished", last.text.strip())], [last])


def _signalled(stopped: list[Exit]) -> Ending:
    """The launcher saw SIGTERM or the like end a process, and nothing says who sent it."""
    if not stopped:
        return Ending()
    return Ending([Event("finished", stopped[0].describe(), "cancelled")], [stopped[0].quote])
