"""Typed access to parsed JSON or pickle data, in which anything may be missing or of another type."""

import re
from collections.abc import Mapping
from typing import Any

from laggard.schema.errors import LaggardError
from laggard.schema.tables import MAX_RANKS


def mapping(value: object) -> Mapping[Any, Any]:
    return value if isinstance(value, dict) else {}


def sequence(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else []


def integer(value: object) -> int | None:
    """Also from its decimal text, as JSON dumps write counters."""
    if isinstance(value, str) and re.fullmatch(r"-?\d{1,19}", value):
        value = int(value)
    return value if isinstance(value, int) and abs(value) < 1 << 62 else None


def text(value: object) -> str:
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="replace").decode()
    return "" if integer(value) is None else str(value)


def checked_rank(rank: int) -> int:
    if not 0 <= rank < MAX_RANKS:
        raise LaggardError(f"rank {rank} is not between 0 and {MAX_RANKS - 1:,}")
    return rank


def rank_list(value: object) -> list[int]:
    """Ranks given as a list, or as its text. A list that was shortened with "..." gives none."""
    if isinstance(value, str):
        value = [] if "..." in value else re.findall(r"\d+", value)
    return [checked_rank(rank) for rank in map(integer, sequence(value)) if rank is not None]
