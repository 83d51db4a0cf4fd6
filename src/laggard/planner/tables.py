"""Users' CSV files, with errors that name the line."""

import csv
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from laggard.schema.errors import LaggardError


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise LaggardError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise LaggardError(f"{path}: not a UTF-8 text file") from None


def read_csv(path: Path, required: Sequence[str] = ()) -> list[tuple[str, dict[str, str]]]:
    """Each row with its place in the file. Column names are in lower case."""
    reader = csv.reader(io.StringIO(read_text(path)))
    try:
        lines = [
            (reader.line_num, [cell.strip() for cell in line]) for line in reader if "".join(line).strip()
        ]
    except csv.Error as error:
        raise LaggardError(f"{path}, line {reader.line_num}: {error}") from None
    header = [name.lower() for name in lines[0][1]] if lines else []
    if absent := [name for name in required if name not in header]:
        raise LaggardError(f"{path}: no column '{absent[0]}'; the first line must name {', '.join(required)}")
    if len(lines) < 2:
        raise LaggardError(f"{path}: no rows")
    for number, cells in lines:
        if len(cells) != len(header):
            raise LaggardError(f"{path}, line {number}: {len(cells)} values for {len(header)} columns")
    return [(f"{path}, line {number}", dict(zip(header, cells, strict=True))) for number, cells in lines[1:]]


@contextmanager
def located(place: object) -> Iterator[None]:
    """Puts a file or a line in front of any error."""
    try:
        yield
    except LaggardError as error:
        raise LaggardError(f"{place}: {error}") from None
