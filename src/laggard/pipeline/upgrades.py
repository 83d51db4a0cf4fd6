"""Brings a job's saved state from an older format to the current one, a format at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

FORMAT = 1


@dataclass
class Saved:
    """A stored object before it is built. Its fields hold plain data, arrays, frames and other `Saved`."""

    tag: str
    fields: dict[str, Any]


UPGRADES: dict[int, dict[str, Callable[[Saved], None]]] = {}
"""By format and tag, what turns an object of that format into one of the next, in place."""


def upgrade(state: Any, stored_format: int) -> None:
    for older in range(stored_format, FORMAT):
        _apply(UPGRADES[older], state)


def _apply(steps: dict[str, Callable[[Saved], None]], value: Any) -> None:
    """An object's parts are upgraded before it is."""
    if isinstance(value, Saved):
        _apply(steps, value.fields)
        if step := steps.get(value.tag):
            step(value)
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _apply(steps, item)
