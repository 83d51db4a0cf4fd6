"""Finds the files under the paths that a user names."""

import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from laggard.files.input_file import InputFile
from laggard.schema.errors import LaggardError

# Ground truth must never reach a detector, so these are not even opened.
_PASSED_OVER = re.compile(r"(truth|manifest)([-_.].*)?", re.IGNORECASE)

Skip = Callable[[Path, str], None]


def find_sources(paths: Iterable[Path], skip: Skip, leave_out: Path | None = None) -> list[InputFile]:
    """Each regular file once, in name order, through links too. Hidden files and folders are left out."""
    seen = {_identity(leave_out.stat())} if leave_out else set()
    sources: list[InputFile] = []
    for path in paths:
        try:
            is_folder = stat.S_ISDIR(path.stat().st_mode)
        except OSError as error:
            raise LaggardError(f"{path}: {error.strerror}") from error
        sources += _walk(path, path if is_folder else path.parent, seen, skip)
    return sources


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
                yield InputFile(path, folder, status.st_size)
        except OSError as error:
            skip(path, str(error.strerror))
