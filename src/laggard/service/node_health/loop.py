"""The server's health loop: its state is in the store, and so are the findings that it assesses."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from laggard.health import orders, outcomes, schedulers
from laggard.health.commands import Commands
from laggard.health.controller import Controller
from laggard.health.evidence import accused, unix_s
from laggard.health.schedulers.base import Scheduler
from laggard.health.sweep.judge import judge
from laggard.health.sweep.nccl_tests import UNNAMED
from laggard.schema.config.policy import PolicyConfig
from laggard.schema.errors import LaggardError
from laggard.schema.findings import Finding, JobSummary
from laggard.schema.node_health import Decision, Entry, Fleet, Machine, Order, SweepReadings, SweepVerdict
from laggard.store import Store, health, views

log = logging.getLogger(__name__)


class HealthLoop(Controller):
    def __init__(
        self,
        store: Store,
        policy: PolicyConfig,
        clock: Callable[[], float] | None = None,
        leaves: dict[str, list[str]] | None = None,
        scheduler: Scheduler | None = None,
    ) -> None:
        """By default the scheduler is the one that the policy names, and the clock is the scheduler's."""
        scheduler = scheduler or schedulers.connect(policy)
        commands = Commands(store.path.with_name(f"{store.path.name}.actions"))
        super().__init__(
            policy, scheduler, commands, clock or (scheduler.now_s if scheduler else time.time), leaves or {}
        )
        self._store = store
        self._lock = threading.RLock()
        self._cursor = health.read_cursor(store)
        self._deferred: list[Finding] = []

    def use_policy(self, policy: PolicyConfig) -> None:
        """It keeps its scheduler."""
        with self._lock:
            self._policy, self._actuator = policy, replace(self._actuator, policy=policy)

    def tick(self, is_fresh: Callable[[str], bool] = lambda _: True) -> None:
        """A finding is deferred until its job has caught up: until then an open one may be long over."""
        with self._lock:
            self._act()
            polled_s, fleet = time.time(), health.load_fleet(self._store)
            updated_s = self.clock() - self._policy.max_evidence_age_s
            joined = {name for incident in fleet.memory.incidents for name in incident.findings}
            findings: list[Finding] = []
            deferred: list[Finding] = []
            for one in health.findings_to_assess(self._store, self._cursor, updated_s):
                is_history = unix_s(one.updated_at) < updated_s
                (findings if is_history or one.id in joined or is_fresh(_key(one)) else deferred).append(one)
            self._deferred = deferred
            self._decide(fleet, findings)
            self._cursor = health.Cursor(polled_s - health.OVERLAP_S, [one.id for one in deferred])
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
            incident, live = self._findings_for(order) if order.is_review else ([], [])
            decision = orders.apply_order(fleet, order, self._policy, self.clock(), incident, live)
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
            self._commit(fleet, outcomes.accept_verdicts(fleet, named, seen, self._policy, self.clock()))
            self.tick(lambda _: False)
            return verdicts

    def _findings_for(self, order: Order) -> tuple[list[Finding], list[Finding]]:
        """Those of its incident, with its own first; and all that the policy holds to be open."""
        if not order.finding:
            raise LaggardError("say which finding: give its id, or the start of it")
        own = self._store.finding(order.finding)
        others = [one for one in views.incident_findings(self._store, own) if one.id != own.id]
        updated_s = self.clock() - self._policy.max_evidence_age_s
        live = health.findings_to_assess(self._store, health.Cursor(time.time()), updated_s)
        return [own, *others], [one for one in live if one.status == "open"]

    def _load(self) -> Fleet:
        return health.load_fleet(self._store)

    def _commit(self, fleet: Fleet, decision: Decision) -> None:
        health.commit(self._store, fleet, decision)
        for entry in decision.entries:
            if entry.event != "past":
                log.info("%s %s: %s", entry.node or "fleet", entry.event, entry.reason)

    def _judge(self, readings: SweepReadings) -> list[SweepVerdict]:
        readings = replace(readings, leaves=readings.leaves or self.leaves)
        verdicts = judge(readings, self._policy.sweep, health.read_measurements(self._store))
        passed = {verdict.node for verdict in verdicts if verdict.verdict == "pass"}
        good = [one for one in readings.measurements if passed.issuperset(one.nodes)]
        health.write_measurements(self._store, good)
        return verdicts

    def _latest_attempts(self, findings: Sequence[Finding]) -> dict[str, JobSummary]:
        return health.latest_attempts(self._store, (finding.job for finding in findings))

    def _gpu_uuids(self, findings: Sequence[Finding]) -> dict[tuple[str, str], dict[int, str]]:
        return health.gpu_uuids(self._store, findings)

    def _machines(self, fleet: Fleet) -> dict[str, Machine] | None:
        if self.scheduler:
            return super()._machines(fleet)
        busy = health.busy_by_node(self._store, time.time() - self._policy.max_evidence_age_s)
        drains = {node.name: node.drain for node in fleet.nodes.values()}
        return {name: Machine(not busy.get(name), drains.get(name, "none")) for name in busy | drains}


def _key(finding: Finding) -> str:
    """The key of the messages that it came from."""
    return finding.job or min(finding.nodes, default="")
