"""Reads one column in its type, however it was stored. Integers never pass through a float."""

import re
from collections.abc import Callable
from decimal import Decimal

import polars as pl

from laggard.schema.errors import LaggardError

NO_VALUE_WORDS = ["", "null", "NULL", "None", "nan", "NaN", "NA", "N/A", "n/a", "#N/A", "<NA>", "\\N"]
AMBIGUOUS_NUMBER = "may hold a decimal mark or a thousands separator; save it without separators"

Failures = list[tuple[pl.Series, str]]
"""Masks of the values that could not be read, each with the reason."""

_NO_NUMBER = {word.lower() for word in NO_VALUE_WORDS} | {"-", "-nan", "[n/a]"}
_FLAGS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1", "1.0"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0"), False),
}
_EXACT_IN_FLOAT64 = 1 << 53
_EXACT_IN_FLOAT32 = 1 << 24
_FLOAT64_DIGITS = 15
_NUMBER = re.compile(r"[+-]?(\d{1,40}\.?\d{0,40}|\.\d{1,40})([eE][+-]?\d{1,3})?")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([,.'_ \xa0\u202f])\d{3}(\1\d{3})*(?:(?!\1)[.,](?P<fraction>\d+))?")
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


def coerce(given: pl.Series, dtype: pl.DataType) -> tuple[pl.Series, Failures]:
    """The column in `dtype`, with null for each value that is missing or unreadable."""
    if given.dtype == pl.Null:
        return given.cast(dtype), []
    if given.dtype.is_nested() or given.dtype == pl.Object:
        raise LaggardError(
            f"the column `{given.name}` holds {given.dtype.base_type()} values, not plain ones"
        )
    if given.dtype.is_float():
        given = given.fill_nan(None)
    if given.dtype == dtype and not dtype.is_float():
        return given, []
    if dtype == pl.String:
        return _as_text(given), []
    if dtype == pl.Boolean:
        return _parsed(_as_text(given), pl.Series(given.name, [None] * len(given), dtype), _flag)
    if dtype == pl.Int64:
        return _as_integers(given)
    values = given.cast(dtype) if given.dtype.is_numeric() else _as_text(given).cast(dtype, strict=False)
    if given.dtype.is_numeric():
        return values, []
    return _parsed(_as_text(given), values.fill_nan(None), lambda text: float(_decimal(text)))


def _as_text(given: pl.Series) -> pl.Series:
    # pandas keeps whole numbers as floats once one is missing; group 3.0 is group "3".
    if given.dtype.is_float() and (given == given.round()).all():
        return given.cast(pl.Int64, strict=False).cast(pl.String)
    return given.cast(pl.String, strict=False)


def _as_integers(given: pl.Series) -> tuple[pl.Series, Failures]:
    is_time = given.name.endswith("_ns")
    if is_time and given.dtype in (pl.Datetime, pl.Duration):
        return given.dt.cast_time_unit("ns").cast(pl.Int64), []
    if not (given.dtype.is_integer() or given.dtype.is_float()):
        text = _as_text(given)
        values = text.cast(pl.Int64, strict=False)
        if values.null_count() > text.null_count():
            values = text.str.strip_chars().str.strip_suffix(".0").cast(pl.Int64, strict=False)
        return _parsed(text, values, lambda written: _integer(written, is_time))
    failures: Failures = []
    if given.dtype.is_float():
        if not is_time:
            failures.append((given != given.round(), "is not a whole number"))
        if given.dtype == pl.Float32 and given.name in ("start_ns", "end_ns", "time_ns"):
            failures.append((given.abs() > _EXACT_IN_FLOAT32, "lost its last digits in a 32-bit float"))
        given = given.round()
    values = given.cast(pl.Int64, strict=False)
    if values.null_count() > given.null_count():
        failures.append((values.is_null() & given.is_not_null(), "does not fit in 64 bits"))
    return values, failures


def _parsed(text: pl.Series, values: pl.Series, parse: Callable[[str], object]) -> tuple[pl.Series, Failures]:
    """Fills the gaps that a plain cast left in `values`, by parsing each distinct text once."""
    if values.null_count() == text.null_count():
        return values, []
    read: dict[str, object] = {}
    unread: dict[str, list[str]] = {}
    for written in text.filter(values.is_null()).drop_nulls().unique(maintain_order=True):
        if (bare := written.strip().lower()) not in _NO_NUMBER:
            try:
                read[written] = parse(bare)
            except ValueError as error:
                unread.setdefault(str(error), []).append(written)
    if read:
        values = values.fill_null(text.replace_strict(read, default=None, return_dtype=values.dtype))
    return values, [(text.is_in(texts), reason) for reason, texts in unread.items()]


def _flag(text: str) -> bool:
    if text not in _FLAGS:
        raise ValueError("is neither true nor false")
    return _FLAGS[text]


def _decimal(text: str) -> Decimal:
    if _AMBIGUOUS.fullmatch(text):
        raise ValueError(AMBIGUOUS_NUMBER)
    if grouped := _GROUPED.fullmatch(text):
        fraction = grouped["fraction"] or ""
        whole = text[: grouped.start("fraction") - 1] if fraction else text
        text = f"{whole.replace(grouped[1], '')}.{fraction}"
    if not _NUMBER.fullmatch(text := text.replace(",", ".")):
        raise ValueError("is not a number")
    return Decimal(text)


def _integer(text: str, may_round: bool) -> int:
    number = Decimal(int(text, 16)) if re.fullmatch(r"0x[0-9a-f]{1,16}", text) else _decimal(text)
    if abs(whole := int(number.to_integral_value())) >= 1 << 63:
        raise ValueError("does not fit in 64 bits")
    if abs(whole) > _EXACT_IN_FLOAT64 and len(number.as_tuple().digits) < _FLOAT64_DIGITS:
        raise ValueError("lost its last digits, as in a spreadsheet; save it as a whole number")
    if whole != number and not may_round:
        raise ValueError("is not a whole number")
    return whole
