"""An emulated cluster's scheduler. Like Slurm it drains and requeues, and it also sweeps and repairs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from laggard.health.schedulers.base import DirectScheduler
from laggard.health.sweep.probe import ALL_RAILS, pair_rounds
from laggard.schema.node_health import Action, Machine, Measurement, Outcome, SweepReadings
from laggard.schema.plans import Plan

Measure = Callable[[Sequence[str], Sequence[tuple[str, str]], bool], list[Measurement]]
"""Tests some nodes alone and some pairs together, rail by rail or else on all rails at once."""
QueueState = Literal["running", "queued", "failed", "finished"]

_IN_SERVICE = {idle: Machine(idle) for idle in (False, True)}


@dataclass(frozen=True)
class QueueEntry:
    nodes: Sequence[str]
    """In rank order. Only a running job holds them."""
    state: QueueState
    started_s: float
    checkpoint_s: float | None


class ClusterModel(ABC):
    """The machines and jobs behind the scheduler. Times are Unix seconds."""

    nodes: Sequence[str]

    @abstractmethod
    def clock_s(self) -> float: ...

    @abstractmethod
    def queue(self) -> Mapping[str, QueueEntry]: ...

    @abstractmethod
    def stop(self, job: str) -> None:
        """Ends its attempt and queues it."""

    @abstractmethod
    def start(self, job: str, free: Sequence[str]) -> str | None:
        """Starts a queued job on some of these nodes, and says what changed. None if they are too few."""

    @abstractmethod
    def sweep(self, nodes: Sequence[str], seconds: float) -> SweepReadings: ...

    @abstractmethod
    def repair_s(self, repair: str) -> float: ...

    @abstractmethod
    def repair(self, node: str, repair: str) -> None: ...

    def apply_plan(self, plan: Plan) -> Outcome:
        return Outcome("failed", "this cluster has no network to plan")


@dataclass(frozen=True)
class _Work:
    """A sweep or a repair that is under way."""

    action: Action
    ends_s: float
    outcome: Outcome


class EmulatedScheduler(DirectScheduler):
    """Its owner moves the cluster's time, and then calls `catch_up`."""

    applies_plans = True

    def __init__(self, cluster: ClusterModel) -> None:
        self._cluster = cluster
        self._by_last_use = dict.fromkeys(cluster.nodes)
        """Spares are taken from the front, so a node that has just left a job is taken last."""
        self._drained: dict[str, str] = {}
        self._left_out: dict[str, set[str]] = {}
        self._work: dict[str, _Work] = {}
        self._outcomes: dict[str, Outcome] = {}

    def __str__(self) -> str:
        return "the emulator"

    @property
    def events(self) -> int:
        """A count that rises whenever an action begins or ends."""
        return len(self._work) + 2 * len(self._outcomes)

    def now_s(self) -> float:
        return self._cluster.clock_s()

    def checkpoints_s(self) -> Mapping[str, float]:
        jobs = self._cluster.queue()
        return {name: job.checkpoint_s for name, job in jobs.items() if job.checkpoint_s is not None}

    def machines(self) -> dict[str, Machine]:
        busy = self._busy()
        return {name: _IN_SERVICE[name not in busy] for name in self._cluster.nodes} | {
            name: Machine(name not in busy, "ours", reason) for name, reason in self._drained.items()
        }

    @property
    def next_end_s(self) -> float | None:
        """Of the sweeps and repairs that are under way."""
        return min((work.ends_s for work in self._work.values()), default=None)

    def carry_out(self, action: Action) -> Outcome | None:
        if action.id not in self._outcomes and action.id not in self._work:
            begun = self._begin(action)
            if isinstance(begun, _Work):
                self._work[action.id] = begun
            elif begun:
                self._outcomes[action.id] = begun
        return self._outcomes.get(action.id)

    def apply_plan(self, plan: Plan) -> Outcome:
        return self._cluster.apply_plan(plan)

    def cancel_all_but(self, action_ids: Collection[str]) -> None:
        self._work = {key: work for key, work in self._work.items() if key in action_ids}

    def catch_up(self) -> None:
        """Ends the work that is due, and starts the queued jobs that now fit."""
        for key, work in list(self._work.items()):
            if work.ends_s <= self.now_s():
                if work.action.kind == "repair":
                    self._cluster.repair(work.action.node, work.action.repair)
                self._outcomes[key] = self._work.pop(key).outcome
        for name in list(self._left_out):
            self._start(name)

    def requeue(self, job: str, exclude: Sequence[str], evidence_s: float) -> Outcome:
        """A job that has started since the evidence is left running."""
        held = self._cluster.queue().get(job)
        if held is None:
            return Outcome("failed", f"the emulator has no job named {job!r}")
        if held.state == "finished":
            return Outcome("done", f"job {job} has finished, so it was not restarted")
        if held.started_s > evidence_s:
            return Outcome("done", f"job {job} has restarted already")
        if held.state != "queued":
            self._cluster.stop(job)
        self._left_out.setdefault(job, set()).update(exclude)
        for name in held.nodes:
            self._by_last_use[name] = self._by_last_use.pop(name)
        changed = self._start(job)
        return Outcome("done", f"job {job} {changed or 'is queued, as too few nodes are free'}")

    def _drain(self, name: str, reason: str) -> None:
        self._drained[name] = reason

    def _resume(self, name: str, machine: Machine) -> None:
        self._drained.pop(name, None)

    def _begin(self, action: Action) -> Outcome | _Work | None:
        if action.kind == "restart":
            return self.requeue(action.job, action.others, action.evidence_s)
        if action.kind not in ("sweep", "repair"):
            return super().carry_out(action)
        nodes = [action.node, *action.others]
        if unknown := [name for name in nodes if name not in self._by_last_use]:
            return Outcome("failed", f"the scheduler has no node named {unknown[0]!r}")
        if taken := sorted(self._busy().intersection(nodes)):
            return Outcome("failed", f"{taken[0]} is no longer idle")
        if action.kind == "repair":
            return _Work(action, self.now_s() + self._cluster.repair_s(action.repair), Outcome("done"))
        readings = self._cluster.sweep(nodes, action.seconds)
        return _Work(action, self.now_s() + action.seconds, Outcome("done", readings=readings))

    def _busy(self) -> set[str]:
        busy = {name for work in self._work.values() for name in (work.action.node, *work.action.others)}
        return busy.union(*(job.nodes for job in self._cluster.queue().values() if job.state == "running"))

    def _start(self, job: str) -> str | None:
        """A node that was only left out is used after all, if the job would otherwise wait."""
        taken, left_out = self._busy() | set(self._drained), self._left_out[job]
        free = [name for name in self._by_last_use if name not in taken]
        others = [name for name in free if name not in left_out]
        changed = self._cluster.start(job, others)
        if not changed and len(others) < len(free):
            changed = self._cluster.start(job, free)
        if changed:
            del self._left_out[job]
        return changed


def with_spares(nodes: Sequence[str], free: Sequence[str]) -> list[str] | None:
    """Each node that is free keeps its ranks, and the first other free ones take the rest."""
    kept = set(nodes).intersection(free)
    spares = (name for name in free if name not in kept)
    return [name if name in kept else next(spares) for name in nodes] if len(free) >= len(nodes) else None


def probe(measure: Measure, nodes: Sequence[str]) -> list[Measurement]:
    """The tests of `laggard sweep`, with the pairs that it would choose."""
    rounds = pair_rounds(nodes, {})
    by_rail = [one for pairs in rounds for one in measure((), pairs, True)]
    at_once = measure((), [pair for pairs in rounds for pair in pairs], False)
    return [
        *measure(nodes, (), False),
        *by_rail,
        *(replace(one, setup=one.setup + ALL_RAILS) for one in at_once),
    ]
