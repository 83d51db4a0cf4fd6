"""Users' CSV files, with errors that name the line."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import polars as pl

from laggard.files.input_file import read_chunks
from laggard.files.tables import Header, known_columns, read_csv
from laggard.schema.coercion import AMBIGUOUS_NUMBER, coerce
from laggard.schema.errors import LaggardError

_INTEGERS = {"bytes", "source_port"}


def read_rows(
    path: Path, required: Sequence[str], optional: Sequence[str] = (), header: Header | None = None
) -> list[tuple[str, dict[str, str]]]:
    """Each row with its place in the file. With `header`, `required` only describes the columns."""
    find = header or partial(known_columns, [*required, *optional])
    with located(path):
        try:
            pieces = list(read_csv(read_chunks(path), find, ", ".join(required), pad=False))
        except OSError as error:
            raise LaggardError(error.strerror) from None
    rows: list[tuple[str, dict[str, str]]] = []
    for piece in pieces:
        if absent := [name for name in required if not header and name not in piece.rows.columns]:
            raise LaggardError(f"{path}: no column '{absent[0]}'; the header must name {', '.join(required)}")
        for problem, number in piece.unreadable:
            raise LaggardError(f"{path}, line {number}: {problem.reason}")
        cells = piece.rows.select(pl.all().fill_null("").str.strip_chars().str.normalize("NFC"))
        places = [f"{path}, line {number}" for number in piece.numbers]
        cells = cells.with_columns(
            _plain_integers(cells[name], places) for name in _INTEGERS & {*cells.columns}
        )
        rows += zip(places, cells.to_dicts(), strict=True)
    if not rows:
        raise LaggardError(f"{path}: no rows")
    return rows


def _plain_integers(cells: pl.Series, places: list[str]) -> pl.Series:
    """`1.000.000` and `1,5E+09` become digits. Other text is left for the caller to refuse."""
    values, failures = coerce(cells, pl.Int64())
    for at in (mask.arg_true()[0] for mask, reason in failures if reason == AMBIGUOUS_NUMBER):
        raise LaggardError(f"{places[at]}: {cells.name} is '{cells[at]}', which {AMBIGUOUS_NUMBER}")
    return values.cast(pl.String).fill_null(cells)


@contextmanager
def located(place: object) -> Iterator[None]:
    """Puts a file or a line in front of any error."""
    try:
        yield
    except LaggardError as error:
        raise LaggardError(f"{place}: {error}") from None
