"""The cluster's ground truth: its faults, its jobs, and the operators who handle what automation does not."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count

import numpy as np

from laggard.evaluation.studies._fleet import assumptions as assumed
from laggard.evaluation.studies._fleet.assumptions import NODES_PER_JOB, RANKS
from laggard.evaluation.studies._fleet.episodes import Detection, Episodes
from laggard.evaluation.studies._fleet.faults import FaultSchedule, ScheduledFault
from laggard.evaluation.studies._fleet.jobs import ActiveFault, StudyJob
from laggard.evaluation.studies._fleet.management import Management
from laggard.health.schedulers.emulated import ClusterModel, QueueEntry, with_spares
from laggard.schema.findings import Action, Finding, timestamp
from laggard.schema.node_health import SweepReadings

# The detectors are still heard for this long after a pause.
_AFTER_A_PAUSE_S = 40
_EPOCH_S = 1_767_225_600


class StudyCluster(ClusterModel):
    def __init__(
        self,
        run: FaultSchedule,
        management: Management,
        episodes: Episodes,
        diagnosed: Callable[[str, str | None], None],
    ) -> None:
        """`diagnosed` is told when a person has found what ails a job, with the node if one is at fault."""
        self._management, self._episodes, self._tell = management, episodes, diagnosed
        self._conditions, self.now_s = management.conditions, 0.0
        self.nodes = [f"n{number}" for number in range(run.jobs * NODES_PER_JOB + assumed.SPARES)]
        self.jobs = [
            StudyJob(
                f"job{at}", [*self.nodes[at * NODES_PER_JOB :][:NODES_PER_JOB]], self._conditions.checkpoint_s
            )
            for at in range(run.jobs)
        ]
        self.faults: dict[str, list[ScheduledFault]] = defaultdict(list)
        self.failures, self.incidents, self.human_s = 0, 0, 0.0
        self._caught: Counter[ScheduledFault] = Counter()
        self._chance = {fault: np.random.default_rng(fault.seed) for fault in run.faults}
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._order = count()
        for fault in run.faults:
            if fault.nature != "lasting" or fault.lot < self._conditions.lasting_share:
                self.after(fault.time_s, partial(self._arrive, fault))
        for job in self.jobs:
            self.after(0, partial(self._start, job))

    def after(self, seconds: float, event: Callable[[], object]) -> None:
        heapq.heappush(self._events, (self.now_s + seconds, next(self._order), event))

    def advance(self, until_s: float) -> None:
        """To the next event, or to `until_s` if that comes first."""
        self.now_s = min(until_s, self._events[0][0]) if self._events else until_s
        for job in self.jobs:
            job.advance(self.now_s)
        while self._events and self._events[0][0] <= self.now_s:
            heapq.heappop(self._events)[2]()

    def job(self, name: str) -> StudyJob:
        return next(job for job in self.jobs if job.name == name)

    def findings(self) -> list[Finding]:
        return [finding for job in self.jobs for finding in self._findings(job)]

    def clock_s(self) -> float:
        return _EPOCH_S + self.now_s

    def queue(self) -> dict[str, QueueEntry]:
        return {
            job.name: QueueEntry(
                job.nodes,
                "queued" if job.phase == "queue" else "running",
                _EPOCH_S + job.started_s,
                _EPOCH_S + job.checkpoint_s,
            )
            for job in self.jobs
        }

    def stop(self, job: str) -> None:
        stopped = self.job(job)
        self.incidents += stopped.phase == "running"
        stopped.stop("queue")
        stopped.active_faults.clear()

    def start(self, job: str, free: Sequence[str]) -> str | None:
        queued = self.job(job)
        if (nodes := with_spares(queued.nodes, free)) is None:
            return None
        queued.nodes, queued.phase, queued.started_s = nodes, "restart", self.now_s
        self.after(self._conditions.restart_s, partial(self._start, queued))
        return "is restarted"

    def sweep(self, nodes: Sequence[str], seconds: float) -> SweepReadings:
        shown = {node: tuple(f.case for f in self.faults[node] if self._shows(f, seconds)) for node in nodes}
        return SweepReadings(self._episodes.sweep(shown, seconds))

    def repair_s(self, repair: str) -> float:
        return assumed.REPAIRS_S[repair]

    def repair(self, node: str, repair: str = "") -> None:
        """With no `repair`, the node gets new parts."""
        rung = [*assumed.REPAIRS_S, ""].index(repair)
        self.faults[node] = [fault for fault in self.faults[node] if fault.cured_by > rung]

    def _shows(self, fault: ScheduledFault, seconds: float) -> bool:
        return fault.nature != "flaky" or self._chance[fault].exponential(assumed.FLAKY_IN_SWEEP_S) < seconds

    def _findings(self, job: StudyJob) -> Iterator[Finding]:
        """The detectors' latest findings on a fault are reused for as long as it affects the job."""
        for fault, active in job.active_faults.items():
            past = [one for one in active.detections if active.began_s + one.after_s <= self.now_s]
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
                    ranks=[(rank + turn * assumed.GPUS_PER_NODE) % RANKS for rank in finding.ranks],
                    started_at=_stamp(active.began_s),
                    detected_at=_stamp(active.began_s + first.after_s),
                    updated_at=_stamp(self.now_s),
                )

    def _start(self, job: StudyJob) -> None:
        job.phase, job.attempt, job.checkpoint_s = "running", job.attempt + 1, self.now_s
        for node in job.nodes:
            for fault in self.faults[node]:
                if fault.nature == "flaky":
                    self._while(
                        job, self._chance[fault].exponential(assumed.FLAKY_IN_JOB_S), self._feel, node, fault
                    )
                else:
                    self._feel(job, node, fault, from_the_start=not fault.case.stops_job)

    def _arrive(self, fault: ScheduledFault) -> None:
        job = self.jobs[fault.place // NODES_PER_JOB]
        node = job.nodes[fault.place % NODES_PER_JOB]
        if fault.nature in ("passing", "pause"):
            self.after(
                fault.lasts_s + _AFTER_A_PAUSE_S * (fault.nature == "pause"),
                lambda: job.active_faults.pop(fault, None),
            )
        elif fault.nature != "software":
            self.faults[node].append(fault)
        self._feel(job, node, fault)

    def _while(self, job: StudyJob, seconds: float, event: Callable[..., None], *arguments: object) -> None:
        """Later, unless the job has been restarted by then."""
        attempt = job.attempt

        def if_still_there() -> None:
            if job.attempt == attempt and job.phase not in ("queue", "restart"):
                event(job, *arguments)

        self.after(seconds, if_still_there)

    def _feel(self, job: StudyJob, node: str, fault: ScheduledFault, from_the_start: bool = False) -> None:
        if job.phase != "running":
            return
        people, sight = self._conditions.people, self._management.sight
        slowdown = 1 if fault.case.stops_job or fault.case.pauses_job else self._episodes.slowdown(fault.case)
        detections = []
        if sight == "detectors":
            detections = self._episodes.detections(fault.case, from_the_start, self._management.transfers)
        elif sight == "perfect" and fault.nature == "lasting":
            detections = [Detection(0, [_true_finding(fault, slowdown, self._conditions.restart_s)])]
        job.active_faults[fault] = ActiveFault(node, self.now_s, detections, slowdown)
        for detection in detections:
            self.after(detection.after_s, lambda: None)
        if fault.case.stops_job:
            self._fail(job, node, fault)
        elif fault.nature == "lasting" and slowdown >= people.notices_slowdown:
            # A restart does not make a person forget that the job is slow.
            self.after(people.notices_after_s + people.slowdown_s, partial(self._noticed, job, node, fault))

    def _noticed(self, job: StudyJob, node: str, fault: ScheduledFault) -> None:
        if fault in job.active_faults:
            self._diagnosed(job, node, fault, self._conditions.people.slowdown_s)

    def _fail(self, job: StudyJob, node: str, fault: ScheduledFault) -> None:
        job.stop("detection")
        self.failures, self.incidents = self.failures + 1, self.incidents + 1
        people, crashed = self._conditions.people, fault.case.spec["kind"] == "crash"
        silent_s, human_s = (
            (assumed.TEARDOWN_S, people.crash_s) if crashed else (assumed.TIMEOUT_S, people.hang_s)
        )
        if self._management.sight == "perfect":
            silent_s = human_s = 0
        self._while(job, silent_s, lambda job: setattr(job, "phase", "diagnosis"))
        self._while(job, silent_s + human_s, self._diagnosed, node, fault, human_s)

    def _diagnosed(self, job: StudyJob, node: str, fault: ScheduledFault, human_s: float) -> None:
        self.human_s += human_s
        if fault.nature != "software":
            self._caught[fault] += 1
            # An operator who finds the same fault twice repairs it, whatever the tests say.
            if self._caught[fault] > 1:
                self.repair(node)
        self._tell(job.name, None if fault.nature == "software" else node)


def _turned(names: list[str], job: StudyJob, turn: int) -> list[str]:
    return [job.nodes[(int(name.removeprefix("node")) + turn) % NODES_PER_JOB] for name in names]


def _stamp(seconds: float) -> str | None:
    return timestamp(round((_EPOCH_S + seconds) * 1e9))


def _true_finding(fault: ScheduledFault, slowdown: float, restart_s: float) -> Finding:
    node = f"node{fault.case.node}"
    pays = (1 - 1 / slowdown) * assumed.DAY_S > restart_s
    action: Action = "restart_now" if pays else "watch"
    return Finding(
        kind="rank_slow", cause="gpu", nodes=[node], job_slowdown=slowdown, action=action, summary=""
    )
