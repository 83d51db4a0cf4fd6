"""The words of an alert."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from laggard.schema import wording
from laggard.schema.alerts import Alert, Letter, Level
from laggard.schema.findings import Finding, JobSummary
from laggard.schema.incidents import why
from laggard.service.alerts.routing import SLOWED, STOPPED, topic_of
from laggard.store import Store, alerts

_LONGEST_LINE = 500
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]+")


@dataclass(frozen=True)
class Composer:
    store: Store
    dashboard: str

    def incident(
        self, alert: Alert, findings: Sequence[Finding], job: JobSummary | None, after: str, died: bool
    ) -> Letter:
        """`findings` are open, the most urgent first. `after` says what has since become of the job."""
        findings = [self.store.finding(findings[0].id), *findings[1:]]
        lead = findings[0]
        ranks = [rank for finding in findings for rank in finding.ranks]
        hosts = alerts.nodes_of_ranks(self.store, lead.job, lead.attempt, ranks)
        nodes = sorted({node for finding in findings for node in finding.nodes})
        is_stopped = alert.topic == STOPPED
        # Some backends let a job go on after mismatched collectives.
        idle = job.ranks if job and is_stopped and job.verdict != "degraded" else 0
        fields = {
            "Job": _job(lead, job),
            "Finding": wording.title(lead) + ("" if lead.cause == "unknown" else f", cause: {lead.cause}"),
            "Where": ranks and wording.rank_list(ranks) + (f" on {wording.listed(hosts)}" if hosts else ""),
            "Blamed": wording.listed(nodes),
            "Suspects": wording.listed(sorted({name for finding in findings for name in finding.suspects})),
            "Cost": "; ".join(
                filter(
                    None, [f"{wording.counted(idle, 'rank')} stopped" if idle else "", wording.cost(findings)]
                )
            ),
            "When": wording.period(lead),
            "Do": " ".join(filter(None, [wording.next_step(findings, job), lead.evidence.advice])),
        }
        lines = [*why(findings), after, *(f"{name}: {text}" for name, text in fields.items() if text)]
        level: Level = "failure" if is_stopped and (lead.kind != "stall" or after) else "warning"
        return Letter(alert.key, level, headline(findings, died), _body(lines), self._link(lead.id))

    def end(self, alert: Alert, reason: str) -> Letter:
        lines = [reason, alert.cost and f"Cost when last seen: {alert.cost}"]
        return Letter(alert.key, "success", f"Ended: {alert.headline}", _body(lines), self._link(alert.lead))

    def _link(self, finding_id: str) -> str:
        return f"{self.dashboard.rstrip('/')}/#incident?id={finding_id}"


def headline(findings: Sequence[Finding], died: bool = False) -> str:
    """`Job llm hung: node5 (rank 41)`."""
    lead = findings[0]
    mismatch = f"{'died of' if died else 'has'} {wording.title(lead)}"
    verbs = {"stall": "stalled", "rank_crash": "failed", "collective_mismatch": mismatch}
    verb = verbs.get(lead.kind) or {STOPPED: "hung", SLOWED: "slowed"}.get(topic_of(lead))
    if verb == "slowed" and (slowdown := max(finding.job_slowdown or 0 for finding in findings)):
        verb = f"slowed {slowdown:.2f}x"
    if died and verb in ("stalled", "hung"):
        verb += " and died"
    # A long name must leave room for the rest.
    job = lead.job if len(lead.job) <= 50 else f"{lead.job[:47]}..."
    subject = f"Job {job} {verb}" if verb else wording.title(lead).capitalize() + (job and f" in job {job}")
    detail = wording.culprits(findings) or (wording.title(lead) if topic_of(lead) == SLOWED else "")
    return f"{subject}: {detail}" if detail else subject


def _job(lead: Finding, job: JobSummary | None) -> str:
    name = lead.job + (f", attempt {lead.attempt}" if lead.attempt else "")
    if job and job.nodes:
        return f"{name}, {wording.counted(job.ranks, 'rank')} on {wording.counted(job.nodes, 'node')}"
    return name


def _body(lines: Sequence[str]) -> str:
    """A name or an error from a job cannot add a line of its own."""
    flat = (_CONTROL.sub(" ", line) for line in lines if line)
    return "\n".join(line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]}..." for line in flat)
