"""Scenario files: the cluster, its jobs, the noise, the telemetry and the faults."""

import difflib
from collections import Counter
from collections.abc import Mapping
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, PrivateAttr, model_validator

from laggard.fabric import FabricSettings
from laggard.fabric.build import expand_hosts
from laggard.fabric.settings import Hosts, fabric_section
from laggard.schema.errors import LaggardError
from laggard.schema.plans import Plan, load_plan
from laggard.schema.settings import Settings, parse_settings, read_toml
from laggard.schema.tables import MAX_RANKS

_BUILT_IN = Path(__file__).parent / "scenarios"
_MAX_STEPS = 10**9
_MAX_EXPERT_FLOWS = 1 << 24
# A dense transformer has about 12 x layers x hidden^2 parameters, and is about 128 times as wide as deep.
_PARAMETERS_PER_CELL = 12
_WIDTH_OVER_DEPTH = 128


def _check_moment(moment: object) -> object:
    if (
        not isinstance(moment, Real)
        or isinstance(moment, bool)
        or not 0 <= float(moment) <= (_MAX_STEPS if isinstance(moment, Integral) else 1)
    ):
        raise ValueError("give a step, such as 80, or a share of the run from 0.0 to 1.0")
    return int(moment) if isinstance(moment, Integral) else moment


Moment = Annotated[int | float, BeforeValidator(_check_moment)]
Degree = Annotated[int, Field(ge=1, le=1024)]
Share = Annotated[float, Field(ge=0, le=1)]
Seconds = Annotated[float, Field(ge=0, le=86_400)]
Interval = Annotated[float, Field(ge=0.1, le=86_400)]
Steps = Annotated[int, Field(ge=0, le=_MAX_STEPS)]
TableName = Literal[
    "ranks", "groups", "events", "steps", "collectives", "progress", "transfers", "gpus", "nics", "stacks"
]


class Cluster(Settings):
    nodes: int = Field(default=16, ge=1)
    """For jobs. The spares come on top."""
    spares: int = Field(default=0, ge=0)
    gpus_per_node: int = Field(default=8, ge=1, le=256)
    gpu_tflops: float = Field(default=500, ge=1e-3, le=1e6)
    """Sustained in training: half the dense peak of an H100."""
    nvlink_gbps: float = Field(default=2880, ge=1e-3, le=1e9)
    """Per GPU, each way: 80% of an H100's 450 GB/s."""
    oversubscription: float | None = Field(default=None, ge=1e-3, le=1e3)
    """Of the default fabric, which otherwise has none."""
    restart_s: Seconds = 120
    """From a job's getting its nodes to its first step, when it is managed."""
    repair_s: Seconds = 600


class Noise(Settings):
    """Sizes are standard deviations, relative to a rank's compute time."""

    gpu_spread: float = Field(default=1, ge=0, le=5)
    """1 is the spread measured on real GPUs, and 0 makes all alike."""
    jitter: Share = 0.01
    host: Share = 0.004
    job: Share = 0.004
    memory_steps: float = Field(default=20, ge=0.01, le=1e6)
    """Of the swings per host and per job."""
    spike_rate: Share = 0.0005
    spike_size: float = Field(default=0.1, ge=0, le=100)
    wire: Share = 0.02
    daily_drift: Share = 0.015


class Telemetry(Settings):
    tables: tuple[TableName, ...] = get_args(TableName)
    summed: bool = True
    """One row of `collectives` per step and group, and not one per operation."""
    compute_ns: bool = True
    """With it, `input_ns` and `gc_ns`."""
    blocked_ns: bool = True
    tokens: bool = True
    roles: bool = True
    phases: bool = True
    paths: bool = True
    timed_every: Annotated[int, Field(ge=1, le=1024)] | Literal["auto"] = 1
    """Time one step in this many, or as the recorder would. The others have no own time or collectives."""
    heartbeat_s: Interval = 10
    counters_s: Interval = 30
    counters_lag_s: Seconds = 0
    """A GPU's sample shows its state of this long ago."""
    clock_offset_s: Seconds = 0.5
    lost: Share = 0
    late: Share = 0
    late_s: Seconds = 5
    repeated: Share = 0


class BatchChange(Settings):
    step: Moment
    scale: float = Field(ge=0.01, le=100)


class HabitSpec(Settings):
    """From `start`, in turns that last `steps` and begin `every` so many steps."""

    kind: Literal["chore", "storage", "long_documents", "bursts"]
    size: float = Field(default=0.25, gt=0, le=1000)
    """The extra own time, over the usual compute time."""
    start: Moment = 0
    steps: int | None = Field(default=None, ge=1, le=_MAX_STEPS)
    every: int | None = Field(default=None, ge=1, le=_MAX_STEPS)
    rank: int = 0
    """Who does a chore; -1 is the last rank."""
    reads: bool = False
    """Whether the extra time counts as input."""
    share: Share = 0.25
    """Of the nodes, that wait for storage."""

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if self.every and not (self.steps and self.steps <= self.every):
            raise ValueError("'every' needs 'steps', of at most that many")
        return self


class JobSpec(Settings):
    name: str = Field(default="train", min_length=1)
    nodes: int | None = Field(default=None, ge=1)
    """By default an equal share of what the other jobs leave."""
    hosts: Hosts | None = None
    """In rank order."""
    tp: Degree = 4
    cp: Degree = 1
    ep: Degree = 1
    pp: Degree = 1
    parameters_b: float = Field(default=16, ge=1e-3, le=1e5)
    """Of one EP rank's part of the model."""
    active_parameters_b: float | None = Field(default=None, ge=1e-3, le=1e6)
    """Those that a token costs the arithmetic of; by default `parameters_b`."""
    hidden: int | None = Field(default=None, ge=1, le=1 << 20)
    layers: int | None = Field(default=None, ge=1, le=10_000)
    sequence_length: int = Field(default=4096, ge=1, le=1 << 24)
    microbatches: Degree = 24
    gradient_buckets: Degree = 8
    connections: int = Field(default=1, ge=1, le=16)
    """A flow between nodes is split over this many, each with its own source port."""
    timeout_s: Interval = 600

    last_stage: float = Field(default=1, ge=1, le=100)
    sequence_skew: Share = 0
    skew_memory_steps: float = Field(default=2, ge=0.01, le=1e6)
    packed: bool = False
    """Packed sequences differ in work, and not in `tokens`."""
    expert_imbalance: Share = 0
    gc_every: Steps = 0
    gc_pause_s: Seconds = 0.4
    checkpoint_every: Steps = 0
    checkpoint_s: Seconds = 30
    warmup_steps: Steps = 0
    batch_changes: tuple[BatchChange, ...] = ()
    habits: tuple[HabitSpec, ...] = ()

    @property
    def layer_count(self) -> int:
        cubed = self.parameters_b * 1e9 / _PARAMETERS_PER_CELL / _WIDTH_OVER_DEPTH**2
        return self.layers or max(round(float(cubed ** (1 / 3))), self.pp)

    @property
    def hidden_size(self) -> int:
        squared = self.parameters_b * 1e9 / _PARAMETERS_PER_CELL / self.layer_count
        return self.hidden or round(float(squared**0.5))

    @model_validator(mode="before")
    @classmethod
    def _count_hosts(cls, keys: Any) -> Any:
        if isinstance(keys, dict) and isinstance(keys.get("hosts"), str | list):
            count = len(expand_hosts(keys["hosts"]))
            if keys.get("nodes") not in (None, count):
                raise ValueError(f"hosts names {count} nodes, and nodes = {keys['nodes']}")
            return keys | {"nodes": count}
        return keys

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if self.pp > self.layer_count:
            raise ValueError(f"pp = {self.pp} stages cannot share layers = {self.layers}")
        if self.cp > self.sequence_length:
            raise ValueError(f"cp = {self.cp} ranks cannot share sequence_length = {self.sequence_length}")
        if self.last_stage > 1 and self.pp == 1:
            raise ValueError("last_stage needs pp of 2 or more")
        if self.expert_imbalance and self.ep == 1:
            raise ValueError("expert_imbalance needs ep of 2 or more")
        return self


ComputeKind = Literal["heat", "power", "cpu", "input", "gpu"]
NodeWireKind = Literal["pcie", "nvlink", "nic", "nic_failover"]
FabricKind = Literal["link", "link_down", "congestion", "switch"]
FatalKind = Literal["rank_hang", "network_hang", "crash", "mismatch", "node_down"]
PauseKind = Literal["pause", "suspend", "clock_jump"]
CrashError = Literal[
    "out_of_memory",
    "out_of_memory_beside_xid",
    "storage_timeout",
    "key_error",
    "device_assert",
    "host_memory",
]
COMPUTE_KINDS: tuple[str, ...] = get_args(ComputeKind)
FABRIC_KINDS: tuple[str, ...] = get_args(FabricKind)
WIRE_KINDS: tuple[str, ...] = (*get_args(NodeWireKind), *FABRIC_KINDS)
FATAL_KINDS: tuple[str, ...] = get_args(FatalKind)
PAUSE_KINDS: tuple[str, ...] = get_args(PauseKind)
STOP_KINDS = (*FATAL_KINDS, *PAUSE_KINDS)
_ON_NODE = (*COMPUTE_KINDS, *get_args(NodeWireKind), *STOP_KINDS, "hot_gpu")
_KINDS_BY_KEY = {
    "node": _ON_NODE,
    "gpu": _ON_NODE,
    "rank": _ON_NODE,
    "link": ("link", "link_down", "congestion"),
    "switch": ("switch",),
    "factor": (*COMPUTE_KINDS, "pcie", "nvlink", "nic", "link", "congestion", "switch"),
    "direction": ("nic",),
    "counters": ("heat", "power", "cpu", "nic", "network_hang"),
    "silent": ("rank_hang", "pause"),
    "seconds": PAUSE_KINDS,
    "phase": ("pause",),
    "error": ("crash",),
    "hardware": ("rank_hang", "crash"),
    "repeats": ("rank_hang", "crash", "mismatch"),
}


class FaultSpec(Settings):
    """What is not said about the place is drawn from the seed."""

    kind: Literal[ComputeKind, NodeWireKind, FabricKind, FatalKind, PauseKind, "hot_gpu"]
    job: str | None = None
    node: int | str | None = None
    gpu: int | Literal["all"] | None = None
    rank: int | None = Field(default=None, ge=0)
    link: str | None = None
    switch: str | None = None
    factor: float | None = Field(default=None, gt=1, le=1000)
    shape: Literal["chronic", "sudden", "creeping", "intermittent", "passing"] = "sudden"
    start: Moment | None = None
    end: Moment | None = None
    ramp: Moment = 0.3
    period: int = Field(default=20, ge=2, le=100_000)
    duty: float = Field(default=0.5, gt=0, lt=1)
    direction: Literal["tx", "rx", "both"] = "both"
    counters: bool = True
    silent: bool = False
    hardware: bool = False
    repeats: bool = False
    seconds: Interval | None = None
    phase: Literal["checkpoint", "eval"] | None = None
    error: CrashError = "out_of_memory"

    def _says(self, key: str) -> bool:
        return bool(getattr(self, key) != type(self).model_fields[key].default)

    @model_validator(mode="after")
    def _keys_apply(self) -> Self:
        for key, kinds in _KINDS_BY_KEY.items():
            if self.kind not in kinds and self._says(key):
                raise ValueError(f"'{key}' does not apply to a fault of kind '{self.kind}'")
        for key, shape in (("ramp", "creeping"), ("period", "intermittent"), ("duty", "intermittent")):
            if self.shape != shape and self._says(key):
                raise ValueError(f"'{key}' needs shape = '{shape}'")
        if self.rank is not None and (self.node is not None or self.gpu is not None):
            raise ValueError("give rank, or node and gpu, not both")
        if self.shape == "chronic" and self.start:
            raise ValueError("a chronic fault has no start: it is there from the first step")
        if self.hardware and self._says("error"):
            raise ValueError("give hardware or error, not both")
        if self.kind in STOP_KINDS and (self.shape not in ("sudden", "chronic") or self.gpu == "all"):
            raise ValueError(f"a fault of kind '{self.kind}' is sudden or chronic, and strikes one GPU")
        return self


class Scenario(Settings):
    description: str = ""
    seed: int = Field(default=0, ge=0, lt=1 << 62)
    steps: int = Field(default=200, ge=1, le=_MAX_STEPS)
    cluster: Cluster = Field(default_factory=Cluster)
    fabric: FabricSettings | None = None
    noise: Noise = Field(default_factory=Noise)
    telemetry: Telemetry = Field(default_factory=Telemetry)
    jobs: tuple[JobSpec, ...] = Field(default_factory=lambda: (JobSpec(),))
    faults: tuple[FaultSpec, ...] = ()
    _source: str = PrivateAttr(default="scenario")
    _plan: Plan | None = PrivateAttr(default=None)

    @classmethod
    def of(cls, data: dict[str, Any], source: object = "scenario") -> Self:
        fabric = data.get("fabric")
        if isinstance(fabric, dict):
            data = {**data, "fabric": fabric_section(fabric, Path(str(source)).parent)}
        scenario = parse_settings(cls, data, source)
        scenario._source = str(source)
        return scenario

    @property
    def source(self) -> str:
        """What error messages call it."""
        return self._source

    @property
    def plan(self) -> Plan | None:
        """The paths that its connections take from the start."""
        return self._plan

    def following(self, plan: Plan | str | PathLike[str] | None) -> Self:
        scenario = self.model_copy()
        scenario._plan = None if plan is None else load_plan(plan)
        return scenario

    def step_at(self, moment: float) -> int:
        return moment if isinstance(moment, int) else int(moment * self.steps)

    def job_nodes(self) -> list[int]:
        """How many nodes each job has. Those that do not say share the rest, in whole replicas."""
        left = self.cluster.nodes - sum(job.nodes or 0 for job in self.jobs)
        sharing = sum(job.nodes is None for job in self.jobs)
        counts = []
        for job in self.jobs:
            count = job.nodes or left // sharing
            if job.nodes is None:
                count = next((n for n in range(count, 0, -1) if sharing == 1 or self._fits(job, n)), count)
                left, sharing = left - count, sharing - 1
            counts.append(count)
        return counts

    def _fits(self, job: JobSpec, nodes: int) -> bool:
        return nodes * self.cluster.gpus_per_node % (job.tp * job.cp * job.ep * job.pp) == 0

    @model_validator(mode="after")
    def _possible(self) -> Self:
        cluster = self.cluster
        if (gpus := (cluster.nodes + cluster.spares) * cluster.gpus_per_node) > MAX_RANKS:
            raise ValueError(f"the cluster has {gpus:,} GPUs; the limit is {MAX_RANKS:,}")
        if self.fabric and cluster.oversubscription:
            raise ValueError("cluster.oversubscription is for the default fabric: put it in [fabric]")
        if not self.jobs:
            raise ValueError("jobs: give at least one")
        name, uses = Counter(job.name for job in self.jobs).most_common(1)[0]
        if uses > 1:
            raise ValueError(f"{uses} jobs are named '{name}'")
        if (needed := sum(job.nodes or 1 for job in self.jobs)) > cluster.nodes:
            raise ValueError(f"the jobs need {needed} nodes, and the cluster has {cluster.nodes}")
        for job, nodes in zip(self.jobs, self.job_nodes(), strict=True):
            if nodes * cluster.gpus_per_node * job.ep > _MAX_EXPERT_FLOWS:
                raise ValueError(f"job '{job.name}': ep = {job.ep} makes over {_MAX_EXPERT_FLOWS:,} flows")
            if not self._fits(job, nodes):
                raise ValueError(
                    f"job '{job.name}' has an impossible layout: its {nodes * cluster.gpus_per_node} GPUs "
                    f"({nodes} nodes) are not a multiple of "
                    f"tp {job.tp} x cp {job.cp} x ep {job.ep} x pp {job.pp}"
                )
        return self


def built_in_scenarios() -> dict[str, str]:
    """Names and descriptions."""
    return {path.stem: read_toml(path)["description"] for path in sorted(_BUILT_IN.glob("*.toml"))}


def load_scenario(
    source: str | PathLike[str] | Mapping[str, Any],
    seed: int | None = None,
    nodes: int | None = None,
    steps: int | None = None,
) -> Scenario:
    """From a built-in name, a TOML file, or a dict with a file's keys."""
    data = dict(source) if isinstance(source, Mapping) else read_toml(_find(Path(source)))
    data |= {key: value for key, value in (("seed", seed), ("steps", steps)) if value is not None}
    if nodes is not None and isinstance(cluster := data.get("cluster", {}), Mapping):
        data["cluster"] = {**cluster, "nodes": nodes}
    return Scenario.of(data, "scenario" if isinstance(source, Mapping) else source)


def _find(path: Path) -> Path:
    built_in = {found.stem: found for found in _BUILT_IN.glob("*.toml")}
    if not path.is_file() and str(path) in built_in:
        return built_in[str(path)]
    if not path.exists():
        close = difflib.get_close_matches(str(path), built_in, n=1)
        hint = f"did you mean '{close[0]}'?" if close else "see `laggard simulate --list`"
        raise LaggardError(f"{path}: no such file or built-in scenario ({hint})")
    return path
