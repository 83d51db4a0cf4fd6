"""What every view is drawn from."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from laggard.schema.config.service import ServiceConfig
from laggard.schema.findings import Finding
from laggard.schema.kinds import KINDS
from laggard.service.freshness import FeedStatus
from laggard.store import Store, views
from laggard.store.views import KnownJob


@dataclass
class ViewData:
    """Lives for one request, or for one report."""

    store: Store
    limits: ServiceConfig = field(default_factory=ServiceConfig)
    feed: FeedStatus | None = None
    """None where no telemetry arrives."""
    now_s: float = field(default_factory=time.time)
    lag: str = ""
    """What the policy cannot act on for lag."""
    takes_orders: bool = False
    """Whether the views have buttons, which a report has not."""

    _attempts: dict[str, dict[int, KnownJob]] = field(default_factory=dict, init=False)

    def load_jobs(self, names: Iterable[str]) -> None:
        """In one query, ahead of many calls of `attempts`."""
        if missing := set(names) - self._attempts.keys():
            self._attempts |= {name: {} for name in missing}
            for job in views.attempts_of(self.store, missing):
                self._attempts[job.job][job.attempt] = job

    def attempts(self, job: str) -> dict[int, KnownJob]:
        self.load_jobs([job])
        return self._attempts[job]

    @cached_property
    def running(self) -> list[KnownJob]:
        """The current jobs, the newest first."""
        return views.current_jobs(self.store, self._current_since_s)

    @cached_property
    def open_findings(self) -> list[Finding]:
        """Those of every incident that may be current."""
        return views.open_incidents(self.store, self.running, self._current_since_s if self.feed else 0)

    @cached_property
    def node_names(self) -> list[str]:
        return views.node_names(self.store)

    def is_current(self, job: KnownJob) -> bool:
        """A finding stays open when its job dies, so it also has to be recent to count as current."""
        return job.latest and _last_news_s(job) >= self._current_since_s

    def is_open_work(self, finding: Finding, job: KnownJob) -> bool:
        """On a server, an ended job's slowdown needs nobody. What killed the job does, for a while."""
        is_over = self.feed is not None and job.ended and not KINDS[finding.kind].stops_job
        return self.is_current(job) and not is_over

    def silent_s(self, job: KnownJob) -> float | None:
        """How long a job that should be sending has sent nothing, if that is well over a step."""
        if self.feed is None or job.heard_s is None or job.ended or not job.latest:
            return None
        quiet_s = self.now_s - job.heard_s
        return quiet_s if quiet_s > self.limits.job_silence_s + (job.step_seconds or 0) else None

    @cached_property
    def _current_since_s(self) -> float:
        return (self.now_s if self.feed else views.last_news_s(self.store)) - self.limits.alert_after_end_s


def _last_news_s(job: KnownJob) -> float:
    return max(job.stored_s, job.heard_s or 0)
