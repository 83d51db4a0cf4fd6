"""One rank's files: whole lines, only ever appended, under a size cap."""

import json
import os
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from laggard.recorder.errors import failed, guarded

Row = dict[str, Any]

FORMAT = 1
# These are small, and the other tables cannot be read without them.
KEPT_TABLES = ("ranks", "groups", "events", "settings")
# The oldest part goes at once, so a full recording holds at least 7/8 of the cap.
PARTS = 8


class Files:
    """Writes `<table>-<writer>.jsonl` for the kept tables and `<table>-<writer>-<part>.jsonl` for the rest.

    The tables of one part cover the same time and are deleted together. No file is renamed or reused, so a
    reader needs only a path and an offset.
    """

    def __init__(self, folder: Path, writer: str, stamp: Row, max_bytes: int) -> None:
        self._folder, self._writer, self._max_bytes = folder, writer, max_bytes
        self._stamp = stamp
        self._part = 0
        self._parts: deque[dict[Path, int]] = deque([{}])
        self._kept: dict[Path, int] = {}

    def append(self, table: str, rows: Sequence[Row]) -> bool:
        """Whether every row was written."""
        if not rows:
            return True
        stamp = {"format": FORMAT, **self._stamp} if table in KEPT_TABLES else self._stamp
        data = "".join(_line(stamp | row) for row in rows).encode()
        if table in KEPT_TABLES:
            path, sizes = self._folder / f"{table}-{self._writer}.jsonl", self._kept
        else:
            self._make_room(len(data))
            path, sizes = self._folder / f"{table}-{self._writer}-{self._part:06}.jsonl", self._parts[-1]
        try:
            _append_lines(path, data, sizes)
        except OSError as error:
            failed("write rows", error)
            return False
        return True

    @guarded("delete old files")
    def _make_room(self, needed: int) -> None:
        used = sum(self._parts[-1].values())
        if used and used + needed > self._max_bytes / PARTS:
            self._part += 1
            self._parts.append({})
        while len(self._parts) > 1 and self._size() + needed > self._max_bytes:
            for path in self._parts.popleft():
                path.unlink(missing_ok=True)

    def _size(self) -> int:
        return sum(sum(sizes.values()) for sizes in (self._kept, *self._parts))


def _line(row: Row) -> str:
    return json.dumps({k: v for k, v in row.items() if v is not None}, separators=(",", ":")) + "\n"


def _append_lines(path: Path, data: bytes, sizes: dict[Path, int]) -> None:
    # Opened anew each time: the folder may have been cleared, and forked workers inherit nothing.
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab", buffering=0) as file:
        start, written = file.seek(0, os.SEEK_END), 0
        try:
            while written < len(data):
                written += file.write(data[written:])
        except OSError:
            # Lines that a reader may have seen stay. Only the torn one goes.
            written = data.rfind(b"\n", 0, written) + 1
            file.truncate(start + written)
            raise
        finally:
            sizes[path] = start + written
