"""The node lifecycle as plain data."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Label:
    node: str
    healthy: bool
    source: Literal["sweep", "operator"]
    reason: str
    time_s: float
