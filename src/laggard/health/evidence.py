"""What the policy reads from a finding."""

from datetime import datetime

from laggard.schema.config.policy import PolicyConfig
from laggard.schema.findings import Finding
from laggard.schema.kinds import KINDS

FATAL_KINDS = tuple(kind for kind, meaning in KINDS.items() if meaning.fatal)
SOFTWARE_CAUSES = ("software", "workload", "gc")
HARDWARE_CAUSES = ("thermal", "power", "gpu", "interconnect", "nic", "link")
# More suspects than this say too little about any one of them.
_MOST_LEFT_OUT = 2


def unix_s(*stamps: str | None) -> float:
    """The first of a finding's times that is known, else 0."""
    return next((datetime.fromisoformat(stamp).timestamp() for stamp in stamps if stamp), 0.0)


def began_s(finding: Finding) -> float:
    return unix_s(finding.started_at, finding.detected_at, finding.updated_at)


def detected_s(finding: Finding) -> float:
    return unix_s(finding.detected_at, finding.updated_at)


def is_fresh(finding: Finding, policy: PolicyConfig, now_s: float) -> bool:
    """Evidence with no clock, or from the future, is of unknown age, and so is not fresh."""
    return abs(now_s - unix_s(finding.updated_at)) <= policy.max_evidence_age_s


def is_fatal(finding: Finding) -> bool:
    return finding.kind in FATAL_KINDS


def shows_hardware(finding: Finding) -> bool:
    """Whether the blamed node itself shows a fault, beyond the way its ranks behave."""
    attribution = finding.evidence.attribution
    return finding.cause in HARDWARE_CAUSES or bool(attribution and attribution.conclusive)


def accused(finding: Finding) -> list[str]:
    """The nodes to keep from the job: those that are blamed, or the few suspects of a costly fault."""
    if finding.action in ("at_checkpoint", "restart_now") and (suspects := network_suspects(finding)):
        return suspects if len(suspects) <= _MOST_LEFT_OUT else []
    if finding.nodes or not is_fatal(finding) or finding.action == "none":
        return finding.nodes
    # A suspect is a rank where the node is unknown.
    suspects = [name for name in finding.suspects if not name.startswith("rank ")]
    is_weighed = finding.evidence.attribution is not None
    return suspects if is_weighed and len(suspects) <= _MOST_LEFT_OUT else []


def network_suspects(finding: Finding) -> list[str]:
    """The nodes that a sweep in pairs could clear or blame. Congestion would be over by then."""
    if (
        finding.kind != "network_slow"
        or finding.nodes
        or finding.cause == "congestion"
        or finding.action == "none"
    ):
        return []
    return [name for name in finding.suspects if not name.startswith("rank ")]


def lasted_s(finding: Finding) -> float:
    return unix_s(finding.updated_at) - began_s(finding)


def is_worth_acting_on(finding: Finding, policy: PolicyConfig) -> bool:
    if finding.action != "watch":
        return finding.action != "none"
    # A node within the spread of healthy ones would only pass its sweep and come back.
    return (
        (finding.job_slowdown or 1) >= policy.small_slowdown
        and (finding.factor or 1) > 1 + policy.sweep.compute_tolerance
        and lasted_s(finding) >= policy.confirm_small_s
    )
