"""CoMMA's lines as telemetry, from what one node can know.

A line gives ranks only within its communicator. If a file's name gives its process's rank in the job, the
rows join that job, and the worker finds each receiver among the communicator's members. If not, each
communicator that crosses nodes is a job of its own.
"""

from collections.abc import Sequence

import polars as pl

from laggard.files.input_file import folder_name
from laggard.ingest.live.rows import LiveRows
from laggard.ingest.live.tail import Appended, warn_once
from laggard.ingest.merge.sink import Owner
from laggard.ingest.readers.connections import comma
from laggard.ingest.readers.connections.rows import rank_in_name
from laggard.schema.validation import conform


def read_comma_lines(
    pieces: Sequence[Appended],
    announced: dict[str, list[str]],
    node: str,
    recorded: Owner | None,
    live: LiveRows,
) -> None:
    """`announced` remembers each file's communicators. `recorded` is the recorder's job on this node."""
    for piece in pieces:
        timings = comma.parse(piece.lines.decode(errors="replace").split("\n"))
        for cause, (_, count) in timings.problems.items():
            live.rejected_rows += count
            live.notes.append(f"Lines of {piece.path} were rejected: {cause}.")
        if timings.operations and not timings.transfers and not announced.get(str(piece.path)):
            warn_once(timings.advice)
        known, rank = announced.setdefault(str(piece.path), []), rank_in_name(piece.path.name)
        transfers = timings.transfer_rows().rename({"peer": "dst_rank"})
        collectives = timings.operation_rows().filter(pl.col("peer").is_null())
        crossing = {*transfers["group"], *(operation[0] for operation in timings.operations)}
        new = sorted(member for member in timings.members if member[0] in crossing and member[0] not in known)
        known += [group for group, _ in new]
        members = pl.DataFrame(new, {"group": pl.String, "group_rank": pl.Int64}, orient="row")
        tables = {"ranks": members, "groups": members, "transfers": transfers, "collectives": collectives}

        folder = folder_name(piece.path.parent)
        if rank is None:
            whose = {"job": folder + "/" + pl.col("group"), "rank": pl.col("group_rank")}
        else:
            job, attempt = recorded or (folder, 0)
            whose = {"job": pl.lit(job), "attempt": pl.lit(attempt), "rank": pl.lit(rank)}
            if recorded:  # The recorder has placed the rank and timed its collectives.
                del tables["ranks"], tables["collectives"]
        for table, rows in tables.items():
            if rows.height:
                rows = rows.with_columns(node=pl.lit(node), **whose).with_columns(src_rank="rank")
                live.add(table, conform(table, rows))
