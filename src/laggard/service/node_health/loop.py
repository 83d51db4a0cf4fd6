"""Joins the store, the pure policy and the scheduler.

The order is the guarantee: a decision is committed with its actions, then the actions are carried out, and
then their outcomes are committed. After a crash in between, the same actions are asked for again, and each
one finds out for itself whether it has already happened.
"""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from laggard.health import orders, outcomes, schedulers
from laggard.health.actuator import Actuator
from laggard.health.commands import Commands
from laggard.health.evidence import accused, network_suspects, unix_s
from laggard.health.policy import decide
from laggard.health.schedulers.base import SchedulerError
from laggard.health.sweep.judge import judge
from laggard.health.sweep.nccl_tests import UNNAMED
from laggard.schema.config.policy import PolicyConfig
from laggard.schema.findings import Finding
from laggard.schema.node_health import (
    Decision,
    Entry,
    Fleet,
    Machine,
    Observation,
    Order,
    SweepReadings,
    SweepVerdict,
)
from laggard.store import Store, health

log = logging.getLogger(__name__)

# A finding is stamped when its transaction begins, and is seen only when that ends.
_OVERLAP_S = 60


class HealthLoop:
    def __init__(
        self,
        store: Store,
        policy: PolicyConfig,
        clock: Callable[[], float] = time.time,
        leaves: dict[str, list[str]] | None = None,
    ) -> None:
        """`leaves` gives the leaf of each rail of each node."""
        self._leaves = leaves or {}
        self._store, self._policy, self._clock = store, policy, clock
        self._scheduler = schedulers.connect(policy)
        self._commands = Commands(store.path.with_name(f"{store.path.name}.actions"))
        self._actuator = Actuator(policy, self._scheduler, self._commands, self._judge)
        self._lock = threading.RLock()
        self._cursor = health.read_cursor(store)
        self._deferred: list[Finding] = []
        self.scheduler_up = True

    def tick(self, is_fresh: Callable[[str], bool] = lambda _: True) -> None:
        """A finding is deferred until its job has caught up: until then an open one may be long over."""
        with self._lock:
            self._act()
            polled_s, fleet = time.time(), health.load_fleet(self._store)
            updated_s = self._clock() - self._policy.max_evidence_age_s
            joined = {name for incident in fleet.memory.incidents for name in incident.findings}
            findings: list[Finding] = []
            deferred: list[Finding] = []
            for one in health.findings_to_assess(self._store, self._cursor, updated_s):
                is_history = unix_s(one.updated_at) < updated_s
                (findings if is_history or one.id in joined or is_fresh(_key(one)) else deferred).append(one)
            self._deferred = deferred
            self._commit(fleet, decide(fleet, self._observe(fleet, findings), self._policy, self._clock()))
            self._cursor = health.Cursor(polled_s - _OVERLAP_S, [one.id for one in deferred])
            if findings or deferred:
                health.write_cursor(self._store, self._cursor)
            self._act()

    @property
    def deferred_nodes(self) -> list[str]:
        """The nodes that open findings accuse, and on which the policy has not decided because of lag."""
        return sorted({node for one in self._deferred if one.status == "open" for node in accused(one)})

    def can_resume(self, is_fresh: Callable[[str], bool]) -> bool:
        """Whether the job of a deferred finding has caught up."""
        return any(is_fresh(_key(one)) for one in self._deferred)

    def apply_order(self, order: Order) -> list[Entry]:
        """Returns the lines that this adds to the log."""
        with self._lock:
            fleet, last = health.load_fleet(self._store), health.last_entry(self._store)
            decision = orders.apply_order(fleet, order, self._policy, self._clock())
            if order.dry_run:
                return decision.entries
            self._commit(fleet, decision)
            self._act()
            return list(health.entries_after(self._store, last).values())

    def accept_sweep(self, readings: SweepReadings) -> list[SweepVerdict]:
        with self._lock:
            verdicts, fleet = self._judge(readings), health.load_fleet(self._store)
            seen = self._observe(fleet, [], ask=True)
            named = [verdict for verdict in verdicts if not verdict.node.startswith(UNNAMED)]
            self._commit(fleet, outcomes.accept_verdicts(fleet, named, seen, self._policy, self._clock()))
            self.tick(lambda _: False)
            return verdicts

    def _act(self) -> None:
        fleet = health.load_fleet(self._store)
        self._commands.stop_all_but(fleet.pending)
        if not self._policy.acts:
            return
        due = [action for action in fleet.pending.values() if action.retry_s <= self._clock()]
        done = {action.id: outcome for action in due if (outcome := self._actuator.carry_out(action))}
        if done:
            seen = self._observe(fleet, [], ask=any(outcome.verdicts for outcome in done.values()))
            self._commit(fleet, outcomes.settle(fleet, done, seen, self._policy, self._clock()))

    def _commit(self, fleet: Fleet, decision: Decision) -> None:
        health.commit(self._store, fleet, decision)
        for entry in decision.entries:
            if entry.event != "past":
                log.info("%s %s: %s", entry.node or "fleet", entry.event, entry.reason)

    def _judge(self, readings: SweepReadings) -> list[SweepVerdict]:
        readings = replace(readings, leaves=readings.leaves or self._leaves)
        verdicts = judge(readings, self._policy.sweep, health.read_measurements(self._store))
        passed = {verdict.node for verdict in verdicts if verdict.verdict == "pass"}
        good = [one for one in readings.measurements if passed.issuperset(one.nodes)]
        health.write_measurements(self._store, good)
        return verdicts

    def _observe(self, fleet: Fleet, findings: list[Finding], ask: bool | None = None) -> Observation:
        """The scheduler is asked only when its answer can matter."""
        blaming = [finding for finding in findings if finding.status == "open" and accused(finding)]
        if ask is None:
            ask = (
                bool(blaming)
                or any(map(network_suspects, findings))
                or any(node.out or node.sweep_when_idle for node in fleet.nodes.values())
            )
        machines = self._machines(fleet) if ask else None
        spares = None
        if self._scheduler and machines is not None:
            spares = sum(machine.idle and machine.drain == "none" for machine in machines.values())
        return Observation(
            findings,
            health.latest_attempts(self._store, (finding.job for finding in findings)),
            health.gpu_uuids(self._store, blaming),
            self._checkpoints({finding.job for finding in blaming}),
            machines,
            spares,
            self._leaves,
        )

    def _machines(self, fleet: Fleet) -> dict[str, Machine] | None:
        if self._scheduler is None:
            busy = health.busy_by_node(self._store, time.time() - self._policy.max_evidence_age_s)
            drains = {node.name: node.drain for node in fleet.nodes.values()}
            return {name: Machine(not busy.get(name), drains.get(name, "none")) for name in busy | drains}
        try:
            machines = self._scheduler.machines()
        except SchedulerError as error:
            if self.scheduler_up:
                log.warning("%s; no node is swept or returned until it answers", error)
            self.scheduler_up = False
            return None
        self.scheduler_up = True
        return machines

    def _checkpoints(self, jobs: set[str]) -> dict[str, float]:
        times = {}
        if template := self._policy.restart.checkpoint_file:
            for job in jobs:
                with suppress(OSError, ValueError):
                    times[job] = Path(template.replace("{job}", job)).stat().st_mtime
        return times


def _key(finding: Finding) -> str:
    """The key of the messages that it came from."""
    return finding.job or min(finding.nodes, default="")
