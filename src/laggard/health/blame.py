"""From findings to watched and quarantined nodes: Guard's levels, strikes and relapses."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from laggard.health import caps, lifecycle
from laggard.health.draft import DAY_S, HOUR_S, Draft, stable_id
from laggard.health.evidence import (
    HARDWARE_CAUSES,
    SOFTWARE_CAUSES,
    began_s,
    detected_s,
    is_fatal,
    is_worth_acting_on,
    lasted_s,
    unix_s,
)
from laggard.schema.findings import Finding
from laggard.schema.node_health import Observation, Strike
from laggard.schema.wording import rank_list

_NOT_THE_GPU = ("cpu", "input", "nic", "link")


def record_past(draft: Draft, finding: Finding) -> None:
    """The store keeps such a line only if the node's history does not have this finding yet."""
    for name in finding.nodes:
        when = finding.updated_at or "an unknown time"
        reason = f"no action on evidence that is over or old ({when}): {finding.summary}"
        draft.log("past", reason, name, job=finding.job, finding=finding.id)


def assess(draft: Draft, findings: Sequence[Finding], seen: Observation) -> set[str]:
    """Watches or quarantines each blamed node. Returns the ids of the findings that blame the job."""
    software = set()
    # The caps may allow only some, so the costliest come first.
    for finding in sorted(findings, key=lambda one: (not is_fatal(one), -(one.job_slowdown or 0), one.id)):
        if finding.cause in SOFTWARE_CAUSES or _follows_the_rank(draft, finding, seen):
            software.add(finding.id)
            continue
        for name in finding.nodes:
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
    elif cap := caps.claim_drain(draft, name, seen):
        _watch(draft, finding, name, "capped", f"not drained, because {cap}: {finding.summary}")
    else:
        _quarantine(draft, finding, name, seen)


def _reason_to_wait(draft: Draft, finding: Finding) -> str:
    """Why the finding does not quarantine its node, or not yet. Empty if it does."""
    policy = draft.policy
    if not is_worth_acting_on(finding, policy):
        return "It costs the job little."
    if finding.confidence is not None and finding.confidence < policy.min_confidence:
        return "The evidence is too weak to act on."
    if is_fatal(finding):
        return ""
    if finding.action == "at_checkpoint" and lasted_s(finding) < policy.confirm_s:
        return f"It is drained if this lasts {policy.confirm_s / 60:.0f} min."
    if draft.now_s - detected_s(finding) < policy.settle_s:
        return "It is drained shortly, unless other nodes show the same."
    return ""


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


def _quarantine(draft: Draft, finding: Finding, name: str, seen: Observation) -> None:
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
    job = seen.jobs.get(finding.job)
    draft.memory.strikes.append(
        Strike(
            draft.now_s,
            name,
            tuple(blamed),
            kind=finding.kind,
            job=finding.job,
            job_ranks=job.ranks if job else 0,
            ranks=() if finding.cause in HARDWARE_CAUSES else tuple(finding.ranks),
        )
    )
    lifecycle.quarantine(draft, name, finding.summary, finding.job, finding.id)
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
    if not finding.nodes or finding.cause in HARDWARE_CAUSES:
        return False
    job, strikes = seen.jobs.get(finding.job), draft.memory.strikes
    last = next((strike for strike in reversed(strikes) if strike.job == finding.job), None)
    for index, strike in enumerate(strikes):
        # A job that is submitted again has a new name and the same size.
        same_job = strike.job == finding.job or (job and job.ranks == strike.job_ranks)
        # A bug recurs at the next failure or within a day. Over weeks, a rank can fail twice by chance.
        if (
            (strike is last or (same_job and draft.now_s - strike.time_s < DAY_S))
            and strike.kind == finding.kind
            and strike.node not in finding.nodes
            and strike.time_s < began_s(finding)
            and set(strike.ranks) & set(finding.ranks)
        ):
            strikes[index] = replace(strike, software=True)
            if draft.is_new("software", finding.id):
                reason = (
                    f"{rank_list(finding.ranks)} went wrong in the same way on {strike.node}, so the fault "
                    f"is in the job. No node is drained, and nothing is restarted: {finding.summary}"
                )
                about = {
                    "job": finding.job,
                    "finding": finding.id,
                    "alert": stable_id("software", finding.id),
                }
                draft.log("software", reason, finding.nodes[0], **about)
            return True
    return False
