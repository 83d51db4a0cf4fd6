"""The classifier's weights."""

from dataclasses import dataclass
from os import PathLike

from laggard.schema.errors import LaggardError


@dataclass(frozen=True)
class Model:
    name: str


def load_model(path: str | PathLike[str] | None) -> Model:
    if path is not None:
        raise LaggardError(f"{path}: not a Laggard model")
    return Model("default-1")
