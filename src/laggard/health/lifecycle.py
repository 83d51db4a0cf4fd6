"""The node state machine: from quarantine, through sweeps and repairs, back into service."""

from laggard.fabric.rails import natural_order
from laggard.health.draft import HOUR_S, Draft
from laggard.schema.node_health import Action, Machine, Node, Observation
from laggard.schema.wording import listed

_PARTNERS = 2
# Four nodes each meet three others in three rounds.
_SMALLEST_GROUP = 4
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
            for name in swept_by(draft, action):
                gave_nothing(draft, name, f"the {action.kind} did not report by its deadline")
    # Nodes that are out of service have the first claim on sweeps.
    for node in sorted(draft.nodes.values(), key=lambda node: (not node.out, node.left_s)):
        machine = (seen.machines or {}).get(node.name)
        if node.out and seen.machines is not None:
            _advance_node(draft, node, machine, seen)
        elif node.out or _is_being_swept(draft, node.name):
            continue
        elif node.state != "healthy" and draft.now_s >= node.due_s:
            end_suspicion(draft, node.name, "no new evidence")
        elif node.sweep_when_idle and draft.policy.acts and machine and _is_free(machine):
            _sweep(draft, node, seen)


def swept_by(draft: Draft, action: Action) -> list[str]:
    """The action's node, and its fellow suspects. The others of a sweep are only partners."""
    suspects = draft.memory.network_suspects
    return [action.node, *(name for name in action.others if action.kind == "sweep" and name in suspects)]


def _is_being_swept(draft: Draft, name: str) -> bool:
    return any(
        action.kind == "sweep" and name in (action.node, *action.others) for action in draft.pending.values()
    )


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
        if repair.command or draft.policy.emulated:
            deadline_s = draft.now_s + repair.timeout_s
            draft.add_action("repair", node.reason, node=node.name, repair=repair.name, deadline_s=deadline_s)
            draft.log("repair", f"repair {node.repairs + 1} of {len(ladder)}: {repair.name}", node.name)
        else:
            draft.hold(node.name, f"{node.reason}. Next: {repair.name}, and then `node adopt` has it swept")


def _sweep(draft: Draft, node: Node, seen: Observation) -> None:
    rules = draft.policy.sweep
    running = [action for action in draft.pending.values() if action.kind == "sweep"]
    if not (rules.command or draft.policy.emulated):
        _wait(draft, node, "`laggard sweep` or `node release`: policy.sweep.command is not set")
        return
    if len(running) >= rules.at_once:
        _wait(draft, node, "other sweeps to end")
        return
    partners: list[str] = []
    in_use = {name for action in running for name in (action.node, *action.others)}
    is_suspect = not node.out and node.name in draft.memory.network_suspects
    seconds = rules.suspect_seconds if is_suspect else rules.seconds
    if is_suspect or "collective" in rules.required:
        good = _partners(draft, node.name, seen, in_use, near=is_suspect)
        partners = good[:_PARTNERS]
        if is_suspect:
            partners = _with_company(_fellow_suspects(draft, node.name, seen, in_use), good)
        if len(partners) < _PARTNERS:
            _wait(draft, node, f"{_PARTNERS} idle, sound nodes to pair with")
            return
    draft.add_action(
        "sweep",
        node.reason,
        node=node.name,
        others=tuple(partners),
        seconds=seconds,
        deadline_s=draft.now_s + seconds + rules.grace_s,
    )
    how = (
        f"paired with {listed(partners, _SMALLEST_GROUP) if is_suspect else ' and '.join(partners)}"
        if partners
        else "by itself"
    )
    if node.out:
        draft.move(node.name, "sweeping", how)
    else:
        draft.log("sweep_started", f"{how}; it stays in service", node.name)


def _is_free(machine: Machine) -> bool:
    return machine.idle and machine.drain == "none"


def _with_company(fellows: list[str], good: list[str]) -> list[str]:
    """Fills a suspect's group from the nearest good nodes, and adds a group from far away.

    That group shows the normal rate, even if the others are all under one slow switch.
    """
    wanted = max(_SMALLEST_GROUP - 1 - len(fellows), 0)
    near, rest = good[:wanted], natural_order(good[wanted:])
    if len(rest) < _SMALLEST_GROUP:
        return [*fellows, *near]
    at_the_start = rest.index(good[-1]) < len(rest) / 2
    return [*fellows, *near, *(rest[:_SMALLEST_GROUP] if at_the_start else rest[-_SMALLEST_GROUP:])]


def _fellow_suspects(draft: Draft, swept: str, seen: Observation, in_use: set[str]) -> list[str]:
    """The other idle suspects of the same finding."""
    suspects, machines = draft.memory.network_suspects, seen.machines or {}
    fellows = (name for name, finding in suspects.items() if finding == suspects[swept] and name != swept)
    return natural_order(
        name for name in fellows if name in machines and _is_free(machines[name]) and name not in in_use
    )


def _partners(draft: Draft, swept: str, seen: Observation, in_use: set[str], near: bool) -> list[str]:
    """Idle healthy nodes of the same kind to pair with, the best first.

    Those under the same leaves come first, since they tell the node from its switch. Then come those that
    passed a sweep most recently, or with `near` those with the nearest names, which are often under them too.
    """
    machines = seen.machines or {}
    idle = (
        draft.node(name)
        for name, machine in machines.items()
        if _is_free(machine) and machine.can_replace(machines[swept]) and name not in in_use
    )
    good = [n for n in idle if n.state == "healthy" or (n.state == "probation" and n.sweep == "pass")]
    place = {name: number for number, name in enumerate(natural_order(machines))} if near else {}

    def preference(node: Node) -> tuple[bool, float, str]:
        apart = abs(place[node.name] - place[swept]) if near else -node.passed_s
        return seen.leaves.get(node.name) != seen.leaves.get(swept), apart, node.name

    return [node.name for node in sorted(good, key=preference)]


def _wait(draft: Draft, node: Node, what: str) -> None:
    if draft.is_new("waiting", node.name, node.since_s, what):
        draft.log("waiting", f"it waits for {what}", node.name)
