"""PyTorch Flight Recorder dumps, pickled or in JSON: one file for each rank of a stuck job."""

import re
from collections import defaultdict
from pathlib import Path

import polars as pl

from laggard.files.input_file import InputFile, folder_name
from laggard.ingest.merge.sink import Owner, RowSink
from laggard.ingest.readers import Reader
from laggard.ingest.readers.flight_recorder_dump import (
    DEFAULT_GROUP,
    Dump,
    GroupCounters,
    is_pickle,
    name_parts,
    read_dump,
)

_JSON_DUMP = re.compile(
    r'"(pg_config|pg_status)"\s*:\s*\{|"entries"\s*:\s*\[\s*\{.*?"(collective_seq_id|frames)"', re.S
)
_HOST = re.compile(r"[A-Za-z][\w.\-]*|\d+(\.\d+){3}")
_ROOTED = ("broadcast", "reduce", "gather", "scatter")
"""A member of these may finish before another has entered."""

Dumps = list[tuple[InputFile, Dump]]


def _recognises(source: InputFile) -> bool:
    text = source.head_text
    return is_pickle(source) or (text.lstrip().startswith("{") and bool(_JSON_DUMP.search(text)))


def _read(sources: list[InputFile], out: RowSink) -> None:
    by_owner: dict[Owner, Dumps] = defaultdict(list)
    for source, dump in out.each(sources, read_dump):
        by_owner[out.owner(source)].append((source, dump))
    for (job, attempt), dumps in by_owner.items():
        by_folder: dict[Path, Dumps] = defaultdict(list)
        for source, dump in dumps:
            by_folder[source.path.parent].append((source, dump))
        # Folders may hold a job's hosts, or copies. Those that disagree about a rank hold different hangs.
        states = {(dump.rank, dump.time_ns) for _, dump in dumps}
        if len(by_folder) == 1 or len(states) == len({rank for rank, _ in states}):
            _emit(dumps, (job, attempt), out)
            continue
        for folder, some in by_folder.items():
            inner = folder.relative_to(some[0][0].folder)
            _emit(some, (f"{job}/{inner if inner.name else folder_name(folder)}", attempt), out)


def _emit(files: Dumps, owner: Owner, out: RowSink) -> None:
    source = files[0][0]
    latest = {dump.rank: dump for _, dump in sorted(files, key=lambda file: file[1].time_ns)}
    dumps = [latest[rank] for rank in sorted(latest)]
    members = _members(dumps)
    _place_status(dumps)
    if any(dump.on_host for dump in dumps):
        _undo_timeouts(dumps, members)
        out.note(
            "gloo dumps do not list the members of a group, or record sends and receives. Members were taken "
            "from the dumps that mention the group, so collect a dump from every rank."
        )
    ranks = sorted({rank for group in members.values() for rank in group} | latest.keys())
    hosts = _hosts_in_names(files)
    out.emit(source, "ranks", {"rank": ranks, "node": [hosts.get(rank) for rank in ranks]}, owner)
    listed = pl.DataFrame({"group": list(members), "rank": [sorted(group) for group in members.values()]})
    if members:
        out.emit(source, "groups", listed.explode("rank"), owner)

    # A dump does not say when it was taken. All rows get one time, so that they are compared together.
    time_ns = max(dump.time_ns for dump in dumps)
    rows = [
        (group, dump.rank, at.entered, at.finished, p2p, at.operations.get(min(at.finished + 1, at.entered)))
        for dump in dumps
        for (group, p2p), at in sorted(dump.counters.items())
    ]
    names = ["group", "rank", "entered_seq", "finished_seq", "p2p", "op"]
    progress = pl.DataFrame(rows, names, orient="row", infer_schema_length=None)
    out.emit(source, "progress", progress.with_columns(time_ns=time_ns, timed_out=True), owner)
    if waiting := {dump.rank: stack for dump in dumps if (stack := dump.waiting_stack())}:
        stacks = pl.DataFrame({"rank": list(waiting), "stack": list(waiting.values())})
        out.emit(source, "stacks", stacks.with_columns(time_ns=time_ns), owner)

    if not rows:
        out.note("The Flight Recorder dumps hold no operations; set TORCH_FR_BUFFER_SIZE=2000 for the job.")
    if missing := [rank for rank in ranks if rank not in latest]:
        out.note(f"{owner[0]} has no Flight Recorder dump for {_some_ranks(missing)}.")
    if unpaired := [dump.rank for dump in dumps if dump.unpaired]:
        out.note(f"Some counters in the dumps of {_some_ranks(unpaired)} could not be tied to a group.")
    if hosts:
        out.note("Host names were taken from the names of the Flight Recorder dumps.")


def _some_ranks(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"


def _members(dumps: list[Dump]) -> dict[str, set[int]]:
    members: dict[str, set[int]] = {}
    for dump in dumps:
        for group, ranks in dump.members.items():
            if group not in members:
                members[group] = set(ranks)
    default_is_listed = DEFAULT_GROUP in members
    for dump in dumps:
        for group in (*dump.status, *(group for group, _ in dump.counters)):
            members.setdefault(group, set()).add(dump.rank)
    if DEFAULT_GROUP in members and not default_is_listed:
        members[DEFAULT_GROUP] = set(range(dumps[-1].rank + 1))
    return members


def _place_status(dumps: list[Dump]) -> None:
    """A status counts either collectives, or sends and receives: whichever peers have a nearer count of."""
    highest: dict[tuple[str, bool], int] = {}
    for dump in dumps:
        for key, at in dump.counters.items():
            highest[key] = max(highest.get(key, 0), at.entered)
    for dump in dumps:
        for group, at in dump.status.items():
            gaps = {
                p2p: abs(highest[group, p2p] - at.entered) for p2p in (True, False) if (group, p2p) in highest
            }
            dump.counters[group, min(gaps, key=gaps.__getitem__, default=False)] = at
        if not dump.unpaired:
            used = {group for group, _ in dump.counters}
            unused = dump.members.keys() - used if used else ()
            dump.counters |= {(group, False): GroupCounters() for group in unused}


def _add_unseen_peers(dumps: list[Dump], members: dict[str, set[int]]) -> None:
    """A rank that ends in a group which no other dump mentions has a peer there that left no dump."""
    present = {dump.rank for dump in dumps}
    alone = {group for group, ranks in members.items() if len(ranks) == 1}
    if present <= {rank for group in alone for rank in members[group]}:
        return  # Each has such a group: a dimension of size 1.
    absent = set(range(max(present) + 1)) - present or {max(present) + 1}
    for group in alone & {dump.last_group or "" for dump in dumps if dump.on_host}:
        members[group] |= absent


def _undo_timeouts(dumps: list[Dump], members: dict[str, set[int]]) -> None:
    """gloo counts an operation that timed out as completed. It cannot be, if some member never entered it."""
    present = {dump.rank for dump in dumps}
    _add_unseen_peers(dumps, members)
    least: dict[str, int] = {}
    for dump in dumps:
        if DEFAULT_GROUP in members and not dump.unpaired:
            dump.counters.setdefault((DEFAULT_GROUP, False), GroupCounters())
        for (group, _), at in dump.counters.items():
            least[group] = min(least.get(group, at.entered), at.entered)
    for dump in (dump for dump in dumps if dump.on_host):
        for (group, _), at in dump.counters.items():
            is_last = group == dump.last_group
            if is_last and members[group] - present:
                at.finished = min(at.finished, at.entered - 1)
            for seq in sorted(at.operations):
                may_be_early = at.operations[seq] in _ROOTED and not (is_last and seq == at.entered)
                if least[group] < seq <= at.finished and not may_be_early:
                    at.finished = seq - 1


def _hosts_in_names(files: Dumps) -> dict[int, str]:
    """If the names differ in just one word besides the rank, that word is the host."""
    words = {dump.rank: name_parts(source)[1] for source, dump in files}
    if len({len(some) for some in words.values()}) > 1:
        return {}
    differing = [column for column in zip(*words.values(), strict=True) if len(set(column)) > 1]
    if len(differing) != 1 or not all(_HOST.fullmatch(word) for word in differing[0]):
        return {}
    return dict(zip(words, differing[0], strict=True))


READER = Reader(_recognises, _read)
