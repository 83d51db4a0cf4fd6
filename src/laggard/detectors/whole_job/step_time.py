"""The job's step time: its baseline, its change points, and slowdowns that no finding explains."""

import importlib.util
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np

from laggard.detectors import wording
from laggard.detectors.context import Context
from laggard.detectors.contract import JobDetector, Step
from laggard.detectors.stats.arrays import MAD_TO_SIGMA, median
from laggard.detectors.whatif.prices import Loss
from laggard.detectors.whole_job.input_bound import InputBoundDetector
from laggard.detectors.whole_job.step_parts import StepPartsDetector
from laggard.schema.findings import Cause, Evidence, Finding, JobSummary, Series
from laggard.schema.kinds import KINDS
from laggard.schema.time_use import PART_NAMES, PARTS

_KEPT_STEPS = 128
_MIN_BASELINE_STEPS = 5
# Longer than an evaluation pass, and than the trackers need to name a culprit.
_CONFIRM_STEPS = 16
_SIGMAS = 6.0
_MIN_NOISE = 0.002
# A part is named if it makes up this much of the growth.
_NAMED_SHARE = 0.25
_CAUSES: dict[str, Cause] = {"input": "input", "gc": "gc"}
_ADVICE = {
    "compute": "Look for what changed in the code or the data, and at the GPUs' clocks.",
    "input": "Look at the data loaders and the storage that they read.",
    "gc": "Look at what the job allocates; collect garbage on all ranks at the same step.",
    "communication": "Look at the network, and for other jobs' traffic on it.",
    "waiting": "The ranks differ more than they did. Record `tokens` to see if it is the data.",
}
_DEFAULT_ADVICE = "Look for what all ranks share: the code, the data, the file system or the network."


@dataclass
class Shift:
    key: str
    first_step: int
    started_ns: int | None
    before_ns: float
    more_tokens: float
    loss: Loss
    explained: bool = False
    parts_before_ns: list[float] = field(default_factory=list)


@dataclass
class StepTimeDetector(JobDetector):
    """Change-point detection on the log step time, by River's Page-Hinkley test (Page, 1954).

    After an alarm, a CUSUM of signs finds the change point, and the medians on both sides must confirm it.
    """

    steps: list[int] = field(default_factory=list)
    log_ns: list[float] = field(default_factory=list)
    tokens: list[float] = field(default_factory=list)
    """All three since the last change point."""
    latest_ns: list[float] = field(default_factory=list)
    total: int = 0
    fed: list[float] = field(default_factory=list)
    """What the River detector has been given, from which it is rebuilt."""
    alarmed_for: int = 0
    shift: Shift | None = None
    lost_ns: float = 0.0
    """Over all slowdowns that nothing else accounts for."""
    _detector: Any = field(default=None, init=False, repr=False)

    @property
    def step_ns(self) -> float:
        return median(np.array(self.latest_ns))

    def summarise(self, context: Context, job: JobSummary) -> None:
        job.step_seconds = round(self.step_ns / 1e9, 4) if self.total else None

    def update(self, context: Context, step: Step) -> None:
        sample = step.sample
        if not (sample.training and context.findings.numbered and sample.duration > 0):
            return
        self.total += 1
        self.latest_ns = [*self.latest_ns[1 - _CONFIRM_STEPS :], sample.duration]
        self.steps = [*self.steps[1 - _KEPT_STEPS :], sample.step]
        self.log_ns = [*self.log_ns[1 - _KEPT_STEPS :], float(np.log(sample.duration))]
        self.tokens = [*self.tokens[1 - _KEPT_STEPS :], median(sample.tokens)]
        if self._drifted(median(np.array(self.log_ns[-3:]))):
            self.alarmed_for = 3 * _CONFIRM_STEPS
        if self.alarmed_for:
            self.alarmed_for -= 1
            self._confirm(context, _MIN_BASELINE_STEPS, _CONFIRM_STEPS)
        if self.shift and (context.refresh or self.shift.loss.slowdown is None):
            self._report(context)

    def finish(self, context: Context) -> None:
        if self.total < _CONFIRM_STEPS + _MIN_BASELINE_STEPS:
            # An excerpt of a log has no more steps to offer.
            self._confirm(context, 3, 2)
        if self.shift:
            self._report(context)

    def _drifted(self, value: float) -> bool:
        if len(self.fed) >= 4 * _KEPT_STEPS:
            self.fed, self._detector = self.fed[-_KEPT_STEPS:], None
        if self._detector is None:
            self._detector = _page_hinkley()(min_instances=_MIN_BASELINE_STEPS, delta=0.01, threshold=0.1)
            for earlier in self.fed:
                self._detector.update(earlier)
        self.fed.append(value)
        self._detector.update(value)
        return bool(self._detector.drift_detected)

    def _confirm(self, context: Context, min_before: int, min_after: int) -> None:
        values = np.array(self.log_ns)
        if values.size < min_before + min_after:
            return
        noise = max(MAD_TO_SIGMA * median(np.abs(np.diff(values))) / np.sqrt(2), _MIN_NOISE)
        if values.size < _CONFIRM_STEPS:
            noise = max(
                MAD_TO_SIGMA * median(np.abs(values[:min_before] - median(values[:min_before]))), _MIN_NOISE
            )
        # The split is sought on the signs of the values, so that checkpoints do not draw it.
        middle = (median(values[:min_before]) + median(values[-min_after:])) / 2
        sums = np.cumsum(np.sign(values - middle) - np.sign(values - middle).mean())
        split = int(np.argmax(np.abs(sums))) + 1
        if split < min_before or values.size - split < min_after:
            return
        before, after = median(values[:split]), median(values[split:])
        error = noise * np.sqrt(1 / split + 1 / (values.size - split))
        nearer_after = np.abs(values - after) < np.abs(values - before)
        lasting = (
            nearer_after[split:].mean() >= 0.7 and nearer_after[:split].mean() <= 0.35 and nearer_after[-1]
        )
        if abs(after - before) < max(np.log1p(context.config.min_job_change), _SIGMAS * error) or not lasting:
            return
        parts = context.detector(StepPartsDetector)
        if after > before and self.shift is None:
            first_step, tokens = self.steps[split], np.array(self.tokens)
            started_ns, more_tokens = (
                context.recent.start_of(first_step),
                median(tokens[split:]) / median(tokens[:split]),
            )
            self.shift = Shift(
                f"pace/{first_step}",
                first_step,
                started_ns,
                float(np.exp(before)),
                more_tokens,
                Loss(first_step - 1),
                parts_before_ns=parts.means(parts.pace_since, before=first_step),
            )
        parts.pace_since = self.steps[split]
        self.steps, self.log_ns, self.tokens = self.steps[split:], self.log_ns[split:], self.tokens[split:]
        self.alarmed_for = 0

    def _report(self, context: Context) -> None:
        shift, findings = self.shift, context.findings
        assert shift is not None
        now_ns = float(np.exp(median(np.array(self.log_ns[-_CONFIRM_STEPS:]))))
        if len(self.log_ns) < 3:
            now_ns = float(np.exp(self.log_ns[-1]))
        factor = now_ns / shift.before_ns
        if factor < 1 + context.config.min_job_change / 2:
            slow = [
                step
                for step, value in zip(self.steps, self.log_ns, strict=True)
                if value > np.log(now_ns) + 0.02
            ]
            findings.resolve(shift.key, max(slow, default=self.steps[0] - 1), context.now_ns)
            self.shift = None
            return
        shift.loss.slowdown = factor
        if shift.explained or _explained(context, shift.first_step, factor):
            shift.explained = True
            self._count_loss(context, shift, None)
            findings.withdraw(shift.key, context.now_ns)
            return
        finding = self._finding(context, shift, now_ns)
        input_key = context.detector(InputBoundDetector).key
        if input_key and finding.cause == "input":
            # That finding has the cost of the wait.
            finding.incident = findings.id_of(input_key)
        is_loss = finding.cause != "workload" and not finding.incident
        self._count_loss(context, shift, now_ns - shift.before_ns if is_loss else None)
        if is_loss and context.layout.size:
            finding.gpu_hours_lost = context.gpu_hours(shift.loss.total_ns)
        context.post(shift.key, finding, shift.first_step, shift.started_ns)

    def _count_loss(self, context: Context, shift: Shift, per_step_ns: float | None) -> None:
        """With None, another finding has the cost or there is none, and what was counted is taken back."""
        if per_step_ns is None:
            self.lost_ns, shift.loss.total_ns = self.lost_ns - shift.loss.total_ns, 0.0
        self.lost_ns += shift.loss.add(np.array([context.step]), np.array([per_step_ns or 0.0]))

    def _finding(self, context: Context, shift: Shift, now_ns: float) -> Finding:
        factor, recent = now_ns / shift.before_ns, context.recent
        change = f"Steps went from {wording.duration(shift.before_ns)} to {wording.duration(now_ns)}"
        batch_grew = shift.more_tokens - 1 >= (factor - 1) / 2
        grown = _grown_parts(context, shift, now_ns - shift.before_ns)
        cause: Cause = "unknown"
        if batch_grew:
            cause = "workload"
            summary = f"{change}, as each now holds {shift.more_tokens:.2f}x the tokens."
            advice = "Nothing to do if the batch was meant to grow."
        elif grown:
            largest = next(iter(grown))
            by_part = " and ".join(
                f"{PART_NAMES[part]} by {wording.duration(ns)}" for part, ns in grown.items()
            )
            summary = f"{change}, and no rank stands out. What grew: {by_part}."
            cause, advice = _CAUSES.get(largest, "unknown"), _ADVICE.get(largest, _DEFAULT_ADVICE)
        elif context.what_if.timed.own.size:
            summary, advice = f"{change}, and no rank stands out.", _DEFAULT_ADVICE
        else:
            summary = f"{change}. Step times alone cannot show which rank, if any, is behind it."
            advice = "Record each rank's own time or its collectives, with laggard.recorder for one."
        slots = recent.slots()
        seconds: list[float | None] = [round(float(value) / 1e9, 4) for value in recent.step_ns[slots]]
        before: list[float | None] = [round(shift.before_ns / 1e9, 4)] * slots.size
        return Finding(
            kind="job_slow",
            cause=cause,
            job_slowdown=factor,
            action="none" if batch_grew else "watch",
            summary=summary,
            evidence=Evidence(
                series=Series("step time", "s", recent.steps[slots].tolist(), seconds, before), advice=advice
            ),
        )


def _grown_parts(context: Context, shift: Shift, growth_ns: float) -> dict[str, float]:
    """The parts of the step that make up the growth, largest first. Empty if steps are not split."""
    parts = context.detector(StepPartsDetector)
    changes = zip(PARTS, shift.parts_before_ns, parts.means(parts.pace_since), strict=False)
    known = {part: now - before for part, before, now in changes if np.isfinite(now - before)}
    if "compute" not in known:
        return {}
    by_size = sorted(known.items(), key=lambda item: -item[1])
    return {part: ns for part, ns in by_size if ns >= _NAMED_SHARE * growth_ns}


def _explained(context: Context, first_step: int, factor: float) -> bool:
    """By a finding that began with the shift, or that is large enough: a cost is only an estimate."""
    for finding in context.findings.open.values():
        meaning = KINDS[finding.kind]
        is_fault = meaning.blames and not meaning.stops_job and meaning.degrades(finding)
        apart = abs((finding.first_step or 0) - first_step)
        large = factor - 1 <= 3 * ((finding.job_slowdown or 1) - 1)
        if (is_fault and (large or apart <= 4)) or (
            large and apart <= 32 and finding.kind not in ("job_slow", "input_bound")
        ):
            return True
    return False


@cache
def _page_hinkley() -> Any:
    """River's `PageHinkley`, from its own file. Its package loads SciPy, which takes over half a second."""
    path = files("river") / "drift" / "page_hinkley.py"
    spec = importlib.util.spec_from_file_location("page_hinkley", str(path))
    assert spec and spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.PageHinkley
