"""Copies the members of an archive, and what comes through a pipe, to files that can be read again."""

import io
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from tempfile import NamedTemporaryFile
from typing import IO

from laggard.files import limits
from laggard.files.input_file import InputFile, open_decompressed
from laggard.schema.errors import LaggardError

_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error, lzma.LZMAError, ValueError)
_TAR_MAGIC_AT = 257


def has_archive_content(file: InputFile) -> bool:
    return file.head.startswith(b"PK\x03\x04") or file.head.startswith(b"ustar", _TAR_MAGIC_AT)


def members(archive: InputFile, scratch: Path) -> Iterator[tuple[PurePosixPath, Path]]:
    """Each regular member's name and its copy. Copies have random names, so none can leave `scratch`."""
    entries = _zip_entries if archive.head.startswith(b"PK") else _tar_entries
    try:
        _check_limits(archive, (size for _, size, _ in entries(archive)))
        for name, _, stream in entries(archive):
            parts = [part for part in PurePosixPath(name).parts if part.strip("/.")]
            yield PurePosixPath(*parts), copy_stream(stream, scratch)
    except _DAMAGE as error:
        raise LaggardError(f"the archive is cut short or damaged ({error})") from error
    except RuntimeError as error:
        raise LaggardError("the archive is encrypted, or compressed by a method that is not known") from error


def _check_limits(archive: InputFile, sizes: Iterator[int]) -> None:
    """Before anything is copied. Damage is reported later, after the members that precede it."""
    most_bytes = max(limits.UNPACKED_FREE_BYTES, limits.UNPACKED_RATIO * archive.size)
    count = total = 0
    with suppress(*_DAMAGE, RuntimeError, LaggardError):
        for size in sizes:
            count, total = count + 1, total + size
            if count > limits.ARCHIVE_MEMBERS or total > most_bytes:
                break
    if count > limits.ARCHIVE_MEMBERS:
        raise LaggardError(f"it holds more than {limits.ARCHIVE_MEMBERS:,} files")
    if total > most_bytes:
        raise LaggardError(f"it unpacks to over {limits.UNPACKED_RATIO} times its size")


def copy_stream(stream: IO[bytes], scratch: Path) -> Path:
    with NamedTemporaryFile(dir=scratch, delete=False) as copy:
        while block := stream.read(limits.MIB):
            copy.write(block)
            if copy.tell() > limits.COPIED_BYTES:
                raise LaggardError(f"it is longer than {limits.COPIED_BYTES >> 30} GiB; give it as a file")
    return Path(copy.name)


def _zip_entries(archive: InputFile) -> Iterator[tuple[str, int, IO[bytes]]]:
    with zipfile.ZipFile(archive.on_disk) as opened:
        for entry in opened.infolist():
            if not entry.is_dir():
                with opened.open(entry) as stream:
                    yield entry.filename, entry.file_size, stream


def _tar_entries(archive: InputFile) -> Iterator[tuple[str, int, IO[bytes]]]:
    with open_decompressed(archive.on_disk) as raw:
        with tarfile.open(fileobj=io.BufferedReader(raw), mode="r|") as opened:
            for entry in opened:
                if entry.isfile() and (stream := opened.extractfile(entry)):
                    yield entry.name, entry.size, stream
        raw.check_intact()
