"""NCCL Inspector's JSON Lines: one line for each finished operation of one process."""

import re
from collections import defaultdict
from collections.abc import Iterable

import polars as pl

from laggard.ingest.collector import RUN_ROWS, Collector, Owner
from laggard.ingest.operations import OPERATIONS, operation_name
from laggard.ingest.readers import Reader
from laggard.ingest.source import Source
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
_PROCESS = "node", "pid"
_OPERATION = "group", "seq"
_SEQ_STRIDE = 16
_WINDOWS = 100
_MIN_WINDOW_NS = 10**9
_WINDOW_OPERATIONS = 20


def parse_operations(lines: Iterable[str]) -> tuple[pl.DataFrame, int]:
    """The collectives, and the count of unreadable lines. Sends and receives are passed over.

    The columns are those of `collectives` but `rank`, for which there are `node`, `pid`, `group_rank` and
    `group_size`.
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
    )
    rows = rows.drop_nulls().filter(
        pl.col("group_rank") < pl.col("group_size"),
        pl.col("group_size") <= MAX_RANKS,
        pl.col("written_us") < 1 << 52,
    )
    names = {written: operation_name(written) for written in rows["op"].unique()}
    # NCCL counts each kind of operation apart, so the kind goes into the number.
    kinds = {written: (*OPERATIONS, name).index(name) for written, name in names.items()}
    end_ns, duration_ns = pl.col("written_us") * 1000, (pl.col("length_us") * 1000).round().cast(pl.Int64)
    rows = rows.with_columns(
        op=pl.col("op").replace(names),
        seq=pl.col("seq") * _SEQ_STRIDE
        + pl.col("op").replace_strict(kinds, default=0, return_dtype=pl.Int64),
        start_ns=end_ns - duration_ns,
        end_ns=end_ns,
        duration_ns=duration_ns,
    )
    return rows.drop("written_us", "length_us"), text.height - rows.height


def _read(sources: list[Source], out: Collector) -> None:
    def parse(source: Source) -> pl.DataFrame:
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


def _emit(source: Source, rows: pl.DataFrame, owner: Owner, out: Collector) -> None:
    ranks, are_own = _ranks(rows.select(*_PROCESS, "group", "group_rank", "group_size").unique())
    if not are_own:
        if out.has_steps(owner):
            owner = f"{owner[0]}/inspector", owner[1]
        out.note(
            "No communicator in the Inspector logs spans the job, so ranks were numbered by host and pid. "
            "Trust the nodes in findings, not the rank numbers."
        )
    rows = rows.join(ranks, _PROCESS)
    if not out.has_steps(owner):
        # Pipeline stages differ in their work, and in the collectives that they join.
        work = rows.select("rank", "op", "group_size").unique().sort("op", "group_size")
        role = pl.format("{} of {}", "op", "group_size").str.join(", ")
        ranks = ranks.join(work.group_by("rank").agg(role=role), "rank", "left")
        rows = _in_windows(source, rows, owner, out)
    out.emit(source, "ranks", ranks, owner)
    out.emit(source, "groups", rows.select("group", "rank").unique().sort("group", "rank"), owner)
    for part in rows.iter_slices(RUN_ROWS):
        out.emit(source, "collectives", part, owner)


def _ranks(members: pl.DataFrame) -> tuple[pl.DataFrame, bool]:
    """Each process's rank, and whether it is the job's own: lines give only ranks in communicators."""
    processes = members.select(_PROCESS).unique().sort(_PROCESS)
    whole = members.filter(
        pl.len().over("group") == processes.height,
        pl.col("group_rank").n_unique().over("group") == processes.height,
    )
    widest = whole.filter(pl.col("group_size") == members["group_size"].max())
    if widest.is_empty():
        return processes.with_columns(rank=pl.int_range(pl.len())), False
    return widest.filter(pl.col("group") == pl.col("group").min()).select(*_PROCESS, rank="group_rank"), True


def _in_windows(source: Source, rows: pl.DataFrame, owner: Owner, out: Collector) -> pl.DataFrame:
    """The Inspector knows no steps, so equal spans of time stand in for them.

    A dropped operation would pass for a rank's own time, so only those that all members logged count.
    """
    rows = rows.unique([*_OPERATION, "rank"])
    rows = rows.filter(pl.len().over(_OPERATION) == pl.col("rank").n_unique().over("group"))
    if rows.is_empty():
        return rows
    # One member's clock places an operation for all, so that clock offsets change nothing.
    rows = rows.with_columns(at_ns=pl.col("end_ns").min_by("rank").over(_OPERATION))
    first_ns, last_ns = rows.select(first=pl.col("at_ns").min(), last=pl.col("at_ns").max()).row(0)
    per_rank = rows.height // rows["rank"].n_unique()
    count = min(_WINDOWS, per_rank // _WINDOW_OPERATIONS, (last_ns - first_ns) // _MIN_WINDOW_NS) or 1
    window_ns = (last_ns - first_ns) // count + 1
    rows = rows.with_columns(step=(pl.col("at_ns") - first_ns) // window_ns)
    start_ns = first_ns + pl.col("step") * window_ns
    steps = rows.select("rank", "step").unique().with_columns(start_ns=start_ns, end_ns=start_ns + window_ns)
    out.emit(source, "steps", steps, owner)
    out.note(
        f"NCCL Inspector logs have no steps, so each {window_ns / 1e9:.3g} s of {owner[0]} counts as one; "
        "`laggard.recorder` gives real steps and each rank's compute time."
    )
    return rows.group_by("step", "group", "rank").agg(
        pl.col("seq", "start_ns").min(),
        pl.col("end_ns").max(),
        pl.col("duration_ns", "bytes").sum(),
        count=pl.len(),
        op=pl.when(pl.col("op").n_unique() == 1).then(pl.col("op").first()).otherwise(pl.lit("mixed")),
    )


_LINE = re.compile(r'^\s*\{.*"(coll_perf|p2p_sn)"\s*:', re.MULTILINE)

READER = Reader(
    lambda source: "n_ranks" in source.head_text and bool(_LINE.search(source.head_text)), _read, turn=2
)
