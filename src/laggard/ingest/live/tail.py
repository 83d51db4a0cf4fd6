"""Reads what has been appended to the JSON Lines files under some folders, in time order."""

import bisect
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from laggard.files import limits

log = logging.getLogger(__name__)

ROUND_BYTES = 32 * limits.MIB
_LEAST_FILE_BYTES = 16 * 1024
_TIME = re.compile(rb'"(?:time_ns|end_ns|dump_timestamp_us|ts)"\s*:\s*"?(\d{1,19})')


@dataclass
class FilePosition:
    inode: int
    offset: int = 0
    size: int = 0
    """When the file was last seen."""


@dataclass
class Appended:
    path: Path
    lines: bytes


def files_under(folders: Iterable[Path]) -> Iterator[Path]:
    for folder in folders:
        for parent, _, names in os.walk(folder.absolute()):
            yield from (Path(parent, name) for name in names)


class Tailer:
    """`positions` is all of its state. Save it once the lines that were read are safe."""

    def __init__(self, positions: dict[str, FilePosition]) -> None:
        self.positions = positions
        self.behind = False
        """The last round left lines unread."""

    def read(self, paths: Sequence[Path], round_bytes: int = ROUND_BYTES) -> list[Appended]:
        """Whole new lines. Sizes are taken in the order of `paths`, so what is written last goes first.

        With a backlog, all files are read up to the same time, so that no rank's rows run ahead of another's.
        """
        growing = [path for path in paths if self._has_grown(path)]
        self._forget_missing(set(map(str, paths)))
        share = max(_LEAST_FILE_BYTES, round_bytes // max(1, len(growing)))
        chunks = {path: self._chunk(path, share) for path in growing}
        cut_short = [lines for lines, more in chunks.values() if more]
        self.behind = bool(cut_short)
        cutoff_ns = min(filter(None, (_time_ns(lines[-1]) for lines in cut_short if lines)), default=None)
        appended = []
        for path, (lines, _) in chunks.items():
            if lines and cutoff_ns is not None and _time_ns(lines[-1]) > cutoff_ns:
                lines = lines[: bisect.bisect_right(lines, cutoff_ns, key=_time_ns)]
            if data := b"".join(lines):
                self.positions[str(path)].offset += len(data)
                appended.append(Appended(path, data))
        return appended

    def _has_grown(self, path: Path) -> bool:
        try:
            status = path.stat()
        except OSError:
            return False
        position = self.positions.get(str(path))
        if position is None or position.inode != status.st_ino or position.offset > status.st_size:
            position = self.positions[str(path)] = FilePosition(status.st_ino)
        position.size = status.st_size
        return position.offset < position.size

    def _forget_missing(self, present: set[str]) -> None:
        for name in self.positions.keys() - present:
            position = self.positions.pop(name)
            if unread := position.size - position.offset:
                log.warning("%s was deleted before its last %d bytes were read", name, unread)

    def _chunk(self, path: Path, share: int) -> tuple[list[bytes], bool]:
        """The next whole lines, and whether more follow."""
        position = self.positions[str(path)]
        left = position.size - position.offset
        try:
            with path.open("rb") as file:
                file.seek(position.offset)
                data = file.read(min(share, left))
                if not data.endswith(b"\n"):
                    data += file.readline(min(limits.LINE_BYTES, left - len(data)))
        except OSError as error:
            warn_once(f"{path}: {error.strerror}")
            return [], False
        more = len(data) < left
        lines = data.splitlines(keepends=True)
        if lines and not more and not data.endswith(b"\n") and not _is_whole(lines[-1]):
            lines.pop()  # It is still being written.
        return lines, more


def _time_ns(line: bytes) -> int:
    """0 for a line that tells no time, which then holds nothing back."""
    found = _TIME.search(line)
    return 0 if found is None else int(found[1]) * (1 if b"_ns" in found[0] else 1000)


def _is_whole(line: bytes) -> bool:
    """Some writers leave out a file's last line end."""
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


@lru_cache(maxsize=1024)
def warn_once(message: str) -> None:
    log.warning("%s", message)
