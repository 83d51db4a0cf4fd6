"""One attempt of a job as `compare` reads it, and what comparing two of them gives."""

from dataclasses import asdict, dataclass, field
from typing import Any

from laggard.schema.findings import FORMAT

DEFAULT_THRESHOLD = 0.05
"""For a regression. Other GPUs of the same model alone move a small job's step time by a few per cent."""


@dataclass(kw_only=True)
class StoredRun:
    job: str
    attempt: int
    ranks: int
    parts_ns: list[list[float | None]]
    """For each training step, in order, the parts of `time_use.PARTS`."""
    tokens: float | None
    """The median rank's, in the median step."""
    own_ns: dict[int, float]
    """Each rank's mean own time in a step."""
    nodes: dict[int, str]
    settings: dict[str, str]
    samples: dict[str, int]
    """Stack samples, by function."""


@dataclass
class PartChange:
    """All in seconds a step. `seconds` is the second run's less the first's."""

    part: str
    seconds: float
    interval: tuple[float, float] | None
    before: float
    after: float


@dataclass
class FunctionChange:
    function: str
    seconds: float
    before: float
    after: float


@dataclass
class RankChange:
    """In a rank's own time."""

    rank: int
    seconds: float
    nodes: tuple[str | None, str | None]


@dataclass
class SettingChange:
    name: str
    before: str | None
    after: str | None


@dataclass(kw_only=True)
class RunComparison:
    """Pairs hold the first run's value, then the second's. Intervals are of 95% confidence."""

    jobs: tuple[str, str]
    steps: tuple[int, int]
    step_seconds: tuple[float, float]
    seconds: float
    interval: tuple[float, float] | None
    threshold: float
    regression: bool | None
    """None if the runs have too few steps to tell."""
    changes: list[PartChange]
    functions: list[FunctionChange] = field(default_factory=list)
    typical_rank_seconds: float | None = None
    """The change in the median rank's own time. `ranks` are those that stand out from it."""
    ranks: list[RankChange] = field(default_factory=list)
    settings: list[SettingChange] = field(default_factory=list)
    nodes_removed: list[str] = field(default_factory=list)
    nodes_added: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def public(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}
