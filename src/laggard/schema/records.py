"""Findings and job verdicts as plain data and as frames, and back."""

import typing
from collections.abc import Iterable, Mapping
from dataclasses import asdict, fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar

import polars as pl
from pydantic import TypeAdapter

from laggard.schema.findings import Finding, JobSummary

T = TypeVar("T")

_DTYPES: dict[type, pl.DataType] = {
    str: pl.String(),
    int: pl.Int64(),
    float: pl.Float64(),
    bool: pl.Boolean(),
}


def from_plain(kind: type[T], data: Mapping[str, Any]) -> T:
    """The inverse of `dataclasses.asdict`. Raises ValueError for data of another shape."""
    return typing.cast(T, _adapter(kind).validate_python(data))  # type: ignore[arg-type]


def to_plain(record: object) -> Any:
    """Like `dataclasses.asdict`, with only the types of JSON."""
    return _adapter(type(record)).dump_python(record, mode="json")  # type: ignore[arg-type]


def jobs_frame(jobs: Iterable[JobSummary], *, with_accounts: bool = False) -> pl.DataFrame:
    return _frame(JobSummary, jobs, None if with_accounts else "account")


def findings_frame(findings: Iterable[Finding]) -> pl.DataFrame:
    """All columns but the evidence."""
    return _frame(Finding, findings, "evidence")


def latest_revisions(findings: Iterable[Finding]) -> list[Finding]:
    """One finding per id: the highest revision, and of equal ones the last."""
    latest: dict[str, Finding] = {}
    for finding in findings:
        if finding.id not in latest or finding.revision >= latest[finding.id].revision:
            latest[finding.id] = finding
    return list(latest.values())


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _frame(kind: type, records: Iterable[object], left_out: str | None) -> pl.DataFrame:
    schema = {field.name: _dtype(field.type) for field in fields(kind) if field.name != left_out}
    listed = list(records)
    return pl.DataFrame({name: [_plain(getattr(one, name)) for one in listed] for name in schema}, schema)


def _plain(value: Any) -> Any:
    return asdict(value) if is_dataclass(value) and not isinstance(value, type) else value


def _dtype(hint: Any) -> pl.DataType:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Literal:
        return pl.String()
    if origin is list:
        return pl.List(_dtype(arguments[0]))
    if origin in (UnionType, typing.Union):
        return _dtype(next(argument for argument in arguments if argument is not NoneType))
    if is_dataclass(hint):
        return pl.Struct({field.name: _dtype(field.type) for field in fields(hint)})
    return _DTYPES[hint]
