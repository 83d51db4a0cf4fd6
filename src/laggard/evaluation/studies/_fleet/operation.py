"""Runs the server's own loop on the study's cluster, and counts what it does."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from laggard.evaluation.studies._fleet import assumptions as assumed
from laggard.evaluation.studies._fleet.assumptions import DAY_S, NODES_PER_JOB, RANKS
from laggard.evaluation.studies._fleet.cluster import StudyCluster
from laggard.evaluation.studies._fleet.episodes import Episodes
from laggard.evaluation.studies._fleet.faults import FaultSchedule
from laggard.evaluation.studies._fleet.jobs import StudyJob
from laggard.evaluation.studies._fleet.management import Management
from laggard.health import orders
from laggard.health.controller import Controller
from laggard.health.evidence import is_worth_acting_on
from laggard.health.schedulers.emulated import EmulatedScheduler
from laggard.schema.findings import Finding, JobSummary
from laggard.schema.node_health import Action, Decision, Entry, Fleet, Order, SweepReadings, SweepVerdict
from laggard.schema.progress import OnProgress

_BUSY_TICK_S, _QUIET_TICK_S = 30, 3600


@dataclass
class RunTotals:
    jobs: list[StudyJob]
    seconds: float
    failures: int = 0
    incidents: int = 0
    human_s: float = 0
    evictions: int = 0
    wrong_evictions: int = 0
    """Automatic ones, of a node with no lasting fault."""
    wrongly_left_out: int = 0
    """Nodes with no lasting fault that were kept from one job's restart, and stayed in service."""
    wrong_gpu_s: float = 0
    """The time of healthy nodes out of service, and of the running jobs restarted for healthy nodes."""

    def share(self, part: str) -> float:
        return sum(job.spent_s[part] for job in self.jobs) / (self.seconds * len(self.jobs))

    @property
    def goodput(self) -> float:
        return sum(job.work_s for job in self.jobs) / (self.seconds * len(self.jobs))


class Operation(Controller):
    """The fleet's state stays in memory, and the loop ticks only when something can have changed."""

    def __init__(self, run: FaultSchedule, management: Management, episodes: Episodes) -> None:
        self._management, self._fleet = management, Fleet()
        self._cluster = StudyCluster(run, management, episodes, self._diagnosed)
        self._emulator = EmulatedScheduler(self._cluster)
        super().__init__(management.policy(), self._emulator, None, self._emulator.now_s, {})
        self._totals = RunTotals(self._cluster.jobs, run.days * DAY_S)
        self._wronged_s: dict[str, float] = {}

    def run(self) -> RunTotals:
        cluster, totals, wait_s = self._cluster, self._totals, 0.0
        while cluster.now_s < totals.seconds:
            cluster.advance(min(cluster.now_s + wait_s, totals.seconds))
            before = None
            while before != (self._fleet.nodes, self._fleet.pending):
                before = self._fleet.nodes, self._fleet.pending
                self._emulator.catch_up()
                self._act()
                self._decide(self._fleet, findings := cluster.findings())
            is_busy = any(is_worth_acting_on(finding, self._policy) for finding in findings)
            due_s = [self._emulator.next_end_s or 0, *(n.due_s for n in self._fleet.nodes.values() if n.out)]
            waits_s = (math.ceil(time_s - self.clock()) for time_s in due_s if time_s > self.clock())
            wait_s = min([_BUSY_TICK_S if is_busy else _QUIET_TICK_S, *waits_s])
        totals.failures, totals.incidents = cluster.failures, cluster.incidents
        totals.human_s += cluster.human_s
        return totals

    def _load(self) -> Fleet:
        return self._fleet

    def _commit(self, fleet: Fleet, decision: Decision) -> None:
        self._fleet = decision.fleet
        for key, action in decision.fleet.pending.items():
            if action.kind == "restart" and key not in fleet.pending:
                self._count_restart(action)
        for entry in decision.entries:
            self._count(entry, was_out=entry.node in fleet.nodes and fleet.nodes[entry.node].out)
            if entry.event in ("held", "retired", "breaker_tripped"):
                people = self._management.conditions.people
                self._totals.human_s += people.manual_task_s
                wait_s = assumed.NEW_PARTS_S if entry.node else people.manual_task_s
                self._cluster.after(people.manual_wait_s + wait_s, partial(self._do_manual_task, entry.node))

    def _judge(self, readings: SweepReadings) -> list[SweepVerdict]:
        return self._management.judge(readings, lambda node: bool(self._cluster.faults[node]))

    def _latest_attempts(self, findings: Sequence[Finding]) -> dict[str, JobSummary]:
        summary = partial(JobSummary, verdict="unknown", ranks=RANKS, nodes=NODES_PER_JOB, steps=0)
        return {job.name: summary(job=job.name, attempt=job.attempt) for job in self._cluster.jobs}

    def _count_restart(self, action: Action) -> None:
        job = self._cluster.job(action.job)
        if job.phase == "running" and not any(self._cluster.faults[name] for name in action.others):
            self._totals.wrong_gpu_s += (job.unsaved_s + self._management.conditions.restart_s) * RANKS

    def _count(self, entry: Entry, was_out: bool) -> None:
        totals, is_healthy = self._totals, not self._cluster.faults[entry.node]
        if entry.event == "left_out":
            totals.wrongly_left_out += is_healthy
        elif entry.event == "quarantined" and (entry.finding or (entry.who == "sweep" and not was_out)):
            totals.evictions += 1
            if is_healthy:
                totals.wrong_evictions += 1
                self._wronged_s[entry.node] = entry.time_s
        elif entry.resolved and entry.node in self._wronged_s:
            totals.wrong_gpu_s += (entry.time_s - self._wronged_s.pop(entry.node)) * assumed.GPUS_PER_NODE

    def _diagnosed(self, job: str, node: str | None) -> None:
        """A person hands the node that they found to the lifecycle, and restarts the job."""
        if node:
            self._say("adopt", node)
        self._emulator.requeue(job, (), self.clock())

    def _do_manual_task(self, node: str) -> None:
        if node:
            self._cluster.repair(node)
        self._say("adopt" if node else "reset", node)

    def _say(self, verb: Literal["adopt", "reset"], node: str) -> None:
        order = Order(verb, "person", "emulated", node)
        self._commit(self._fleet, orders.apply_order(self._fleet, order, self._policy, self.clock()))
        self._act()


def operate(
    runs: Sequence[FaultSchedule], ways: Sequence[Management], on_progress: OnProgress
) -> dict[Management, list[RunTotals]]:
    """For each way to manage the cluster, one tally for each run."""
    tallies: dict[Management, list[RunTotals]] = {way: [] for way in ways}
    for number, run in enumerate(runs):
        episodes = Episodes()
        for index, way in enumerate(tallies):
            on_progress(
                f"run {number + 1}: {way.name}", number * len(tallies) + index, len(runs) * len(tallies)
            )
            tallies[way].append(Operation(run, way, episodes).run())
    return tallies
