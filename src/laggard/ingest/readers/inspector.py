"""NCCL Inspector's JSON Lines: one line for each finished operation of one process."""

import re
from collections import defaultdict
from collections.abc import Iterable

import polars as pl

from laggard.files.input_file import InputFile
from laggard.ingest.merge.sink import RUN_ROWS, Owner, RowSink
from laggard.ingest.readers import Reader
from laggard.ingest.readers.common.communicators import PROCESS, numbered_by_kind, ranks_in_whole_job
from laggard.ingest.readers.common.op_names import operation_name
from laggard.schema.errors import LaggardError
from laggard.schema.tables import MAX_RANKS
from laggard.schema.validation import Problem

# Each of these keys stands once in a line, so the line needs no parsing, however deep it nests.
_TEXTS = {"group": "id", "node": "hostname", "op": "coll"}
_NUMBERS = {
    "group_rank": "rank",
    "group_size": "n_ranks",
    "pid": "pid",
    "seq": "coll_sn",
    "bytes": "coll_msg_size_bytes",
    "written_us": "dump_timestamp_us",
}
_OPERATION = "group", "seq"


def parse_operations(lines: Iterable[str]) -> tuple[pl.DataFrame, int]:
    """The collectives, and the count of unreadable lines. Sends and receives are passed over.

    The columns are those of `collectives` but `rank`, for which there are `node`, `pid`, `group_rank` and
    `group_size`. Unless a line is verbose, it ends when it was printed, which may be seconds late.
    """
    line = pl.col("line")
    text = pl.DataFrame({"line": pl.Series(list(lines), dtype=pl.String).str.strip_chars()})
    text = text.filter(line != "", ~line.str.contains('"p2p_sn"', literal=True))

    def value(key: str, pattern: str) -> pl.Expr:
        return line.str.extract(rf'"{key}"\s*:\s*{pattern}')

    rows = text.filter(line.str.contains(r"\}\s*\}$")).select(
        **{name: value(key, '"([^"]+)"') for name, key in _TEXTS.items()},
        **{
            name: value(key, r"([0-9]{1,16})(?:\.0+)?\s*[,}]").cast(pl.Int64)
            for name, key in _NUMBERS.items()
        },
        length_us=value("coll_exec_time_us", r"([0-9]{1,12}(?:\.[0-9]+)?)\s*[,}]").cast(pl.Float64),
        # Only verbose lines say when each channel's kernel ended.
        stopped_us=line.str.extract_all(r'"kernel_stop_ts"\s*:\s*1[0-9]{15}\b')
        .list.eval(pl.element().str.slice(-16).cast(pl.Int64))
        .list.max(),
    )
    rows = rows.drop_nulls(pl.selectors.exclude("stopped_us")).filter(
        pl.col("group_rank") < pl.col("group_size"),
        pl.col("group_size") <= MAX_RANKS,
        pl.col("written_us") < 1 << 52,
    )
    names = {written: operation_name(written) for written in rows["op"].unique()}
    duration_ns = (pl.col("length_us") * 1000).round().cast(pl.Int64)
    printed_late = pl.col("stopped_us").is_null()
    end_ns = pl.coalesce("stopped_us", "written_us") * 1000
    rows = rows.with_columns(op=pl.col("op").replace(names)).with_columns(
        seq=numbered_by_kind(pl.col("seq"), pl.col("op")),
        start_ns=end_ns - duration_ns,
        end_ns=end_ns,
        duration_ns=duration_ns,
        # Lines that are printed together seem to overlap. This says that each one's time counts in full.
        blocked_ns=pl.when(printed_late).then(duration_ns),
    )
    return rows.drop("written_us", "stopped_us", "length_us"), text.height - rows.height


def _read(sources: list[InputFile], out: RowSink) -> None:
    def parse(source: InputFile) -> pl.DataFrame:
        parts = [parse_operations(chunk.split("\n")) for chunk in source.chunks()]
        if not any(rows.height for rows, _ in parts):
            raise LaggardError("it has no whole Inspector line for a collective")
        if unreadable := sum(count for _, count in parts):
            out.complain(
                Problem("the line is not a whole Inspector record", unreadable, 0, None, True),
                str(source.path),
            )
        return pl.concat(rows for rows, _ in parts)

    by_owner: dict[Owner, list[pl.DataFrame]] = defaultdict(list)
    for source, rows in out.each(sources, parse):
        by_owner[out.owner(source)].append(rows)
    for owner, frames in by_owner.items():
        _emit(sources[0], pl.concat(frames), owner, out)


def _emit(source: InputFile, rows: pl.DataFrame, owner: Owner, out: RowSink) -> None:
    ranks, are_own = _ranks(rows.select(*PROCESS, "group", "group_rank", "group_size").unique())
    if not are_own:
        if out.has_steps(owner):
            owner = f"{owner[0]}/inspector", owner[1]
        out.note(
            "No communicator in the Inspector logs spans the job, so ranks were numbered by host and pid. "
            "Trust the nodes in findings, not the rank numbers."
        )
    elif out.has_steps(owner) and rows["blocked_ns"].count():
        owner = f"{owner[0]}/inspector", owner[1]
        out.note(
            "The Inspector logs say when lines were printed, not when operations ended, so they were not "
            "matched with the job's steps; set NCCL_INSPECTOR_DUMP_VERBOSE=1."
        )
    rows = rows.join(ranks, PROCESS).unique([*_OPERATION, "rank"], maintain_order=True)
    if not out.has_steps(owner):
        # Pipeline stages differ in their work, and in the collectives that they join.
        work = rows.select("rank", "op", "group_size").unique().sort("op", "group_size")
        role = pl.format("{} of {}", "op", "group_size").str.join(", ")
        ranks = ranks.join(work.group_by("rank").agg(role=role), "rank", "left")
        out.note(
            "NCCL Inspector logs have no steps, so slices of time stand in for them; "
            "`laggard.recorder` gives real steps and each rank's compute time."
        )
    out.emit(source, "ranks", ranks, owner)
    out.emit(source, "groups", rows.select("group", "rank").unique().sort("group", "rank"), owner)
    # The Inspector drops records. An operation that a member did not log would count as its compute time.
    kind = "group", "op"
    rows = rows.with_columns(nth=pl.col("seq").rank("dense").over(kind).cast(pl.Int64))
    whole = rows.filter(pl.len().over(_OPERATION) == pl.col("rank").n_unique().over("group"))
    if whole.height < rows.height:
        out.note(
            f"{rows.height - whole.height:,} Inspector records were left out, as not every member logged "
            "the operation; a shorter NCCL_INSPECTOR_DUMP_THREAD_INTERVAL_MICROSECONDS drops fewer."
        )
    # Each operation that is left stands for the waits of those that were left out before it.
    stands_for = pl.col("nth").diff().fill_null(1).over(*kind, "rank", order_by="nth")
    whole = whole.with_columns(pl.col("blocked_ns") * stands_for)
    for part in whole.iter_slices(RUN_ROWS):
        out.emit(source, "collectives", part, owner)


def _ranks(members: pl.DataFrame) -> tuple[pl.DataFrame, bool]:
    """Each process's rank, and whether it is the job's own: lines give only ranks in communicators."""
    processes = members.select(PROCESS).unique().sort(PROCESS)
    whole = ranks_in_whole_job(members.filter(pl.col("group_size") == members["group_size"].max()))
    if whole is None or whole.height < processes.height:
        return processes.with_columns(rank=pl.int_range(pl.len())), False
    return whole, True


_LINE = re.compile(r'^\s*\{.*"(coll_perf|p2p_sn)"\s*:', re.MULTILINE)

READER = Reader(
    lambda source: "n_ranks" in source.head_text and bool(_LINE.search(source.head_text)), _read, turn=2
)
