"""Stores what runs and nodes are compared by: a job's settings, and its time by function and by rank."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import polars as pl

from laggard.detectors.context import REFRESH_STEPS, Context
from laggard.detectors.contract import ClosedSteps, JobDetector, Step
from laggard.detectors.stacks.frames import frames_of, most_telling
from laggard.detectors.stats.arrays import Floats, grown
from laggard.detectors.whatif.steps import LONG_STEP
from laggard.detectors.whole_job.step_time import StepTimeDetector

_STORED_EVERY_STEPS = 100
_MOST_FUNCTIONS = 2000
# The first steps import and compile, labelled or not.
_WARM_UP_STEPS = 2


@dataclass
class RunProfile(JobDetector):
    samples: dict[str, int] = field(default_factory=dict)
    """By function, over all ranks and training steps."""
    rank_sums: Floats = field(default_factory=lambda: np.zeros((2, 2, 0)))
    """Sums and counts of own time and of its log over the peers', by rank."""
    _by_step: dict[int, list[tuple[str, int]]] = field(default_factory=dict, init=False)

    def read(self, context: Context, closed: ClosedSteps) -> None:
        window = closed.window
        if window.settings.height:
            settings = window.settings.select("name", "value", rank=pl.col("rank").fill_null(-1))
            context.store("settings", settings)
        self._by_step = defaultdict(list)
        if window.stacks.height:
            sums = window.stacks.group_by("step", "stack").agg(pl.col("samples").sum()).sort("stack")
            for step, stack, samples in sums.iter_rows():
                self._by_step[step].append((stack, samples))

    def update(self, context: Context, step: Step) -> None:
        if not step.sample.training or context.steps_seen <= _WARM_UP_STEPS:
            return
        if step.sample.duration >= LONG_STEP * context.detector(StepTimeDetector).step_ns:
            return
        if context.compared.excess.size:
            values = np.array([step.own.actual, context.compared.excess])
            known = np.isfinite(values)
            self.rank_sums = grown(self.rank_sums, values.shape[1], 0)
            self.rank_sums += np.array([np.where(known, values, 0), known])
        for stack, samples in self._by_step.get(step.sample.step, ()):
            function = _function_of(stack)
            if function in self.samples or len(self.samples) < _MOST_FUNCTIONS:
                self.samples[function] = self.samples.get(function, 0) + samples

    def refresh(self, context: Context) -> None:
        if context.steps_seen % _STORED_EVERY_STEPS == REFRESH_STEPS:
            self.finish(context)

    def finish(self, context: Context) -> None:
        if self.samples:
            rows = {"function": list(self.samples), "samples": list(self.samples.values())}
            context.store("functions", pl.DataFrame(rows))
        sums, counts = self.rank_sums
        if (ranks := np.flatnonzero(counts[0])).size:
            own_ns, excess = (sums / counts)[:, ranks]
            factor = pl.Series(np.exp(excess).round(4), nan_to_null=True)
            context.store("rank_means", pl.DataFrame({"rank": ranks, "own_ns": own_ns, "factor": factor}))


@lru_cache(maxsize=4096)
def _function_of(folded: str) -> str:
    """The innermost function outside Python's library, after the job's own function that called it.

    It has no line number, because any edit moves those.
    """
    frames = [frame.whole_function for frame in frames_of(folded)]
    caller = most_telling(tuple(frames))
    innermost = next((frame for frame in reversed(frames) if not frame.in_python), caller)
    return caller.place() if innermost == caller else f"{caller.place()} > {innermost.place()}"
