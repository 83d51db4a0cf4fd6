"""A job's own output: NCCL watchdog timeouts, tracebacks, torchrun's failure summary and Slurm's requeues."""

import re
import signal
from collections import defaultdict
from dataclasses import replace

import polars as pl

from laggard.files.input_file import InputFile
from laggard.ingest.merge.sink import Owner, RowSink
from laggard.ingest.readers import Claim, Reader
from laggard.ingest.readers.common.attempts import attempt_owner
from laggard.ingest.readers.common.node_names import pci_slot
from laggard.ingest.readers.common.timestamps import dated_ns, note_zone
from laggard.ingest.readers.flight_recorder_dump import DEFAULT_GROUP
from laggard.ingest.readers.job_output_scan import MARKS, Exit, Scan, WatchdogReport, scan_output
from laggard.schema.tables import MAX_RANKS

# The errors that a rank raises when a peer has failed.
_BYSTANDER = re.compile(
    r"Watchdog caught|Timed out waiting|wait timeout|Socket Timeout|monitoredBarrier|KeyboardInterrupt"
    r"|(closed|reset) by (remote )?peer|remote process exited|ncclRemoteError|communicator was aborted"
    r"|gloo.*Broken pipe|DistStoreError|DistNetworkError|Application timeout caused pair closure",
    re.IGNORECASE,
)
_UNKNOWN_GROUP = "unnamed"


def _read(sources: list[InputFile], out: RowSink) -> None:
    def parse(source: InputFile) -> dict[int, Scan]:
        return {restarts: scan for restarts, scan in scan_output(source).items() if scan != Scan()}

    files = list(out.each(sources, parse))
    most_restarts = max((restarts for _, scans in files for restarts in scans), default=0)
    merged: dict[Owner, Scan] = defaultdict(Scan)
    for source, scans in files:
        for restarts, scan in scans.items():
            merged[attempt_owner(source, restarts, most_restarts, out)].extend(scan)
    for owner, scan in merged.items():
        _emit(files[0][0], scan, owner, out)


def _emit(source: InputFile, scan: Scan, owner: Owner, out: RowSink) -> None:
    scan.exits = [each for each in scan.exits if each.rank is not None and each.code is not None]
    waits, crashes = _waits(scan), _crashes(scan)
    timed_out = bool(waits)
    if out.has_progress(owner):
        # Dumps and heartbeats cover every rank, and their counters need not agree with a watchdog's.
        is_recorded = any(owner in owners for owners in out.recorded.values())
        waits = [replace(wait, group=None) for wait in waits if is_recorded]
    mentioned = [each.rank for each in scan.exits] + [wait.rank for wait in waits] + [r for r, _ in crashes]
    named = {rank for rank in mentioned if rank is not None}
    places = _places(scan, named, out)
    size = min(scan.world_size or 0, MAX_RANKS)
    if size:
        out.world_sizes[owner] = size
    members = _members(waits, size or out.ranks_known(owner))
    ranks = sorted(named.union(places, *members.values()))
    nodes, gpus = ([places.get(rank, (None, None))[part] for rank in ranks] for part in (0, 1))
    out.emit(source, "ranks", {"rank": ranks, "node": nodes, "gpu": gpus}, owner)

    # Watchdog lines and tracebacks have no full date. The summary's stands for the end of the attempt.
    times = [time for time in (*(each.time_ns for each in scan.exits), dated_ns(scan.requeue or "")) if time]
    if times:
        note_zone(out)
    time_ns = max(min(times, default=0), out.latest_ns(owner))
    listed = [(group, rank) for group, some in members.items() for rank in sorted(some)]
    out.emit(source, "groups", pl.DataFrame(listed, ["group", "rank"], orient="row"), owner)
    progress = {
        "group": [wait.group or _UNKNOWN_GROUP for wait in waits],
        "rank": [wait.rank for wait in waits],
        "entered_seq": [wait.entered for wait in waits],
        "finished_seq": [wait.finished for wait in waits],
        "op": [wait.op for wait in waits],
        # Counters of a group that is not known show that a rank waits, and cannot be compared.
        "p2p": [wait.group is None or wait.op in ("send", "recv") for wait in waits],
    }
    if waits:
        out.emit(source, "progress", {**progress, "time_ns": time_ns, "timed_out": True}, owner)
        out.note(
            "Watchdog lines come from the ranks that wait, and a culprit may print nothing. Flight Recorder "
            "dumps say more: set TORCH_FR_BUFFER_SIZE=2000 and TORCH_NCCL_DUMP_ON_TIMEOUT=1."
        )

    ends = [("crashed", rank, message) for rank, message in crashes]
    if not ends and not timed_out:
        ends = _end_without_culprit(scan, out)
    events = pl.DataFrame(ends, ["event", "rank", "message"], orient="row", infer_schema_length=None)
    out.emit(source, "events", events.with_columns(time_ns=time_ns + pl.int_range(pl.len())), owner)
    if any(rank is None for rank, _ in crashes):
        out.note("A traceback does not say which rank it is from; launch with torchrun, whose summary does.")


def _end_without_culprit(scan: Scan, out: RowSink) -> list[tuple[str, int | None, str]]:
    if scan.requeue:
        return [("crashed" if "NODE FAILURE" in scan.requeue else "finished", None, scan.requeue)]
    if not (errors := [error for error in scan.errors if error.fatal]):
        return []
    out.note(
        "The ranks that printed errors were only waiting for a peer; `laggard.recorder` shows for which."
    )
    return [("crashed", None, errors[0].message)]


def _crashes(scan: Scan) -> list[tuple[int | None, str]]:
    """The ranks that died of their own error, the first one first."""
    errors = [error for error in scan.errors if error.fatal]
    own: dict[int | None, str] = {}
    for error in errors:
        if not _BYSTANDER.search(error.message):
            own.setdefault(error.rank, error.message)
    # A rank whose first error came from a peer may raise others while it cleans up.
    first = {error.rank: error.message for error in reversed(errors) if error.rank is not None}
    bystanders = {rank for rank, message in first.items() if _BYSTANDER.search(message)}
    bystanders |= {wait.rank for wait in scan.waits if wait.op and wait.rank is not None} - first.keys()
    own = {rank: message for rank, message in own.items() if rank not in bystanders}

    roots = sorted((each for each in scan.exits if each.is_root), key=lambda each: each.time_ns or 0)
    crashes: dict[int | None, str] = {}
    for root in (root for root in roots if root.rank not in bystanders):
        unclaimed = None if crashes or (root.code or 0) < 0 else own.pop(None, None)
        if message := own.get(root.rank) or unclaimed or _death(root, scan):
            crashes[root.rank] = message
    if crashes or own.keys() - {None}:
        own.pop(None, None)
    return list((crashes | own).items())


def _death(root: Exit, scan: Scan) -> str | None:
    """What the exit code alone says, unless the launcher or a watchdog may have ended the rank."""
    code = root.code or 0
    if code == -signal.SIGTERM or (code == -signal.SIGABRT and scan.waits):
        return None
    if code > 0 and any(error.fatal and error.rank is None for error in scan.errors):
        return None
    name = next((each.name for each in signal.Signals if each == -code), None)
    return f"killed by {name}" if name else f"exited with status {code}"


def _waits(scan: Scan) -> list[WatchdogReport]:
    """One for each rank and group. The timeout's line names the operation, and the next the group."""
    tagged = {(wait.rank, wait.group_rank, wait.group): wait for wait in scan.waits if wait.group}
    by_process = defaultdict(list)
    for wait in tagged.values():
        by_process[wait.rank, wait.group_rank].append(wait)
    timeouts = {(wait.rank, wait.group_rank): wait for wait in reversed(scan.waits) if not wait.group}
    untagged = []
    for process, timeout in timeouts.items():
        same = [wait for wait in by_process[process] if wait.finished < timeout.entered <= wait.entered]
        if same:
            same[0].op = timeout.op
        else:
            untagged.append(timeout)
    # Old releases name no group. One operation, and ranks that are the job's own, point to the default group.
    if (
        not tagged
        and len({wait.entered for wait in untagged}) == 1
        and all(w.rank in (None, w.group_rank) for w in untagged)
    ):
        untagged = [replace(wait, group=DEFAULT_GROUP) for wait in untagged]
    waits = [*tagged.values(), *untagged]
    ranks_are_own = all(wait.group in (None, DEFAULT_GROUP) for wait in waits)
    return [
        replace(wait, rank=wait.group_rank) if wait.rank is None else wait
        for wait in waits
        if wait.rank is not None or wait.group == DEFAULT_GROUP or ranks_are_own
    ]


def _members(waits: list[WatchdogReport], world_size: int) -> dict[str, set[int]]:
    """The ranks that reported, and the silent ranks between them."""
    by_group: dict[str, list[WatchdogReport]] = defaultdict(list)
    for wait in waits:
        if wait.group is not None:
            by_group[wait.group].append(wait)
    members = {}
    for group, some in by_group.items():
        members[group] = {wait.rank for wait in some if wait.rank is not None}
        if all(wait.rank == wait.group_rank for wait in some):
            size = max(max(members[group]) + 1, world_size if group == DEFAULT_GROUP else 0)
            members[group] |= set(range(min(size, MAX_RANKS)))
    return members


def _places(scan: Scan, named: set[int], out: RowSink) -> dict[int, tuple[str | None, int | None]]:
    """Each rank's node and GPU, from the summary, and from NCCL's widest communicator if it is the job."""
    places: dict[int, tuple[str | None, int | None]] = {}
    for member in (member for some in scan.members.values() for member in some if member.bus):
        bus = f"{member.bus:0>9}"
        out.gpu_at_slot[member.host, pci_slot(f"{bus[:-5]}:{bus[-5:-3]}:{bus[-3:-1]}")] = member.gpu
    if scan.members:
        size = max(scan.members)
        widest = scan.members[size]
        processes = {(member.host, member.pid) for some in scan.members.values() for member in some}
        is_world = size >= max(len(processes), max(named, default=0) + 1, scan.world_size or 0)
        if is_world and len({member.rank for member in widest}) == len(widest):
            scan.world_size = size
            places = {member.rank: (member.host, member.gpu) for member in widest}
    for each in scan.exits:
        if each.rank is not None:
            places.setdefault(each.rank, (each.host, each.gpu))
    return places


READER = Reader(lambda source: source.holds(*MARKS), _read, Claim.LINES, turn=2)
