"""One input file, compressed or not, read within the limits."""

import bz2
import gzip
import io
import json
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from laggard.files import limits
from laggard.schema.errors import LaggardError
from laggard.schema.text import NotText, as_text

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

HEAD_SIZE = 32 * 1024
CHUNK_CHARS = 8 * limits.MIB
READ_ERRORS = (LaggardError, OSError, UnicodeError, pl.exceptions.PolarsError, pl.exceptions.PanicException)
ARCHIVE_SUFFIX = re.compile(r"\.(zip|tgz|txz|tzst|tar(\.(gz|xz|zst|bz2))?)$", re.IGNORECASE)
"""Archives are known by their names, since a PyTorch checkpoint is a zip file too."""

_DECOMPRESSORS: dict[bytes, Callable[[Any], io.BufferedIOBase]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.LZMAFile,
    b"\x28\xb5\x2f\xfd": zstd.ZstdFile,
    b"BZh91AY&SY": bz2.BZ2File,
}
_SEARCH_CHARS = 64 * 1024
"""Small enough to stay in the CPU's cache while each mark is searched for."""
_SEARCHED_CHUNKS = 256
_JSON_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_CONTROL = re.compile(r"[\0-\x06\x0e-\x1a]")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


class Decompressed(io.RawIOBase):
    """A file's bytes. Damaged compressed data ends them early, so that what precedes it is kept."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file = file
        start = file.peek(16)
        opened = (opener(file) for magic, opener in _DECOMPRESSORS.items() if start.startswith(magic))
        self._stream = next(opened, file)
        self.damaged = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._stream is self._file:
            return self._file.readinto(buffer)
        view, filled = memoryview(buffer), 0
        try:
            while not self.damaged and (count := self._stream.readinto1(view[filled:])):
                filled += count
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError):
            self.damaged = True
        if self._stream.tell() > max(limits.UNPACKED_FREE_BYTES, limits.UNPACKED_RATIO * self._file.tell()):
            raise LaggardError(f"it unpacks to over {limits.UNPACKED_RATIO} times its size")
        return filled

    def check_intact(self) -> None:
        if self.damaged:
            raise LaggardError("its compressed data is cut short or damaged")


@dataclass(frozen=True, eq=False)
class InputFile:
    path: Path
    """As messages show it. An archive's member is under the archive's path."""
    folder: Path
    """The folder, archive or pipe that the user named, or the folder of the file that they named."""
    size: int
    on_disk: Path

    @property
    def head(self) -> bytes:
        """The first bytes, decompressed."""
        return _head(self)[0]

    @property
    def head_text(self) -> str:
        """The first lines, or nothing if the file is binary."""
        return _head(self)[1]

    def stored(self, most: int) -> bytes:
        """The first bytes as they are on disk. Ten times as cheap as `head`, which counts with many files."""
        with io.FileIO(self.on_disk) as file:
            return file.read(most)

    def chunks(self, chars: int | None = None, keep_returns: bool = False) -> Iterator[str]:
        return read_chunks(self.on_disk, chars or CHUNK_CHARS, keep_returns)

    def lines(self) -> Iterator[str]:
        for chunk in self.chunks():
            yield from chunk.removesuffix("\n").split("\n")

    def holds(self, *marks: str) -> bool:
        """Whether this is text with one of the marks in its first 16 MiB."""
        chunks = read_chunks(self.on_disk, _SEARCH_CHARS) if self.head_text else ()
        return any(mark in chunk for chunk in islice(chunks, _SEARCHED_CHUNKS) for mark in marks)

    def whole(self) -> bytes:
        data = bytearray()
        with open_decompressed(self.on_disk) as raw:
            while max(self.size, len(data)) <= limits.DOCUMENT_BYTES:
                if not (block := raw.read(limits.MIB)):
                    raw.check_intact()
                    return bytes(data)
                data += block
        raise LaggardError(f"it is larger than {limits.DOCUMENT_BYTES // limits.MIB} MiB unpacked")

    def json(self, **options: Any) -> Any:
        return parse_json(as_text(io.BytesIO(self.whole())).read(), **options)


def read_chunks(path: Path, chars: int = CHUNK_CHARS, keep_returns: bool = False) -> Iterator[str]:
    """The text, in runs of whole lines. Only the file's last line may lack its "\\n".

    With `keep_returns`, a carriage return stays as it is, and may end a run.
    """
    with open_decompressed(path) as raw, as_text(raw) as text:
        if keep_returns:
            text.reconfigure(newline="")
        while chunk := text.read(chars) + text.readline(limits.LINE_BYTES):
            if len(chunk) > limits.LINE_BYTES and _last_line_length(chunk) > limits.LINE_BYTES:
                raise LaggardError(f"a line is longer than {limits.LINE_BYTES // limits.MIB} MiB")
            if raw.damaged:
                chunk = chunk[: chunk.rfind("\n") + 1]
            if chunk := chunk.rstrip("\x1a"):
                yield chunk
        raw.check_intact()


def _last_line_length(chunk: str) -> int:
    text = chunk.rstrip("\r\n")
    return len(text) - 1 - max(text.rfind("\n"), text.rfind("\r"))


def parse_json(text: str, **options: Any) -> Any:
    if text.count("[") + text.count("{") > limits.NESTING and _depth(text.encode()) > limits.NESTING:
        raise LaggardError(f"it nests more than {limits.NESTING} levels deep")
    try:
        return json.loads(text, strict=False, **options)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}" if error.lineno > 1 else f"column {error.colno}"
        raise LaggardError(f"its JSON is cut short or damaged at {place}") from error
    except ValueError as error:
        raise LaggardError("its JSON holds a number that is too long") from error


def printable(text: str) -> str:
    """File names need not be UTF-8."""
    return text.encode(errors="replace").decode()


def folder_name(folder: Path) -> str:
    return printable(ARCHIVE_SUFFIX.sub("", folder.resolve().name)) or "job"


def _depth(data: bytes) -> int:
    brackets = np.frombuffer(_JSON_STRING.sub(b"", data).translate(None, _NOT_BRACKETS), np.uint8)
    return int(np.where(np.isin(brackets, list(b"[{")), 1, -1).cumsum().max(initial=0))


@contextmanager
def open_decompressed(path: Path) -> Iterator[Decompressed]:
    with path.open("rb") as file:
        yield Decompressed(file)


@lru_cache(maxsize=1)
def _head(file: InputFile) -> tuple[bytes, str]:
    """Every reader inspects a file in turn, so only the latest is cached."""
    with open_decompressed(file.on_disk) as raw:
        if not (head := raw.read(HEAD_SIZE) or b""):
            raw.check_intact()
    with suppress(NotText):
        text = "" if head.startswith((b"PAR1", b"\x80")) else as_text(io.BytesIO(head)).read()
        # A .safetensors or .npy file has a NUL before its header. Raw numbers may decode as text.
        top = text[:512]
        if "\0" not in top[:16] and len(_CONTROL.findall(top)) < 24 and re.search("[ -~\n]{4}", top):
            return head, text
    return head, ""
