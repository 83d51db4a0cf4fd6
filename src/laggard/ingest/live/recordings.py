"""The new rows of recordings that are still being written."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from laggard.files.input_file import READ_ERRORS, folder_name
from laggard.ingest.live.rows import LiveRows, conform_json_lines
from laggard.ingest.live.tail import Appended, Tailer
from laggard.ingest.readers.recording import FILE_NAME

# A writer appends these last, so a step's other rows are already on disk when its row here is.
_WRITTEN_LAST = ("events", "steps")


def table_of(path: Path) -> str | None:
    name = FILE_NAME.fullmatch(path.name)
    return name["table"].lower() if name else None


def can_be_tailed(path: Path) -> bool:
    return path.suffix.lower() in (".jsonl", ".ndjson")


def read_appended(tailer: Tailer, files: Iterable[Path], folder: Path) -> LiveRows:
    """Rows that name no job get the folder's name, as in a replay."""
    tables = {path: table for path in files if can_be_tailed(path) and (table := table_of(path))}
    by_table = defaultdict(list)
    for appended in tailer.read(sorted(tables, key=lambda path: tables[path] not in _WRITTEN_LAST)):
        by_table[tables[appended.path]].append(appended)
    live = LiveRows()
    for table, pieces in by_table.items():
        _take(table, pieces, folder_name(folder), live)
    return live


def _take(table: str, pieces: list[Appended], job: str, live: LiveRows) -> None:
    """Reads all files' lines at once, unless one of them cannot be read at all."""
    text = b"".join(piece.lines.strip() + b"\n" for piece in pieces if not piece.lines.isspace())
    try:
        if text:
            live.add(table, conform_json_lines(table, text, job))
    except READ_ERRORS as error:
        if len(pieces) > 1:
            for piece in pieces:
                _take(table, [piece], job, live)
        else:
            live.rejected_rows += text.count(b"\n")
            live.notes.append(f"Lines of {pieces[0].path} were rejected: {error}.")
