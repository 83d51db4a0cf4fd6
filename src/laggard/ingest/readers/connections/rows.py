"""Turns the timings of all a job's processes into rows, with ranks as the job numbers them."""

import re
from collections import defaultdict

import polars as pl

from laggard.files.input_file import InputFile
from laggard.ingest.merge.sink import RUN_ROWS, Owner, RowSink
from laggard.ingest.readers.common.communicators import ranks_in_whole_job
from laggard.ingest.readers.common.node_names import node_in_path
from laggard.ingest.readers.connections.timings import Timings

File = tuple[InputFile, Timings]
_MEMBER = "group", "group_rank"
_HOST_IN_NAME = re.compile(
    r"(?:latency|comma|trace)[-_.](?P<host>[A-Za-z][\w.-]*?)(?:[-_.]\d+|_\d+_\d+)\.[a-z.]+"
)


def rank_in_name(name: str) -> int | None:
    found = re.search(r"(?<![A-Za-z])rank[-_]?(\d{1,6})(?!\d)", name)
    return int(found[1]) if found else None


def emit_jobs(files: list[File], out: RowSink) -> None:
    by_owner: dict[Owner, list[File]] = defaultdict(list)
    for source, timings in files:
        by_owner[out.owner(source)].append((source, timings))
    for owner, some in by_owner.items():
        _emit(some, owner, out)


def _emit(files: list[File], owner: Owner, out: RowSink) -> None:
    source, first = files[0]
    transfers = pl.concat(timings.transfer_rows() for _, timings in files)
    members = _members(files, transfers, out)
    ranks = _ranks(members, out.placed_ranks(owner), out)
    # Rows can join a recording only if they share its ranks and its clock.
    if out.ranks_known(owner) and (ranks is None or not first.shared_clock):
        owner = f"{owner[0]}/connections", owner[1]
    if ranks is None:
        processes = members.sort("node", "pid", "process").unique("process", maintain_order=True)
        ranks = processes.select("process", rank=pl.int_range(pl.len()))
        out.note(
            "No communicator in the plugin's files spans the job, so ranks were numbered by host and pid. "
            "Trust the nodes in findings, not the rank numbers, or put rank$RANK in the files' names."
        )
    members = members.join(ranks, "process")
    places = members.select("rank", "node").unique("rank").sort("rank")
    if out.placed_ranks(owner).is_empty():
        gpu = pl.when(pl.col("node").is_not_null()).then(pl.int_range(pl.len()).over("node"))
        out.emit(source, "ranks", places.with_columns(gpu=gpu), owner)

    rank_of = members.select(*_MEMBER, "rank").unique(_MEMBER)
    peer_of = rank_of.select("group", peer="group_rank", peer_rank="rank")
    if not out.has_collectives(owner):
        operations = pl.concat(timings.operation_rows() for _, timings in files)
        rows = operations.join(rank_of, _MEMBER).join(peer_of, ["group", "peer"], "left")
        rows = rows.filter(pl.col("peer").is_null() | pl.col("peer_rank").is_not_null())
        out.emit(source, "groups", rank_of.select("group", "rank").sort("group", "rank"), owner)
        for part in rows.with_columns(peer="peer_rank").iter_slices(RUN_ROWS):
            out.emit(source, "collectives", part, owner)

    rows = transfers.join(rank_of, _MEMBER).join(peer_of, ["group", "peer"])
    if transfers.is_empty():
        out.note(first.advice)
    elif left_out := transfers.height - rows.height:
        out.note(f"{left_out:,} transfers were left out, as no file is that of their receiver.")
    rows = rows.rename({"rank": "src_rank", "peer_rank": "dst_rank"})
    summed = rows.group_by("src_rank", "dst_rank", "connection", "time_ns").agg(
        pl.col("bytes", "duration_ns").sum()
    )
    for part in summed.iter_slices(RUN_ROWS):
        out.emit(source, "transfers", part, owner)


def _members(files: list[File], transfers: pl.DataFrame, out: RowSink) -> pl.DataFrame:
    """A row for each process and communicator. The example plugin writes several files for one process."""
    known, rows = out.nodes(), []
    for source, timings in files:
        node = node_in_path(source, known) if known else _host_in_path(source)
        in_name = re.search(r"(\d{1,9})\D*$", source.path.name)
        pid = timings.pid or (int(in_name[1]) if in_name else 0)
        process = str(source.path) if timings.shared_clock else f"{node or source.path.parent}/{pid}"
        rows += [(process, node, pid, rank_in_name(source.path.name), *member) for member in timings.members]
    columns = {"process": str, "node": str, "pid": int, "named_rank": int, "group": str, "group_rank": int}
    members = pl.DataFrame(rows, columns, orient="row").unique(["process", *_MEMBER])
    # Two ranks of one communicator are two processes, even if they share a file or a pid.
    shared = pl.len().over("process", "group") > 1
    members = members.with_columns(
        process=pl.when(shared).then(pl.format("{}/{}", "process", "group_rank")).otherwise("process")
    )
    # Only traffic between hosts is timed, so a name that all the files share is not that of a host.
    if members["node"].n_unique() == 1 and transfers.height:
        return members.with_columns(node=pl.lit(None, pl.String))
    return members


def _host_in_path(source: InputFile) -> str | None:
    """From a name such as latency-gpu07-4242.txt, or else the folder that holds the file."""
    name = re.sub(r"[-_.]rank[-_]?\d+", "", source.path.name)
    if found := _HOST_IN_NAME.fullmatch(name):
        return re.sub(r"_\d{4,}$", "", found["host"])
    return source.path.parent.name


def _ranks(members: pl.DataFrame, placed: pl.DataFrame, out: RowSink) -> pl.DataFrame | None:
    """Each process's rank in the job: from a communicator of them all, the files' names, or a recording."""
    processes = members.unique("process")
    if processes["named_rank"].drop_nulls().n_unique() == processes.height:
        return processes.select("process", rank="named_rank")
    whole = ranks_in_whole_job(members, ["process"])
    if whole is not None and processes.height >= placed.height:
        return whole
    nth = pl.int_range(pl.len()).over("node")
    columns = "node", "nth", "count"
    ours, theirs = (
        rows.with_columns(nth=nth, count=pl.len().over("node"))
        for rows in (processes.sort("pid", "process"), placed.sort("rank"))
    )
    matched = ours.join(theirs, columns)
    if matched.height < processes.height:
        # The only communicator, with some files missing.
        single = members["group"].n_unique() == 1 and whole is not None
        return whole if single else None
    out.note(
        "No communicator in the plugin's files spans the job, so each node's processes were taken to be its "
        "ranks in the order of their pids. To be sure, put rank$RANK in the files' names."
    )
    return matched.select("process", "rank")
