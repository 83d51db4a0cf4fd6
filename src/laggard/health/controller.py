"""The loop of deciding and acting, for the server, a managed emulation and the studies alike.

The order is the guarantee: a decision is committed with its actions, then the actions are carried out, and
then their outcomes are committed. After a crash in between, the same actions are asked for again, and each
one finds out for itself whether it has already happened.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from laggard.health import outcomes
from laggard.health.actuator import Actuator
from laggard.health.commands import Commands
from laggard.health.evidence import accused, network_suspects
from laggard.health.policy import decide
from laggard.health.schedulers.base import Scheduler, SchedulerError
from laggard.schema.config.policy import PolicyConfig
from laggard.schema.findings import Finding, JobSummary
from laggard.schema.node_health import Decision, Fleet, Machine, Observation, SweepReadings, SweepVerdict

log = logging.getLogger(__name__)


class Controller(ABC):
    """A subclass says where the fleet's state is kept, and which findings are assessed."""

    def __init__(
        self,
        policy: PolicyConfig,
        scheduler: Scheduler | None,
        commands: Commands | None,
        clock: Callable[[], float],
        leaves: dict[str, list[str]],
    ) -> None:
        """`leaves` gives the leaf of each rail of each node. `commands` runs those that the policy has."""
        self._policy, self.scheduler, self._commands = policy, scheduler, commands
        self.clock, self.leaves = clock, leaves
        self._actuator = Actuator(policy, scheduler, commands, self._judge)
        self.scheduler_up = True

    @abstractmethod
    def _load(self) -> Fleet: ...

    @abstractmethod
    def _commit(self, fleet: Fleet, decision: Decision) -> None: ...

    @abstractmethod
    def _judge(self, readings: SweepReadings) -> list[SweepVerdict]: ...

    @abstractmethod
    def _latest_attempts(self, findings: Sequence[Finding]) -> Mapping[str, JobSummary]: ...

    def _gpu_uuids(self, findings: Sequence[Finding]) -> Mapping[tuple[str, str], Mapping[int, str]]:
        return {}

    def _decide(self, fleet: Fleet, findings: Sequence[Finding]) -> None:
        self._commit(fleet, decide(fleet, self._observe(fleet, findings), self._policy, self.clock()))

    def _act(self) -> None:
        fleet = self._load()
        self._actuator.cancel_all_but(fleet.pending)
        if not self._policy.acts:
            return
        due = [action for action in fleet.pending.values() if action.retry_s <= self.clock()]
        done = {action.id: outcome for action in due if (outcome := self._actuator.carry_out(action))}
        if done:
            seen = self._observe(fleet, [], ask=any(outcome.verdicts for outcome in done.values()))
            self._commit(fleet, outcomes.settle(fleet, done, seen, self._policy, self.clock()))

    def _observe(self, fleet: Fleet, findings: Sequence[Finding], ask: bool | None = None) -> Observation:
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
        if self.scheduler and machines is not None:
            spares = sum(machine.idle and machine.drain == "none" for machine in machines.values())
        return Observation(
            findings,
            self._latest_attempts(findings),
            self._gpu_uuids(blaming),
            self._checkpoints({finding.job for finding in blaming}),
            machines,
            spares,
            self.leaves,
        )

    def _machines(self, fleet: Fleet) -> dict[str, Machine] | None:
        try:
            machines = self.scheduler.machines() if self.scheduler else None
        except SchedulerError as error:
            if self.scheduler_up:
                log.warning("%s; no node is swept or returned until it answers", error)
            self.scheduler_up = False
            return None
        self.scheduler_up = True
        return machines

    def _checkpoints(self, jobs: set[str]) -> dict[str, float]:
        times = dict(self.scheduler.checkpoints_s()) if self.scheduler and jobs else {}
        if template := self._policy.restart.checkpoint_file:
            for job in jobs:
                with suppress(OSError, ValueError):
                    times[job] = Path(template.replace("{job}", job)).stat().st_mtime
        return times
