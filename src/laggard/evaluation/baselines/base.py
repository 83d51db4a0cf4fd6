"""What all baselines share: blocks of steps, peers, and a threshold on a score per node."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from laggard.detectors.stats.arrays import Floats, Ints, column_medians, grown, median, medians_by
from laggard.detectors.window import Alarm, Window
from laggard.evaluation.baselines.observations import Observer, StepObservation


@dataclass(frozen=True)
class Tuning:
    threshold: float
    steps: int | None
    """Timed steps that are scored together. None means as many as fill a minute."""
    per_stage: bool = False


@dataclass
class Block:
    """Medians over a few steps."""

    step_ns: float
    own_ns: Floats
    last: StepObservation
    pool: Ints
    """Ranks with equal labels are compared with each other."""

    def typical(self, values: Floats) -> Floats:
        return medians_by(values, self.pool)[self.pool]


class Baseline(ABC):
    defaults: ClassVar[Tuning]
    per_token: ClassVar[bool] = False

    def __init__(self, tuning: Tuning | None = None) -> None:
        self.tuning = tuning or self.defaults
        self._observer = Observer()
        self._waiting: list[StepObservation] = []

    @abstractmethod
    def score(self, block: Block) -> Floats:
        """A score for each rank."""

    def update(self, window: Window) -> Iterable[Alarm]:
        alarms = self.scored(self._observer.read(window))
        return [alarm for alarm in alarms if alarm.score >= self.tuning.threshold]

    def scored(self, observations: list[StepObservation]) -> Iterator[Alarm]:
        """Every node's score in every block, whatever the threshold. Ties at zero are left out."""
        for observation in observations:
            self._waiting.append(observation)
            if self._block_is_full():
                layout, block = observation.layout, self._block()
                with np.errstate(invalid="ignore", divide="ignore"):
                    scores = np.nan_to_num(self.score(block))
                best = np.zeros(int(layout.host.max(initial=-1)) + 1)
                np.maximum.at(best, layout.host, scores)
                ranks = np.unique(layout.host, return_index=True)[1]
                yield from (
                    Alarm(layout.place(ranks[h]), observation.step, float(best[h]))
                    for h in np.flatnonzero(best)
                )

    def _block_is_full(self) -> bool:
        if self.tuning.steps:
            return len(self._waiting) >= self.tuning.steps
        first, last = self._waiting[0], self._waiting[-1]
        step_ns = median(np.array([observation.step_ns for observation in self._waiting]))
        return (last.step - first.step + 1) * step_ns >= 60e9

    def _block(self) -> Block:
        steps, self._waiting = self._waiting, []
        layout = steps[-1].layout
        times = (step.own.fair if self.per_token else step.own.actual for step in steps)
        own_ns = column_medians(np.stack([grown(own, layout.size, np.nan) for own in times]))
        pool = layout.role if self.tuning.per_stage else np.zeros(layout.size, np.int64)
        return Block(median(np.array([step.step_ns for step in steps])), own_ns, steps[-1], pool)
