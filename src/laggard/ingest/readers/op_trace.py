"""Per-operation traces, as in ByteDance's straggler study: one row for each operation of each traced rank."""

import polars as pl

from laggard.files import tables
from laggard.files.input_file import InputFile
from laggard.ingest.merge.sink import Owner, RowSink
from laggard.ingest.readers import Reader
from laggard.schema.coercion import coerce
from laggard.schema.errors import LaggardError
from laggard.schema.validation import Problem, column_name, named_columns

_COLUMNS: dict[str, pl.DataType] = {
    **dict.fromkeys(("rank", "dp_rank", "stage", "step"), pl.Int64()),
    "optype": pl.String(),
    **dict.fromkeys(("start_ts", "duration"), pl.Float64()),
}
_COMPUTE = ("forward-compute", "backward-compute")
_GROUP_OF = {
    **dict.fromkeys(("params-all-gather", "grads-reduce-scatter", "grads-all-reduce"), "dp"),
    **dict.fromkeys(("forward-send", "forward-recv", "backward-send", "backward-recv"), "pp"),
}
# These run in groups that the trace does not describe, so they count only towards the step's length.
_OTHER = ("optimizer", "optimizer-clip-main-grad", "embedding-grads-all-reduce", "layernorm-grads-all-reduce")
_KNOWN = (*_COMPUTE, *_GROUP_OF, *_OTHER, "gc")
_MAX_SECONDS = 1e6

_OP = pl.col("optype")
_START_NS = (pl.col("start_ts") * 1e9).round().cast(pl.Int64)
_DURATION_NS = (pl.col("duration") * 1e9).round().cast(pl.Int64)
_GROUP_NAMES = {"dp": pl.format("dp{}", "stage"), "pp": pl.format("pp{}", "dp_rank")}


def _recognises(source: InputFile) -> bool:
    if not tables.is_parquet(source):
        return all(name in source.head_text[:2048].lower() for name in ("optype", "dp_rank", "start_ts"))
    # A Parquet footer has the column names in plain text. Searching it is faster than parsing it.
    with source.on_disk.open("rb") as file:
        file.seek(max(0, source.size - 8))
        footer_bytes = int.from_bytes(file.read(4), "little")
        file.seek(max(0, source.size - 8 - footer_bytes))
        if b"optype" not in file.read(4096).lower():
            return False
    names = tables.scan_parquet([source], _COLUMNS).collect_schema().names()
    return "optype" in map(column_name, names)


def _read(sources: list[InputFile], out: RowSink) -> None:
    """Files with different ranks or steps are parts of one trace. Files that overlap are different jobs."""
    by_owner: dict[Owner, list[tuple[InputFile, pl.DataFrame]]] = {}
    for source, sums in out.each(sources, lambda source: _sums(source, out)):
        by_owner.setdefault(out.owner(source), []).append((source, sums))
    for (job, attempt), parts in by_owner.items():
        whole = pl.concat(sums for _, sums in parts)
        layouts = whole.select("rank", "dp_rank", "stage").unique()
        if (
            whole.select("rank", "step", "optype").is_duplicated().any()
            or layouts["rank"].is_duplicated().any()
        ):
            for source, sums in parts:
                name = source.path.relative_to(source.folder).with_suffix("")
                _emit(source, sums, (f"{job}/{name}" if len(parts) > 1 else job, attempt), out)
        else:
            _emit(parts[0][0], whole, (job, attempt), out)


def _sums(source: InputFile, out: RowSink) -> pl.DataFrame:
    """The trace, summed for each rank, step and kind of operation."""
    pieces = []
    for piece in tables.read_table(source, _COLUMNS):
        for problem, number in piece.unreadable:
            out.complain(problem, f"{source.path}, line {number}")
        operations = _valid(piece, source, out).with_columns(
            start_ns=_START_NS,
            end_ns=_START_NS + _DURATION_NS,
            duration_ns=_DURATION_NS,
            count=pl.lit(1, pl.Int64),
        )
        pieces.append(_summed(operations, "rank", "dp_rank", "stage", "step", "optype"))
    if not any(sums["optype"].is_in(_KNOWN).any() for sums in pieces):
        names = sorted({name[:40] for sums in pieces for name in sums["optype"]})[:5]
        raise LaggardError(
            f"it has no usable operation such as {_COMPUTE[0]}"
            + (f", only {', '.join(names)}" if names else "")
        )
    sums = _summed(pl.concat(pieces), "rank", "dp_rank", "stage", "step", "optype")
    unknown = sums.filter(~_OP.is_in(_KNOWN)).group_by("optype").agg(pl.col("count").sum()).sort("optype")
    for name, count in unknown.iter_rows():
        out.complain(
            Problem(f"the operation {name[:40]!r} is not known", count, 0, None, True), str(source.path)
        )
    return sums


def _valid(piece: tables.Piece, source: InputFile, out: RowSink) -> pl.DataFrame:
    raw = named_columns(piece.rows, _COLUMNS)
    if absent := [name for name in _COLUMNS if name not in raw.columns]:
        raise LaggardError(f"a per-operation trace needs the column `{absent[0]}`")
    columns, bad = [], pl.repeat(False, raw.height, eager=True)
    for name, dtype in _COLUMNS.items():
        values, failures = coerce(raw[name], dtype)
        if dtype == pl.Float64:
            failures.append(
                (
                    ~values.is_between(0 if name == "duration" else -_MAX_SECONDS, _MAX_SECONDS),
                    "is out of range",
                )
            )
        else:
            failures.append((values.is_null(), "is empty"))
        for mask, reason in failures:
            if (found := (mask.fill_null(False) & ~bad).arg_true()).len():
                problem = Problem(
                    f"`{name}` {reason}", len(found), found[0], str(raw[name][found[0]])[:60], True
                )
                out.complain(problem, f"{source.path}, {piece.unit} {piece.numbers[found[0]]}")
                bad |= mask.fill_null(False)
        columns.append(values)
    tidy = _OP.str.strip_chars().str.to_lowercase().str.replace_all("_", "-")
    return pl.DataFrame(columns).filter(~bad).with_columns(tidy)


def _summed(operations: pl.DataFrame, *keys: str) -> pl.DataFrame:
    return operations.group_by(keys).agg(
        pl.col("start_ns").min(), pl.col("end_ns").max(), _total(pl.col("duration_ns")), pl.col("count").sum()
    )


def _total(spans: pl.Expr) -> pl.Expr:
    """Null if any span is, because a partial sum would make the rank look fast."""
    return pl.when((spans.len() > 0) & ~spans.has_nulls()).then(spans.sum())


def _emit(source: InputFile, sums: pl.DataFrame, owner: Owner, out: RowSink) -> None:
    layout = sums.select("rank", "dp_rank", "stage").unique().sort("rank")
    out.emit(source, "ranks", layout.select("rank", role=pl.format("stage {}", "stage")), owner)

    # Each step has its own zero. Laying the steps end to end gives one clock for all.
    lengths = (
        sums.group_by("step").agg(first=pl.col("start_ns").min(), last=pl.col("end_ns").max()).sort("step")
    )
    length_ns = (pl.col("last") - pl.col("first")).fill_null(0)
    zeros = lengths.select("step", zero_ns=length_ns.cum_sum() - length_ns - pl.col("first"))
    sums = sums.join(zeros, "step").with_columns(pl.col("start_ns", "end_ns") + pl.col("zero_ns"))

    in_pipeline = sums.filter(_OP.is_in(_COMPUTE) | _OP.str.ends_with("-recv"))
    span_ns = pl.col("end_ns").max() - pl.col("start_ns").min()
    idle = in_pipeline.group_by("step", "rank").agg(
        idle_ns=(span_ns - pl.col("duration_ns").filter(_OP.is_in(_COMPUTE)).sum()).clip(0)
    )
    for kind, group in _GROUP_NAMES.items():
        out.emit(source, "groups", layout.select("rank", group=group, kind=pl.lit(kind)), owner)
        own = sums.filter(_OP.is_in([op for op, of in _GROUP_OF.items() if of == kind]))
        # Sends run beside compute, and receives hold it up, so they are summed apart.
        op = _OP.str.extract("-(send|recv)$").fill_null("mixed")
        summed = _summed(own.with_columns(group=group, op=op), "group", "op", "step", "rank")
        # A receive that was posted ahead ran beside compute too, and was no wait.
        overlapped = (pl.col("op") == "recv") & (pl.col("idle_ns") < pl.col("duration_ns"))
        summed = summed.join(idle, ["step", "rank"], how="left").with_columns(
            duration_ns=pl.when(overlapped).then("idle_ns").otherwise("duration_ns")
        )
        seq = 2 * pl.col("step") + (pl.col("op") == "recv")
        out.emit(
            source,
            "collectives",
            summed.with_columns(seq=seq).drop("idle_ns").sort("step", "rank", "op"),
            owner,
        )

    steps = sums.group_by("step", "rank").agg(
        pl.col("start_ns").min(),
        pl.col("end_ns").max(),
        compute_ns=_total(pl.col("duration_ns").filter(_OP.is_in(_COMPUTE))),
        gc_ns=_total(pl.col("duration_ns").filter(_OP == "gc")),
    )
    steps = steps.with_columns(duration_ns=pl.col("end_ns") - pl.col("start_ns")).sort("step", "rank")
    out.emit(source, "steps", steps, owner)
    out.note(
        "A per-operation trace follows one rank of each tensor-parallel group, so a slow rank may be "
        "waiting for an untraced one in its group."
    )


READER = Reader(_recognises, _read)
