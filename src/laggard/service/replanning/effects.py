"""A job's step time before a fault, under it and under a plan: as predicted, and as measured."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import median

from laggard.schema.findings import Finding, JobSummary
from laggard.schema.replans import Effect
from laggard.store import Store, replans

MEASURED_STEPS = 10
_STEPS_UNDER_WAY = 2
"""Steps that had begun, or were not yet stored, when a plan came into force."""


def pace_s(
    store: Store, job: str, attempt: int, after: int = -1, before: int = 1 << 62, least: int = 3
) -> float | None:
    """The median of the latest steps between those two."""
    seconds = replans.step_seconds(store, job, attempt, MEASURED_STEPS, after, before)
    return median(seconds.values()) if len(seconds) >= least else None


def pace_under_plan_s(store: Store, effect: Effect) -> float | None:
    return pace_s(store, effect.job, effect.attempt, effect.step + _STEPS_UNDER_WAY, least=MEASURED_STEPS)


def began_with(effect: Effect, step: int) -> bool:
    """Whether what began at this step did so before the plan had been measured."""
    return step <= effect.step + _STEPS_UNDER_WAY + MEASURED_STEPS


def healthy_pace_s(store: Store, job: str, attempt: int, began: int, last: Effect | None) -> float | None:
    """Before a finding that began at this step. If the last plan had not mended the job, before that too."""
    if last and last.healthy_s and began_with(last, began):
        return last.healthy_s
    return pace_s(store, job, attempt, before=began)


def last_step(store: Store, job: str, attempt: int) -> int:
    return max(replans.step_seconds(store, job, attempt, 1), default=-1)


def predict(
    store: Store,
    jobs: Iterable[JobSummary],
    findings: Sequence[Finding],
    wire: Mapping[str, float],
    last: Mapping[tuple[str, int], Effect],
) -> list[Effect]:
    """`wire` is each job's time on the wire under the plan, over its healthy time.

    A step is taken to lose in proportion to that time's excess, and the fault itself gives the scale: at the
    finding's factor, the job lost what was measured. A job with no finding should keep its pace. The jobs
    that have slowed most come first.
    """
    effects = []
    for job in (job for job in jobs if job.job in wire):
        own = [one for one in findings if (one.job, one.attempt) == (job.job, job.attempt)]
        began = min((one.first_step for one in own if one.first_step is not None), default=None)
        factor = max((one.factor or 1 for one in own), default=1)
        before_s = pace_s(store, job.job, job.attempt, -1 if began is None else began - 1)
        healthy_s = (
            before_s
            if began is None
            else healthy_pace_s(store, job.job, job.attempt, began, last.get((job.job, job.attempt)))
        )
        predicted_s = None if own else before_s
        if healthy_s and before_s and factor > 1:
            left = min(max((wire[job.job] - 1) / (factor - 1), 0), 1)
            predicted_s = healthy_s + (before_s - healthy_s) * left
        step = last_step(store, job.job, job.attempt)
        effects.append(Effect(job.job, job.attempt, step, healthy_s, before_s, predicted_s))
    return sorted(effects, key=lambda one: (one.healthy_s or 1) / (one.before_s or one.healthy_s or 1))
