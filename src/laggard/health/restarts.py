"""Keeping a node from new jobs leaves the slow job running. This says when to restart it, and does so."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from laggard.health.draft import HOUR_S, Draft, stable_id
from laggard.health.evidence import accused, detected_s, is_fatal, is_worth_acting_on
from laggard.schema.config.policy import Restarts
from laggard.schema.findings import Finding
from laggard.schema.node_health import Observation
from laggard.schema.wording import listed

_STOPPED_ON_PURPOSE = ("finished", "cancelled", "time_limit", "preempted")


@dataclass(frozen=True)
class Advice:
    when: Literal["now", "at_checkpoint", "not_yet"]
    reason: str


def advise(
    slowdown: float, urgent: bool, since_checkpoint_s: float | None, has_spares: bool, costs: Restarts
) -> Advice:
    """For a slow job. Costs are in seconds of work at full speed; the restart itself is paid either way."""
    wasted_share = 1 - 1 / max(slowdown, 1)
    if not has_spares:
        return Advice("not_yet", "keep it running: no spare is idle, so a restart would only queue")
    if wasted_share * costs.horizon_hours * HOUR_S <= costs.restart_s:
        return Advice(
            "not_yet",
            f"keep it running: a restart of {_minutes(costs.restart_s)} would not pay "
            f"within {costs.horizon_hours:g} h at {slowdown:.2f}x",
        )
    if since_checkpoint_s is None:
        # Restarting wins while since / slowdown < wasted_share * (interval * slowdown - since).
        even_s = costs.checkpoint_interval_s * (slowdown - 1)
        rule = f"at {slowdown:.2f}x, restarting beats waiting up to {_minutes(even_s)} after a checkpoint"
        if urgent:
            return Advice("now", f"restart now, as no checkpoint time is known; {rule}")
        return Advice("at_checkpoint", f"restart at the next checkpoint; {rule}")
    lost_s = since_checkpoint_s / slowdown
    # A slow job's checkpoint comes late, and an overdue one is expected at any moment.
    waiting_s = wasted_share * max(costs.checkpoint_interval_s * slowdown - since_checkpoint_s, 0)
    sums = f"restarting now loses {_minutes(lost_s)} of work, and waiting loses {_minutes(waiting_s)}"
    if lost_s < waiting_s:
        return Advice("now", f"restart now: {sums}")
    return Advice("at_checkpoint", f"restart at the next checkpoint: {sums}")


def consider(draft: Draft, findings: Sequence[Finding], seen: Observation) -> None:
    by_job = defaultdict(list)
    for finding in findings:
        job = seen.jobs.get(finding.job)
        if job is None or job.attempt != finding.attempt or not is_worth_acting_on(finding, draft.policy):
            continue
        if finding.kind == "hardware_warning" or job.end_reason in _STOPPED_ON_PURPOSE:
            continue
        isolated = bool(_kept_away(draft, finding))
        # A hung job with no culprit still needs a restart. A slow job that has ended does not.
        if (isolated or not accused(finding)) if is_fatal(finding) else (isolated and not job.ended):
            by_job[finding.job, finding.attempt].append(finding)
    for (name, attempt), own in by_job.items():
        if all(restart[1:] != (name, attempt) for restart in draft.memory.restarts):
            _consider_job(draft, own, seen)


def _kept_away(draft: Draft, finding: Finding) -> list[str]:
    return [name for name in accused(finding) if draft.node(name).out or draft.has_left_out(name, finding.id)]


def _consider_job(draft: Draft, findings: list[Finding], seen: Observation) -> None:
    job, attempt = findings[0].job, findings[0].attempt
    nodes = sorted({name for finding in findings for name in _kept_away(draft, finding)})
    if any(map(is_fatal, findings)):
        advice = Advice("now", "restart now: it makes no progress")
    else:
        spares = seen.spares_for(nodes[0])
        checkpoint_s = seen.checkpoints_s.get(job)
        advice = advise(
            max(finding.job_slowdown or 1 for finding in findings),
            any(finding.action == "restart_now" for finding in findings),
            None if checkpoint_s is None else max(draft.now_s - checkpoint_s, 0),
            spares is None or spares >= len(nodes),
            draft.policy.restart,
        )
    reason = f"job {job}{f', without {listed(nodes)}' if nodes else ''}: {advice.reason}"
    obstacle = _obstacle(draft, job, nodes) if advice.when == "now" else ""
    about = {"job": job, "finding": findings[0].id, "alert": stable_id("restart", job, attempt)}
    node = nodes[0] if nodes else ""
    if advice.when == "now" and not obstacle:
        draft.memory.restarts.append((draft.now_s, job, attempt))
        if not nodes:
            draft.memory.blind_restarts_s[job] = draft.now_s
        draft.add_action(
            "restart", reason, job=job, others=tuple(nodes), evidence_s=max(map(detected_s, findings))
        )
        draft.log("restart", reason, node, **about)
    elif draft.is_new("advice", job, attempt, advice.when, nodes):
        draft.log("advice", f"{reason} (left to you: {obstacle})" if obstacle else reason, node, **about)


def _obstacle(draft: Draft, job: str, nodes: list[str]) -> str:
    limit = draft.policy.restart.per_job_per_day
    if not draft.policy.acts:
        return "observe-only"
    if not draft.policy.restart.allowed:
        return "restart.allowed is off"
    if draft.memory.breaker.tripped:
        return "the breaker is tripped"
    if not nodes and job in draft.memory.blind_restarts_s:
        # Otherwise an intermittent fault would restart the job for ever, and nobody would investigate.
        return "it hangs again after a restart, and no node is to blame"
    if sum(name == job for _, name, _ in draft.memory.restarts) >= limit:
        return f"restart.per_job_per_day = {limit} is reached"
    return ""


def _minutes(seconds: float) -> str:
    return f"{seconds / 60:.1f} min"
