"""A job's own output, read in stages: pick lines, strip prefixes, match rules, take the first cause."""

from dataclasses import asdict
from functools import partial

import polars as pl

from laggard.files.input_file import InputFile
from laggard.ingest.merge.sink import Owner, RowSink
from laggard.ingest.readers import Claim, Reader
from laggard.ingest.readers.common.node_names import pci_slot
from laggard.ingest.readers.common.timestamps import note_zone, yearless_ns
from laggard.ingest.readers.job_output.ending import Ending
from laggard.ingest.readers.job_output.first_cause import conclude
from laggard.ingest.readers.job_output.placement import RankPlaces
from laggard.ingest.readers.job_output.records import AttemptLog
from laggard.ingest.readers.job_output.rules import LOOKED_FOR, TURN_ON
from laggard.ingest.readers.job_output.runs import merge_files
from laggard.ingest.readers.job_output.scan import scan_file
from laggard.ingest.readers.job_output.steps import MEGATRON
from laggard.ingest.readers.job_output.watchdog import POINT_TO_POINT
from laggard.ingest.readers.kernel_log import read_kernel_logs
from laggard.ingest.readers.ras.rows import read_reports

_UNKNOWN_GROUP = "unnamed"
_TABLE_SUFFIXES = {".parquet", ".jsonl", ".csv"}
_ONLY_IN_LOGS = ("Traceback (most recent", "Watchdog caught", "NCCL INFO", "NVRM: ", "time per iteration")


def _recognises(source: InputFile) -> bool:
    """Any text, since its last line may be the only one that matters. A log may be exported as a table."""
    if _TABLE_SUFFIXES.intersection(source.path.suffixes):
        return any(mark in source.head_text for mark in _ONLY_IN_LOGS)
    return bool(source.head_text)


def _read(sources: list[InputFile], out: RowSink) -> None:
    files = list(out.each(sources, lambda source: scan_file(source, out.log_rules)))
    for source, log in files:
        if all(attempt.is_empty for attempt in log.attempts):
            out.skip_unless_read(source, f"it holds none of what was looked for: {LOOKED_FOR}. {TURN_ON}")
    telling = [(source, log) for source, log in files if not all(each.is_empty for each in log.attempts)]
    addresses: dict[str, str] = {}
    for owner, (source, attempt) in merge_files(telling, out).items():
        addresses |= attempt.host_at_address
        _emit_attempt(source, attempt, owner, out)
    read_reports([source for source, log in files if log.has_ras_report], addresses, out)
    # Other readers first tell which GPU has which PCI address.
    out.last.append(
        partial(read_kernel_logs, [source for source, log in files if log.has_driver_messages], out)
    )
    for source, _ in telling:
        if not out.has_rows(out.owner(source)[0]):
            out.skip_unless_read(source, f"it shows no failure and no step times. Looked for: {LOOKED_FOR}")


def _emit_attempt(source: InputFile, log: AttemptLog, owner: Owner, out: RowSink) -> None:
    placement = RankPlaces(log)
    ending = conclude(log, placement)
    has_steps = _emit_steps(source, log, owner, out)
    if out.has_progress(owner):
        # Dumps and heartbeats cover every rank, and their counters need not agree with a watchdog's.
        is_recorded = any(owner in owners for owners in out.recorded.values())
        ending.positions, ending.members = ending.positions if is_recorded else [], {}
        ending.events = [event for event in ending.events if event.event != "waiting"]
        ending.is_comparable = False
    _emit_layout(source, log, placement, ending, owner, out)

    # Most lines have no full date, so the earliest that has one stands for the end of the attempt.
    dated = [said.time_ns for said in (*log.exits, *log.stops) if said.time_ns]
    dated = (
        dated or [said.time_ns for said in (*log.errors, *log.watchdog, *log.finishes) if said.time_ns][-1:]
    )
    if dated:
        note_zone(out)
    else:
        yearless = (yearless_ns(said.quote.text) for said in (*log.watchdog, *log.errors, *log.exits))
        out.yearless_end_ns = next(filter(None, yearless), None)
    time_ns = max(min(dated, default=0), out.latest_ns(owner))
    _emit_positions(source, ending, time_ns, owner, out)
    if ending.events:
        events = pl.DataFrame(list(map(asdict, ending.events)), infer_schema_length=None)
        out.emit(source, "events", events.with_columns(time_ns=time_ns + pl.int_range(pl.len())), owner)
    out.quotes.endings[owner] += ending.quotes
    if ending.restart_helps is not None:
        out.restart_helps[owner] = ending.restart_helps
    for note in ending.notes:
        out.note(note)
    if ending.events or has_steps or out.has_timings(owner) or out.has_progress(owner):
        return
    if log.members or log.has_traceback:
        out.note(f"The job's output shows no end and no step times. Looked for: {LOOKED_FOR}. {TURN_ON}")
    if log.has_traceback and not out.has_rows(owner[0]):
        out.emit(source, "events", {"event": ["started"], "time_ns": time_ns}, owner)


def _emit_steps(source: InputFile, log: AttemptLog, owner: Owner, out: RowSink) -> bool:
    lines = log.steps.timed()
    # Other sources time each rank, and may number their steps in another way.
    if not lines or (lines[0].format != MEGATRON and out.has_timings(owner)):
        return False
    steps = {
        "step": [line.step for line in lines],
        "duration_ns": [line.duration_ns for line in lines],
        "start_ns": [line.end_ns and line.duration_ns and line.end_ns - line.duration_ns for line in lines],
        "end_ns": [line.end_ns for line in lines],
    }
    out.emit(source, "steps", steps, owner)
    out.quotes.steps[owner] = {line.step: line.quote for line in lines}
    if lines[0].end_ns:
        note_zone(out)
    out.note("A training log shows that a job slowed, never which rank; `laggard.recorder` times each rank.")
    return True


def _emit_layout(
    source: InputFile, log: AttemptLog, placement: RankPlaces, ending: Ending, owner: Owner, out: RowSink
) -> None:
    for member in log.members:
        if member.bus:
            bus = f"{member.bus:0>9}"
            out.gpu_at_slot[member.host, pci_slot(f"{bus[:-5]}:{bus[-5:-3]}:{bus[-3:-1]}")] = member.gpu
    if placement.size:
        out.world_sizes[owner] = placement.size
    in_events = {rank for event in ending.events for rank in (event.rank, event.peer) if rank is not None}
    waiting = {each.rank for each in ending.positions}
    ranks = sorted(placement.named.union(placement.places, in_events, waiting, *ending.members.values()))
    nodes, gpus = ([placement.places.get(rank, (None, None))[part] for rank in ranks] for part in (0, 1))
    out.emit(source, "ranks", {"rank": ranks, "node": nodes, "gpu": gpus}, owner)
    listed = [(group, rank) for group, some in ending.members.items() for rank in sorted(some)]
    out.emit(source, "groups", pl.DataFrame(listed, ["group", "rank"], orient="row"), owner)


def _emit_positions(source: InputFile, ending: Ending, time_ns: int, owner: Owner, out: RowSink) -> None:
    positions = ending.positions
    progress = {
        "group": [each.group or _UNKNOWN_GROUP for each in positions],
        "rank": [each.rank for each in positions],
        "entered_seq": [each.entered for each in positions],
        "finished_seq": [each.finished for each in positions],
        "op": [each.op for each in positions],
        # Counters marked like this show that a rank waits, and are not compared.
        "p2p": [not (ending.is_comparable and each.group) or each.op in POINT_TO_POINT for each in positions],
    }
    if positions:
        out.emit(source, "progress", {**progress, "time_ns": time_ns, "timed_out": True}, owner)


READER = Reader(_recognises, _read, Claim.LINES, turn=2)
