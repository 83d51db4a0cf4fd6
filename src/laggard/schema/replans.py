"""What the server remembers and records when it re-plans traffic."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass
class Concern:
    """A finding's claim on the plans. It outlasts the finding, which a good plan ends with the link bad."""

    job: str
    seen_s: float
    parts: list[str] = field(default_factory=list)
    """Links and switches: those that the finding names, or else the cables that its trials suspect."""
    share: float = 1.0
    """Of their speed, what they are taken to have left."""
    named: bool = False
    trials: int = 0
    bypassed: bool = False
    """A plan has moved traffic for it, so the end of the finding does not show that it has healed."""
    over_s: float | None = None
    """When its finding closed."""


@dataclass
class Release:
    """When a part, or the trials for a job, were last taken back, and how often before."""

    time_s: float
    relapses: int


@dataclass
class ReplanState:
    concerns: dict[str, Concern] = field(default_factory=dict)
    """By finding."""
    released: dict[str, Release] = field(default_factory=dict)
    planned_s: float | None = None
    """When a plan was last asked for."""
    avoided: dict[str, float] = field(default_factory=dict)
    attempts: list[str] = field(default_factory=list)
    """These two are what that plan was for."""
    retry_s: float | None = None
    """When to ask again, because that plan did not come into force."""
    in_force: str | None = None
    hashed_s: dict[str, float] = field(default_factory=dict)
    """By `attempt:job`, the step time just before plans took over from the switches' own routing."""


@dataclass
class Effect:
    """One job's step time in seconds: before the fault, under it, and under the plan."""

    job: str
    attempt: int
    step: int
    """The last one that was stored when the plan came into force, or else when it was made."""
    healthy_s: float | None
    before_s: float | None
    predicted_s: float | None
    measured_s: float | None = None

    @property
    def key(self) -> str:
        return f"{self.attempt}:{self.job}"


@dataclass(kw_only=True)
class Replan:
    plan: str
    time_s: float
    reason: str
    findings: list[str]
    avoided: dict[str, float]
    """By link or switch, the share of its speed that the plan counts on."""
    moved: int | None
    """None where the earlier paths were not known."""
    status: Literal["observed", "pending", "applied", "failed"]
    detail: str = ""
    handed_to: list[str] = field(default_factory=list)
    jobs: list[Effect] = field(default_factory=list)
