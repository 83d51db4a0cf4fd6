"""The decision: a pure function of the fleet, what is observed, the policy and the time."""

from laggard.health import blame, incidents, lifecycle, restarts, suspects, withdrawals
from laggard.health.draft import Draft
from laggard.health.evidence import is_fresh
from laggard.schema.config.policy import PolicyConfig
from laggard.schema.node_health import Decision, Fleet, Observation


def decide(fleet: Fleet, seen: Observation, policy: PolicyConfig, now_s: float) -> Decision:
    """Changes none of its arguments. Deciding again on the same observation adds no action."""
    draft = Draft(fleet, policy, now_s)
    current = []
    for finding in seen.findings:
        if finding.status == "open" and is_fresh(finding, policy, now_s):
            current.append(finding)
        else:
            blame.record_past(draft, finding)
    explained = incidents.track_incidents(draft, current, seen)
    own = [finding for finding in current if finding.id not in explained]
    lifecycle.follow_scheduler(draft, seen)
    withdrawals.undo(draft, seen.findings)
    software = blame.assess(draft, own, seen)
    suspects.mark(draft, current, seen.findings)
    restarts.consider(draft, [finding for finding in own if finding.id not in software], seen)
    lifecycle.advance(draft, seen)
    return draft.decision
