"""Findings that share a cause, as every view groups, orders and explains them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from laggard.schema.findings import Action, Finding, InputReport, Verdict
from laggard.schema.wording import counted

# Both are ordered worst first.
VERDICTS: tuple[Verdict, ...] = ("failed", "hung", "degraded", "unknown", "healthy")
_ACTIONS: tuple[Action, ...] = ("restart_now", "at_checkpoint", "watch", "none")

_SUMMARIES_SHOWN = 3
_FILES_SHOWN = 10


def urgency(finding: Finding) -> tuple[bool, bool, int, float]:
    """Sorts the most urgent first."""
    action = _ACTIONS.index(finding.action)
    return finding.status != "open", finding.status == "withdrawn", action, -(finding.job_slowdown or 0)


def by_incident(findings: Iterable[Finding]) -> list[list[Finding]]:
    """The most urgent first, both between incidents and within each."""
    incidents = defaultdict(list)
    for finding in sorted(findings, key=urgency):
        incidents[finding.incident or finding.id].append(finding)
    return list(incidents.values())


def standing(incident: Sequence[Finding]) -> list[Finding]:
    """While some findings of an incident are open, those that are over blame nobody."""
    return [finding for finding in incident if finding.status == incident[0].status]


def why(findings: Sequence[Finding]) -> list[str]:
    lines = list(dict.fromkeys(finding.summary for finding in findings))
    if (more := len(lines) - _SUMMARIES_SHOWN) > 0:
        lines[_SUMMARIES_SHOWN:] = [f"And {more:,} more in this incident."]
    if any(finding.inferred for finding in findings):
        lines.append("Blame is inferred from silence, so check before you drain.")
    return lines


def input_problems(read: InputReport) -> list[str]:
    lines = [f"Rejected {counted(read.rejected_rows, 'row')}."] if read.rejected_rows else []
    if read.late_rows:
        lines.append(f"Dropped {counted(read.late_rows, 'row')} that came after their step had closed.")
    lines += [f"Skipped {file.path}: {file.reason}" for file in read.skipped_files[:_FILES_SHOWN]]
    if len(read.skipped_files) > _FILES_SHOWN:
        lines.append(f"Skipped {len(read.skipped_files):,} files in all; --json lists them.")
    return lines + [f"Note: {note}" for note in read.notes]


def number(value: float | None) -> str | None:
    return None if value is None else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
