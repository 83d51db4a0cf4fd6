"""Reads what has been appended to the JSON Lines files under some folders, in time order."""

import bisect
import io
import json
import logging
import re
from collections.abc import Iterable, Sequence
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


class Tailer:
    """`positions` is all of its state. Save it once the lines that were read are safe."""

    def __init__(self, positions: dict[str, FilePosition]) -> None:
        self.positions = positions
        self.behind = False
        """The last round left lines unread."""
        self.settled = False
        """The last round found nothing new, and could open every file that it had to."""

    def read(self, paths: Sequence[Path], round_bytes: int = ROUND_BYTES) -> list[Appended]:
        """Whole new lines. Sizes are taken in the order of `paths`, so what is written last goes first.

        With a backlog, all files are read up to the same time, so that no rank's rows run ahead of another's.
        """
        self.settled = True
        growing = {path: position for path in paths if (position := self._if_unread(path))}
        self._forget_missing(set(map(str, paths)))
        share = max(_LEAST_FILE_BYTES, round_bytes // max(1, len(growing)))
        chunks = [(path, position, *self._chunk(path, position, share)) for path, position in growing.items()]
        cut_short = [data for _, _, data, more in chunks if more]
        self.behind = bool(cut_short)
        cutoff_ns = min(filter(None, (_time_ns(_last_line(data)) for data in cut_short)), default=None)
        appended = []
        for path, position, data, _ in chunks:
            if cutoff_ns is not None and _time_ns(_last_line(data)) > cutoff_ns:
                lines = data.splitlines(keepends=True)
                data = b"".join(lines[: bisect.bisect_right(lines, cutoff_ns, key=_time_ns)])
            if data:
                position.offset += len(data)
                appended.append(Appended(path, data))
        self.settled &= not (appended or self.behind)
        return appended

    def any_changed(self, paths: Iterable[Path]) -> bool:
        """Since the last round."""
        for path in paths:
            try:
                status = path.stat()
            except OSError:
                continue
            position = self.positions.get(str(path))
            if position is None or position.size != status.st_size or position.inode != status.st_ino:
                return True
        return False

    def _if_unread(self, path: Path) -> FilePosition | None:
        try:
            status = path.stat()
        except OSError:
            return None
        position = self.positions.get(str(path))
        if position is None or position.inode != status.st_ino or position.offset > status.st_size:
            position = self.positions[str(path)] = FilePosition(status.st_ino)
        position.size = status.st_size
        return position if position.offset < position.size else None

    def _forget_missing(self, present: set[str]) -> None:
        for name in self.positions.keys() - present:
            position = self.positions.pop(name)
            if unread := position.size - position.offset:
                log.warning("%s was deleted before its last %d bytes were read", name, unread)

    def _chunk(self, path: Path, position: FilePosition, share: int) -> tuple[bytes, bool]:
        """The next whole lines, and whether more follow."""
        left = position.size - position.offset
        try:
            with io.FileIO(path) as file:
                file.seek(position.offset)
                data = file.read(min(share, left))
                if not data.endswith(b"\n"):
                    data += io.BufferedReader(file).readline(min(limits.LINE_BYTES, left - len(data)))
        except OSError as error:
            warn_once(f"{path}: {error.strerror}")
            self.settled = False
            return b"", False
        more = len(data) < left
        if not more and not data.endswith(b"\n") and not _is_whole(last := _last_line(data)):
            data = data.removesuffix(last)  # It is still being written.
        return data, more


def _last_line(data: bytes) -> bytes:
    return data[data.rfind(b"\n", 0, -1) + 1 :]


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
