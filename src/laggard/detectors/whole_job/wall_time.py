"""Keeps the account of an attempt's wall time, from which the job's goodput follows."""

from dataclasses import dataclass, field

import numpy as np
import polars as pl

from laggard.detectors.context import Context
from laggard.detectors.contract import ClosedSteps, JobDetector, Step
from laggard.detectors.stats.arrays import Floats, floats, grown, mean, median, median_of_list, no_floats
from laggard.detectors.whatif.steps import LONG_STEP
from laggard.detectors.whole_job.imbalance import ImbalanceDetector
from laggard.detectors.whole_job.input_bound import InputBoundDetector
from laggard.detectors.whole_job.step_parts import StepPartsDetector
from laggard.detectors.whole_job.step_time import StepTimeDetector
from laggard.schema.findings import JobSummary
from laggard.schema.time_use import LostTime, TimeAccount

_USUAL_STEPS = 16
# More long steps in a row than this are a new pace, and no pause.
_LONGEST_PAUSE_STEPS = 3
_WARM_UP_STEPS = 3
# A start or an end further than this from the steps was read off a wrong clock.
_MOST_IDLE_S = 86_400


@dataclass
class HeldStep:
    """A step whose excess over the usual one is not known yet, or is not yet known to be a pause."""

    phase: str | None
    seconds: float
    count: int
    """A log may give one step for several."""


@dataclass
class WallTimeDetector(JobDetector):
    """Times are seconds. A pause counts by its excess over the usual step, because its step trains too."""

    first_step: int | None = None
    last_step: int | None = None
    first_start_s: float | None = None
    last_end_s: float | None = None
    stepping_s: float = 0.0
    """In steps, but for their pauses."""
    paused: LostTime = field(default_factory=LostTime)
    saved_at_s: float | None = None
    """`stepping_s` at the last checkpoint. None while the job may have saved one unseen."""
    usual_s: list[float] = field(default_factory=list)
    held: list[HeldStep] = field(default_factory=list)
    started_s: Floats = field(default_factory=no_floats)
    heard_s: Floats = field(default_factory=no_floats)
    """These two are by rank, after the job's own events, so that one wrong clock is outvoted."""

    def read(self, context: Context, closed: ClosedSteps) -> None:
        events, progress = closed.window.events, closed.window.progress
        if events.height:
            self.started_s = _note_times(np.fmin, self.started_s, events.filter(event="started"))
            self.heard_s = _note_times(np.fmax, self.heard_s, events.filter(pl.col("event") != "started"))
        if progress.height:
            self.heard_s = _note_times(np.fmax, self.heard_s, progress)

    def update(self, context: Context, step: Step) -> None:
        sample = step.sample
        if not (sample.period > 0 and context.findings.numbered):
            return
        seconds, phase = sample.period / 1e9, context.detector(StepPartsDetector).phase(sample.step)
        end_s = None if sample.end_ns is None else sample.end_ns / 1e9
        count = 1 if self.last_step is None else max(sample.step - self.last_step, 1)
        usual = median_of_list(self.usual_s)
        elapsed_s = np.nan if end_s is None or self.last_end_s is None else end_s - self.last_end_s
        # The clock shows what steps with no rows took, unless it leaves no room for them, as in a trace.
        if count > 1 and elapsed_s - seconds > usual / 2:
            seconds = elapsed_s / count
        # The recorder labels its first steps. Other sources give the job's own step numbers.
        from_scratch = self.first_step is None and sample.step <= 1 and phase is None
        if self.first_step is None:
            self.first_step = sample.step
            self.first_start_s = None if end_s is None else end_s - seconds
        self.last_step, self.last_end_s = sample.step, end_s
        if (phase == "train" or from_scratch) and self.saved_at_s is None:
            self.saved_at_s = 0.0
        if phase is None and sample.step - self.first_step < _WARM_UP_STEPS:
            phase = "warmup"

        without_input = seconds - max(0.0, mean(sample.input)) / 1e9
        if phase not in (None, "train") or without_input >= LONG_STEP * usual:
            self._hold(HeldStep(phase, seconds, count))
            return
        self.usual_s = [*self.usual_s[1 - _USUAL_STEPS :], seconds]
        self._settle(median_of_list(self.usual_s))
        self.stepping_s += seconds * count

    def _hold(self, step: HeldStep) -> None:
        last = self.held[-1] if self.held else None
        if last and last.phase == step.phase and step.phase not in (None, "train"):
            total = last.count + step.count
            last.seconds, last.count = (last.seconds * last.count + step.seconds * step.count) / total, total
            return
        self.held.append(step)
        long = [one for one in self.held if one.phase in (None, "train")]
        if len(long) > _LONGEST_PAUSE_STEPS:
            self.usual_s = [one.seconds for one in long]
            self._settle(max(self.usual_s))

    def _settle(self, usual: float) -> None:
        for step in self.held:
            # A step that is labelled as a pause, and is far shorter than usual, does no training.
            trained = usual if step.seconds >= usual else 0 if step.seconds < usual / 2 else step.seconds
            paused = (step.seconds - trained) * step.count
            self.stepping_s += trained * step.count
            if step.phase == "warmup":
                self.paused.restarts += paused
            elif step.phase == "eval":
                self.paused.evaluation += paused
            elif step.phase == "train":
                self.paused.hangs += paused
            elif step.phase == "checkpoint" or paused > 0:
                self.paused.checkpoints += paused
                self.saved_at_s = self.stepping_s
        self.held = []

    def summarise(self, context: Context, job: JobSummary) -> None:
        # The steps that are held stay so, and a copy settles them as things stand.
        now = WallTimeDetector(
            stepping_s=self.stepping_s,
            paused=LostTime(**vars(self.paused)),
            saved_at_s=self.saved_at_s,
            held=self.held,
        )
        now._settle(median_of_list(self.usual_s or [one.seconds for one in self.held[-1:]]))
        lost = now.paused

        slowed = {
            "stragglers": context.what_if.culprits_ns,
            "imbalance": context.detector(ImbalanceDetector).lost_ns,
            "input": context.detector(InputBoundDetector).lost_ns,
            "other": context.detector(StepTimeDetector).lost_ns,
        }
        training = now.stepping_s
        for name, lost_ns in slowed.items():
            seconds = min(max(lost_ns, 0) / 1e9, training)
            setattr(lost, name, seconds)
            training -= seconds

        started_s, ended_s = self._bounds()
        if started_s is None and ended_s is None and self.first_step is None:
            return
        if started_s is not None and ended_s is not None:
            lost.restarts += (ended_s if self.first_start_s is None else self.first_start_s) - started_s
        if ended_s is not None and self.last_end_s is not None:
            # A log may have lost most of its step lines. A recording, which has a start, has not.
            has_start = np.isfinite(self.started_s).any()
            may_lack_steps = not has_start and ended_s - self.last_end_s > now.stepping_s
            if may_lack_steps and job.verdict != "hung":
                ended_s = self.last_end_s
            elif job.verdict in ("hung", "failed"):
                lost.hangs += ended_s - self.last_end_s
            elif job.ended or any(one.kind == "stall" for one in context.findings.open.values()):
                lost.other += ended_s - self.last_end_s
            else:
                ended_s = self.last_end_s
        unsaved = 0.0 if now.saved_at_s is None else 1 - now.saved_at_s / (now.stepping_s or 1)
        job.account = TimeAccount(
            training=training,
            lost=lost,
            started_s=started_s,
            ended_s=ended_s,
            first_step=self.first_step,
            last_step=self.last_step,
            unsaved=training * unsaved,
        )

    def _bounds(self) -> tuple[float | None, float | None]:
        """When the attempt started, and when it was last heard from."""
        started_s, heard_s = median(self.started_s), median(self.heard_s)
        if self.first_step is None:
            if not 0 <= heard_s - started_s <= _MOST_IDLE_S:
                return None, None
            return started_s, heard_s
        if self.first_start_s is None or self.last_end_s is None:
            return None, None
        before, after = self.first_start_s - started_s, heard_s - self.last_end_s
        return (
            started_s if 0 < before <= _MOST_IDLE_S else self.first_start_s,
            heard_s if 0 < after <= _MOST_IDLE_S else self.last_end_s,
        )


def _note_times(pick: np.ufunc, times_s: Floats, rows: pl.DataFrame) -> Floats:
    places = (rows["rank"] + 1).fill_null(0).to_numpy()
    times_s = grown(times_s, int(places.max(initial=0)) + 1, np.nan)
    pick.at(times_s, places, floats(rows["time_ns"]) / 1e9)
    return times_s
