"""Two runs side by side."""

from laggard.comparison import wording
from laggard.comparison.changes import compare_runs
from laggard.service.web.markup import link, render
from laggard.service.web.view_data import ViewData
from laggard.store.results import Page
from laggard.store.runs import read_run
from laggard.store.views import KnownJob, known_jobs

_OFFERED = 3
_RECENT_JOBS = 200
_RANKS_SHOWN = 50


def compare(data: ViewData, base: str, name: str, base_attempt: int = 0, attempt: int = 0) -> str:
    result = compare_runs(read_run(data.store, base, base_attempt), read_run(data.store, name, attempt))
    return render(
        "compare",
        result=result,
        say=wording,
        links=[link("job", name=base, attempt=base_attempt), link("job", name=name, attempt=attempt)],
        largest=max(abs(change.seconds) for change in result.changes) or 1,
        ranks=result.ranks[:_RANKS_SHOWN],
    )


def comparable(data: ViewData, job: KnownJob) -> list[tuple[KnownJob, str]]:
    """A few runs to compare a job with, and their links: its other attempts, then jobs of its size."""
    if not job.step_seconds:
        return []
    recent = (other for other in known_jobs(data.store, Page(_RECENT_JOBS)) if other.job != job.job)
    others = [
        other for other in (*data.attempts(job.job).values(), *recent) if other.step_seconds and other != job
    ]
    others.sort(key=lambda other: (other.job != job.job, other.ranks != job.ranks))
    return [
        (
            other,
            link("compare", base=other.job, base_attempt=other.attempt, name=job.job, attempt=job.attempt),
        )
        for other in others[:_OFFERED]
    ]
