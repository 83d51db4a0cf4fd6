"""Laggard's own recordings: files named after the telemetry tables."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import groupby

import polars as pl

from laggard.files import tables
from laggard.files.input_file import READ_ERRORS, InputFile, folder_name
from laggard.ingest.merge.sink import RowSink
from laggard.ingest.readers import Claim, Reader
from laggard.ingest.readers.common.op_names import OPERATIONS
from laggard.schema.tables import TABLES, split_by_attempt
from laggard.schema.validation import Conformed, column_name, conform

FILE_NAME = re.compile(
    rf"(?P<table>{'|'.join(TABLES)})([-_. ].*)?\.(?P<kind>parquet|jsonl|ndjson|csv|tsv)"
    r"(\.gz|\.xz|\.zst|\.bz2)?",
    re.IGNORECASE,
)
_COMPRESSED = (".gz", ".xz", ".zst", ".bz2")
_SMALL_BYTES = 1 << 20
_BUNDLE_BYTES = 8 << 20
_BUNDLE_ROWS = 2_000_000
_PARTS = 32
_RECORDER_STARTS = (b'{"job":', b'{"format":')
_OPERATIONS_SHOWN = 8


def _read(sources: list[InputFile], out: RowSink) -> None:
    recording = _Recording(out)
    for (table, kind, _), files in groupby(sorted(sources, key=_sort_key), _sort_key):
        for bundle in _bundles(list(files)):
            recording.read(table, kind, bundle)
    if other := recording.other_operations.most_common(_OPERATIONS_SHOWN):
        counts = ", ".join(f"{name[:40]} ({rows:,} rows)" for name, rows in other)
        out.note(f"Operations that Laggard does not know were timed like any collective: {counts}.")


def _sort_key(source: InputFile) -> tuple[str, str, str]:
    name = FILE_NAME.fullmatch(source.path.name)
    assert name
    return name["table"].lower(), name["kind"].lower(), str(source.folder)


def _bundles(sources: list[InputFile]) -> Iterator[list[InputFile]]:
    """Small files in bundles, because each call into polars costs as much as a thousand rows."""
    bundle: list[InputFile] = []
    bundle_bytes = 0
    for source in sources:
        size = source.size * (20 if source.path.suffix.lower() in _COMPRESSED else 1)
        if size > _SMALL_BYTES:
            yield [source]
            continue
        bundle.append(source)
        if (bundle_bytes := bundle_bytes + size) >= _BUNDLE_BYTES:
            yield bundle
            bundle, bundle_bytes = [], 0
    yield bundle


class _Recording:
    def __init__(self, out: RowSink) -> None:
        self.out = out
        self.other_operations: Counter[str] = Counter()

    def read(self, table: str, kind: str, bundle: list[InputFile]) -> None:
        if len(bundle) == 1:
            with self.out.guard(bundle[0]):
                self.read_alone(table, bundle[0])
        elif bundle and not self.read_together(table, kind, bundle):
            # One bad file must not make a thousand good ones slow.
            size = 1 if len(bundle) <= _PARTS else -(-len(bundle) // _PARTS)
            for start in range(0, len(bundle), size):
                self.read(table, kind, bundle[start : start + size])
            return
        self.out.advance(sum(source.size for source in bundle))

    def read_together(self, table: str, kind: str, bundle: list[InputFile]) -> bool:
        """Takes the files as one if nothing is wrong with any. Otherwise each must say where it is wrong."""
        frames, height = [], 0
        try:
            if kind == "parquet":
                frames.append(tables.scan_parquet(bundle, _columns(table)).head(_BUNDLE_ROWS).collect())
                if frames[0].height == _BUNDLE_ROWS:
                    return False
            else:
                for piece in tables.read_small_tables(bundle, _columns(table)):
                    if piece.unreadable or (height := height + piece.rows.height) > _BUNDLE_ROWS:
                        return False
                    frames.append(piece.rows)
            conformed = self._conform(table, pl.concat(frames or [pl.DataFrame()], how="diagonal"), bundle[0])
        except READ_ERRORS:
            return False
        if not conformed.problems:
            self._add(table, conformed.rows, bundle[0])
        return not conformed.problems

    def read_alone(self, table: str, source: InputFile) -> None:
        for piece in tables.read_table(source, _columns(table)):
            for problem, number in piece.unreadable:
                self.out.complain(problem, f"{source.path}, line {number}")
            conformed = self._conform(table, piece.rows, source)
            for problem in conformed.problems:
                self.out.complain(problem, f"{source.path}, {piece.unit} {piece.numbers[problem.first_row]}")
            self._add(table, conformed.rows, source)

    def _conform(self, table: str, raw: pl.DataFrame, source: InputFile) -> Conformed:
        jobs = [column for column in raw.get_columns() if column_name(column.name) == "job"]
        if "job" in TABLES[table].required and all(job.null_count() == raw.height for job in jobs):
            default = self.out.given_job or folder_name(source.folder)
            raw = raw.drop(job.name for job in jobs).with_columns(job=pl.lit(default))
        return conform(table, raw)

    def _add(self, table: str, rows: pl.DataFrame, source: InputFile) -> None:
        for (job, attempt), owned in split_by_attempt(rows).items():
            if job is not None:
                self.out.recorded.setdefault(source.folder, set()).add((job, attempt))
            self.out.add(table, owned)
        if table == "collectives":
            self.other_operations.update(rows["op"].filter(~rows["op"].is_in([*OPERATIONS, "mixed"])))


def _columns(table: str) -> list[str]:
    return [*TABLES[table].columns, "format"]


def _is_named(source: InputFile) -> bool:
    return bool(FILE_NAME.fullmatch(source.path.name))


def _is_recorders(source: InputFile) -> bool:
    return _is_named(source) and source.stored(16).startswith(_RECORDER_STARTS)


READER = Reader(_is_named, _read, Claim.NAME, turn=0, is_sure=_is_recorders)
