"""From findings to nodes that are watched, left out of a job, or quarantined; strikes and relapses."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from laggard.health import caps, lifecycle
from laggard.health.draft import DAY_S, HOUR_S, Draft, stable_id
from laggard.health.evidence import (
    SOFTWARE_CAUSES,
    accused,
    began_s,
    detected_s,
    is_fatal,
    is_worth_acting_on,
    lasted_s,
    shows_hardware,
    unix_s,
)
from laggard.schema.attribution import Observations, Symptom, attribute
from laggard.schema.findings import Finding
from laggard.schema.node_health import Observation, Strike

# With no sign from the hardware, a slowdown that can wait for a checkpoint must last this many `confirm_s`.
_CONFIRMATIONS = 4
_NOT_THE_GPU = ("cpu", "input", "nic", "link")


def record_past(draft: Draft, finding: Finding) -> None:
    """The store keeps such a line only if the node's history does not have this finding yet."""
    for name in finding.nodes:
        when = finding.updated_at or "an unknown time"
        reason = f"no action on evidence that is over or old ({when}): {finding.summary}"
        draft.log("past", reason, name, job=finding.job, finding=finding.id)


def assess(draft: Draft, findings: Sequence[Finding], seen: Observation) -> set[str]:
    """Watches, leaves out or quarantines each accused node. Returns the ids of those that blame the job."""
    software = set()
    # The caps may allow only some, so the costliest come first.
    for finding in sorted(findings, key=lambda one: (not is_fatal(one), -(one.job_slowdown or 0), one.id)):
        if finding.cause in SOFTWARE_CAUSES or _follows_the_rank(draft, finding, seen):
            software.add(finding.id)
            continue
        for name in accused(finding):
            _assess_node(draft, finding, name, seen)
    return software


def _assess_node(draft: Draft, finding: Finding, name: str, seen: Observation) -> None:
    node = draft.node(name)
    if detected_s(finding) <= node.returned_s:
        return  # The evidence is older than the node's last return to service.
    # A node that was quarantined while only observing is still in service.
    if node.out and (node.drain != "none" or node.held or not draft.policy.acts):
        if detected_s(finding) > node.left_s and draft.is_new("blamed", finding.id, name):
            draft.log("blamed", finding.summary, name, job=finding.job, finding=finding.id)
        return
    if why_not := _reason_to_wait(draft, finding):
        _watch(draft, finding, name, "watched", f"{finding.summary} {why_not}")
    elif not (grounds := _grounds_to_drain(draft, finding, name)):
        _leave_out(draft, finding, name, seen)
    elif cap := caps.claim_drain(draft, name, seen):
        _watch(draft, finding, name, "capped", f"not drained, because {cap}: {finding.summary}")
    else:
        _quarantine(draft, finding, name, grounds, seen)


def _reason_to_wait(draft: Draft, finding: Finding) -> str:
    """Why the finding keeps its node from no job, or not yet. Empty if it does."""
    policy = draft.policy
    if not is_worth_acting_on(finding, policy):
        return "It costs the job little."
    if finding.confidence is not None and finding.confidence < policy.min_confidence:
        return "The evidence is too weak to act on."
    if is_fatal(finding) or finding.kind == "hardware_warning":
        return ""
    if finding.action == "at_checkpoint" and lasted_s(finding) < policy.confirm_s:
        return f"It is acted on if this lasts {policy.confirm_s / 60:.0f} min."
    if draft.now_s - detected_s(finding) < policy.settle_s:
        return "It is acted on shortly, unless other nodes show the same."
    return ""


def _grounds_to_drain(draft: Draft, finding: Finding, name: str) -> str:
    """The reason to take the node from every job, or nothing."""
    if name not in finding.nodes and finding.kind != "rank_crash":
        return ""
    if name in finding.nodes and shows_hardware(finding):
        return finding.summary
    confirmations = 1 if finding.action == "restart_now" else _CONFIRMATIONS
    if not is_fatal(finding) and lasted_s(finding) >= confirmations * draft.policy.confirm_s:
        return finding.summary
    for earlier in draft.memory.left_out:
        # Two passing slowdowns on one node are as ordinary as one, if a sweep found nothing in between.
        is_lead = (
            earlier.node == name and not earlier.software and (is_fatal(finding) or not earlier.acquitted)
        )
        other_run = (earlier.job, earlier.attempt) != (finding.job, finding.attempt)
        if is_lead and other_run and finding.ranks and set(earlier.ranks).isdisjoint(finding.ranks):
            return f"{finding.summary} It also went wrong under other ranks, in job {earlier.job}."
    return ""


def _leave_out(draft: Draft, finding: Finding, name: str, seen: Observation) -> None:
    """The node stays in service for all other jobs."""
    node = draft.node(name)
    if node.out or draft.has_left_out(name, finding.id):
        return
    draft.memory.left_out.append(_record(draft, finding, name, seen))
    reason = f"not drained, but left out of this job's restart and swept when idle: {finding.summary}"
    draft.change(
        name,
        state="watched",
        since_s=draft.now_s,
        reason=reason,
        due_s=max(draft.now_s + draft.policy.watch_hours * HOUR_S, node.due_s),
        sweep_when_idle=True,
        sweep_tries=0,
        finding=finding.id,
    )
    alert = stable_id("left_out", finding.id, name)
    draft.log("left_out", reason, name, job=finding.job, finding=finding.id, alert=alert)


def _record(draft: Draft, finding: Finding, name: str, seen: Observation) -> Strike:
    job = seen.jobs.get(finding.job)
    return Strike(
        draft.now_s,
        name,
        kind=finding.kind,
        job=finding.job,
        job_ranks=job.ranks if job else 0,
        ranks=() if name in finding.nodes and shows_hardware(finding) else tuple(finding.ranks),
        finding=finding.id,
        attempt=finding.attempt,
    )


def _watch(draft: Draft, finding: Finding, name: str, event: str, reason: str) -> None:
    node, new = draft.node(name), draft.is_new(event, finding.id, name)
    until_s = max(unix_s(finding.updated_at) + draft.policy.watch_hours * HOUR_S, node.due_s)
    if node.state == "healthy":
        draft.move(name, "watched", reason, finding.job, finding.id, due_s=until_s)
    elif not node.out:
        draft.change(name, due_s=until_s, reason=reason if new else node.reason)
    if new and (node.state != "healthy" or event == "capped"):
        alert = stable_id(event, finding.id, name) if event == "capped" else ""
        draft.log(event, reason, name, job=finding.job, finding=finding.id, alert=alert)


def _quarantine(draft: Draft, finding: Finding, name: str, reason: str, seen: Observation) -> None:
    policy = draft.policy
    uuids = seen.gpu_uuids.get((finding.id, name), {})
    earlier = [
        strike
        for strike in draft.memory.strikes
        if not strike.software and _belongs(strike, name, set(uuids.values()))
    ]
    relapses = len(list(takewhile(lambda strike: strike.acquitted, reversed(earlier))))
    strikes = 1 + sum(draft.now_s - strike.time_s < policy.strike_days * DAY_S for strike in earlier)
    blamed = [] if finding.cause in _NOT_THE_GPU else [uuids[rank] for rank in finding.ranks if rank in uuids]
    draft.memory.strikes.append(replace(_record(draft, finding, name, seen), gpu_uuids=tuple(blamed)))
    lifecycle.quarantine(draft, name, reason, finding.job, finding.id)
    if relapses >= policy.relapses:
        draft.hold(name, f"it relapsed after each of its last {relapses} sweeps, which cannot see its fault")
    elif strikes >= policy.strikes:
        part = f"GPU {', '.join(blamed)}" if blamed else "the node"
        draft.move(name, "retired", f"strike {strikes} within {policy.strike_days:g} days: replace {part}")
    elif relapses:
        wait_s = policy.backoff_s * 2 ** (relapses - 1)
        draft.change(name, due_s=draft.now_s + wait_s)
        draft.log(
            "backoff", f"it passed its last sweep and relapsed; the next waits {wait_s / 60:.0f} min", name
        )


def _belongs(strike: Strike, name: str, uuids_now: set[str]) -> bool:
    if strike.gpu_uuids and uuids_now:
        return not uuids_now.isdisjoint(strike.gpu_uuids)
    return strike.node == name


def _follows_the_rank(draft: Draft, finding: Finding, seen: Observation) -> bool:
    """Whether the same rank went wrong in the same way on another node, with no sign from the hardware."""
    nodes, memory = accused(finding), draft.memory
    if not nodes or (finding.nodes and shows_hardware(finding)):
        return False
    earlier = _same_failure_elsewhere(draft, finding, seen)
    if earlier is None:
        return False
    for records in (memory.strikes, memory.left_out):
        records[:] = [replace(one, software=True) if one is earlier else one for one in records]
    if draft.is_new("software", finding.id):
        symptom: Symptom = "hang" if is_fatal(finding) else "slowdown"
        (why,) = attribute(Observations(symptom=symptom, earlier_node=earlier.node)).reasons
        reason = f"{why} So the job is at fault: no drain and no restart. {finding.summary}"
        alert = stable_id("software", finding.id)
        draft.log("software", reason, nodes[0], job=finding.job, finding=finding.id, alert=alert)
    return True


def _same_failure_elsewhere(draft: Draft, finding: Finding, seen: Observation) -> Strike | None:
    job = seen.jobs.get(finding.job)
    records = sorted([*draft.memory.strikes, *draft.memory.left_out], key=lambda one: one.time_s)
    last_s = max((one.time_s for one in records if one.job == finding.job), default=None)
    for one in records:
        is_last = one.job == finding.job and one.time_s == last_s
        # A job that is submitted again has a new name and the same size.
        same_job = one.job == finding.job or (job and job.ranks == one.job_ranks)
        # A bug recurs at the next failure or within a day. Over weeks, a rank can fail twice by chance.
        if (
            (is_last or (same_job and draft.now_s - one.time_s < DAY_S))
            and one.kind == finding.kind
            and one.node not in accused(finding)
            and one.time_s < began_s(finding)
            and set(one.ranks) & set(finding.ranks)
        ):
            return one
    return None
