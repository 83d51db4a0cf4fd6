"""Telemetry as Kafka messages, format 1: a batch of one table, keyed by its job."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from laggard.files.input_file import READ_ERRORS
from laggard.ingest.live.rows import Jobs, LiveRows, conform_for_job, conform_json_lines
from laggard.kafka.fast_arrow import shape, stack
from laggard.schema.errors import LaggardError
from laggard.schema.tables import FORMAT, TABLES
from laggard.schema.validation import Conformed, Problem, check_format

MAX_MESSAGE_BYTES = 16 << 20
MAX_MESSAGE_ROWS = 2_000_000
_STACK_FROM = 8
_MOST_CHUNKS = 16
_UNREADABLE = (*READ_ERRORS, pa.ArrowException, ValueError, MemoryError)

Record = Any
"""A `kafka.consumer.fetcher.ConsumerRecord`."""


def headers_for(table: str) -> dict[str, bytes]:
    return {"table": table.encode(), "encoding": b"arrow", "format": b"%d" % FORMAT}


def arrow_parts(rows: pl.DataFrame, max_bytes: int) -> Iterator[bytes]:
    """The rows, in order, as Arrow IPC streams of at most `max_bytes` each."""
    used = rows.select(column.name for column in rows.get_columns() if column.null_count() < rows.height)
    if rows.height:
        yield from _split(used.rechunk().to_arrow(compat_level=pl.CompatLevel.oldest()), max_bytes)


def _split(table: pa.Table, max_bytes: int) -> Iterator[bytes]:
    size = table.nbytes
    if size <= max_bytes:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        if (size := sink.tell()) <= max_bytes:
            yield sink.getvalue().to_pybytes()
            return
    if table.num_rows == 1:
        raise LaggardError(f"one row takes {size:,} bytes, and the topic's messages hold {max_bytes:,}")
    rows = max(1, int(0.9 * table.num_rows * max_bytes / size))
    for start in range(0, table.num_rows, rows):
        yield from _split(table.slice(start, rows), max_bytes)


def read_arrow(value: bytes) -> pa.Table:
    table = _open_arrow(value)
    table.validate(full=True)
    return table


@dataclass
class Decoded(LiveRows):
    dead: list[tuple[Record, str]] = field(default_factory=list)
    """Messages that gave no row, each with the reason."""


def decode(records: Sequence[Record]) -> Decoded:
    """Like messages are read together, because each call into polars costs as much as a thousand rows."""
    decoded = Decoded()
    same_labels = defaultdict(list)
    alike: dict[tuple[str, str], list[tuple[str, Record]]] = defaultdict(list)
    for record in records:
        headers = dict(record.headers)
        labels = record.key, headers.get("table"), headers.get("encoding"), headers.get("format")
        same_labels[labels].append(record)
    for labels, group in same_labels.items():
        try:
            key, table, encoding = _checked(*labels)
        except LaggardError as error:
            decoded.dead += [(record, str(error)) for record in group]
        else:
            alike[table, encoding] += [(key, record) for record in group]
    for (table, encoding), keyed in alike.items():
        _decode_alike(keyed, table, encoding, decoded)
    return decoded


def _checked(*labels: bytes | None) -> tuple[str, str, str]:
    key, table, encoding, version = ((label or b"").decode(errors="replace").strip() for label in labels)
    if version:
        check_format(version)
    for name, value in {"table": table, "encoding": encoding, "format": version}.items():
        if not value:
            raise LaggardError(f"it has no `{name}` header")
    if table not in TABLES:
        raise LaggardError(f"its table is {table[:40]!r}; the tables are {', '.join(TABLES)}")
    if encoding not in ("arrow", "jsonl"):
        raise LaggardError(f"its encoding is {encoding[:40]!r}, not arrow or jsonl")
    if not key:
        raise LaggardError("it has no key; the key is the job, or the node if there is no job")
    return key, table, encoding


def _decode_alike(keyed: list[tuple[str, Record]], table: str, encoding: str, out: Decoded) -> None:
    """If any message may be bad, halves the group until it stands alone."""
    keys, values = [key for key, _ in keyed], [record.value or b"" for _, record in keyed]
    try:
        if (size := max(map(len, values))) > MAX_MESSAGE_BYTES:
            raise LaggardError(f"it has {size:,} bytes, over the limit of {MAX_MESSAGE_BYTES:,}")
        parts, fewest_rows = (_json_parts if encoding == "jsonl" else _arrow_parts)(values, keys, table)
        problems = [problem for part in parts for problem in part.problems]
        rejected = sum(part.rejected for part in parts)
        if rejected and rejected >= fewest_rows:
            raise LaggardError(f"no row is valid: {next(one for one in problems if one.rejected)}")
    except _UNREADABLE as error:
        if len(keyed) == 1:
            cause = str(error).strip().partition("\n")[0][:300]
            out.dead.append(
                (keyed[0][1], cause if isinstance(error, LaggardError) else f"not {encoding}: {cause}")
            )
        else:
            _decode_alike(keyed[: len(keyed) // 2], table, encoding, out)
            _decode_alike(keyed[len(keyed) // 2 :], table, encoding, out)
        return
    for part in parts:
        out.add(table, part)


def _json_parts(values: list[bytes], keys: list[str], table: str) -> tuple[list[Conformed], int]:
    """The rows, and how many the shortest message has."""
    values = [value.strip() for value in values]
    if not all(values):
        raise LaggardError("it is empty")
    fewest_rows = min(value.count(b"\n") - value.count(b"\n\n") for value in values) + 1
    jobs = _by_row(keys, [value.count(b"\n") + 1 for value in values])
    return [_of_key(conform_json_lines(table, b"\n".join(values) + b"\n", jobs), jobs)], fewest_rows


def _arrow_parts(values: list[bytes], keys: list[str], table: str) -> tuple[list[Conformed], int]:
    by_shape = defaultdict(list)
    for place, value in enumerate(values):
        by_shape[shape(value)].append(place)
    by_schema = defaultdict(list)
    heights = [0] * len(values)
    for same, places in by_shape.items():
        stacked = stack([values[place] for place in places]) if same and len(places) >= _STACK_FROM else None
        read = [([at], _open_arrow(values[at])) for at in places] if stacked is None else [(places, stacked)]
        for held, one in read:
            by_schema[tuple(one.schema.names), tuple(one.schema.types)].append((held, one))
            height = one.num_rows // len(held)
            for place in held:
                heights[place] = height
    if max(heights) > MAX_MESSAGE_ROWS:
        raise LaggardError(f"it has {max(heights):,} rows, over the limit of {MAX_MESSAGE_ROWS:,}")
    parts = []
    for read in by_schema.values():
        whole = pa.concat_tables([pa.Table.from_arrays(one.columns, one.schema.names) for _, one in read])
        whole.validate(full=True)
        places = [place for held, _ in read for place in held]
        jobs = _by_row([keys[place] for place in places], [heights[place] for place in places])
        raw = pl.DataFrame(whole.combine_chunks() if len(read) > _MOST_CHUNKS else whole)
        parts.append(_of_key(conform_for_job(table, raw, jobs), jobs))
    return parts, min(heights)


def _by_row(keys: list[str], heights: list[int]) -> Jobs:
    return keys[0] if len(set(keys)) == 1 else pl.Series(keys).gather(np.arange(len(keys)).repeat(heights))


def _open_arrow(value: bytes) -> pa.Table:
    return (pa.ipc.open_file if value.startswith(b"ARROW1") else pa.ipc.open_stream)(value).read_all()


def _of_key(part: Conformed, key: Jobs) -> Conformed:
    """Rejects another job's rows, whose detectors may be in another worker."""
    foreign = (part.rows["job"] != key).fill_null(False)
    if not foreign.any():
        return part
    example = part.rows["job"].filter(foreign)[0][:60]
    problem = Problem("`job` is not the message's key", int(foreign.sum()), 0, example, True)
    return Conformed(part.rows.filter(~foreign), [*part.problems, problem])
