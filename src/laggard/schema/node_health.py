"""The node lifecycle as plain data: states, actions, sweeps and the log. Times are Unix seconds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from laggard.schema.findings import Finding, JobSummary

State = Literal["healthy", "watched", "quarantined", "sweeping", "triage", "probation", "retired"]
OUT_OF_SERVICE: tuple[State, ...] = ("quarantined", "sweeping", "triage", "retired")
Drain = Literal["none", "asked", "ours", "theirs"]
"""Who keeps a node from new jobs. `asked` is ours, before the scheduler has confirmed it."""
ActionKind = Literal["drain", "resume", "restart", "sweep", "repair"]
SweepTest = Literal["matmul", "matmul_end", "host", "copy", "collective"]
SweepResult = Literal["pass", "fail", "inconclusive"]


@dataclass(frozen=True)
class Measurement:
    """One rate from a sweep; higher is better. Only those of one `test` and `setup` are compared."""

    test: SweepTest
    setup: str
    nodes: tuple[str, ...]
    device: str
    value: float
    error: str = ""

    def __post_init__(self) -> None:
        if not self.nodes or not 0 <= self.value < float("inf"):
            raise ValueError("a measurement needs a node, and a value of 0 or more")


@dataclass
class SweepReadings:
    measurements: list[Measurement] = field(default_factory=list)
    reference: list[Measurement] = field(default_factory=list)
    """Of nodes known to be good."""
    unfinished: list[str] = field(default_factory=list)
    """The nodes of runs that hung or were cut short."""
    notes: list[str] = field(default_factory=list)
    leaves: dict[str, list[str]] = field(default_factory=dict)
    """By node, the leaf of each of its rails, where the fabric is known."""


@dataclass(frozen=True)
class SweepVerdict:
    node: str
    verdict: SweepResult
    reason: str
    tests: tuple[SweepTest, ...] = ()


@dataclass(frozen=True)
class Label:
    node: str
    healthy: bool
    source: Literal["sweep", "operator"]
    reason: str
    time_s: float
    finding: str | None = None
    """The wrong finding that it comes from. Without one, it is about the node's last job."""


@dataclass(frozen=True)
class Node:
    name: str
    state: State = "healthy"
    since_s: float = 0
    reason: str = ""
    drain: Drain = "none"
    held: bool = False
    """Nothing more happens to it until an operator gives an order."""
    sweep: SweepResult | None = None
    """The latest verdict since it left service, other than inconclusive."""
    sweep_tries: int = 0
    repairs: int = 0
    due_s: float = 0
    """When watching or probation ends, or when the sweep may start."""
    left_s: float = 0
    returned_s: float = 0
    passed_s: float = 0
    sweep_when_idle: bool = False
    """It stays in service, but was left out of a job and awaits a sweep."""
    finding: str = ""
    """The finding for which the policy took it out of service or left it out of a job."""

    @property
    def out(self) -> bool:
        return self.state in OUT_OF_SERVICE

    @property
    def taken(self) -> bool:
        return self.drain in ("asked", "ours")


@dataclass(frozen=True)
class Action:
    """Stored before it is carried out, and kept until its outcome is stored."""

    id: str
    kind: ActionKind
    reason: str
    node: str = ""
    job: str = ""
    others: tuple[str, ...] = ()
    """The partners of a sweep, or the nodes that a restart leaves out."""
    overrule: bool = False
    """A drain that replaces someone else's."""
    seconds: float = 0
    """The length of a sweep."""
    repair: str = ""
    evidence_s: float = 0
    """A job that started after this needs no restart."""
    deadline_s: float | None = None
    retry_s: float = 0
    tries: int = 0


@dataclass(frozen=True)
class Outcome:
    status: Literal["done", "retry", "failed", "theirs"]
    """`theirs`: someone else has drained the node, so nothing was written."""
    detail: str = ""
    verdicts: tuple[SweepVerdict, ...] = ()
    readings: SweepReadings | None = None
    """Of a sweep that the scheduler ran itself, for us to judge."""


@dataclass(frozen=True)
class Strike:
    """One automatic quarantine, or one time that a node was left out of a job."""

    time_s: float
    node: str
    gpu_uuids: tuple[str, ...] = ()
    """Where known, the strike belongs to these GPUs and not to the node."""
    acquitted: bool = False
    """The node then passed its sweep with no repair."""
    kind: str = ""
    job: str = ""
    job_ranks: int = 0
    ranks: tuple[int, ...] = ()
    software: bool = False
    """The fault has since followed these ranks to another node, so the strike no longer counts."""
    finding: str = ""
    attempt: int = 0


@dataclass(frozen=True)
class Incident:
    """Findings, of any jobs, that point to something that their nodes share."""

    id: str
    since_s: float
    summary: str
    findings: tuple[str, ...]
    jobs: tuple[str, ...]
    nodes: tuple[str, ...]


@dataclass(frozen=True)
class Breaker:
    tripped: bool = False
    since_s: float = 0
    reason: str = ""


@dataclass
class Memory:
    """The policy's state other than its nodes and actions."""

    breaker: Breaker = Breaker()
    strikes: list[Strike] = field(default_factory=list)
    incidents: list[Incident] = field(default_factory=list)
    drains_s: list[float] = field(default_factory=list)
    wanted_s: dict[str, float] = field(default_factory=dict)
    """When each node was first wanted out, whether or not the caps allowed it."""
    restarts: list[tuple[float, str, int]] = field(default_factory=list)
    blind_restarts_s: dict[str, float] = field(default_factory=dict)
    """When each job was last restarted with no node to leave out."""
    said_s: dict[str, float] = field(default_factory=dict)
    """What has been logged lately, so that it is logged once."""
    actions_made: int = 0
    left_out: list[Strike] = field(default_factory=list)
    """These count as no strikes. They show a node that goes wrong again, or a fault that follows its rank."""
    network_suspects: dict[str, str] = field(default_factory=dict)
    """By node that awaits a sweep in pairs, the finding that suspects it."""


@dataclass
class Fleet:
    nodes: dict[str, Node] = field(default_factory=dict)
    pending: dict[str, Action] = field(default_factory=dict)
    memory: Memory = field(default_factory=Memory)


@dataclass(frozen=True)
class Machine:
    """A node as the scheduler sees it."""

    idle: bool
    drain: Drain = "none"
    reason: str = ""
    has_gpus: bool = True
    pools: frozenset[str] = frozenset()
    """Its Slurm partitions or its Kubernetes node pool."""

    def can_replace(self, other: "Machine") -> bool:
        same_pool = self.pools == other.pools or bool(self.pools & other.pools)
        # A node that has lost its GPUs may report none, and still needs partners that have some.
        return same_pool and self.has_gpus >= other.has_gpus


@dataclass(frozen=True)
class Observation:
    findings: Sequence[Finding] = ()
    jobs: Mapping[str, JobSummary] = field(default_factory=dict)
    """The latest attempt of each."""
    gpu_uuids: Mapping[tuple[str, str], Mapping[int, str]] = field(default_factory=dict)
    """By finding id and blamed node: the GPU of each rank on that node."""
    checkpoints_s: Mapping[str, float] = field(default_factory=dict)
    machines: Mapping[str, Machine] | None = None
    """None if the scheduler did not answer."""
    spares: int | None = None
    """Idle nodes in service, where known."""
    leaves: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By node, the leaf of each of its rails, where the fabric is known."""

    def spares_for(self, name: str) -> int | None:
        """The spares that could take this node's place."""
        machine = (self.machines or {}).get(name)
        if self.spares is None or self.machines is None or machine is None:
            return self.spares
        idle = (one for one in self.machines.values() if one.idle and one.drain == "none")
        return self.spares - sum(not one.can_replace(machine) for one in idle)


@dataclass(frozen=True)
class Entry:
    """One line of the log. `node` is empty for the breaker and for incidents."""

    time_s: float
    who: str
    event: str
    reason: str
    node: str = ""
    state: State | None = None
    """The node's state afterwards."""
    job: str = ""
    finding: str = ""
    alert: str = ""
    """Entries with one go to the webhooks. It lasts from the first message to the resolved one."""
    resolved: bool = False


@dataclass
class Decision:
    fleet: Fleet
    """Its `pending` holds the actions to carry out."""
    entries: list[Entry] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)
    reviewed: list[Finding] = field(default_factory=list)
    """The findings whose review has changed."""


@dataclass(frozen=True)
class Order:
    """An operator's command for a node, a finding or the circuit breaker."""

    verb: Literal["quarantine", "release", "adopt", "label", "reset", "acknowledge", "wrong", "undo"]
    who: str
    reason: str
    node: str = ""
    force: bool = False
    healthy: bool | None = None
    dry_run: bool = False
    finding: str = ""
    """An id, or the start of one."""
    whole_incident: bool = False

    @property
    def is_review(self) -> bool:
        return self.verb in ("acknowledge", "wrong", "undo")


@dataclass
class OrderAnswer:
    entries: list[Entry]
    """The lines that it added to the log."""
    summary: str = ""
    """What it did, in plain words."""
    warnings: list[str] = field(default_factory=list)


@dataclass
class Overview:
    """What `nodes` prints."""

    nodes: list[Node]
    pending: list[Action]
    incidents: list[Incident]
    breaker: Breaker
    history: list[Entry]
