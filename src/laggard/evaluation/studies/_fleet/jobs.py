"""One job's progress, and where its time goes."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal

from laggard.evaluation.studies._fleet.assumptions import DAY_S
from laggard.evaluation.studies._fleet.episodes import Detection
from laggard.evaluation.studies._fleet.faults import ScheduledFault

Phase = Literal["running", "detection", "diagnosis", "queue", "restart"]


@dataclass(frozen=True)
class ActiveFault:
    """A fault that affects the current attempt."""

    node: str
    began_s: float
    detections: list[Detection]
    slowdown: float = 1


@dataclass
class StudyJob:
    name: str
    nodes: list[str]
    checkpoint_every_s: float
    phase: Phase = "restart"
    attempt: int = -1
    active_faults: dict[ScheduledFault, ActiveFault] = field(default_factory=dict)
    started_s: float = 0
    """When it last got its nodes."""
    time_s: float = 0
    work_s: float = 0
    """At full speed. A checkpoint is written at each multiple of `checkpoint_every_s`."""
    checkpoint_s: float = 0
    spent_s: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """By phase, and `lost_work`."""
    days: dict[int, list[float]] = field(default_factory=dict)
    """The time spent running on each day, and the work done in it."""

    @property
    def slowdown(self) -> float:
        """The step time is that of the slowest rank."""
        return max((active.slowdown for active in self.active_faults.values()), default=1)

    @property
    def unsaved_s(self) -> float:
        return self.work_s % self.checkpoint_every_s

    def advance(self, now_s: float) -> None:
        elapsed_s, slowdown = now_s - self.time_s, self.slowdown
        self.spent_s[self.phase] += elapsed_s
        if self.phase == "running":
            unsaved_s = self.unsaved_s
            self.work_s += elapsed_s / slowdown
            if unsaved_s + elapsed_s / slowdown >= self.checkpoint_every_s:
                self.checkpoint_s = now_s - self.unsaved_s * slowdown
            day = self.days.setdefault(int(self.time_s // DAY_S), [0, 0])
            day[0], day[1] = day[0] + elapsed_s, day[1] + elapsed_s / slowdown
        self.time_s = now_s

    def stop(self, phase: Phase) -> None:
        lost_s = self.unsaved_s
        self.work_s -= lost_s
        self.spent_s["lost_work"] += lost_s
        self.phase = phase
