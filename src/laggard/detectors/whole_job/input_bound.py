"""Notices that the whole job waits for data."""

from dataclasses import dataclass, field

import numpy as np

from laggard.detectors import wording
from laggard.detectors.context import Context
from laggard.detectors.contract import JobDetector, Step
from laggard.detectors.stats.arrays import Floats, grown, mean, median, median_of_list, medians_by, no_floats
from laggard.detectors.whatif.prices import Loss
from laggard.schema.findings import Evidence, Finding, Series

_MIN_SHARE = 0.2
_MIN_STEPS, _KEPT_STEPS = 8, 64
_MEMORY = 1 - 1 / 16
# One long wait, as at the start of an epoch, counts like this many usual steps at most.
_LONGEST_WAIT = 3
# Under this share of the step, the wait is not worth a replay.
_PRICED_SHARE = 0.02
_ADVICE = "Give the loaders more workers, prefetch, or move decoding and the data closer to the GPUs."


@dataclass
class InputStep:
    """Times are nanoseconds."""

    step: int
    step_ns: float
    input_ns: float
    """The mean rank's."""
    lost_ns: float


@dataclass
class InputBoundDetector(JobDetector):
    """Follows each rank's moving average, because loaders run dry in different steps on different ranks."""

    latest: list[InputStep] = field(default_factory=list)
    waited_ns: Floats = field(default_factory=no_floats)
    """By rank, a sum in which older steps count less. `stepped_ns` is the same sum of step times."""
    stepped_ns: Floats = field(default_factory=no_floats)
    key: str | None = None
    first_step: int = 0
    started_ns: int | None = None
    loss: Loss = field(default_factory=lambda: Loss(0))
    lost_ns: float = 0.0
    """Over all its findings."""

    def update(self, context: Context, step: Step) -> None:
        sample = step.sample
        known = np.isfinite(sample.input)
        if not (sample.training and sample.period > 0 and known.any()):
            return
        usual_ns = median_of_list([one.step_ns for one in self.latest] or [sample.period])
        weight = min(_LONGEST_WAIT * usual_ns / sample.period, 1)
        waited, stepped = (grown(sums, known.size, 0) for sums in (self.waited_ns, self.stepped_ns))
        self.waited_ns = _MEMORY * waited + weight * np.where(known, sample.input, 0)
        self.stepped_ns = _MEMORY * stepped + weight * sample.period * known
        input_ns = mean(sample.input)
        lost_ns = _lost_ns(context, step) if input_ns >= _PRICED_SHARE * sample.period else input_ns
        self.latest = [
            *self.latest[1 - _KEPT_STEPS :],
            InputStep(sample.step, sample.period, input_ns, lost_ns),
        ]

    def refresh(self, context: Context) -> None:
        self._report(context, _MIN_STEPS)

    def finish(self, context: Context) -> None:
        self._report(context, 2)

    def _report(self, context: Context, min_steps: int) -> None:
        if len(self.latest) < min_steps:
            return
        steps, step_ns, input_ns, lost_ns = np.array([list(vars(one).values()) for one in self.latest]).T
        steps = steps.astype(np.int64)
        share = _usual_share(context, self.waited_ns / self.stepped_ns)
        # The moving average is slow to forget, so the latest steps must still show the wait.
        latest_share = input_ns[-_MIN_STEPS * 2 :].sum() / step_ns[-_MIN_STEPS * 2 :].sum()
        # The first step alone may wait for the workers to start.
        waits = input_ns / step_ns >= _MIN_SHARE / 2
        bound = min(share, latest_share) >= (_MIN_SHARE / 2 if self.key else _MIN_SHARE) and waits.sum() > 1
        if bound and self.key is None:
            onset = int(np.argmin(np.cumsum([0, *(input_ns - _MIN_SHARE / 2 * step_ns)])[:-1]))
            self.first_step = max(int(steps[onset]), self.loss.counted_to + 1 if self.loss.total_ns else 0)
            self.key, self.loss = f"input/{context.step}", Loss(self.first_step - 1)
            self.started_ns = context.recent.start_of(self.first_step)
        if self.key is None:
            return
        if not bound:
            last_step = int(steps[waits].max(initial=self.first_step))
            context.findings.resolve(self.key, last_step, context.now_ns)
            self.key = None
            return
        self.lost_ns += self.loss.add(steps, lost_ns)
        during = steps >= self.first_step
        waited, lasted = input_ns[during].mean(), step_ns[during].mean()
        seconds: list[float | None] = np.round(input_ns / 1e9, 4).tolist()
        finding = Finding(
            kind="input_bound",
            cause="input",
            job_slowdown=lasted / max(lasted - lost_ns[during].mean(), lasted / 100),
            gpu_hours_lost=context.gpu_hours(self.loss.total_ns),
            summary=context.acquitting(
                f"Ranks wait for data for {wording.duration(waited)} of each {wording.duration(lasted)} step."
            ),
            evidence=Evidence(
                series=Series("wait for data", "s", steps.tolist(), seconds, [0.0] * len(seconds)),
                advice=_ADVICE,
            ),
        )
        context.post(self.key, finding, self.first_step, self.started_ns)


def _usual_share(context: Context, shares: Floats) -> float:
    """The median rank's. In a pipeline, the first stage may be the only one that reads."""
    role = context.layout.role[: shares.size]
    return float(np.fmax.reduce(medians_by(shares, role), initial=0))


def _lost_ns(context: Context, step: Step) -> float:
    """A culprit's wait beyond the usual one is priced with the culprit."""
    if step.replayed is None:
        return mean(step.sample.input)
    input_ns = np.nan_to_num(step.sample.input)
    shared_ns = np.minimum(input_ns, median(step.sample.input))
    return context.what_if.timed.gain_in_latest(
        context.layout, np.where(context.compared.culprits, shared_ns, input_ns)
    )
