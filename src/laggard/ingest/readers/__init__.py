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
    """How a reader recognises files. A file goes to the matching readers with the lowest value."""

    CONTENT = 1
    NAME = 2
    LINES = 3
    """Some lines anywhere in a text, which may hold other readers' lines too."""


@dataclass(frozen=True, eq=False)
class Reader:
    recognises: Callable[[InputFile], bool]
    read: Callable[[list[InputFile], RowSink], None]
    """Gets all its files at once, because one file often lacks what another states."""
    claim: Claim = Claim.CONTENT
    turn: int = 1
    """Readers run in this order, so that later ones can use what earlier ones found."""
    is_sure: Callable[[InputFile], bool] | None = None
    """A cheap test for files that come in thousands. No other reader is asked about one that passes it."""


def read_sources(sources: list[InputFile], out: RowSink) -> None:
    modules = (
        importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)
    )
    readers: list[Reader] = [module.READER for module in modules if hasattr(module, "READER")]
    files: dict[Reader, list[InputFile]] = {reader: [] for reader in sorted(readers, key=lambda r: r.turn)}
    for source in sources:
        with out.guard(source):
            if not (matching := _readers_for(source, readers)):
                out.skip(source.path, _why_unknown(source))
            for reader in matching:
                files[reader].append(source)
                out.total_bytes += source.size
    for reader, taken in files.items():
        if taken:
            reader.read(taken, out)
    for read in out.last:
        read()


def _readers_for(source: InputFile, readers: list[Reader]) -> list[Reader]:
    if sure := [reader for reader in readers if reader.is_sure and reader.is_sure(source)]:
        return sure
    for claim in Claim:
        if matching := [reader for reader in readers if reader.claim is claim and reader.recognises(source)]:
            return matching
    return []


def _why_unknown(source: InputFile) -> str:
    if not source.size:
        return "it is empty"
    if {".parquet", ".jsonl", ".csv"} & set(source.path.suffixes):
        return f"its format is not known; a recording's file is named after its table ({', '.join(TABLES)})"
    return "its format is not known"
