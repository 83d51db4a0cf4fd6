"""Findings and job verdicts, format 1."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields
from datetime import UTC, datetime
from typing import Any, Literal

from laggard.schema.time_use import Breakdown, LostTime, TimeAccount

FORMAT = 1

Kind = Literal[
    "rank_slow",
    "network_slow",
    "rank_hang",
    "network_hang",
    "rank_crash",
    "stall",
    "collective_mismatch",
    "stage_imbalance",
    "work_imbalance",
    "pauses",
    "job_slow",
    "input_bound",
    "hardware_warning",
    "user_alarm",
    "data_gap",
]
Cause = Literal[
    "thermal",
    "power",
    "gpu",
    "cpu",
    "input",
    "gc",
    "interconnect",
    "nic",
    "link",
    "congestion",
    "software",
    "workload",
    "unknown",
]
Status = Literal["open", "resolved", "withdrawn"]
Review = Literal["acknowledged", "wrong"]
Action = Literal["none", "watch", "at_checkpoint", "restart_now"]
Verdict = Literal["healthy", "degraded", "hung", "failed", "unknown"]
EndReason = Literal[
    "finished", "cancelled", "time_limit", "preempted", "node_failure", "out_of_memory", "error"
]


@dataclass
class Series:
    """The culprit's recent values beside its peers', one per step."""

    label: str
    unit: str
    steps: list[int]
    values: list[float | None]
    peers: list[float | None]


@dataclass
class Counter:
    """One hardware counter of one device, beside its peers' median."""

    device: str
    name: str
    value: float
    peers: float | None


@dataclass
class Wait:
    """One link of a wait chain: in `group`, the ranks `waiting` wait for the ranks `waits_for`."""

    group: str
    waiting: list[int]
    waits_for: list[int]


@dataclass
class Cell:
    """One cell of the delay matrix: time per byte over that of like connections."""

    src: str
    dst: str
    factor: float


@dataclass
class StackGroup:
    """Ranks that stand still in one place. `stack` is folded, and is the one that most of them have."""

    place: str
    ranks: list[int]
    count: int
    stack: str


@dataclass
class Hotspot:
    """The share of its time that a slow rank spends at one folded stack, beside its peers'."""

    share: float
    peers: float
    stack: str


@dataclass
class Attribution:
    """Whose fault it is that some ranks hold the job up."""

    points_at: Literal["machine", "job", "neither"]
    reasons: list[str]
    conclusive: bool = False
    """The node itself shows a fault, so the blame does not rest on the ranks' behaviour alone."""


@dataclass
class Evidence:
    """What `explain` shows. The lists of ranks are cut to a readable length; the counts are whole."""

    facts: list[str] = field(default_factory=list)
    peers: list[int] = field(default_factory=list)
    peer_count: int = 0
    waiting: list[int] = field(default_factory=list)
    waiting_count: int = 0
    series: Series | None = None
    counters: list[Counter] = field(default_factory=list)
    chain: list[Wait] = field(default_factory=list)
    matrix: list[Cell] = field(default_factory=list)
    advice: str = ""
    attribution: Attribution | None = None
    stacks: list[StackGroup] = field(default_factory=list)
    hotspots: list[Hotspot] = field(default_factory=list)


@dataclass(kw_only=True)
class Finding:
    id: str = ""
    revision: int = 0
    status: Status = "open"
    incident: str = ""
    job: str = ""
    attempt: int = 0
    kind: Kind
    cause: Cause = "unknown"
    nodes: list[str] = field(default_factory=list)
    ranks: list[int] = field(default_factory=list)
    devices: list[str] = field(default_factory=list)
    links: list[str] = field(default_factory=list)
    suspects: list[str] = field(default_factory=list)
    inferred: bool = False
    first_step: int | None = None
    detected_step: int | None = None
    last_step: int | None = None
    started_at: str | None = None
    detected_at: str | None = None
    updated_at: str | None = None
    factor: float | None = None
    job_slowdown: float | None = None
    gpu_hours_lost: float | None = None
    confidence: float | None = None
    action: Action = "none"
    model: str = ""
    summary: str
    quotes: list[str] = field(default_factory=list)
    """The log lines behind it, each as `FILE:LINE: TEXT`."""
    restart_helps: bool | None = None
    review: Review | None = None
    """What a person says of it. Only a stored finding has one, and a wrong one is stored as withdrawn."""
    reviewed_by: str | None = None
    reviewed_at: str | None = None
    review_reason: str | None = None
    evidence: Evidence = field(default_factory=Evidence)

    def public(self) -> dict[str, Any]:
        """As `replay --json` prints it: all but the evidence."""
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name != "evidence"}


@dataclass(kw_only=True)
class JobSummary:
    job: str
    attempt: int
    verdict: Verdict
    ranks: int
    nodes: int
    steps: int
    step_seconds: float | None = None
    """The median of the latest steps."""
    ended: bool = False
    """The job said that it finished or crashed."""
    updated_at: str | None = None
    late_rows: int = 0
    end_reason: EndReason | None = None
    breakdown: Breakdown | None = None
    slowdown: float | None = None
    """The step time over what it would be if every rank took the typical time."""
    goodput: float | None = None
    """The share of `wall_seconds` that went on training at the healthy pace. `lost_time` has the others."""
    lost_time: LostTime | None = None
    wall_seconds: float | None = None
    """Of this attempt and the earlier ones, with the time between them."""
    account: TimeAccount | None = None

    def public(self) -> dict[str, Any]:
        """As `replay --json` prints it: all but the account."""
        return {name: value for name, value in asdict(self).items() if name != "account"}


@dataclass(frozen=True)
class SkippedFile:
    path: str
    reason: str


@dataclass
class InputReport:
    rows: int = 0
    rejected_rows: int = 0
    late_rows: int = 0
    skipped_files: list[SkippedFile] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Why rows were rejected, what a reader could not learn, and what to turn on."""


def finding_order(finding: Finding) -> tuple[str, int, int, str]:
    return finding.job, finding.attempt, -1 if finding.first_step is None else finding.first_step, finding.id


def document(jobs: Iterable[JobSummary], findings: Iterable[Finding], read: InputReport) -> dict[str, Any]:
    """The object that `replay --json` and `findings --json` print."""
    return {
        "format": FORMAT,
        "jobs": [job.public() for job in sorted(jobs, key=lambda job: (job.job, job.attempt))],
        "findings": [finding.public() for finding in sorted(findings, key=finding_order)],
        "input": asdict(read),
    }


_YEAR_2001_NS = 978_307_200 * 10**9


def timestamp(time_ns: int | None) -> str | None:
    """UTC to the second, or None for a clock that does not count from the Unix epoch."""
    if time_ns is None or time_ns < _YEAR_2001_NS:
        return None
    return datetime.fromtimestamp(time_ns // 10**9, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
