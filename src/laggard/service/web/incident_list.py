"""Incidents as the views list them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from laggard.schema import wording
from laggard.schema.findings import Finding
from laggard.schema.incidents import by_incident, standing, why
from laggard.schema.kinds import KINDS
from laggard.service.web.markup import link
from laggard.service.web.view_data import ViewData
from laggard.store.views import KnownJob

_RESTARTS = ("restart_now", "at_checkpoint")
_BADGES_OF_STOPPED_JOBS = {"failed": ("urgent", "Job failed"), "hung": ("urgent", "Job hung")}
_BADGES = {
    "restart_now": ("urgent", "Act now"),
    "at_checkpoint": ("soon", "Act at a checkpoint"),
    "watch": ("watch", "Watch"),
    "none": ("quiet", "No restart"),
}
_BADGES_AFTER_THE_END = {
    "restart_now": ("urgent", "Act before restart"),
    "at_checkpoint": ("soon", "Act before restart"),
}


@dataclass(frozen=True)
class IncidentView:
    findings: Sequence[Finding]
    """The most urgent first."""
    job: KnownJob | None
    current: bool
    """Open, in a job that runs or that it has only just stopped."""
    just_ended: bool = False
    """It is no open work, but its advice holds for the next run."""

    @property
    def lead(self) -> Finding:
        return self.findings[0]

    @property
    def href(self) -> str:
        return link("incident", id=self.lead.id)

    @property
    def kind(self) -> str:
        return KINDS[self.lead.kind].title.capitalize()

    @property
    def culprits(self) -> str:
        return wording.culprits(self.findings)

    @property
    def nodes(self) -> list[str]:
        return sorted({node for finding in self.findings for node in finding.nodes})

    @property
    def suspects(self) -> list[str]:
        return sorted({name for finding in self.findings for name in finding.suspects})

    @property
    def suspect_nodes(self) -> list[str]:
        return [name for name in self.suspects if not name.startswith("rank ")]

    @property
    def began(self) -> str | None:
        return self.lead.started_at or self.lead.detected_at

    @property
    def why(self) -> list[str]:
        return why(self.findings)

    @property
    def gpu_hours(self) -> float | None:
        shares = [one.gpu_hours_lost for one in self.findings if one.gpu_hours_lost is not None]
        return sum(shares) if shares else None

    @property
    def instruction(self) -> str:
        return wording.next_step(self.findings, self.job) if self.current or self.just_ended else ""

    @property
    def advice(self) -> str:
        return self.lead.evidence.advice if self.lead.status == "open" else ""

    @property
    def review(self) -> str:
        return wording.review(self.lead)

    @property
    def acknowledged(self) -> bool:
        return self.lead.review == "acknowledged"

    @property
    def wrong(self) -> bool:
        return self.lead.review == "wrong"

    @property
    def stops_job(self) -> bool:
        return any(KINDS[one.kind].stops_job or one.kind == "stall" for one in self.findings)

    @property
    def needs_action(self) -> bool:
        """A job that has stopped needs a person, whether or not a restart would help."""
        return self.current and (self.stops_job or self.lead.action in _RESTARTS)

    @property
    def badge(self) -> tuple[str, str]:
        """The badge's CSS class and its text."""
        if self.wrong:
            return "wrong", "Marked wrong"
        if self.lead.status != "open":
            return "past", self.lead.status.capitalize()
        if self.just_ended:
            return "past", "Job ended"
        if not self.current:
            return "past", "Job gone" if self.job and self.job.latest else "Job restarted"
        over = self.job and (self.job.ended or self.job.verdict == "failed")
        if self.stops_job and self.lead.action not in _RESTARTS:
            return _BADGES_OF_STOPPED_JOBS.get(self.job.verdict if self.job else "", ("soon", "Job stalled"))
        return (_BADGES | _BADGES_AFTER_THE_END if over else _BADGES)[self.lead.action]


def incident_of(data: ViewData, findings: Sequence[Finding]) -> IncidentView:
    lead = findings[0]
    job = data.attempts(lead.job).get(lead.attempt)
    current = lead.status == "open" and (job is None or data.is_open_work(lead, job))
    just_ended = not current and lead.status == "open" and job is not None and data.is_current(job)
    return IncidentView(standing(findings), job, current, just_ended)


def incidents_of(data: ViewData, findings: Iterable[Finding]) -> list[IncidentView]:
    """The most urgent first."""
    groups = by_incident(findings)
    data.load_jobs(group[0].job for group in groups)
    return [incident_of(data, group) for group in groups]


def by_cost(incidents: Iterable[IncidentView]) -> list[IncidentView]:
    """The current ones, then the others; each by GPU-hours lost."""
    return sorted(incidents, key=lambda one: (not one.current, -(one.gpu_hours or 0)))
