"""Reads Parquet, CSV and JSON Lines as untyped tables, a bounded piece at a time.

Text is handed on as text, so that validation alone decides what a number is.
"""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

import polars as pl

from laggard.files import limits
from laggard.files.input_file import InputFile, parse_json
from laggard.schema.errors import LaggardError
from laggard.schema.validation import Problem, check_format, column_name

PIECE_ROWS = 500_000
FORMAT_KEY = "laggard.format"
"""In a Parquet file's metadata."""

_SEPARATORS = ",;\t|"
_TITLE_LINES = 100
_FRACTIONAL_TIME = re.compile(r'(_ns"\s*:\s*)(-?\d++[.eE][\d.eE+\-]*)')
_NOT_OPENING = bytes(set(range(256)) - set(b"[{\n"))
_MANY_OPENINGS = re.compile(rb"[\[{]{%d}" % limits.NESTING)


@dataclass
class Piece:
    rows: pl.DataFrame
    unit: str
    numbers: Sequence[int]
    """The line or row of the file that each row came from."""
    unreadable: list[tuple[Problem, int]] = field(default_factory=list)
    """Lines that gave no row, each with its number."""


def read_table(source: InputFile, columns: Collection[str]) -> Iterator[Piece]:
    """`columns` are the names worth reading. They also tell a CSV file's header from a title above it."""
    if is_parquet(source):
        return _parquet(source, columns)
    if not source.head.strip():
        raise LaggardError("it is empty")
    if not source.head_text or source.path.suffix.lower() == ".parquet":
        raise LaggardError("it is not Parquet, CSV or JSON Lines")
    if re.search(r'^\s*\{\s*"', source.head_text, re.MULTILINE) or ".jsonl" in source.path.suffixes:
        return _json_lines(source, columns)
    return _csv(source, columns)


def is_parquet(source: InputFile) -> bool:
    return source.head.startswith(b"PAR1")


def scan_parquet(sources: Sequence[InputFile], columns: Collection[str]) -> pl.LazyFrame:
    """Files of one schema as one table."""
    for source in sources:
        with source.path.open("rb") as file:
            check_format(pl.read_parquet_metadata(file).get(FORMAT_KEY, 1))
    # An absolute path is never taken for a URL. Many files are read side by side, each by one thread.
    paths = [str(source.path.absolute()) for source in sources]
    scan = pl.scan_parquet(
        paths, glob=False, hive_partitioning=False, parallel="none" if paths[1:] else "auto"
    )
    return scan.select([name for name in scan.collect_schema() if column_name(name) in columns] or pl.first())


def _parquet(source: InputFile, columns: Collection[str]) -> Iterator[Piece]:
    scan = scan_parquet([source], columns)
    height = scan.select(pl.len()).collect().item()
    if height > max(limits.PARQUET_FREE_ROWS, limits.PARQUET_ROWS_PER_BYTE * source.size):
        raise LaggardError(f"it unpacks to over {limits.PARQUET_ROWS_PER_BYTE} rows for each byte")
    for start in range(0, height, PIECE_ROWS):
        yield Piece(scan.slice(start, PIECE_ROWS).collect(), "row", range(start + 1, height + 1))


def _json_lines(source: InputFile, columns: Collection[str]) -> Iterator[Piece]:
    first_line = 1
    for chunk in source.chunks():
        count = chunk.count("\n") + (not chunk.endswith("\n"))
        rows = _tidy_json_lines(chunk, columns)
        if rows is not None and rows.height == count:
            yield Piece(rows, "line", range(first_line, first_line + count))
        else:
            yield _any_json_lines(chunk, columns, first_line)
        first_line += count


def _tidy_json_lines(chunk: str, columns: Collection[str]) -> pl.DataFrame | None:
    """The fast way, which gives up at anything unusual."""
    keys = re.findall(r'"([^"]{1,64})"\s*:', chunk[: chunk.find("\n")])
    if any(key not in columns and column_name(key) in columns for key in keys):
        return None
    data = _FRACTIONAL_TIME.sub(r'\1"\2"', chunk).encode()
    if _MANY_OPENINGS.search(data.translate(None, _NOT_OPENING)):
        return None
    try:
        return pl.read_ndjson(data, schema=dict.fromkeys(columns, pl.String))
    except pl.exceptions.PolarsError:
        return None


def _any_json_lines(chunk: str, columns: Collection[str], first_line: int) -> Piece:
    records, numbers, unreadable = [], [], []
    names: dict[str, str] = {}
    for number, line in enumerate(chunk.split("\n"), first_line):
        if not (line := line.strip(" \t\0\ufeff")):
            continue
        try:
            record = parse_json(line, parse_int=str, parse_float=str, parse_constant=str)
            reason = "the line is not a JSON object"
        except LaggardError as error:
            record, reason = None, str(error) if "nests" in str(error) else "the line is not whole JSON"
        if not isinstance(record, dict):
            unreadable.append((Problem(reason, 1, 0, line[:60], True), number))
            continue
        names |= {key: column_name(key) for key in record.keys() - names.keys()}
        records.append({names[key]: _cell(value) for key, value in record.items() if names[key] in columns})
        numbers.append(number)
    rows = pl.DataFrame(
        {name: pl.Series([r.get(name) for r in records], dtype=pl.String) for name in columns}
    )
    return Piece(rows, "line", numbers, unreadable)


def _cell(value: object) -> str | None:
    if isinstance(value, str):
        # JSON can spell half a surrogate pair, which is not text.
        return value if value.isascii() else value.encode(errors="replace").decode()
    return None if value is None else json.dumps(value)


def _csv(source: InputFile, columns: Collection[str]) -> Iterator[Piece]:
    chunks = _whole_records(source.chunks())
    *top, rest = next(chunks, "").split("\n", _TITLE_LINES)
    header_at, separator, header = _find_header([*top, rest[: limits.MIB].partition("\n")[0]], columns)
    body = "\n".join([*top, rest][header_at + 1 :])
    first_line = header_at + 2
    for chunk in chain([body], chunks):
        if chunk:
            yield _csv_piece(chunk, separator, header, columns, first_line)
        first_line += chunk.count("\n")


def _whole_records(chunks: Iterator[str]) -> Iterator[str]:
    """Joins a chunk that ends inside a quoted field to the next."""
    for chunk in chunks:
        yield chunk + next(chunks, "") if chunk.count('"') % 2 else chunk


def _find_header(lines: list[str], columns: Collection[str]) -> tuple[int, str, list[str]]:
    for index, line in enumerate(lines):
        splits = {
            mark: [column_name(cell) for cell in line[: limits.MIB].split(mark)] for mark in _SEPARATORS
        }
        separator = max(splits, key=lambda mark: len(set(splits[mark]) & set(columns)))
        known = [name for name in splits[separator] if name in columns]
        if len(known) >= 2:
            if twice := [name for name in known if known.count(name) > 1]:
                raise LaggardError(f"two columns in line {index + 1} are named `{twice[0]}`")
            cells = next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True))
            return index, separator, [column_name(cell) for cell in cells]
    raise LaggardError(
        f"it has no header that names its columns ({', '.join(list(columns)[:6])}, ...) "
        "between commas, semicolons, tabs or bars"
    )


def _csv_piece(
    chunk: str, separator: str, header: list[str], columns: Collection[str], first_line: int
) -> Piece:
    names = [name if name in columns else f"other {index}" for index, name in enumerate(header)]
    schema = dict.fromkeys(names, pl.String)
    count = chunk.count("\n") + (not chunk.endswith("\n"))
    piece = None
    if chunk.count(separator) == count * (len(header) - 1) and ' "' not in chunk:
        try:
            rows = pl.read_csv(chunk.encode(), has_header=False, separator=separator, schema=schema)
            piece = (
                Piece(rows, "line", range(first_line, first_line + count)) if rows.height == count else None
            )
        except pl.exceptions.PolarsError:
            pass
    piece = piece or _any_csv(chunk, separator, names, first_line)
    known = next(name for name in names if name in columns)
    blank = pl.all_horizontal(pl.all().fill_null("") == "")
    repeated_header = pl.all_horizontal(
        pl.col(n).str.to_lowercase().eq_missing(n) for n in names if n in columns
    )
    if (piece.rows[known].is_null() | piece.rows[known].str.to_lowercase().is_in(["", known])).any():
        keep = piece.rows.select(~(blank | repeated_header)).to_series()
        piece.rows, piece.numbers = piece.rows.filter(keep), pl.Series(piece.numbers).filter(keep).to_list()
    return piece


def _any_csv(chunk: str, separator: str, names: list[str], first_line: int) -> Piece:
    records, numbers, unreadable = [], [], []
    last_line = first_line + chunk.count("\n")
    reader = csv.reader(io.StringIO(chunk), delimiter=separator, skipinitialspace=True)
    number = first_line
    try:
        for cells in reader:
            # Spreadsheets drop empty cells at the end of a line, but a line with no end was cut short.
            extra, cut = any(cells[len(names) :]), number == last_line and len(cells) < len(names)
            if any(cell.strip() for cell in cells):
                if extra or cut:
                    reason = (
                        "the line has more cells than the header" if extra else "the last line is cut short"
                    )
                    unreadable.append((Problem(reason, 1, 0, separator.join(cells)[:60], True), number))
                else:
                    records.append([*cells, *[""] * len(names)][: len(names)])
                    numbers.append(number)
            number = first_line + reader.line_num
    except csv.Error as error:
        raise LaggardError(f"line {number} opens a quote that never closes, or a cell is too long") from error
    rows = pl.DataFrame(records, schema=dict.fromkeys(names, pl.String), orient="row")
    return Piece(rows.select(pl.all().replace("", None)), "line", numbers, unreadable)
