"""An external sort: runs of rows, each in key order, that are read back by ranges of the key.

Runs are stored by column in one temporary file, which stays in memory while it is small, so a slice of a run
costs one read per column. benchmarks/sort.py shows why neither DuckDB's sort nor polars' is used.
"""

import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from laggard.schema.errors import LaggardError
from laggard.schema.tables import is_constant

MEMORY_BYTES = 32 << 20
_FENCE_ROWS = 256

Ints = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class _Array:
    """Integers on file, as offsets from `base` in the narrowest type (frame-of-reference encoding)."""

    base: int
    dtype: np.dtype[Any] | None = None
    """None if every value is `base`."""
    offset: int = 0
    size: int = 0


@dataclass(frozen=True, slots=True)
class SortedRun:
    height: int
    key: str
    values: Mapping[str, _Array]
    nulls: Mapping[str, _Array]
    stride: int
    fences: Ints
    """Fence pointers, a sparse index: the last key of every `stride` rows."""

    @property
    def fence_rows(self) -> Ints:
        return np.diff(np.minimum(np.arange(len(self.fences) + 1) * self.stride, self.height))


class RunReader(ABC):
    @abstractmethod
    def _bytes(self, stored: _Array, start: int, size: int) -> bytes | memoryview: ...

    @abstractmethod
    def _texts(self) -> pl.Series:
        """Text is stored as its place in this list."""

    def rows_up_to(self, run: SortedRun, key: int) -> int:
        """How many rows of the run have at most this key."""
        start = int(np.searchsorted(run.fences, key, "right")) * run.stride
        if start >= run.height:
            return run.height
        keys = np.empty(min(run.stride, run.height - start), np.int64)
        self._get(run.values[run.key], start, keys)
        return start + int(np.searchsorted(keys, key, "right"))

    def read(
        self, slices: list[tuple[SortedRun, int, int]], types: Mapping[str, pl.DataType]
    ) -> pl.DataFrame:
        """Rows `start` to `stop` of each run, one after another. Columns with no value are left out."""
        names = {name for run, _, _ in slices for name in run.values}
        return pl.DataFrame([self._column(slices, name, types[name]) for name in types if name in names])

    def copy(self, runs: Iterable[SortedRun]) -> "CopiedRuns":
        arrays = (one for run in runs for one in (*run.values.values(), *run.nulls.values()) if one.size)
        return CopiedRuns({one.offset: bytes(self._bytes(one, 0, one.size)) for one in arrays}, self._texts())

    def _column(self, slices: list[tuple[SortedRun, int, int]], name: str, dtype: pl.DataType) -> pl.Series:
        height = sum(stop - start for _, start, stop in slices)
        values = np.empty(height, np.uint32 if dtype == pl.String else np.int64)
        nulls, at = np.zeros(height, np.uint8), 0
        for run, start, stop in slices:
            part = slice(at, at := at + stop - start)
            self._get(run.values.get(name, _Array(0)), start, values[part])
            if name in run.nulls or name not in run.values:
                self._get(run.nulls.get(name, _Array(1)), start, nulls[part])
        column = pl.Series(name, values.view(np.float64) if dtype.is_float() else values)
        if nulls.any():
            column = column.set(pl.Series(nulls.view(np.bool_)), None)
        return self._texts().gather(column).alias(name) if dtype == pl.String else column.cast(dtype)

    def _get(self, stored: _Array, start: int, out: NDArray[Any]) -> None:
        if stored.dtype is None:
            out[:] = stored.base
            return
        width = stored.dtype.itemsize
        encoded = np.frombuffer(self._bytes(stored, start * width, len(out) * width), stored.dtype)
        np.add(encoded, out.dtype.type(stored.base), out=out)


@dataclass
class CopiedRuns(RunReader):
    """Some runs of a spool, which can be sent to another process."""

    arrays: dict[int, bytes]
    texts: pl.Series

    def _bytes(self, stored: _Array, start: int, size: int) -> memoryview:
        return memoryview(self.arrays[stored.offset])[start : start + size]

    def _texts(self) -> pl.Series:
        return self.texts


class Spool(RunReader):
    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(MEMORY_BYTES)  # noqa: SIM115
        self._end = 0
        self._lock = threading.Lock()
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[SortedRun] | None = None
        self._categories = pl.Categories.random()
        # polars drops the categories once no column uses them.
        self._anchor = pl.Series([""], dtype=pl.Categorical(self._categories))
        self._listed: pl.Series | None = None

    def close(self) -> None:
        self._writer.shutdown()
        self._file.close()

    def write(self, rows: pl.DataFrame, key: str) -> Future[SortedRun]:
        """Stores rows, of which there must be some, and none with a null key, while the next are read."""
        self.wait()
        self._writing, self._listed = self._writer.submit(self._write, rows, key), None
        return self._writing

    def wait(self) -> None:
        """Until all is stored. Raises `SpoolError` if it could not be."""
        if self._writing:
            self._writing.result()

    def _write(self, rows: pl.DataFrame, key: str) -> SortedRun:
        keys = rows[key].to_numpy()
        order = _argsort(keys)
        values, nulls = {}, {}
        for column in rows.get_columns():
            if column.null_count() == rows.height:
                continue
            if column.dtype == pl.String:
                column = (column.head(1) if is_constant(column) else column).cast(self._anchor.dtype)
                column = column.to_physical()
            if column.has_nulls():
                nulls[column.name] = self._put(column.is_null().to_numpy(), order)
                column = column.fill_null(column.min())
            array = column.to_numpy()
            values[column.name] = self._put(array.view(np.int64) if column.dtype.is_float() else array, order)
        stride = min(_FENCE_ROWS, rows.height // _FENCE_ROWS + 1)
        last_rows = np.minimum(np.arange(stride, rows.height + stride, stride), rows.height) - 1
        return SortedRun(
            rows.height, key, values, nulls, stride, keys[last_rows if order is None else order[last_rows]]
        )

    def _put(self, array: NDArray[Any], order: Ints | None) -> _Array:
        low, high = int(array.min()), int(array.max())
        if low == high:
            return _Array(low)
        dtype = np.min_scalar_type(high - low)
        if dtype.itemsize >= array.itemsize:
            low, encoded = 0, np.ascontiguousarray(array)
        else:
            encoded = np.subtract(array, low, out=np.empty(len(array), dtype), casting="unsafe")
        if order is not None:
            encoded = encoded.take(order)
        stored = _Array(low, encoded.dtype, self._end, encoded.nbytes)
        try:
            with self._lock:
                self._file.seek(self._end)
                self._end += self._file.write(encoded.data.cast("B"))
        except OSError as error:
            raise SpoolError(
                f"cannot write to {tempfile.gettempdir()}: {error.strerror}; set TMPDIR to a folder with room"
            ) from error
        return stored

    def _bytes(self, stored: _Array, start: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(stored.offset + start)
            return self._file.read(size)

    def _texts(self) -> pl.Series:
        if self._listed is None:
            self.wait()
            self._listed = self._categories.to_series()
        return self._listed


def _argsort(keys: Ints) -> Ints | None:
    """The stable order of the keys, or None if they are in it."""
    if (keys[:-1] <= keys[1:]).all():
        return None
    low = keys.min()
    # NumPy sorts 16-bit keys by radix, and the steps of one run seldom need more.
    return np.argsort(
        (keys - low).astype(np.uint16) if int(keys.max()) - int(low) < 1 << 16 else keys, kind="stable"
    )


class SpoolError(LaggardError):
    """The temporary folder failed, through no fault of the file being read."""
