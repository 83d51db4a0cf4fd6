"""The new rows of recordings that are still being written."""

from collections import defaultdict
from pathlib import Path

from laggard.files.input_file import READ_ERRORS, folder_name
from laggard.ingest.live.listing import Listing
from laggard.ingest.live.rows import LiveRows, conform_json_lines
from laggard.ingest.live.tail import Appended, FilePosition, Tailer
from laggard.ingest.readers.recording import FILE_NAME

# A writer appends these last, so a step's other rows are already on disk when its row here is.
_WRITTEN_LAST = ("events", "steps")
_TAILED = (".jsonl", ".ndjson")
# While nothing changes, a poll of a large folder looks at a part of its files.
_FILES_PER_IDLE_POLL, _MOST_IDLE_POLLS = 2048, 4


class FollowedFolder:
    """`positions` is all of its state that must be saved."""

    def __init__(self, folder: Path, positions: dict[str, FilePosition]) -> None:
        self._folder, self._listing, self._tailer = folder, Listing(folder), Tailer(positions)
        self._tables: dict[Path, str | None] = {}
        self._tailed: list[Path] = []
        self._polls = 0
        self.untailed: list[Path] = []
        """Parquet, CSV and compressed files, which can only be read whole."""

    @property
    def behind(self) -> bool:
        """The last poll left lines unread."""
        return self._tailer.behind

    def read(self, thorough: bool = False) -> LiveRows:
        """Rows that name no job get the folder's name, as in a replay.

        Once any file has changed all are read, because a step's rows must not come after its `steps` row.
        Unless `thorough`, a change after a quiet spell can take `_MOST_IDLE_POLLS` polls to be seen.
        """
        live = LiveRows()
        if self._listing.refresh():
            self._sort_files()
        elif self._tailer.settled and not thorough and not self._tailer.any_changed(self._next_part()):
            return live
        by_table = defaultdict(list)
        for appended in self._tailer.read(self._tailed):
            by_table[str(self._tables[appended.path])].append(appended)
        for table, pieces in by_table.items():
            _take(table, pieces, folder_name(self._folder), live)
        return live

    def _sort_files(self) -> None:
        known = self._tables
        self._tables = {path: known.get(path) or _table_of(path) for path in self._listing.files()}
        first, rest, self.untailed = list[Path](), list[Path](), []
        for path, table in self._tables.items():
            if table and not path.name.lower().endswith(_TAILED):
                self.untailed.append(path)
            elif table:
                (first if table in _WRITTEN_LAST else rest).append(path)
        self._tailed = first + rest

    def _next_part(self) -> list[Path]:
        parts = min(len(self._tailed) // _FILES_PER_IDLE_POLL + 1, _MOST_IDLE_POLLS)
        self._polls += 1
        return self._tailed[self._polls % parts :: parts]


def _table_of(path: Path) -> str | None:
    name = FILE_NAME.fullmatch(path.name)
    return name["table"].lower() if name else None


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
