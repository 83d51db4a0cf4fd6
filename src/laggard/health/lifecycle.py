"""The node state machine: from quarantine, through sweeps and repairs, back into service."""

from laggard.health.draft import HOUR_S, Draft
from laggard.schema.node_health import Machine, Node, Observation

_PARTNERS = 2
_OUTSIDE = "scheduler"


def quarantine(
    draft: Draft, name: str, reason: str, job: str = "", finding: str = "", held: bool = False
) -> None:
    draft.cancel(name, "the node is quarantined")
    fresh = {"sweep": None, "sweep_tries": 0, "repairs": 0, "due_s": 0, "sweep_when_idle": False}
    draft.move(name, "quarantined", reason, job, finding, held=held, **fresh)
    draft.change(name, finding=finding)
    drain(draft, name, reason)


def drain(draft: Draft, name: str, reason: str, overrule: bool = False) -> None:
    if draft.policy.acts:
        draft.change(name, drain="asked")
        draft.add_action("drain", reason, node=name, overrule=overrule)
    else:
        draft.log("would_drain", "observe-only: nothing is sent to the scheduler", name)


def return_to_service(draft: Draft, name: str, reason: str, cleared: bool = False) -> None:
    """A node that is `cleared` should never have left, and needs no probation."""
    draft.cancel(name, reason)
    # While only observing, the action waits for mode = "act", so that the node is not forgotten.
    if draft.node(name).taken:
        draft.add_action("resume", reason, node=name)
    if cleared:
        draft.move(name, "healthy", reason, held=False)
    else:
        until_s = draft.now_s + draft.policy.probation_hours * HOUR_S
        draft.move(name, "probation", reason, held=False, due_s=until_s, returned_s=draft.now_s)
    draft.change(name, finding="")


def end_suspicion(draft: Draft, name: str, reason: str) -> None:
    """For a node in service."""
    draft.cancel(name, reason, ("sweep",))
    draft.change(name, sweep_when_idle=False, finding="")
    draft.move(name, "healthy", reason)


def note_their_drain(draft: Draft, name: str, their_reason: str) -> None:
    draft.change(name, drain="theirs")
    draft.cancel(name, "someone else has drained the node", ("repair",))
    reason = f"drained by someone else ({their_reason or 'no reason given'}); `node adopt` hands it to us"
    draft.log("theirs", reason, name)


def follow_scheduler(draft: Draft, seen: Observation) -> None:
    """A drain or resume that a person makes in the scheduler overrides our state."""
    for node in list(draft.nodes.values()):
        machine = (seen.machines or {}).get(node.name)
        changing = any(action.kind in ("drain", "resume") for action in draft.work_on(node.name))
        if not node.out or machine is None or changing or machine.drain == node.drain:
            continue
        who, draft.who = draft.who, _OUTSIDE
        if machine.drain == "none":
            return_to_service(draft, node.name, "someone returned it to service in the scheduler")
            draft.change(node.name, drain="ours" if node.taken else "none")
        elif machine.drain == "theirs":
            note_their_drain(draft, node.name, machine.reason)
        else:
            draft.change(node.name, drain="ours")
        draft.who = who


def advance(draft: Draft, seen: Observation) -> None:
    for action in list(draft.pending.values()):
        if action.deadline_s is not None and draft.now_s >= action.deadline_s:
            del draft.pending[action.id]
            gave_nothing = sweep_gave_nothing if action.kind == "sweep" else repair_failed
            gave_nothing(draft, action.node, f"the {action.kind} did not report by its deadline")
    # Nodes that are out of service have the first claim on sweeps.
    for node in sorted(draft.nodes.values(), key=lambda node: (not node.out, node.left_s)):
        machine = (seen.machines or {}).get(node.name)
        if node.out and seen.machines is not None:
            _advance_node(draft, node, machine, seen)
        elif node.out or any(action.kind == "sweep" for action in draft.work_on(node.name)):
            continue
        elif node.state != "healthy" and draft.now_s >= node.due_s:
            end_suspicion(draft, node.name, "no new evidence")
        elif node.sweep_when_idle and draft.policy.acts and machine and _is_free(machine):
            _sweep(draft, node, seen)


def sweep_gave_nothing(draft: Draft, name: str, why: str) -> None:
    tries = draft.change(name, sweep_tries=draft.node(name).sweep_tries + 1).sweep_tries
    if not draft.node(name).out:
        again = tries < draft.policy.sweep.tries
        draft.change(name, sweep_when_idle=again and draft.node(name).sweep_when_idle)
        draft.log("sweep_inconclusive", f"{why}; it stays in service", name)
    elif tries >= draft.policy.sweep.tries:
        draft.hold(name, f"{why}; that was try {tries}, and no sweep has given a verdict")
    else:
        draft.move(name, "quarantined", f"{why}; it will be swept again", due_s=draft.now_s + 60 * 2**tries)


def repair_failed(draft: Draft, name: str, why: str) -> None:
    draft.hold(name, f"{why}; repair it, and then `node adopt` has it swept")


def _advance_node(draft: Draft, node: Node, machine: Machine | None, seen: Observation) -> None:
    if node.held or node.state == "retired" or node.drain == "theirs" or draft.work_on(node.name):
        return
    if node.sweep == "pass":
        return_to_service(draft, node.name, "it passed its sweep")
    elif node.drain != "ours" or machine is None or not draft.policy.acts or draft.now_s < node.due_s:
        return
    elif not machine.idle:
        _wait(draft, node, "its job to leave")
    elif node.state == "triage":
        _repair(draft, node)
    else:
        _sweep(draft, node, seen)


def _repair(draft: Draft, node: Node) -> None:
    ladder = draft.policy.repairs
    if node.repairs >= len(ladder):
        draft.move(node.name, "retired", f"no repair is left to try: {node.reason}")
    elif draft.memory.breaker.tripped:
        _wait(draft, node, "the breaker to be reset")
    else:
        repair = ladder[node.repairs]
        draft.change(node.name, repairs=node.repairs + 1)
        if repair.command:
            deadline_s = draft.now_s + repair.timeout_s
            draft.add_action("repair", node.reason, node=node.name, repair=repair.name, deadline_s=deadline_s)
            draft.log("repair", f"repair {node.repairs + 1} of {len(ladder)}: {repair.name}", node.name)
        else:
            draft.hold(node.name, f"{node.reason}. Next: {repair.name}, and then `node adopt` has it swept")


def _sweep(draft: Draft, node: Node, seen: Observation) -> None:
    rules = draft.policy.sweep
    running = [action for action in draft.pending.values() if action.kind == "sweep"]
    if not rules.command:
        _wait(draft, node, "`laggard sweep` or `node release`: policy.sweep.command is not set")
        return
    if len(running) >= rules.at_once:
        _wait(draft, node, "other sweeps to end")
        return
    partners: list[str] = []
    if "collective" in rules.required:
        partners = _partners(draft, node.name, seen, {name for action in running for name in action.others})
        if len(partners) < _PARTNERS:
            _wait(draft, node, f"{_PARTNERS} idle, sound nodes to pair with")
            return
    draft.add_action(
        "sweep",
        node.reason,
        node=node.name,
        others=tuple(partners),
        seconds=rules.seconds,
        deadline_s=draft.now_s + rules.seconds + rules.grace_s,
    )
    how = f"paired with {' and '.join(partners)}" if partners else "by itself"
    if node.out:
        draft.move(node.name, "sweeping", how)
    else:
        draft.log("sweep_started", f"{how}; it stays in service", node.name)


def _is_free(machine: Machine) -> bool:
    return machine.idle and machine.drain == "none"


def _partners(draft: Draft, swept: str, seen: Observation, in_use: set[str]) -> list[str]:
    """Idle healthy nodes of the same kind to pair with, those that passed a sweep most recently first."""
    machines = seen.machines or {}
    idle = (
        draft.node(name)
        for name, machine in machines.items()
        if _is_free(machine) and machine.can_replace(machines[swept]) and name not in in_use
    )
    good = [n for n in idle if n.state == "healthy" or (n.state == "probation" and n.sweep == "pass")]
    return [node.name for node in sorted(good, key=lambda node: (-node.passed_s, node.name))[:_PARTNERS]]


def _wait(draft: Draft, node: Node, what: str) -> None:
    if draft.is_new("waiting", node.name, node.since_s, what):
        draft.log("waiting", f"it waits for {what}", node.name)
