"""State changes after a finished action or a sweep's verdict. These are pure functions, like `decide`."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from laggard.health import caps, lifecycle
from laggard.health.draft import HOUR_S, Draft, stable_id
from laggard.schema.config.policy import PolicyConfig
from laggard.schema.node_health import Action, Decision, Fleet, Label, Observation, Outcome, SweepVerdict

_TRIES = 6
_FIRST_RETRY_S = 15
_LONGEST_RETRY_S = 600


def settle(
    fleet: Fleet, outcomes: Mapping[str, Outcome], seen: Observation, policy: PolicyConfig, now_s: float
) -> Decision:
    """The outcome of an action that was cancelled meanwhile is ignored."""
    draft = Draft(fleet, policy, now_s)
    for action_id, outcome in outcomes.items():
        if action := draft.pending.pop(action_id, None):
            _settle(draft, action, outcome, seen)
    return draft.decision


def accept_verdicts(
    fleet: Fleet, verdicts: Iterable[SweepVerdict], seen: Observation, policy: PolicyConfig, now_s: float
) -> Decision:
    """For a sweep that a person ran."""
    draft = Draft(fleet, policy, now_s, "sweep")
    for verdict in verdicts:
        _accept(draft, verdict, seen)
    return draft.decision


def _settle(draft: Draft, action: Action, outcome: Outcome, seen: Observation) -> None:
    name = action.node
    # Giving up on a resume would leave a healthy node drained.
    if outcome.status == "retry" and (action.tries + 1 < _TRIES or action.kind == "resume"):
        wait_s = min(_FIRST_RETRY_S * 2 ** min(action.tries, _TRIES), _LONGEST_RETRY_S)
        draft.pending[action.id] = replace(action, tries=action.tries + 1, retry_s=draft.now_s + wait_s)
        if draft.is_new("retry", action.id):
            draft.log(
                "retry", f"the {action.kind} will be tried again: {outcome.detail}", name, job=action.job
            )
    elif outcome.status == "theirs":
        if not draft.node(name).out:
            draft.move(name, "quarantined", "it would have returned, but it is not ours", sweep="pass")
        lifecycle.note_their_drain(draft, name, outcome.detail)
    elif outcome.status != "done":
        _failed(draft, action, f"the {action.kind} failed: {outcome.detail}")
    elif action.kind == "sweep":
        _swept(draft, lifecycle.swept_by(draft, action), outcome.verdicts, seen)
    elif action.kind == "repair":
        # A pass from before the repair ended does not count.
        reason = f"to be swept after the repair '{action.repair}'"
        draft.move(name, "quarantined", reason, sweep="fail", sweep_tries=0)
    elif action.kind == "restart":
        draft.log("restarted", outcome.detail, next(iter(action.others), ""), job=action.job)
    else:
        draft.change(name, drain="ours" if action.kind == "drain" else "none")
        draft.log("drained" if action.kind == "drain" else "resumed", outcome.detail, name)


def _failed(draft: Draft, action: Action, why: str) -> None:
    if action.kind == "sweep":
        for name in lifecycle.swept_by(draft, action):
            lifecycle.sweep_gave_nothing(draft, name, why)
    elif action.kind == "repair":
        lifecycle.repair_failed(draft, action.node, why)
    elif action.kind == "drain":
        draft.move(action.node, draft.node(action.node).state, why, drain="none", held=True)
    else:
        if action.node:
            draft.change(action.node, drain="none")
        draft.log("failed", why, action.node, job=action.job, alert=stable_id("failed", action.id))


def _swept(draft: Draft, names: list[str], verdicts: Iterable[SweepVerdict], seen: Observation) -> None:
    who, draft.who = draft.who, "sweep"
    unsettled = {verdict.node: _accept(draft, verdict, seen) for verdict in verdicts}
    for name in names:
        if why_not := unsettled.get(name, "the sweep did not measure this node"):
            lifecycle.sweep_gave_nothing(draft, name, why_not)
    draft.who = who


def _accept(draft: Draft, verdict: SweepVerdict, seen: Observation) -> str:
    """Returns why the verdict changes nothing, if that is so."""
    name, node = verdict.node, draft.node(verdict.node)
    missing = [test for test in draft.policy.sweep.required if test not in verdict.tests]
    if verdict.verdict == "inconclusive" or (verdict.verdict == "pass" and missing):
        why = f"it had no {' or '.join(missing)} test" if verdict.verdict == "pass" else verdict.reason
        draft.log("sweep_inconclusive", why, name)
        return f"the sweep was inconclusive: {why}"
    passed = verdict.verdict == "pass"
    # After a repair, the verdict says nothing about the state that the detectors saw.
    if not (node.out and node.repairs):
        draft.decision.labels.append(Label(name, passed, "sweep", verdict.reason, draft.now_s))
    draft.log("sweep_passed" if passed else "sweep_failed", verdict.reason, name)
    draft.cancel(name, "another sweep has given a verdict", ("sweep",))
    if passed:
        _passed(draft, name)
    else:
        _did_not_pass(draft, verdict, seen)
    return ""


def _passed(draft: Draft, name: str) -> None:
    node = draft.change(name, sweep="pass", passed_s=draft.now_s)
    if node.state == "sweeping":
        draft.change(name, state="quarantined", reason="it passed its sweep")
    if node.sweep_when_idle:
        lifecycle.end_suspicion(draft, name, "it passed its sweep")
        draft.memory.left_out = [
            replace(one, acquitted=True) if one.node == name else one for one in draft.memory.left_out
        ]
    if node.out and not node.repairs:
        draft.memory.strikes = [
            replace(strike, acquitted=True)
            if strike.node == name and strike.time_s >= node.left_s
            else strike
            for strike in draft.memory.strikes
        ]
        caps.check_false_drains(draft)


def _did_not_pass(draft: Draft, verdict: SweepVerdict, seen: Observation) -> None:
    name, reason = verdict.node, f"it failed its sweep: {verdict.reason}"
    if not draft.node(name).out:
        if cap := caps.claim_drain(draft, name, seen):
            until_s = draft.now_s + draft.policy.watch_hours * HOUR_S
            draft.move(name, "watched", reason, due_s=until_s, sweep="fail", sweep_when_idle=False)
            draft.log("capped", f"not drained, because {cap}", name, alert=stable_id(name, draft.now_s))
            return
        lifecycle.quarantine(draft, name, reason)
    node = draft.change(name, sweep="fail", sweep_tries=0, due_s=0, finding="")
    if node.state != "retired" and not node.held:
        draft.move(name, "triage", reason)
