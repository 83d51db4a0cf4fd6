"""A job's habits: what makes ranks on sound machines slow, for a while or for good."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from laggard.schema.errors import LaggardError
from laggard.schema.truth import Truth
from laggard.sim.arrays import Floats, Ints, stream
from laggard.sim.layout import ParallelLayout
from laggard.sim.scenario import HabitSpec, Scenario

# A turn's size, and each waiting node's, lies within this share of the habit's `size`.
_SIZE_SPREAD = 0.4
_STORAGE_JITTER = 0.25


@dataclass
class HabitLoad:
    """Steps x ranks, as shares of the usual compute time."""

    work: Floats
    """More work on the GPU, which shows in `tokens`."""
    host: Floats
    """Time on the host that counts as compute, while the GPU idles."""
    input: Floats


class Habits:
    def __init__(self, scenario: Scenario, layout: ParallelLayout) -> None:
        self._scenario, self._layout = scenario, layout
        self._node = layout.ranks // scenario.cluster.gpus_per_node
        for habit in layout.spec.habits:
            if not -layout.world <= habit.rank < layout.world:
                raise LaggardError(f"job '{layout.spec.name}' has no rank {habit.rank} to do a chore")

    def draw(self, steps: Ints) -> HabitLoad:
        load = HabitLoad(*np.zeros((3, len(steps), self._layout.world)))
        for number, habit in enumerate(self._layout.spec.habits):
            part = {"long_documents": load.work, "storage": load.input}.get(habit.kind, load.host)
            if habit.reads:
                part = load.input
            for turn, rows in self._turns(habit, steps):
                extra = self._extra(habit, number, turn)
                if habit.kind == "storage":
                    extra = extra * np.stack([self._storage_jitter(number, step) for step in steps[rows]])
                part[rows] += extra
        return load

    def truths(self, attempt: int) -> Iterator[Truth]:
        """A burst is noise, and has none."""
        for habit in self._layout.spec.habits:
            first = self._scenario.step_at(habit.start)
            last = first + habit.steps - 1 if habit.steps and not self._period(habit) else None
            truth = partial(
                Truth, job=self._layout.spec.name, attempt=attempt, first_step=first, last_step=last
            )
            if habit.kind == "chore":
                ranks = (habit.rank % self._layout.world,)
                yield truth(kind="rank_slow", cause="workload", ranks=ranks)
            elif habit.kind == "storage":
                yield truth(kind="rank_slow", cause="input")
            elif habit.kind == "long_documents":
                yield truth(kind="work_imbalance", cause="workload")

    @staticmethod
    def _period(habit: HabitSpec) -> int | None:
        return habit.every or (habit.steps if habit.kind == "long_documents" else None)

    def _turns(self, habit: HabitSpec, steps: Ints) -> Iterator[tuple[int, Ints]]:
        """Each turn that falls in these steps, with its rows."""
        age = steps - self._scenario.step_at(habit.start)
        turn, into = np.divmod(age, self._period(habit) or 1 << 62)
        active = (age >= 0) & (into < (habit.steps or np.inf))
        for each in np.unique(turn[active]).tolist():
            yield each, np.flatnonzero(active & (turn == each))

    def _extra(self, habit: HabitSpec, number: int, turn: int) -> Floats:
        """By rank. It depends on the turn alone, and so not on how steps are batched."""
        layout, nodes = self._layout, int(self._node[-1]) + 1
        if habit.kind == "chore":
            return np.where(layout.ranks == habit.rank % layout.world, habit.size, 0.0)
        rng = stream(self._scenario.seed, layout.spec.name, "habit", number, turn)
        sizes = habit.size * rng.uniform(1 - _SIZE_SPREAD, 1 + _SIZE_SPREAD, nodes)
        if habit.kind == "storage":
            waiting = rng.choice(nodes, max(1, round(habit.share * nodes)), replace=False)
            return np.where(np.isin(self._node, waiting), sizes[self._node], 0.0)
        if habit.kind == "bursts":
            return np.where(layout.ranks == rng.integers(layout.world), sizes[0], 0.0)
        order = stream(self._scenario.seed, layout.spec.name, "habit", number).permutation(layout.dp)
        return np.where(layout.replica == order[turn % layout.dp], sizes[0], 0.0)

    def _storage_jitter(self, number: int, step: int) -> Floats:
        rng = stream(self._scenario.seed, self._layout.spec.name, "storage", number, step)
        return rng.lognormal(0, _STORAGE_JITTER, self._layout.world)
