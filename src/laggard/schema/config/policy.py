"""The `[policy]` section: what is done about a finding."""

from typing import Literal, Self

from pydantic import Field, SecretStr, field_validator, model_validator

from laggard.schema.node_health import SweepTest
from laggard.schema.settings import Settings

Command = tuple[str, ...]
"""A program and its arguments. No shell reads them."""


class Caps(Settings):
    # 1,000 nodes lose about five a day, so a fourth in one hour is more likely one shared cause.
    drains_per_hour: int = Field(default=3, ge=0)
    # About two days of failures on 1,000 nodes. Retired nodes count until they are released.
    nodes_out: int = Field(default=10, ge=0)
    # 0 turns the floor off, because a full cluster has no idle node at all.
    min_spares: int = Field(default=0, ge=0)
    # The breaker trips when this many nodes are wanted out within an hour ...
    breaker_nodes_per_hour: int = Field(default=8, ge=1)
    # ... or this many in a day were drained as slow and then passed their sweep untouched.
    breaker_acquittals_per_day: int = Field(default=4, ge=1)


class Restarts(Settings):
    allowed: bool = False
    # Without a command, a Slurm job is requeued.
    command: Command = ()
    # A file that each checkpoint touches, such as Megatron's latest_checkpointed_iteration.txt.
    checkpoint_file: str | None = None
    checkpoint_interval_s: float = Field(default=1800.0, gt=0)
    # Scheduling, starting the ranks and loading the checkpoint.
    restart_s: float = Field(default=600.0, ge=0)
    # A restart must pay for itself within the time that a job can be expected to go on.
    horizon_hours: float = Field(default=24.0, gt=0)
    # The least reliable jobs in the literature fail about four times a day.
    per_job_per_day: int = Field(default=8, ge=0)


class Sweeps(Settings):
    command: Command = ()
    # Guard sweeps for one to two hours: a cold GPU takes many minutes to throttle.
    seconds: float = Field(default=3600.0, gt=0)
    # A slow NIC shows at once, and the suspects of a slow network may be a whole job's nodes.
    suspect_seconds: float = Field(default=300.0, gt=0)
    # Guard returns a node only after both its single-node and its two-node tests.
    required: tuple[SweepTest, ...] = ("matmul", "collective")
    # For the queue and the start, on top of `seconds`.
    grace_s: float = Field(default=1800.0, ge=0)
    tries: int = Field(default=3, ge=1)
    # Each one borrows two good nodes.
    at_once: int = Field(default=2, ge=1)

    # How much longer than the reference a test may take. Healthy GPUs of one model reach 6% over the median.
    compute_tolerance: float = Field(default=0.075, gt=0)
    # Wrong CPU settings cost up to 20%, and a host is noisier than a GPU.
    host_tolerance: float = Field(default=0.10, gt=0)
    # A lost lane or a shared NIC halves the bandwidth; routing moves it by a few percent.
    bandwidth_tolerance: float = Field(default=0.20, gt=0)
    # Without GPUs, every test shares its cores with the rest of the machine.
    cpu_only_tolerance: float = Field(default=0.60, gt=0)


class Replans(Settings):
    # Gets `{plan}`, a file as `laggard plan --json` prints it, and `{id}`.
    command: Command = ()
    webhook: SecretStr | None = None
    # A finding is revised every few steps, and its first guess at the place may not stand.
    settle_s: float = Field(default=20.0, ge=0)
    # Each move interrupts a connection.
    min_interval_s: float = Field(default=30.0, ge=0)
    # Congestion lasts about 24 minutes, and a link that carries nothing cannot show that it has healed.
    hold_s: float = Field(default=1800.0, ge=0)
    # For a finding that names no cable. One bad cable takes two, and a second fault or a spine may take more.
    trials: int = Field(default=4, ge=0)
    # A trial moves every connection, so it is made only for a loss well above a step's noise.
    min_slowdown: float = Field(default=1.02, gt=1)
    # How long a plan may take to be accepted, and how long after a failure the next is made.
    retry_s: float = Field(default=300.0, gt=0)

    @field_validator("webhook")
    @classmethod
    def _is_http(cls, url: SecretStr | None) -> SecretStr | None:
        if url is not None and not url.get_secret_value().startswith(("http://", "https://")):
            raise ValueError("it must start with http:// or https://")
        return url


class Repair(Settings):
    name: str = Field(min_length=1)
    # Without a command, the node is held for a person to do it.
    command: Command = ()
    timeout_s: float = Field(default=3600.0, gt=0)


class PolicyConfig(Settings):
    mode: Literal["observe", "act"] = "observe"
    # The emulator is that of `simulate --managed`. It restarts, sweeps and repairs with no command.
    scheduler: Literal["none", "slurm", "kubernetes", "emulator"] = "none"
    # In place of `scontrol` or `kubectl`, as in ["sudo", "scontrol"].
    scheduler_command: Command = ()
    webhooks: tuple[SecretStr, ...] = ()
    tick_s: float = Field(default=10.0, gt=0)

    # An open finding is revised every few steps, so an older one belongs to a job that has ended.
    max_evidence_age_s: float = Field(default=600.0, gt=0)
    # Blame inferred from silence alone has confidence 0.7. A hung job loses nothing by excluding that node.
    min_confidence: float = Field(default=0.7, ge=0, le=1)
    # Time for other jobs to report the same slowdown, before one node is drained for it.
    settle_s: float = Field(default=60.0, ge=0)
    # Transient slowdowns last about ten minutes, and one that can wait for a checkpoint is not urgent.
    confirm_s: float = Field(default=900.0, ge=0)
    # A loss too small for the detectors to ask for a restart adds up: 1% is a quarter of an hour a day.
    small_slowdown: float = Field(default=1.01, gt=1)
    # Longer than transients and congestion last, so only a node that stays slow is drained for so little.
    confirm_small_s: float = Field(default=7200.0, ge=0)

    # This many nodes that go wrong within `together_s` of each other share a cause.
    shared_nodes: int = Field(default=4, ge=2)
    together_s: float = Field(default=300.0, gt=0)
    # About 0.5% of nodes are always slow, and all show when a job starts: slow compute needs this share too.
    shared_compute_share: float = Field(default=0.02, ge=0, le=1)

    watch_hours: float = Field(default=24.0, gt=0)
    probation_hours: float = Field(default=72.0, gt=0)
    # Guard replaces a node at its third entry in a week.
    strikes: int = Field(default=3, ge=1)
    strike_days: float = Field(default=7.0, gt=0)
    # A node that passes and relapses waits this long for its next sweep, doubling each time ...
    backoff_s: float = Field(default=3600.0, ge=0)
    # ... and at this relapse it is held: the sweep evidently cannot see its fault.
    relapses: int = Field(default=2, ge=1)
    relapse_days: float = Field(default=30.0, gt=0)

    caps: Caps = Field(default_factory=Caps)
    restart: Restarts = Field(default_factory=Restarts)
    replan: Replans = Field(default_factory=Replans)
    sweep: Sweeps = Field(default_factory=Sweeps)
    # Guard's escalation: each repair is more invasive than the last, and is followed by a sweep.
    repairs: tuple[Repair, ...] = Field(
        default_factory=lambda: tuple(Repair(name=name) for name in ("reset the GPUs", "reboot", "reimage"))
    )

    @property
    def acts(self) -> bool:
        return self.mode == "act"

    @property
    def emulated(self) -> bool:
        return self.scheduler == "emulator"

    @field_validator("webhooks")
    @classmethod
    def _are_http(cls, urls: tuple[SecretStr, ...]) -> tuple[SecretStr, ...]:
        if not all(url.get_secret_value().startswith(("http://", "https://")) for url in urls):
            raise ValueError("each must start with http:// or https://")
        return urls

    @model_validator(mode="after")
    def _can_be_done(self) -> Self:
        if self.restart.allowed and not self.restart.command and self.scheduler not in ("slurm", "emulator"):
            raise ValueError("restart.allowed needs restart.command, or scheduler = 'slurm'")
        if self.caps.min_spares and self.scheduler == "none":
            raise ValueError("caps.min_spares needs a scheduler, which alone knows the idle nodes")
        if len({repair.name for repair in self.repairs}) < len(self.repairs):
            raise ValueError("repairs: each needs a name of its own")
        return self
