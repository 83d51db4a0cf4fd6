"""Why a managed run ended with a slow node still in its job."""

from laggard.health.evidence import lasted_s
from laggard.schema.config.policy import PolicyConfig
from laggard.schema.findings import Finding
from laggard.schema.kinds import KINDS
from laggard.schema.queries import Selection
from laggard.schema.wording import listed
from laggard.sim import Scenario
from laggard.store import Store, health


def unmended(store: Store, scenario: Scenario, policy: PolicyConfig) -> list[str]:
    """Only what the scenario left no room for. The policy's log says what it decided against."""
    latest = {job.job: job.attempt for job in store.jobs()}
    saves = {job.name: bool(job.checkpoint_every) for job in scenario.jobs}
    advised = {entry.finding for entry in health.entries_after(store, 0).values() if entry.event == "advice"}
    notes = []
    for finding in store.findings(Selection(open=True)):
        is_slow_node = finding.nodes and KINDS[finding.kind].blames and not KINDS[finding.kind].stops_job
        if not is_slow_node or finding.attempt != latest[finding.job]:
            continue
        reasons = [] if finding.id in advised else _too_short(finding, policy)
        if finding.action != "restart_now" and not saves[finding.job] and (reasons or finding.id in advised):
            reasons.append(
                "A restart for so small a slowdown waits for a checkpoint, and this job saves none: "
                "set `checkpoint_every` in the scenario."
            )
        if reasons:
            notes.append(
                " ".join([f"{finding.job} still ran on {listed(finding.nodes)} at its end.", *reasons])
            )
    return notes


def _too_short(finding: Finding, policy: PolicyConfig) -> list[str]:
    patience_s = {"at_checkpoint": policy.confirm_s, "watch": policy.confirm_small_s}.get(finding.action, 0)
    if lasted_s(finding) >= max(patience_s, policy.settle_s) + policy.tick_s:
        return []
    return [
        f"The slowdown had lasted {lasted_s(finding) / 60:.0f} min, and the policy waits "
        f"{max(patience_s, policy.settle_s) / 60:.0f} min for one of this size to pass: give more --steps."
    ]
