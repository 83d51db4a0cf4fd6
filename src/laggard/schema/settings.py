"""TOML files checked against typed models, with errors that name the file and the key."""

import difflib
import tomllib
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from laggard.schema.errors import LaggardError
from laggard.schema.text import read_text


class Settings(BaseModel):
    """A section of a TOML file. A misspelt key is an error."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True, hide_input_in_errors=True
    )


S = TypeVar("S", bound=Settings)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise LaggardError(f"{path}: not valid TOML: {error}") from None


def parse_settings(model: type[S], data: Mapping[str, Any], source: object) -> S:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problems = []
        for problem in error.errors()[:5]:
            place = problem["loc"]
            cause = problem["msg"].removeprefix("Value error, ")
            if problem["type"] == "extra_forbidden":
                close = difflib.get_close_matches(str(place[-1]), _keys_at(model, place[:-1]), n=1)
                cause = f"unknown key (did you mean '{close[0]}'?)" if close else "unknown key"
            problems.append(f"{'.'.join(map(str, place))}: {cause}" if place else cause)
        raise LaggardError(f"{source}: {'; '.join(problems)}") from None


def load_settings(model: type[S], path: Path) -> S:
    return parse_settings(model, read_toml(path), path)


def _keys_at(annotation: Any, place: Sequence[int | str]) -> list[str]:
    if not (isinstance(annotation, type) and issubclass(annotation, BaseModel)):
        return [key for inner in typing.get_args(annotation) for key in _keys_at(inner, place)]
    for index, part in enumerate(place):
        if part in annotation.model_fields:
            return _keys_at(annotation.model_fields[str(part)].annotation, place[index + 1 :])
    return list(annotation.model_fields)
