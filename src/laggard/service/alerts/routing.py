"""Which findings a destination wants to hear of."""

from fnmatch import fnmatchcase

from laggard.health.evidence import unix_s
from laggard.schema.config.alerts import AlertRoute
from laggard.schema.findings import Finding
from laggard.schema.kinds import KINDS

STOPPED, SLOWED = "stopped", "slowed"
_NOTICES = ("hardware_warning", "user_alarm", "data_gap")
# These are how a job runs, and nobody on call can change that.
_ON_REQUEST = (*_NOTICES, "stage_imbalance", "work_imbalance", "pauses")


def topic_of(finding: Finding) -> str:
    """One finding can take another's place in an alert only within a topic."""
    if finding.kind == "stall" or KINDS[finding.kind].stops_job:
        return STOPPED
    return finding.kind if finding.kind in _NOTICES else SLOWED


def wants(route: AlertRoute, finding: Finding) -> bool:
    is_asked_for = finding.kind in route.kinds if route.kinds else finding.kind not in _ON_REQUEST
    if not (is_asked_for and any(fnmatchcase(finding.job, pattern) for pattern in route.jobs)):
        return False
    if finding.kind == "stall" and finding.started_at:
        return unix_s(finding.updated_at) - unix_s(finding.started_at) >= route.min_stall_s
    if topic_of(finding) == SLOWED:
        is_costly = finding.job_slowdown is None or finding.job_slowdown >= route.min_slowdown
        return is_costly and KINDS[finding.kind].degrades(finding)
    return True
