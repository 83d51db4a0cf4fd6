"""Splits each step into its parts, stores them, and gives the job its `breakdown` and `slowdown`."""

import math
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from laggard.detectors.context import Context
from laggard.detectors.contract import ClosedSteps, JobDetector, Step
from laggard.detectors.stats.arrays import Floats, Ints, Mask, column_means, mean, median
from laggard.detectors.whatif.steps import LONG_STEP
from laggard.schema.findings import JobSummary
from laggard.schema.time_use import PARTS, Breakdown

_KEPT_STEPS = 512
# Long steps that come more often than this are how the job runs, and no checkpoints.
_RARE = 0.15
_COMPUTE, _INPUT, _GC, _COMMUNICATION, _WAITING, _OTHER = range(len(PARTS))
_STORED = dict.fromkeys(
    ("step", "duration_ns", "end_ns", "tokens", *(f"{part}_ns" for part in PARTS)), pl.Int64
)


@dataclass
class StepPartsDetector(JobDetector):
    """Keeps rings of the latest training steps."""

    length: int = 0
    steps: Ints = field(default_factory=lambda: np.zeros(_KEPT_STEPS, np.int64))
    parts_ns: Floats = field(default_factory=lambda: np.zeros((_KEPT_STEPS, len(PARTS)), np.float32))
    ideal_ns: Floats = field(default_factory=lambda: np.zeros(_KEPT_STEPS, np.float32))
    pace_since: int | None = None
    """The step at which the step time last changed. Earlier ones do not describe the job as it runs."""
    _phases: dict[int, str] = field(default_factory=dict, init=False)
    _rows: list[tuple[object, ...]] = field(default_factory=list, init=False)

    def read(self, context: Context, closed: ClosedSteps) -> None:
        self._phases = _phases(closed.window.steps)

    def phase(self, step: int) -> str | None:
        """Of a step in the present window."""
        return self._phases.get(step)

    def update(self, context: Context, step: Step) -> None:
        sample = step.sample
        if sample.duration > 0 and context.findings.numbered:
            parts_ns = _parts(step)
            if sample.training:
                slot = self.length % _KEPT_STEPS
                self.steps[slot], self.parts_ns[slot] = sample.step, parts_ns
                self.ideal_ns[slot] = step.replayed.ideal_ns if step.replayed else np.nan
                self.length += 1
            values = (
                None if math.isnan(value) else int(value) for value in (median(sample.tokens), *parts_ns)
            )
            self._rows.append(
                (sample.step, int(sample.duration), sample.end_ns, *values, self.phase(sample.step))
            )
        if self._rows and step.ends_window:
            context.store(
                "step_times", pl.DataFrame(self._rows, {**_STORED, "phase": pl.String}, orient="row")
            )
            self._rows = []

    def summarise(self, context: Context, job: JobSummary) -> None:
        slots = self._slots(self.pace_since)
        if not slots.size:
            return
        parts_ns = self.parts_ns[slots].astype(np.float64)
        seconds = mean_parts(parts_ns) / 1e9
        job.breakdown = Breakdown(*(None if np.isnan(part) else round(part, 6) for part in seconds.tolist()))
        ideal_ns = self.ideal_ns[slots].astype(np.float64)
        replayed = np.isfinite(ideal_ns)
        if replayed.any():
            slowdown = float(np.nansum(parts_ns[replayed]) / ideal_ns[replayed].sum())
            # The replay takes the gradient exchange as it was, so a slow link there is not in it.
            open_findings = context.findings.open.values()
            on_wire = [one.job_slowdown or 1 for one in open_findings if one.kind == "network_slow"]
            job.slowdown = round(max([slowdown, 1.0, *on_wire]), 3)

    def means(self, since: int | None, before: int | None = None) -> list[float]:
        """The mean nanoseconds of each part in these steps. NaN where unknown."""
        means: list[float] = mean_parts(self.parts_ns[self._slots(since, before)].astype(np.float64)).tolist()
        return means

    def _slots(self, since: int | None, before: int | None = None) -> Ints:
        slots = np.arange(max(self.length - _KEPT_STEPS, 0), self.length) % _KEPT_STEPS
        if since is not None:
            slots = slots[self.steps[slots] >= since]
        if before is not None:
            slots = slots[self.steps[slots] < before]
        return slots[ordinary_steps(self.parts_ns[slots])]


def ordinary_steps(parts_ns: Floats) -> Mask:
    """Of steps x parts: all but those that hold a checkpoint or a warm-up that nobody labelled."""
    step_ns = np.nansum(parts_ns, axis=1)
    # A loader that runs dry now and then makes long steps too, and they count.
    input_ns = parts_ns[:, _INPUT]
    extra_input_ns = np.nan_to_num(input_ns - median(input_ns))
    long = step_ns - np.maximum(extra_input_ns, 0) >= LONG_STEP * median(step_ns)
    ordinary: Mask = ~long | (long.sum() > max(_RARE * long.size, 2))
    return ordinary


def timed_steps(parts_ns: Floats) -> Mask:
    """Of steps x parts: those that were split into parts, or all if none was."""
    timed: Mask = np.isfinite(parts_ns[:, _COMPUTE])
    return timed | ~timed.any()


def mean_parts(parts_ns: Floats) -> Floats:
    """Of steps x parts. The timed steps give the shares, and all steps the length."""
    timed = parts_ns[timed_steps(parts_ns)]
    means = np.where(np.isfinite(timed).any(axis=0), column_means(np.nan_to_num(timed)), np.nan)
    scaled: Floats = means * mean(np.nansum(parts_ns, axis=1)) / (np.nansum(means) or 1)
    return scaled


def _parts(step: Step) -> Floats:
    """Each part is a mean over the ranks. They add up to the time since the step before."""
    sample, waits, replayed = step.sample, step.waits, step.replayed
    parts, step_ns = [math.nan] * len(PARTS), sample.period
    own_ns = mean(step.own.actual)
    if own_ns > 0:
        parts[_INPUT], parts[_GC] = mean(sample.input), mean(sample.gc)
        parts[_COMPUTE] = max(own_ns - _total(parts), 0)
        # Sources that leave a column empty on some ranks, or count a moment twice, must not outgrow the step.
        scale = min(step_ns / _total(parts), 1)
        parts = [part * scale for part in parts]
        rest_ns = max(step_ns - _total(parts), 0)
        # Where rows do not say what held up compute, only what the busiest rank sat through can have.
        parts[_COMMUNICATION] = np.minimum(
            mean(waits.wire), min(replayed.spare_ns if replayed else rest_ns, rest_ns)
        )
        on_wire_ns = _total([parts[_COMMUNICATION]])
        # The replay sees the waits in groups that the telemetry leaves out.
        waiting_ns = np.fmax(mean(waits.held) - on_wire_ns, replayed.idle_ns if replayed else np.nan)
        parts[_WAITING] = np.minimum(np.maximum(waiting_ns, 0), rest_ns - on_wire_ns)
    parts[_OTHER] = max(step_ns - _total(parts), 0)
    return np.array(parts)


def _total(parts: list[float]) -> float:
    """Of those that are known."""
    total = 0.0
    for part in parts:
        total += 0.0 if math.isnan(part) else part
    return total


def _phases(steps: pl.DataFrame) -> dict[int, str]:
    """A step is `train` only if no rank gives it another label."""
    if steps["phase"].null_count() == steps.height:
        return {}
    if steps["phase"].eq_missing("train").all():
        return dict.fromkeys(np.unique(steps["step"].to_numpy()).tolist(), "train")
    labels = steps.select("step", "phase").drop_nulls().unique().rows()
    return dict(sorted(labels, key=lambda label: (label[1] != "train", label[1])))
