"""The built-in suites: emulated jobs drawn from fixed seeds. A change to the draw needs a new suite."""

from collections.abc import Mapping
from typing import Any

from laggard.evaluation.suites import first, second
from laggard.schema.errors import LaggardError

LATEST = 2
PARTS: dict[int, Mapping[str, first.SuitePart | second.JobMix]] = {1: first.PARTS, 2: second.PARTS}


def seeds(suite: int, part: str, jobs: int | None = None) -> range:
    if suite not in PARTS:
        raise LaggardError(f"there is no suite {suite}; the suites are 1 to {LATEST}")
    if part not in PARTS[suite]:
        raise LaggardError(f"suite {suite} has no part '{part}'; its parts are {', '.join(PARTS[suite])}")
    first_seed, count = PARTS[suite][part].first_seed, PARTS[suite][part].jobs
    return range(first_seed, first_seed + min(count, jobs or count))


def scenario(suite: int, part: str, seed: int) -> dict[str, Any]:
    """One job, with the keys of a scenario file."""
    return first.scenario(part, seed) if suite == 1 else second.scenario(part, seed)
