"""Operators' orders for a finding: acknowledge it, mark it wrong, or undo either."""

from collections.abc import Sequence
from dataclasses import replace

from laggard.health import lifecycle, withdrawals
from laggard.health.draft import Draft
from laggard.health.evidence import accused
from laggard.schema.errors import LaggardError
from laggard.schema.findings import Finding, Review, timestamp
from laggard.schema.node_health import Label, Order

_LONGEST_REASON = 1000
_LONGEST_NAME = 100


def review(draft: Draft, order: Order, incident: Sequence[Finding], live: Sequence[Finding]) -> None:
    """`incident` is the order's finding, then the others of its incident. `live` are all that are open."""
    if len(order.reason) > _LONGEST_REASON or not 0 < len(order.who.strip()) <= _LONGEST_NAME:
        raise LaggardError(
            f"a review needs a name of 1 to {_LONGEST_NAME} characters, "
            f"and a reason of at most {_LONGEST_REASON:,}"
        )
    {"acknowledge": _acknowledge, "wrong": _mark_wrong, "undo": _undo}[order.verb](
        draft, order, incident, live
    )


def _acknowledge(draft: Draft, order: Order, incident: Sequence[Finding], _: Sequence[Finding]) -> None:
    """One person takes a whole incident, and may take it over from another."""
    if incident[0].status != "open":
        raise LaggardError(f"{_named(incident[0])} is {_standing(incident[0])}, so nobody has to take it")
    for finding in incident:
        if finding.status == "open":
            _record(draft, _reviewed(draft, order, finding, "acknowledged"), "acknowledged", order.reason)


def _mark_wrong(draft: Draft, order: Order, incident: Sequence[Finding], live: Sequence[Finding]) -> None:
    chosen = [
        one for one in (incident if order.whole_incident else incident[:1]) if one.status != "withdrawn"
    ]
    if not chosen:
        raise LaggardError(f"{_named(incident[0])} is {_standing(incident[0])} already")
    wrong = [
        replace(_reviewed(draft, order, one, "wrong"), status="withdrawn", action="none") for one in chosen
    ]
    others = [one for one in live if all(one.id != gone.id for gone in wrong)]
    for finding in wrong:
        _record(draft, finding, "marked_wrong", order.reason)
        draft.decision.labels += [
            Label(name, True, "operator", order.reason, draft.now_s, finding.id)
            for name in _labelled(finding)
            if draft.node(name).sweep != "fail"  # A measurement outweighs an opinion.
        ]
    withdrawals.undo(draft, [*wrong, *others])
    _cancel_restart(draft, wrong[0], others)
    still_accused = {name for one in others for name in accused(one)}
    for name in sorted({name for one in chosen for name in (*one.nodes, *one.suspects)}):
        node = draft.node(name)
        is_only_for_it = node.finding in ("", *(one.id for one in chosen)) and name not in still_accused
        if node.state == "watched" and is_only_for_it:
            lifecycle.end_suspicion(draft, name, "the finding against it was marked wrong")
        elif node.out:
            why = "it failed its sweep" if node.sweep == "fail" else node.reason
            draft.log("stays_out", f"it stays out of service: {why}", name)


def _undo(draft: Draft, order: Order, incident: Sequence[Finding], _: Sequence[Finding]) -> None:
    """The policy then assesses a finding that is open again as it would a new one."""
    undone = incident[0].review
    if undone is None:
        raise LaggardError(f"{_named(incident[0])} is neither acknowledged nor marked wrong")
    for finding in incident if order.whole_incident or undone == "acknowledged" else incident[:1]:
        if finding.review == undone:
            cleared = replace(finding, review=None, reviewed_by=None, reviewed_at=None, review_reason=None)
            _record(draft, cleared, "undone", f"no longer {_standing(finding, undone)}: {order.reason}")


def _reviewed(draft: Draft, order: Order, finding: Finding, review: Review) -> Finding:
    now = timestamp(round(draft.now_s * 1e9))
    return replace(finding, review=review, reviewed_by=order.who, reviewed_at=now, review_reason=order.reason)


def _record(draft: Draft, finding: Finding, event: str, reason: str) -> None:
    draft.decision.reviewed.append(finding)
    for name in finding.nodes or [""]:
        draft.log(event, reason.rstrip(": "), name, job=finding.job, finding=finding.id)


def _labelled(finding: Finding) -> list[str]:
    """The model's score is what makes a node a slow rank's suspect, so it learns from those too."""
    suspects = finding.suspects if finding.kind == "rank_slow" else []
    return [name for name in finding.nodes or suspects if not name.startswith("rank ")]


def _cancel_restart(draft: Draft, wrong: Finding, others: Sequence[Finding]) -> None:
    attempt = wrong.job, wrong.attempt
    if any((one.job, one.attempt) == attempt and one.action != "none" for one in others):
        return
    latest = max((one for one in draft.memory.restarts if one[1] == wrong.job), default=None)
    for action in list(draft.pending.values()):
        if action.kind == "restart" and action.job == wrong.job and latest and latest[1:] == attempt:
            del draft.pending[action.id]
            draft.memory.restarts = [one for one in draft.memory.restarts if one != latest]
            draft.memory.blind_restarts_s.pop(wrong.job, None)
            draft.log("cancelled", "the restart is cancelled: its finding was marked wrong", job=wrong.job)


def _named(finding: Finding) -> str:
    return f"the finding {finding.id[:8]}"


def _standing(finding: Finding, review: Review | None = None) -> str:
    return "marked wrong" if finding.review == "wrong" else review or finding.status
