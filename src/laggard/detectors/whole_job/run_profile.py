"""Stores what `laggard compare` needs beside step times: the job's settings, and its time by function."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache

import polars as pl

from laggard.detectors.context import REFRESH_STEPS, Context
from laggard.detectors.contract import ClosedSteps, JobDetector, Step
from laggard.detectors.stacks.frames import frames_of, most_telling

_STORED_EVERY_STEPS = 100
_MOST_FUNCTIONS = 2000
# The first steps import and compile, labelled or not.
_WARM_UP_STEPS = 2


@dataclass
class RunProfile(JobDetector):
    samples: dict[str, int] = field(default_factory=dict)
    """By function, over all ranks and training steps."""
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


@lru_cache(maxsize=4096)
def _function_of(folded: str) -> str:
    """The innermost function outside Python's library, after the job's own function that called it.

    It has no line number, because any edit moves those.
    """
    frames = [frame.whole_function for frame in frames_of(folded)]
    caller = most_telling(tuple(frames))
    innermost = next((frame for frame in reversed(frames) if not frame.in_python), caller)
    return caller.place() if innermost == caller else f"{caller.place()} > {innermost.place()}"
