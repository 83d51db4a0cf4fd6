"""One input file, opened within the limits, whatever its packing, encoding and line ends."""

import codecs
import gzip
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from laggard.files import limits
from laggard.schema.errors import LaggardError

HEAD_BYTES = 32 * 1024
BLOCK_BYTES = 8 * limits.MIB

_GZIP_MAGIC = b"\x1f\x8b"
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_JSON_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))

# Spreadsheets on Windows save in its code page, so a byte that is not UTF-8 is read as that.
codecs.register_error(
    "laggard.cp1252",
    lambda error: (error.object[error.start : error.end].decode("cp1252", "replace"), error.end),  # type: ignore[union-attr]
)


@dataclass(frozen=True, eq=False)
class InputFile:
    path: Path
    folder: Path
    """The folder that the user named, or that holds the file that they named."""
    size: int

    @property
    def head(self) -> bytes:
        """The first bytes, unpacked."""
        return _head(self)[0]

    @property
    def head_text(self) -> str:
        """The first lines, or nothing if this is not text."""
        return _head(self)[1]

    def blocks(self, size: int = BLOCK_BYTES) -> Iterator[bytes]:
        """The unpacked bytes. What precedes the damage in a packed file is given before the error."""
        with self.path.open("rb") as file:
            if not file.peek(2).startswith(_GZIP_MAGIC):
                yield from iter(lambda: file.read(size), b"")
                return
            block = bytearray()
            try:
                with gzip.GzipFile(fileobj=file) as unpacked:
                    while part := unpacked.read1(min(size, limits.MIB)):
                        block += part
                        if unpacked.tell() > _allowance(file.tell()):
                            raise LaggardError(f"it unpacks to over {limits.UNPACKED_RATIO} times its size")
                        if len(block) >= size:
                            yield bytes(block)
                            block.clear()
            except (EOFError, zlib.error, gzip.BadGzipFile) as error:
                yield bytes(block)
                raise LaggardError("its gzip data is cut short or damaged") from error
            yield bytes(block)

    def chunks(self) -> Iterator[str]:
        """The text, in runs of whole lines that end in "\\n". Only the file's last line may lack it."""
        decoder = codecs.getincrementaldecoder(_encoding(self.head))("laggard.cp1252")
        rest = ""
        for block in self.blocks():
            text = rest + decoder.decode(block)
            # The block may end between the halves of "\r\n".
            held = "\r" if text.endswith("\r") else ""
            text = _unix_lines(text.removesuffix(held))
            whole = text.rfind("\n") + 1
            if (text.find("\n") if whole else len(text)) > limits.LINE_BYTES:
                raise LaggardError(f"a line is longer than {limits.LINE_BYTES // limits.MIB} MiB")
            rest = text[whole:] + held
            if whole:
                yield text[:whole]
        if rest := _unix_lines(rest).rstrip("\x1a"):
            yield rest

    def lines(self) -> Iterator[str]:
        for chunk in self.chunks():
            yield from chunk.removesuffix("\n").split("\n")

    def holds(self, *marks: str) -> bool:
        """Whether this is text with one of the marks anywhere in it."""
        return bool(self.head_text) and any(mark in chunk for chunk in self.chunks() for mark in marks)

    def whole(self) -> bytes:
        too_large = LaggardError(f"it is larger than {limits.DOCUMENT_BYTES // limits.MIB} MiB unpacked")
        if self.size > limits.DOCUMENT_BYTES:
            raise too_large
        data = bytearray()
        for block in self.blocks():
            data += block
            if len(data) > limits.DOCUMENT_BYTES:
                raise too_large
        return bytes(data)

    def json(self, **options: Any) -> Any:
        return parse_json(self.whole().decode(_encoding(self.head), "laggard.cp1252"), **options)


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


def _depth(data: bytes) -> int:
    brackets = np.frombuffer(_JSON_STRING.sub(b"", data).translate(None, _NOT_BRACKETS), np.uint8)
    return int(np.where(np.isin(brackets, list(b"[{")), 1, -1).cumsum().max(initial=0))


def _allowance(packed_bytes: int) -> int:
    return max(limits.UNPACKED_FREE_BYTES, limits.UNPACKED_RATIO * packed_bytes)


def _unix_lines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    even, odd = head[0:16:2], head[1:16:2]
    if len(odd) == 8 and ((all(even) and not any(odd)) or (all(odd) and not any(even))):
        return "utf-16-le" if even[0] else "utf-16-be"
    return "utf-8-sig"


@lru_cache(maxsize=1)
def _head(source: InputFile) -> tuple[bytes, str]:
    """Every reader looks at a file in turn, so only the latest is kept."""
    head = next(source.blocks(HEAD_BYTES), b"")[:HEAD_BYTES]
    encoding = _encoding(head)
    if head.startswith((b"PAR1", b"\x80")) or (encoding == "utf-8-sig" and head[:512].count(0) > 8):
        return head, ""
    return head, _unix_lines(head.decode(encoding, "replace"))


READ_ERRORS = (LaggardError, OSError, UnicodeError, pl.exceptions.PolarsError, pl.exceptions.PanicException)


def printable(text: str) -> str:
    """File names need not be UTF-8."""
    return text.encode(errors="replace").decode()


def folder_name(folder: Path) -> str:
    return printable(folder.resolve().name) or "job"
