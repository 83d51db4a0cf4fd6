"""Runs the real policy on the emulated cluster, in the place of the server's loop."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from laggard.evaluation.studies._fleet import assumptions as assumed
from laggard.evaluation.studies._fleet.assumptions import DAY_S, NODES_PER_JOB
from laggard.evaluation.studies._fleet.cluster import StudyCluster
from laggard.evaluation.studies._fleet.episodes import Episodes
from laggard.evaluation.studies._fleet.faults import FaultSchedule
from laggard.evaluation.studies._fleet.jobs import StudyJob
from laggard.evaluation.studies._fleet.management import Management
from laggard.health import orders, outcomes
from laggard.health.evidence import is_worth_acting_on
from laggard.health.policy import decide
from laggard.schema.findings import Finding, JobSummary, timestamp
from laggard.schema.node_health import (
    Action,
    Decision,
    Entry,
    Fleet,
    Machine,
    Observation,
    Order,
    Outcome,
    SweepResult,
    SweepVerdict,
)
from laggard.schema.progress import OnProgress

_EPOCH_S = 1_767_225_600
_BUSY_TICK_S, _QUIET_TICK_S = 30, 3600
_RANKS = NODES_PER_JOB * assumed.GPUS_PER_NODE
_HEALTHY_SWEEPS = 16
_MACHINES = {
    (idle, ours): Machine(idle, "ours" if ours else "none")
    for idle in (False, True)
    for ours in (False, True)
}


@dataclass
class RunTotals:
    jobs: list[StudyJob]
    seconds: float
    failures: int
    incidents: int
    human_s: float
    evictions: int
    wrong_evictions: int
    """Automatic ones, of a node with no lasting fault."""
    wrongly_left_out: int
    """Nodes with no lasting fault that were kept from one job's restart, and stayed in service."""
    wrong_gpu_s: float
    """The time of healthy nodes out of service, and of the running jobs restarted for healthy nodes."""

    def share(self, part: str) -> float:
        return sum(job.spent_s[part] for job in self.jobs) / (self.seconds * len(self.jobs))

    @property
    def goodput(self) -> float:
        return sum(job.work_s for job in self.jobs) / (self.seconds * len(self.jobs))


class Operation:
    def __init__(self, run: FaultSchedule, management: Management, episodes: Episodes) -> None:
        self._management, self._policy, self._episodes = management, management.policy(), episodes
        self._end_s = run.days * DAY_S
        self._cluster = StudyCluster(run, management, episodes, partial(self._say, "adopt"))
        self._fleet = Fleet()
        self._drained: set[str] = set()
        self._started: set[str] = set()
        self._wronged_s: dict[str, float] = {}
        self._wrongly_left_out = 0
        self._evictions, self._wrong_evictions, self._wrong_gpu_s, self._sweeps = 0, 0, 0.0, 0

    @property
    def _now_s(self) -> float:
        return _EPOCH_S + self._cluster.now_s

    def run(self) -> RunTotals:
        cluster, until_s = self._cluster, 0.0
        while cluster.now_s < self._end_s:
            cluster.advance(min(until_s, self._end_s))
            before = None
            while before != (self._fleet.nodes, self._fleet.pending):
                before = self._fleet.nodes, self._fleet.pending
                seen = self._observe()
                self._apply(decide(self._fleet, seen, self._policy, self._now_s))
                self._act()
            waits_s = [node.due_s - self._now_s for node in self._fleet.nodes.values() if node.out]
            tick_s = (
                _BUSY_TICK_S
                if any(is_worth_acting_on(one, self._policy) for one in seen.findings)
                else _QUIET_TICK_S
            )
            until_s = cluster.now_s + min([tick_s, *(math.ceil(wait_s) for wait_s in waits_s if wait_s > 0)])
        counts = cluster.failures, cluster.incidents, cluster.human_s, self._evictions, self._wrong_evictions
        return RunTotals(cluster.jobs, self._end_s, *counts, self._wrongly_left_out, self._wrong_gpu_s)

    def _borrowed(self) -> set[str]:
        return {
            name
            for action in self._fleet.pending.values()
            if action.kind == "sweep"
            for name in (action.node, *action.others)
        }

    def _observe(self) -> Observation:
        cluster, borrowed = self._cluster, self._borrowed()
        busy = borrowed.union(*(job.nodes for job in cluster.jobs if job.phase != "queue"))
        return Observation(
            [finding for job in cluster.jobs for finding in self._findings(job)],
            {
                job.name: JobSummary(
                    job=job.name,
                    attempt=job.attempt,
                    verdict="unknown",
                    ranks=_RANKS,
                    nodes=NODES_PER_JOB,
                    steps=0,
                )
                for job in cluster.jobs
            },
            checkpoints_s={job.name: _EPOCH_S + job.checkpoint_s for job in cluster.jobs},
            machines={name: _MACHINES[name not in busy, name in self._drained] for name in cluster.nodes},
            spares=len(set(cluster.pool) - self._drained - borrowed),
        )

    def _findings(self, job: StudyJob) -> Iterator[Finding]:
        """The detectors' latest findings on a fault are reused for as long as it affects the job."""
        for fault, active in job.active_faults.items():
            past = [one for one in active.detections if active.began_s + one.after_s <= self._cluster.now_s]
            if not past or (job.phase != "running" and not fault.case.stops_job):
                continue
            # The case's nodes are rotated, so that its faulty node is the one that has the fault here.
            turn = job.nodes.index(active.node) - fault.case.node
            for finding in past[-1].findings:
                first = next(one for one in past if any(other.id == finding.id for other in one.findings))
                yield replace(
                    finding,
                    id=f"{job.name}/{job.attempt}/{fault.seed}/{finding.id}",
                    job=job.name,
                    attempt=job.attempt,
                    nodes=_turned(finding.nodes, job, turn),
                    suspects=_turned(finding.suspects, job, turn),
                    ranks=[(rank + turn * assumed.GPUS_PER_NODE) % _RANKS for rank in finding.ranks],
                    started_at=_stamp(_EPOCH_S + active.began_s),
                    detected_at=_stamp(_EPOCH_S + active.began_s + first.after_s),
                    updated_at=_stamp(self._now_s),
                )

    def _apply(self, decision: Decision) -> None:
        self._fleet = decision.fleet
        for entry in decision.entries:
            self._count(entry)
            if entry.event in ("held", "retired", "breaker_tripped"):
                people = self._management.people
                self._cluster.human_s += people.manual_task_s
                wait_s = assumed.NEW_PARTS_S if entry.node else people.manual_task_s
                self._cluster.after(people.manual_wait_s + wait_s, partial(self._do_manual_task, entry.node))

    def _count(self, entry: Entry) -> None:
        by_sweep = entry.who == "sweep" and entry.node not in self._drained
        if entry.event == "left_out":
            self._wrongly_left_out += not self._cluster.faults[entry.node]
        elif entry.event == "quarantined" and (entry.finding or by_sweep):
            self._evictions += 1
            if not self._cluster.faults[entry.node]:
                self._wrong_evictions += 1
                self._wronged_s[entry.node] = self._now_s
        elif entry.resolved and entry.node in self._wronged_s:
            self._wrong_gpu_s += (self._now_s - self._wronged_s.pop(entry.node)) * assumed.GPUS_PER_NODE

    def _do_manual_task(self, node: str) -> None:
        if node:
            self._cluster.repair(node)
        self._say("adopt" if node else "reset", node)

    def _say(self, verb: Literal["adopt", "reset"], node: str) -> None:
        self._apply(
            orders.apply_order(
                self._fleet, Order(verb, "person", "emulated", node), self._policy, self._now_s
            )
        )

    def _act(self) -> None:
        cluster = self._cluster
        for action in list(self._fleet.pending.values()):
            if action.id in self._started:
                continue
            self._started.add(action.id)
            if action.kind in ("sweep", "repair"):
                seconds = action.seconds or assumed.REPAIRS_S[action.repair]
                cluster.after(seconds, partial(self._finish, action))
                continue
            if action.kind == "restart":
                job = next(job for job in cluster.jobs if job.name == action.job)
                cost_s, job.left_out = cluster.restart(job), set(action.others)
                if not any(cluster.faults[name] for name in action.others):
                    self._wrong_gpu_s += cost_s * _RANKS
            else:
                (self._drained.add if action.kind == "drain" else self._drained.discard)(action.node)
            self._settle(action, Outcome("done"))
        taken = self._drained | self._borrowed()
        cluster.place_jobs(lambda name: name not in taken, self._drained.__contains__)

    def _finish(self, action: Action) -> None:
        if action.kind == "repair":
            self._cluster.repair(action.node, list(assumed.REPAIRS_S).index(action.repair))
            self._settle(action, Outcome("done"))
        else:
            verdict = SweepVerdict(action.node, self._sweep(action), "", self._policy.sweep.required)
            self._settle(action, Outcome("done", verdicts=(verdict,)))

    def _sweep(self, action: Action) -> SweepResult:
        faults = self._cluster.faults[action.node]
        if self._management.sweep == "perfect":
            return "fail" if faults else "pass"
        shown = tuple(fault.case for fault in faults if self._cluster.shows_in_sweep(fault, action.seconds))
        self._sweeps += 1
        seed = shown[0].seed if shown else self._sweeps % _HEALTHY_SWEEPS
        return self._management.verdict(self._episodes.sweep(shown, action.seconds, seed))

    def _settle(self, action: Action, outcome: Outcome) -> None:
        self._apply(
            outcomes.settle(self._fleet, {action.id: outcome}, Observation(), self._policy, self._now_s)
        )


def _turned(names: list[str], job: StudyJob, turn: int) -> list[str]:
    return [job.nodes[(int(name.removeprefix("node")) + turn) % NODES_PER_JOB] for name in names]


def _stamp(unix_s: float) -> str | None:
    return timestamp(round(unix_s * 1e9))


def operate(
    runs: Sequence[FaultSchedule], ways: Sequence[Management], on_progress: OnProgress
) -> dict[str, list[RunTotals]]:
    """For each way to manage the cluster, one tally for each run."""
    tallies: dict[str, list[RunTotals]] = {way.name: [] for way in ways}
    for number, run in enumerate(runs):
        episodes = Episodes()
        for index, way in enumerate(ways):
            on_progress(f"run {number + 1}: {way.name}", number * len(ways) + index, len(runs) * len(ways))
            tallies[way.name].append(Operation(run, way, episodes).run())
    return tallies
