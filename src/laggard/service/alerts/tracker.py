"""Turns findings into one destination's messages: one when an incident starts, and one when it ends.

Findings change as the evidence grows: a stall becomes a hang, and is withdrawn for a crash. So an alert
follows the job, and takes in each finding that continues the story that it has told.
"""

import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from laggard.health.draft import DAY_S
from laggard.health.evidence import unix_s
from laggard.schema import wording
from laggard.schema.alerts import Alert, Ledger, Letter
from laggard.schema.config.alerts import AlertRoute
from laggard.schema.findings import Finding, JobSummary
from laggard.schema.incidents import by_incident, urgency
from laggard.schema.kinds import KINDS
from laggard.service.alerts.messages import Composer, headline
from laggard.service.alerts.routing import SLOWED, STOPPED, topic_of, wants
from laggard.service.context import Service
from laggard.store import alerts
from laggard.store.health import OVERLAP_S

log = logging.getLogger(__name__)

_KEPT_S = 7 * DAY_S
# A finding and the one that replaces it may be stored a moment apart.
SETTLE_S = 3.0
# A fault that comes and goes is one incident.
RELAPSE_S = 120.0
# What happened this long before a destination was configured is still news to it.
_RECENT_S = 600
# Old dates that arrive live come from an emulator or a wrong clock, but may also be a whole archive.
_OLD_PER_HOUR = 5
_FAILURES = ("error", "node_failure", "out_of_memory")


@dataclass(frozen=True)
class _Run:
    """One attempt of a job, as the server now sees it."""

    job: JobSummary | None
    heard_s: float
    ending: str
    """Why nothing more will come of it. Empty while it runs."""
    died: bool


class AlertTracker:
    def __init__(self, service: Service, ledger: Ledger, now_s: float) -> None:
        self._service, self.ledger, self._started_s = service, ledger, now_s
        self._cursor_s = now_s - DAY_S
        self._live_since_s: float | None = None
        """When the telemetry that was waiting at the start had all been read."""
        self._history: set[str] = set()
        self._old_sent_s: deque[float] = deque(maxlen=_OLD_PER_HOUR)
        self._over_since_s: dict[str, float] = {}

    def update(
        self, routes: Sequence[AlertRoute], dashboard: str, now_s: float, is_last: bool = False
    ) -> None:
        """`is_last`: the server is stopping, so nothing is left for later."""
        store, status, ledger = self._service.store, self._service.status, self.ledger
        self._composer, self._now_s = Composer(store, dashboard), now_s
        has_caught_up, waits = status.processed_until_s >= self._started_s, False
        with store.transaction():
            by_run = self._read()
            runs = self._runs(list(by_run))
            for name, (own, findings) in by_run.items():
                run = runs[name]
                wanted = [
                    one
                    for one in findings.values()
                    if one.status == "open" and any(wants(route, one) for route in routes)
                ]
                for alert in own:
                    if alert.state != "closed" or run.ending:
                        self._take_in(alert, findings, wanted, own)
                    self._follow(alert, findings, run, is_last)
                told = {one for alert in own for one in alert.findings}
                for incident in _incidents([one for one in wanted if one.id not in told]):
                    if run.ending and not _stopped_it(incident, run):
                        continue
                    # While a job's results are behind, an open finding may be long over.
                    if not (is_last or run.ending or status.is_fresh(name[0])):
                        waits = True
                    elif self._is_news(incident, run):
                        self._start(incident, run)
        ledger.alerts = [
            one for one in ledger.alerts if one.state == "open" or one.changed_s > now_s - _KEPT_S
        ]
        if not waits:
            self._cursor_s = now_s - OVERLAP_S
        if has_caught_up and self._live_since_s is None:
            self._live_since_s = now_s

    def _read(self) -> dict[tuple[str, int], tuple[list[Alert], dict[str, Finding]]]:
        """For each attempt with news or an open alert: its alerts, their findings, and the changed ones."""
        store = self._service.store
        changed = alerts.changed_findings(store, self._cursor_s)
        names = {(one.job, one.attempt) for one in changed}
        names |= {(one.job, one.attempt) for one in self.ledger.alerts if one.state == "open"}
        by_run: dict[tuple[str, int], tuple[list[Alert], dict[str, Finding]]] = {
            name: ([], {}) for name in sorted(names)
        }
        concerned = [one for one in self.ledger.alerts if (one.job, one.attempt) in names]
        for alert in concerned:
            by_run[alert.job, alert.attempt][0].append(alert)
        missing = {one for alert in concerned for one in alert.findings} - {one.id for one in changed}
        for finding in [*changed, *alerts.findings_by_id(store, sorted(missing))]:
            by_run[finding.job, finding.attempt][1][finding.id] = finding
        return by_run

    def _runs(self, names: list[tuple[str, int]]) -> dict[tuple[str, int], _Run]:
        if not names:
            return {}
        service = self._service
        jobs = {(job.job, job.attempt): job for job in service.store.jobs_named(name for name, _ in names)}
        latest = dict(sorted(jobs))
        heard, limit_s = alerts.heard_times(service.store), service.config.service.alert_after_end_s
        runs = {}
        for name, attempt in names:
            job, heard_s, ending = jobs.get((name, attempt)), heard.get(name, 0.0), ""
            if latest.get(name, attempt) > attempt:
                ending = "The job has been restarted."
            elif job and job.ended:
                ending = f"The job has ended{f' ({job.end_reason})' if job.end_reason else ''}.".replace(
                    "_", " "
                )
            elif job and service.status.processed_until_s - heard_s > max(limit_s, OVERLAP_S):
                ending = "The job has stopped sending telemetry."
            died = bool(job and job.ended and job.end_reason in _FAILURES)
            runs[name, attempt] = _Run(job, heard_s, ending, died)
        return runs

    def _take_in(
        self, alert: Alert, findings: dict[str, Finding], wanted: list[Finding], own: list[Alert]
    ) -> None:
        told = {one for each in own for one in each.findings}
        members = [findings[one] for one in alert.findings if one in findings]
        incidents = {one.incident or one.id for one in members}
        is_vacant = alert.state == "open" and not any(
            one.status == "open" or one.review == "wrong" for one in members
        )
        ranks = {rank for one in members for rank in one.ranks}
        for one in findings.values():
            if one.status != "open" or one.id in told or topic_of(one) != alert.topic:
                continue
            succeeds = is_vacant and one in wanted and (not ranks or not ranks.isdisjoint(one.ranks))
            # A job stops only once at a time, but it can be slow for several reasons.
            if alert.topic == STOPPED or one.incident in incidents or succeeds:
                alert.findings.append(one.id)

    def _follow(self, alert: Alert, findings: dict[str, Finding], run: _Run, is_last: bool) -> None:
        members = [findings[one] for one in alert.findings if one in findings]
        standing = _ordered([one for one in members if one.status == "open"])
        if standing:
            _note(alert, standing)
        if alert.state == "open" and standing and _killed_it(standing, run):
            # It keeps the alert's key, so an on-call service updates the open alert and pages nobody anew.
            is_start = self._drop_unsent(alert)
            self._tell(alert, standing, run).is_start = is_start
            return
        if alert.state == "closed" or (standing and (alert.state == "failed" or not run.ending)):
            self._over_since_s.pop(alert.key, None)
            return
        wrong = None if standing else next((one for one in members if one.review == "wrong"), None)
        over_s = self._now_s - self._over_since_s.setdefault(alert.key, self._now_s)
        settle_s = RELAPSE_S if alert.topic == SLOWED and not run.ending else SETTLE_S
        if over_s < settle_s and not (wrong or is_last):
            return
        self._over_since_s.pop(alert.key, None)
        if not (wrong and self._drop_unsent(alert)):
            reason = wording.review(wrong) if wrong else run.ending if standing else _outcome(members, run)
            self._queue(self._composer.end(alert, reason))
        if standing:  # A finding stays open when its job ends.
            alert.state, alert.changed_s = "closed", self._now_s
        else:
            self.ledger.alerts.remove(alert)

    def _is_news(self, incident: list[Finding], run: _Run) -> bool:
        lead, now_s = incident[0], self._now_s
        oldest_s = max(self.ledger.since_s - _RECENT_S, now_s - DAY_S)
        if lead.updated_at and unix_s(lead.updated_at) >= oldest_s:
            return True
        if self._live_since_s is None or run.heard_s < self._live_since_s or lead.id in self._history:
            self._history.add(lead.id)
            return False
        if not lead.updated_at:
            return True
        if len(self._old_sent_s) < _OLD_PER_HOUR or self._old_sent_s[0] < now_s - 3600:
            self._old_sent_s.append(now_s)
            return True
        self._history.add(lead.id)
        log.info("no alert for finding %s, which is dated %s", lead.id, lead.updated_at)
        return False

    def _start(self, incident: list[Finding], run: _Run) -> None:
        lead = incident[0]
        ids = [one.id for one in incident]
        alert = Alert(lead.id, lead.job, lead.attempt, topic_of(lead), ids, self._now_s)
        _note(alert, incident)
        self._tell(alert, incident, run).is_start = True
        self.ledger.alerts.append(alert)

    def _tell(self, alert: Alert, standing: list[Finding], run: _Run) -> Letter:
        letter = self._queue(self._composer.incident(alert, standing, run.job, run.ending, run.died))
        if run.ending or _killed_it(standing, run):
            alert.state, alert.changed_s = "failed", self._now_s
        return letter

    def _queue(self, letter: Letter) -> Letter:
        letter.queued_s = self._now_s
        self.ledger.outbox.append(letter)
        return letter

    def _drop_unsent(self, alert: Alert) -> bool:
        """Returns whether the destination has heard nothing of it."""
        unsent = [letter for letter in self.ledger.outbox if letter.key == alert.key]
        self.ledger.outbox = [letter for letter in self.ledger.outbox if letter.key != alert.key]
        return any(letter.is_start for letter in unsent)


def _ordered(findings: list[Finding]) -> list[Finding]:
    """A crash is the last word on a job, and may call for no action."""
    return sorted(findings, key=lambda one: (one.kind != "rank_crash", one.kind == "stall", urgency(one)))


def _incidents(findings: list[Finding]) -> list[list[Finding]]:
    stopped = _ordered([one for one in findings if topic_of(one) == STOPPED])
    return [*filter(None, [stopped]), *by_incident(one for one in findings if topic_of(one) != STOPPED)]


def _note(alert: Alert, standing: list[Finding]) -> None:
    alert.lead, alert.headline, alert.cost = standing[0].id, headline(standing), wording.cost(standing)


def _stopped_it(incident: list[Finding], run: _Run) -> bool:
    """Whether it is still news once its job is over."""
    return KINDS[incident[0].kind].stops_job or (incident[0].kind == "stall" and run.died)


def _killed_it(standing: list[Finding], run: _Run) -> bool:
    return standing[0].kind == "rank_crash" or (topic_of(standing[0]) == STOPPED and run.died)


def _outcome(members: list[Finding], run: _Run) -> str:
    """Why none of an alert's findings is open any more."""
    # Whatever stopped a job is withdrawn as a stall when the job goes on, and says so.
    if went_on := [one.summary for one in members if one.kind == "stall"]:
        return f"{went_on[-1]} {run.ending}".strip()
    if passed := [one for one in members if one.status == "resolved"]:
        return f"It has passed ({when})." if (when := wording.period(passed[-1])) else "It has passed."
    return "The finding was withdrawn: later telemetry does not bear it out."
