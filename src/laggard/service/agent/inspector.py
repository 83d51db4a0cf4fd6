"""NCCL Inspector's lines as telemetry, from what one node can know.

A line gives a rank only within its communicator, and one node cannot tell whether a communicator spans the
job. So each process is numbered by the widest that it is in, and that communicator is part of the job's name.
If it spans the job, there is one job. If not, there is one for each such communicator, and no two processes
are ever taken for the same rank.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import polars as pl

from laggard.files.input_file import folder_name
from laggard.ingest.live.rows import LiveRows
from laggard.ingest.live.tail import Appended
from laggard.ingest.readers.inspector import parse_operations
from laggard.schema.validation import conform


@dataclass
class Process:
    widest: str = ""
    size: int = 0
    rank: int = 0
    groups: list[str] = field(default_factory=list)
    """Those that it has been announced in."""


def read_inspector_lines(
    pieces: Sequence[Appended], processes: dict[str, dict[int, Process]], node: str, live: LiveRows
) -> None:
    """`processes` is the memory between calls, by file and process id."""
    for piece in pieces:
        operations, unreadable = parse_operations(piece.lines.decode(errors="replace").split("\n"))
        if unreadable:
            live.rejected_rows += unreadable
            live.notes.append(f"{piece.path} has lines that are not whole Inspector records.")
        for (pid,), rows in operations.partition_by("pid", as_dict=True).items():
            process = processes.setdefault(str(piece.path), {}).setdefault(pid, Process())
            widest = rows.sort("group_size", "group").row(-1, named=True)
            is_new = (widest["group_size"], widest["group"]) > (process.size, process.widest)
            if is_new:
                process.widest, process.size, process.rank = (
                    widest["group"],
                    widest["group_size"],
                    widest["group_rank"],
                )
                process.groups = []
            job = f"{folder_name(piece.path.parent)}/{process.widest}"
            rows = rows.with_columns(job=pl.lit(job), rank=process.rank, node=pl.lit(node))
            joined = rows.filter(~pl.col("group").is_in(process.groups)).unique("group")
            process.groups += joined["group"].to_list()
            for table, part in {"ranks": rows.head(is_new), "groups": joined, "collectives": rows}.items():
                live.add(table, conform(table, part))
