"""Faults: where each is, when it is active, and what it does to own time and to links."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from laggard.schema.errors import LaggardError
from laggard.schema.findings import Cause, Kind
from laggard.sim.arrays import Floats, Ints
from laggard.sim.network import Damage
from laggard.sim.scenario import COMPUTE_KINDS, STOP_KINDS, FaultSpec, Scenario
from laggard.sim.workload import Work

_LABELS: dict[str, tuple[Kind, Cause]] = {
    "heat": ("rank_slow", "thermal"),
    "power": ("rank_slow", "power"),
    "cpu": ("rank_slow", "cpu"),
    "input": ("rank_slow", "input"),
    "gpu": ("rank_slow", "gpu"),
    "hot_gpu": ("hardware_warning", "thermal"),
    "pcie": ("network_slow", "interconnect"),
    "nvlink": ("network_slow", "interconnect"),
    "nic": ("network_slow", "nic"),
    "nic_failover": ("network_slow", "nic"),
    "link": ("network_slow", "link"),
    "link_down": ("network_slow", "link"),
    "switch": ("network_slow", "link"),
    "congestion": ("network_slow", "congestion"),
    "rank_hang": ("rank_hang", "software"),
    "network_hang": ("network_hang", "nic"),
    "crash": ("rank_crash", "software"),
    "pause": ("stall", "unknown"),
    "suspend": ("stall", "unknown"),
    "node_down": ("rank_hang", "unknown"),
    "mismatch": ("collective_mismatch", "software"),
}
_DEFAULT_COMPUTE_FACTOR = 1.25
_DEFAULT_WIRE_FACTOR = 3.0
_PASSING_SHARE = 0.25
_PATTERN_CYCLES = 64
_BURSTS = (0.75, 1.0, 1.25)
# Each strength of a network fault costs one solution of the whole network.
_WIRE_LEVELS = 16


class StepCounter(Protocol):
    """A job, which counts the steps that it has run over all its attempts."""

    ticks: int
    step_s: float

    def ticks_at(self, time_s: Floats) -> Floats: ...


@dataclass(frozen=True)
class FaultSite:
    gpus: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    rank: int | None = None
    """A bug stays with its rank in the owner job, wherever that runs."""
    links: tuple[int, ...] = ()
    link_names: tuple[str, ...] = ()
    nics: tuple[int, ...] = ()


class Fault:
    """Its times count the steps of its `owner`."""

    def __init__(
        self,
        spec: FaultSpec,
        place: FaultSite,
        owner: StepCounter,
        start: int,
        scenario: Scenario,
        rng: np.random.Generator,
    ) -> None:
        self.spec, self.place, self.owner, self.kind = spec, place, owner, spec.kind
        self.start = owner.ticks + start
        self.end = np.inf if spec.end is None else owner.ticks + scenario.step_at(spec.end)
        if spec.end is None and spec.shape == "passing":
            self.end = self.start + max(scenario.step_at(_PASSING_SHARE), 1)
        if self.end <= self.start:
            raise LaggardError(f"it ends at step {self.end}, but starts at step {self.start}")
        self.ramp = max(scenario.step_at(spec.ramp), 1) if spec.shape == "creeping" else 1
        self.factor = spec.factor or (_DEFAULT_COMPUTE_FACTOR if self.slows_compute else _DEFAULT_WIRE_FACTOR)
        self.repaired = False
        self.strikes = 0
        """How often it has stopped a job."""
        self.trait = float(rng.random())
        """Varies the size of its signs from one fault to the next."""
        self._pattern = _pattern(spec, rng)

    @property
    def slows_compute(self) -> bool:
        return self.kind in COMPUTE_KINDS

    @property
    def stops_job(self) -> bool:
        return self.kind in STOP_KINDS

    @property
    def labels(self) -> tuple[Kind, Cause]:
        kind, cause = _LABELS[self.kind]
        return kind, "gpu" if self.spec.hardware else cause

    def level(self, ticks: Floats | Ints) -> Floats:
        """0 where it is inactive, and 1 at full strength."""
        age = np.floor(ticks).astype(np.int64) - self.start
        grown = np.minimum((age + 1) / self.ramp, 1) * self._pattern[age % len(self._pattern)]
        return np.where((age >= 0) & (ticks < self.end), grown, 0.0)

    def slowdown(self, level: Floats) -> Floats:
        return 1 + (self.factor - 1) * level

    def slow_down(self, work: Work, ranks: Ints, level: Floats) -> None:
        """Stretches the ranks' own time by the factor, in the part that this kind of fault delays."""
        own_s = work.compute_s[:, ranks] + work.input_s[:, ranks]
        part_s = work.input_s if self.kind == "input" else work.compute_s
        part_s[:, ranks] += own_s * (self.slowdown(level)[:, None] - 1)

    def damage(self, level: float) -> Damage:
        if self.kind == "nic_failover":
            return Damage(dead_nics=self.place.nics)
        if self.kind in ("link_down", "network_hang"):
            return Damage(self.place.links, np.inf)
        return Damage(self.place.links, 1 + (self.factor - 1) * np.ceil(level * _WIRE_LEVELS) / _WIRE_LEVELS)


Levels = Sequence[tuple[Fault, Floats]]
"""The faults that hold in some steps, each with its level in each step."""


def _pattern(spec: FaultSpec, rng: np.random.Generator) -> Floats:
    """The level by age, repeated: irregular on and off times if intermittent, and bursts for congestion."""
    pattern = np.ones(_PATTERN_CYCLES * len(_BURSTS))
    if spec.shape == "intermittent":
        lengths = rng.uniform(0.5, 1.5, (_PATTERN_CYCLES, 2)) * spec.period * [spec.duty, 1 - spec.duty]
        pattern = np.repeat(np.tile([1.0, 0.0], _PATTERN_CYCLES), lengths.round().clip(1).astype(int).ravel())
    return pattern * rng.choice(_BURSTS, len(pattern)) if spec.kind == "congestion" else pattern
