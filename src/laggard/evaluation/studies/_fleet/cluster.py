"""The cluster's ground truth: its faults, its jobs, and the operators who handle what automation does not."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from itertools import count

import numpy as np

from laggard.evaluation.studies._fleet import assumptions as assumed
from laggard.evaluation.studies._fleet.assumptions import NODES_PER_JOB
from laggard.evaluation.studies._fleet.episodes import Detection, Episodes
from laggard.evaluation.studies._fleet.faults import FaultSchedule, ScheduledFault
from laggard.evaluation.studies._fleet.jobs import ActiveFault, StudyJob
from laggard.evaluation.studies._fleet.management import Management
from laggard.schema.findings import Action, Finding

# The detectors are still heard for this long after a pause.
_AFTER_A_PAUSE_S = 40


class StudyCluster:
    def __init__(
        self, run: FaultSchedule, management: Management, episodes: Episodes, hand_over: Callable[[str], None]
    ) -> None:
        """`hand_over` is how a person gives a node to the lifecycle."""
        self._management, self._episodes, self._hand_over = management, episodes, hand_over
        self.now_s = 0.0
        self.nodes = [f"n{number}" for number in range(run.jobs * NODES_PER_JOB + assumed.SPARES)]
        self.jobs = [
            StudyJob(f"job{at}", self.nodes[at * NODES_PER_JOB :][:NODES_PER_JOB]) for at in range(run.jobs)
        ]
        self.pool = self.nodes[run.jobs * NODES_PER_JOB :]
        """The nodes of no job, longest idle first."""
        self.faults: dict[str, list[ScheduledFault]] = defaultdict(list)
        self.failures, self.incidents, self.human_s = 0, 0, 0.0
        self._caught: Counter[ScheduledFault] = Counter()
        self._chance = {fault: np.random.default_rng(fault.seed) for fault in run.faults}
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._order = count()
        for fault in run.faults:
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

    def shows_in_sweep(self, fault: ScheduledFault, seconds: float) -> bool:
        return fault.nature != "flaky" or self._chance[fault].exponential(assumed.FLAKY_IN_SWEEP_S) < seconds

    def repair(self, node: str, rung: int = len(assumed.REPAIRS_S)) -> None:
        self.faults[node] = [fault for fault in self.faults[node] if fault.cured_by > rung]

    def restart(self, job: StudyJob) -> float:
        """Returns the time that this costs a job that was running."""
        if job.phase in ("queue", "restart"):
            return 0
        was_running = job.phase == "running"
        lost_s = job.stop("queue")
        job.active_faults.clear()
        self.incidents += was_running
        return (lost_s + assumed.RESTART_S) * was_running

    def place_jobs(self, usable: Callable[[str], bool], out: Callable[[str], bool]) -> None:
        for job in self.jobs:
            if job.phase != "queue":
                continue
            for place, node in enumerate(job.nodes):
                if (out(node) or node in job.left_out) and (spare := next(filter(usable, self.pool), None)):
                    self.pool.remove(spare)
                    self.pool.append(node)
                    job.nodes[place] = spare
            if all(map(usable, job.nodes)):
                job.phase, job.left_out = "restart", set()
                self.after(assumed.RESTART_S, partial(self._start, job))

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
        people, sight = self._management.people, self._management.sight
        slowdown = 1 if fault.case.stops_job or fault.case.pauses_job else self._episodes.slowdown(fault.case)
        detections = self._episodes.detections(fault.case, from_the_start) if sight == "detectors" else []
        if sight == "perfect" and fault.nature == "lasting":
            detections = [Detection(0, [_true_finding(fault, slowdown)])]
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
            self._diagnosed(job, node, fault, self._management.people.slowdown_s)

    def _fail(self, job: StudyJob, node: str, fault: ScheduledFault) -> None:
        job.stop("detection")
        self.failures, self.incidents = self.failures + 1, self.incidents + 1
        people, crashed = self._management.people, fault.case.spec["kind"] == "crash"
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
            if (
                self._caught[fault] > 1
            ):  # An operator who finds the same fault twice repairs it, whatever the tests say.
                self.repair(node)
            self._hand_over(node)
        self.restart(job)


def _true_finding(fault: ScheduledFault, slowdown: float) -> Finding:
    node = f"node{fault.case.node}"
    pays = (1 - 1 / slowdown) * assumed.DAY_S > assumed.RESTART_S
    action: Action = "restart_now" if pays else "watch"
    return Finding(
        kind="rank_slow", cause="gpu", nodes=[node], job_slowdown=slowdown, action=action, summary=""
    )
