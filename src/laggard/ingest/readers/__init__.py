"""One module for each format. A module here that defines `READER` is found and used."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

from laggard.files.input_file import InputFile
from laggard.ingest.merge.sink import RowSink
from laggard.schema.tables import TABLES


class Claim(IntEnum):
    """How a reader knows its files. A file goes to every reader that recognises it by the surest way."""

    CONTENT = 1
    NAME = 2
    LINES = 3
    """Some lines anywhere in a text, which may hold other readers' lines too."""


@dataclass(frozen=True)
class Reader:
    recognises: Callable[[InputFile], bool]
    read: Callable[[list[InputFile], RowSink], None]
    """Gets all its files at once, because one often explains another."""
    claim: Claim = Claim.CONTENT
    turn: int = 1
    """Readers that use what others have learned take a later turn."""


def read_sources(sources: list[InputFile], out: RowSink) -> None:
    modules = (
        importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)
    )
    readers: list[Reader] = [module.READER for module in modules if hasattr(module, "READER")]
    files: dict[Reader, list[InputFile]] = {reader: [] for reader in sorted(readers, key=lambda r: r.turn)}
    for source in sources:
        with out.guard(source):
            if not (takers := _takers(source, readers)):
                out.skip(source.path, _why_unknown(source))
            for reader in takers:
                files[reader].append(source)
                out.total_bytes += source.size
    for reader, taken in files.items():
        if taken:
            reader.read(taken, out)


def _takers(source: InputFile, readers: list[Reader]) -> list[Reader]:
    for claim in Claim:
        if takers := [reader for reader in readers if reader.claim is claim and reader.recognises(source)]:
            return takers
    return []


def _why_unknown(source: InputFile) -> str:
    if not source.size:
        return "it is empty"
    if {".parquet", ".jsonl", ".csv"} & set(source.path.suffixes):
        return f"its format is not known; a recording's file is named after its table ({', '.join(TABLES)})"
    return "its format is not known, or it holds no line that Laggard reads"
