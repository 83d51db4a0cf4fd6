"""Finds the files under the paths that a user names."""

import os
import re
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from laggard.files.archives import copy_stream, has_archive_content, members
from laggard.files.input_file import ARCHIVE_SUFFIX, InputFile
from laggard.schema.errors import LaggardError

STDIN = Path("-")

# Ground truth must never reach a detector, so these are not even opened. Nor are our own results.
_PASSED_OVER = re.compile(r"(truth|manifest)([-_.].*)?|.*\.duckdb(\.wal)?", re.IGNORECASE)

Skip = Callable[[Path, str], None]


def find_sources(
    paths: Iterable[Path], scratch: Path, skip: Skip, leave_out: Path | None = None
) -> list[InputFile]:
    """Each regular file once, in name order, through links and archives. Hidden names are left out.

    Archives' members, standard input and named pipes are copied to the folder `scratch`.
    """
    seen = {_identity(leave_out.stat())} if leave_out else set()
    sources: list[InputFile] = []
    for path in paths:
        try:
            if path == STDIN or path.is_fifo():
                sources += _piped(path, scratch, skip)
                continue
            is_folder = stat.S_ISDIR(path.stat().st_mode)
        except (OSError, LaggardError) as error:
            raise LaggardError(f"{path}: {getattr(error, 'strerror', error)}") from error
        for file in _walk(path, path if is_folder else path.parent, seen, skip):
            if not ARCHIVE_SUFFIX.search(file.path.name):
                sources.append(file)
            else:
                sources += _unpacked(file, file.folder if is_folder else path, scratch, skip)
    return sources


def _piped(path: Path, scratch: Path, skip: Skip) -> list[InputFile]:
    if path == STDIN:
        path, copy = Path("stdin"), copy_stream(sys.stdin.buffer, scratch)
    else:
        with path.open("rb") as stream:
            copy = copy_stream(stream, scratch)
    file = InputFile(path, path, copy.stat().st_size, copy)
    return _unpacked(file, path, scratch, skip) if has_archive_content(file) else [file]


def _unpacked(archive: InputFile, folder: Path, scratch: Path, skip: Skip) -> list[InputFile]:
    """The members that precede any damage are kept."""
    files = []
    try:
        for name, copy in members(archive, scratch):
            if any(part.startswith(".") for part in name.parts) or _PASSED_OVER.fullmatch(name.name):
                continue
            if ARCHIVE_SUFFIX.search(name.name):
                skip(archive.path / name, "it is an archive inside an archive; unpack the outer one")
            else:
                files.append(InputFile(archive.path / name, folder, copy.stat().st_size, copy))
    except (OSError, LaggardError) as error:
        skip(archive.path, getattr(error, "strerror", None) or str(error))
    return sorted(files, key=lambda file: file.path)


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _walk(start: Path, folder: Path, seen: set[tuple[int, int]], skip: Skip) -> Iterator[InputFile]:
    waiting = [start]
    while waiting:
        path = waiting.pop()
        try:
            status = path.stat()
            if _identity(status) in seen:
                continue
            seen.add(_identity(status))
            if stat.S_ISDIR(status.st_mode):
                waiting += sorted((p for p in path.iterdir() if p.name[0] != "."), key=str, reverse=True)
            elif not stat.S_ISREG(status.st_mode):
                skip(path, "it is not a regular file")
            elif not _PASSED_OVER.fullmatch(path.name):
                yield InputFile(path, folder, status.st_size, path)
        except OSError as error:
            skip(path, str(error.strerror))
