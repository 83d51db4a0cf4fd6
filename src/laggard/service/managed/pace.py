"""Whether each job came back to its pace, as read from its own step times."""

from dataclasses import dataclass

from laggard.store import Store, job_history

_STEPS = 9
_EVERY_STEP = 1 << 40


@dataclass(frozen=True)
class JobPace:
    job: str
    attempts: int
    end_reason: str | None
    first_seconds: float | None
    slowest_seconds: float | None
    last_seconds: float | None
    """Medians of a few ordinary steps in a row."""
    goodput: float | None


def paces(store: Store) -> list[JobPace]:
    found = []
    for job in {job.job: job for job in store.jobs()}.values():
        seconds = job_history.pace(store, job.job, 0, _EVERY_STEP)["seconds"]
        medians = seconds.rolling_median(max(min(_STEPS, len(seconds)), 1)).drop_nulls().round(4).to_list()
        first, slowest, last = (medians[0], max(medians), medians[-1]) if medians else (None, None, None)
        found.append(JobPace(job.job, job.attempt + 1, job.end_reason, first, slowest, last, job.goodput))
    return found
