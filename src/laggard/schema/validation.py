"""Turns untrusted rows into rows of a telemetry table, and says what was wrong with the rest."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import cast

import polars as pl

from laggard.schema.coercion import NO_VALUE_WORDS, coerce
from laggard.schema.errors import LaggardError
from laggard.schema.exit_reasons import REASONS
from laggard.schema.tables import (
    DEFAULTS,
    EVENTS,
    FORMAT,
    GROUP_KINDS,
    MAX_RANKS,
    PHASES,
    TABLES,
    is_constant,
)

MAX_NAME_BYTES = 4096
MAX_MESSAGE_CHARS = 16_384
MAX_COUNT = 1 << 62

_RANKS = ("rank", "src_rank", "dst_rank", "peer")
_SPANS = ("duration_ns", "compute_ns", "input_ns", "gc_ns", "blocked_ns")
_BOUNDS = {
    **dict.fromkeys(_RANKS, (0, MAX_RANKS - 1)),
    **dict.fromkeys((*_SPANS, "attempt", "step", "seq", "count", "bytes", "tokens", "gpu"), (0, MAX_COUNT)),
    "world_size": (1, MAX_RANKS),
    "samples": (1, 1 << 32),
}
# Drivers write huge numbers for "no value", which these ranges leave out.
_GAUGES = {
    "temperature_c": (0, 200),
    "sm_clock_mhz": (0, 100_000),
    "power_w": (0, 100_000),
    "utilization": (0, 1),
    "throttle_reasons": (0, 0x7FFFFFEF),
    "ecc_errors": (0, 0x7FFFFFEF),
    "xid": (0, 0x7FFFFFEF),
}
_WORDS = {"event": EVENTS, "phase": PHASES, "kind": GROUP_KINDS, "reason": REASONS}
# A row without its timings is kept, so that the missing timings can be reported.
_TIMINGS = {"collectives": ("start_ns", "end_ns"), "transfers": ("duration_ns",)}


@dataclass(frozen=True)
class Problem:
    """Rows with the same defect."""

    reason: str
    rows: int
    first_row: int
    """Its position in the frame given, from 0."""
    example: str | None
    rejected: bool
    """If not, the rows were kept without the value."""

    def __str__(self) -> str:
        return self.reason if self.example is None else f"{self.reason} ({self.example!r})"


@dataclass(frozen=True)
class Conformed:
    rows: pl.DataFrame
    problems: list[Problem]

    @property
    def rejected(self) -> int:
        return sum(problem.rows for problem in self.problems if problem.rejected)


def column_name(written: str) -> str:
    """A header as people write it ("Start NS", "startNs"), as the tables spell it."""
    words = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", "_", written.strip(" \t\ufeff\xa0\"'#"))
    return re.sub(r"[\s\-]+", "_", words).lower()


def check_format(version: object) -> None:
    """Refuses telemetry that a later release wrote."""
    if not re.fullmatch(r"\d{1,9}", text := str(version).strip()):
        raise LaggardError(f"its format version is {text[:40]!r}, which is not a whole number")
    if int(text) > FORMAT:
        raise LaggardError(f"it is in format {text}, and this release reads format {FORMAT}; upgrade Laggard")


def conform(table: str, raw: pl.DataFrame, *, optional: Collection[str] = ()) -> Conformed:
    """The valid rows of `raw`, as `Table.frame` gives them. `optional` names columns that may be null here.

    Raises LaggardError, without a file's name, when no row could be valid.
    """
    if table not in TABLES:
        raise LaggardError(f"there is no table {table[:40]!r}; the tables are {', '.join(TABLES)}")
    spec = TABLES[table]
    raw = _without_format(named_columns(raw, [*spec.columns, "format"]))
    if raw.is_empty() and raw.width:
        return Conformed(spec.frame(), [])
    required = [name for name in spec.required if name not in (*optional, *_TIMINGS.get(table, ()))]
    if absent := [name for name in required if name not in raw.columns]:
        raise LaggardError(f"`{table}` needs the column {' and '.join(f'`{name}`' for name in absent)}")
    review = _Review()
    rows = pl.DataFrame(
        review.column(given, spec.columns[given.name], given.name in required) for given in raw.get_columns()
    )
    rows = review.intervals(table, spec.frame(rows))
    return Conformed(rows if review.bad is None else rows.filter(~review.bad), review.problems)


def named_columns(raw: pl.DataFrame, wanted: Collection[str]) -> pl.DataFrame:
    """The wanted columns that `raw` has, however their headers are written."""
    found: dict[str, pl.Series] = {}
    for column in raw.get_columns():
        name = column.name if column.name in wanted else column_name(column.name)
        if name in found:
            raise LaggardError(f"two columns are named `{name}`")
        if name in wanted:
            found[name] = column.alias(name)
    return pl.DataFrame(list(found.values()))


def _without_format(raw: pl.DataFrame) -> pl.DataFrame:
    """Checks the `format` column, and drops it with the rows that hold nothing else."""
    if "format" not in raw.columns:
        return raw
    for version in coerce(raw["format"], pl.String())[0].drop_nulls().unique():
        check_format(version)
    if raw.width == 1:
        return raw.clear()
    marker = pl.all_horizontal(pl.exclude("format").is_null()) & pl.col("format").is_not_null()
    return raw.filter(~marker).drop("format")


class _Review:
    """Collects defects. A rejected row counts once, under its first."""

    def __init__(self) -> None:
        self.problems: list[Problem] = []
        self.bad: pl.Series | None = None

    def flag(self, mask: pl.Series, reason: str, shown: pl.Series | None, rejected: bool = True) -> None:
        mask = mask.fill_null(False)
        if self.bad is not None:
            mask = mask & ~self.bad
        if not mask.any():
            return
        first = int(mask.arg_true()[0])
        example = None if shown is None else str(shown[first])[:60]
        self.problems.append(Problem(reason, int(mask.sum()), first, example, rejected))
        if rejected:
            self.bad = mask if self.bad is None else self.bad | mask

    def column(self, given: pl.Series, dtype: pl.DataType, required: bool) -> pl.Series:
        name = given.name
        values, failures = coerce(given, dtype)
        for mask, reason in failures:
            self.flag(mask, f"`{name}` {reason}", given)
        if dtype == pl.String:
            values = self._text(values, required)
        for mask in _outside(values, _BOUNDS.get(name)):
            limit = f"is not between {_BOUNDS[name][0]} and {_BOUNDS[name][1]:,}"
            self.flag(
                mask, f"`{name}` {limit if name in (*_RANKS, 'world_size') else 'is out of range'}", given
            )
        for mask in _outside(values, _GAUGES.get(name)):
            self.flag(
                mask, f"`{name}` is no reading from {_GAUGES[name][0]} to {_GAUGES[name][1]:,}", given, False
            )
            values = values.set(mask, None)
        if required and values.has_nulls():
            self.flag(values.is_null(), f"`{name}` is empty", None)
        return values.fill_null(DEFAULTS[name]) if name in DEFAULTS and values.has_nulls() else values

    def _text(self, values: pl.Series, required: bool) -> pl.Series:
        name = values.name
        if name == "message":
            return values.str.slice(0, MAX_MESSAGE_CHARS)
        if name == "stack":
            # The innermost frames come last, and matter most.
            frames = values.str.strip_chars("; \t").str.tail(MAX_MESSAGE_CHARS)
            return frames.set((frames == "").fill_null(False), None)
        # Names repeat, so each is looked at once.
        distinct = (values.head(1) if values.len() and is_constant(values) else values.unique()).drop_nulls()
        if (distinct.str.len_bytes() > MAX_NAME_BYTES).any():
            too_long = values.str.len_bytes() > MAX_NAME_BYTES
            self.flag(too_long, f"`{name}` is longer than {MAX_NAME_BYTES} bytes", values)
        tidy = distinct.str.strip_chars("\0").str.strip_chars().str.normalize("NFC")
        if name in (*_WORDS, "op"):
            tidy = tidy.str.to_lowercase()
        tidy = tidy.set(tidy.is_in([""] if required else NO_VALUE_WORDS), None)
        if not tidy.equals(distinct):
            values = values.replace(distinct, tidy)
        if name in _WORDS and not tidy.is_in(_WORDS[name]).all():
            unknown = ~values.is_in(_WORDS[name])
            self.flag(unknown, f"`{name}` is none of {', '.join(_WORDS[name])}", values, required)
            values = values.set(unknown.fill_null(False), None)
        return values

    def intervals(self, table: str, rows: pl.DataFrame) -> pl.DataFrame:
        if "end_ns" not in rows.columns:
            return rows
        start, end = rows["start_ns"], rows["end_ns"]
        if table == "collectives" and (start.has_nulls() or end.has_nulls()):
            self.flag(start.is_null() != end.is_null(), "only one of `start_ns` and `end_ns` is given", None)
        backwards = (end < start).fill_null(False)
        if not backwards.any():
            return rows
        # If the clock was set back, the interval is wrong but the row's durations are still valid.
        timed = rows.select(pl.any_horizontal(pl.col(n).is_not_null() for n in _SPANS if n in rows.columns))
        self.flag(backwards & ~timed.to_series(), "`end_ns` is before `start_ns`", end)
        self.flag(backwards, "`start_ns` is after `end_ns`", start, rejected=False)
        corrected = pl.col("end_ns") - pl.col("duration_ns")
        return rows.with_columns(start_ns=pl.when(backwards).then(corrected).otherwise("start_ns"))


def _outside(values: pl.Series, bounds: tuple[int, int] | None) -> Iterator[pl.Series]:
    """The mask of values out of bounds, if there are any."""
    if bounds is None or values.null_count() == values.len():
        return
    least, most = cast(tuple[float, float], (values.min(), values.max()))
    if least < bounds[0] or most > bounds[1]:
        yield (~values.is_between(*bounds)).fill_null(False)
