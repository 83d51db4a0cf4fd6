"""Reads Parquet, CSV and JSON Lines as untyped tables, a bounded piece at a time.

Text is handed on as text, so that validation alone decides what a number is.
"""

import csv
import io
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain

import polars as pl

from laggard.files import limits
from laggard.files.input_file import InputFile, parse_json
from laggard.schema.errors import LaggardError
from laggard.schema.validation import Problem, check_format, column_name

PIECE_ROWS = 500_000
FORMAT_KEY = "laggard.format"
"""In a Parquet file's metadata."""

_TITLE_LINES = 100
_PADDING = " \t\r\0\ufeff"
_FRACTIONAL_TIME = re.compile(r'(_ns"\s*:\s*)(-?\d++[.eE][\d.eE+\-]*)')
_NOT_OPENING = bytes(set(range(256)) - set(b"[{\n"))
_MANY_OPENINGS = re.compile(rb"[\[{]{%d}" % limits.NESTING)
_KEY = re.compile(r'"([^"]{1,64})"\s*:')

Header = Callable[[list[str]], list[str] | None]
"""Gives the column names if these cells are a CSV file's header. A column named "" is not read."""


@dataclass
class Piece:
    rows: pl.DataFrame
    unit: str
    numbers: Sequence[int]
    """The line or row of the file that each row came from."""
    unreadable: list[tuple[Problem, int]] = field(default_factory=list)
    """Lines that gave no row, each with its number."""


def read_table(file: InputFile, columns: Collection[str]) -> Iterator[Piece]:
    """`columns` are the names worth reading. They also tell a CSV file's header from a title above it."""
    if is_parquet(file):
        return _read_parquet(file, columns)
    if not file.head.strip():
        raise LaggardError("it is empty")
    if not file.head_text or file.path.suffix.lower() == ".parquet":
        raise LaggardError("it is not Parquet, CSV or JSON Lines")
    if re.search(r'^\s*\{\s*"', file.head_text, re.MULTILINE) or ".jsonl" in file.path.suffixes:
        return read_json_lines(file.chunks(), columns)
    return read_csv(file.chunks(), partial(known_columns, columns), ", ".join([*columns][:6]) + ", ...")


def read_small_tables(files: Iterable[InputFile], columns: Collection[str]) -> Iterator[Piece]:
    """As `read_table` on each, but a piece may join many files, and its line numbers then mean nothing."""
    joined: list[str] = []
    for file in files:
        if text := _plain_json_lines(file, columns):
            joined.append(text)
            continue
        yield from read_json_lines(["".join(joined)] if joined else [], columns)
        yield from read_table(file, columns)
        joined = []
    yield from read_json_lines(["".join(joined)] if joined else [], columns)


def _plain_json_lines(file: InputFile, columns: Collection[str]) -> str:
    """The text of a file that needs no decoding and no mending, or nothing."""
    data = file.stored(file.size + 1)
    is_whole = len(data) == file.size and data.startswith(b'{"') and data.endswith(b"}\n")
    text = data.decode() if is_whole and data.isascii() and b"\r" not in data and b"\0" not in data else ""
    return "" if _misspells(text, columns) else text


def _misspells(lines: str, columns: Collection[str]) -> bool:
    """Whether the first line has a column under another spelling."""
    keys = _KEY.findall(lines[: lines.find("\n")])
    return any(key not in columns and column_name(key) in columns for key in keys)


def is_parquet(file: InputFile) -> bool:
    return file.head.startswith(b"PAR1")


def scan_parquet(files: Sequence[InputFile], columns: Collection[str]) -> pl.LazyFrame:
    """Files of one schema as one table."""
    for file in files:
        with file.on_disk.open("rb") as stream:
            check_format(pl.read_parquet_metadata(stream).get(FORMAT_KEY, 1))
    # An absolute path is never taken for a URL. Many files are read side by side, each by one thread.
    paths = [str(file.on_disk.absolute()) for file in files]
    scan = pl.scan_parquet(
        paths, glob=False, hive_partitioning=False, parallel="none" if paths[1:] else "auto"
    )
    return scan.select([name for name in scan.collect_schema() if column_name(name) in columns] or pl.first())


def _read_parquet(file: InputFile, columns: Collection[str]) -> Iterator[Piece]:
    scan = scan_parquet([file], columns)
    height = scan.select(pl.len()).collect().item()
    if height > max(limits.PARQUET_FREE_ROWS, limits.PARQUET_ROWS_PER_BYTE * file.size):
        raise LaggardError(f"it unpacks to over {limits.PARQUET_ROWS_PER_BYTE} rows for each byte")
    for start in range(0, height, PIECE_ROWS):
        yield Piece(scan.slice(start, PIECE_ROWS).collect(), "row", range(start + 1, height + 1))


def read_json_lines(chunks: Iterable[str], columns: Collection[str]) -> Iterator[Piece]:
    parse = partial(pl.read_ndjson, schema=dict.fromkeys(columns, pl.String))
    end = 1
    for chunk in chunks:
        numbers = range(end, end := end + _line_count(chunk))
        # Quoting a time keeps it from passing through a float.
        data, rows = _FRACTIONAL_TIME.sub(r'\1"\2"', chunk).encode(), None
        if not _misspells(chunk, columns) and not _MANY_OPENINGS.search(data.translate(None, _NOT_OPENING)):
            with suppress(pl.exceptions.PolarsError):
                rows = parse(data)
        if rows is not None and rows.height == len(numbers):
            yield Piece(rows, "line", numbers)
        else:
            lines, unreadable = _strict_json(zip(numbers, chunk.split("\n"), strict=False), columns)
            rows = parse("\n".join(lines.values()).encode(errors="replace"))
            yield Piece(rows, "line", list(lines), unreadable)


def _strict_json(
    lines: Iterable[tuple[int, str]], columns: Collection[str]
) -> tuple[dict[int, str], list[tuple[Problem, int]]]:
    """Rewrites lines for polars, which refuses NaN and does not say which line is damaged."""
    strict, unreadable, name_of = {}, [], cache(column_name)
    encode = json.JSONEncoder(ensure_ascii=False).encode
    for number, line in lines:
        if not (line := line.strip(_PADDING)):
            continue
        try:
            record = parse_json(line, parse_int=str, parse_float=str, parse_constant=str)
            reason = "the line is not a JSON object"
        except LaggardError as error:
            record, reason = None, str(error) if "nests" in str(error) else "the line is not whole JSON"
        if isinstance(record, dict):
            strict[number] = encode({name_of(k): v for k, v in record.items() if name_of(k) in columns})
        else:
            unreadable.append((Problem(reason, 1, 0, line[:60], True), number))
    return strict, unreadable


def known_columns(columns: Collection[str], cells: list[str]) -> list[str] | None:
    """A `Header` for a line that names at least two of `columns`."""
    names = [name if name in columns else "" for name in map(column_name, cells)]
    known = list(filter(None, names))
    if twice := [name for name in columns if known.count(name) > 1]:
        raise LaggardError(f"two columns are named `{twice[0]}`")
    return names if len(known) > 1 else None


def read_csv(chunks: Iterable[str], header: Header, expected: str, *, pad: bool = True) -> Iterator[Piece]:
    """Without `pad`, a line with too few cells is unreadable. `expected` describes the header in an error."""
    joined = _whole_records(iter(chunks))
    rest = next(joined, "")
    for number in range(1, _TITLE_LINES + 2):
        line, _, rest = rest.partition("\n")
        for separator in sorted(",;\t|", key=line.count, reverse=True):
            cells = next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True))
            if names := header(cells):
                for chunk in chain([rest], joined):
                    piece = _csv_piece(chunk, separator, names, number + 1, pad)
                    yield _without_filler(piece, dict(zip(names, cells, strict=True)))
                    number += chunk.count("\n")
                return
    raise LaggardError(
        f"it has no header that names its columns ({expected}) between commas, semicolons, tabs or bars"
    )


def _whole_records(chunks: Iterator[str]) -> Iterator[str]:
    """Joins a chunk that ends inside a quoted cell to those after it, up to a bound for stray quotes."""
    for chunk in chunks:
        while chunk.count('"') % 2 and len(chunk) < 4 * limits.LINE_BYTES and (more := next(chunks, "")):
            chunk += more
        yield chunk


def _csv_piece(chunk: str, separator: str, names: list[str], first_line: int, pad: bool) -> Piece:
    schema = {name or f"other {index}": pl.String for index, name in enumerate(names)}
    numbers = range(first_line, first_line + _line_count(chunk))
    is_regular = chunk.count(separator) == len(numbers) * (len(names) - 1) and ' "' not in chunk
    if is_regular and chunk[chunk.rfind("\n", 0, -1) + 1 :].count(separator) == len(names) - 1:
        with suppress(pl.exceptions.PolarsError):
            rows = pl.read_csv(chunk.encode(), has_header=False, separator=separator, schema=schema)
            if rows.height == len(numbers):
                return Piece(rows, "line", numbers)
    # polars does not say which line is ragged, and refuses a quote after a space.
    records, unreadable, width = {}, [], len(names)
    reader = csv.reader(io.StringIO(chunk), delimiter=separator, skipinitialspace=True)
    number, unended_line = first_line, first_line + chunk.count("\n")
    try:
        for cells in reader:
            reason = "the line has more cells than the header" if any(cells[width:]) else ""
            if len(cells) < width and not pad:
                reason = f"the line has {len(cells)} values for {width} columns"
            elif len(cells) < width and number == unended_line:
                reason = "the last line is cut short"
            if not reason:
                records[number] = [*cells, *[""] * width][:width]
            elif "".join(cells).strip():
                unreadable.append((Problem(reason, 1, 0, separator.join(cells)[:60], True), number))
            number = first_line + reader.line_num
    except csv.Error as error:
        raise LaggardError(f"line {number} opens a quote that never closes, or a cell is too long") from error
    rows = pl.DataFrame(list(records.values()), schema, orient="row")
    return Piece(rows.select(pl.all().replace("", None)), "line", list(records), unreadable)


def _without_filler(piece: Piece, header: dict[str, str]) -> Piece:
    """Drops unnamed columns, blank rows, and the header where joined files repeat it."""
    rows = piece.rows = piece.rows[[name for name in header if name]]
    written = {name: header[name].strip(_PADDING).lower() for name in rows.columns}
    first = rows.to_series().str.strip_chars(_PADDING).str.to_lowercase()
    if first.has_nulls() or first.is_in(["", written[first.name]]).any():
        cells = {n: pl.nth(at).fill_null("").str.strip_chars(_PADDING) for at, n in enumerate(written)}
        blank = pl.all_horizontal(cell == "" for cell in cells.values())
        repeated = pl.all_horizontal(cells[name].str.to_lowercase() == written[name] for name in written)
        keep = rows.select(~(blank | repeated)).to_series()
        piece.rows, piece.numbers = rows.filter(keep), pl.Series(piece.numbers).filter(keep).to_list()
    return piece


def _line_count(chunk: str) -> int:
    return chunk.count("\n") + (not chunk.endswith("\n"))
