"""The limits on acting: rate, nodes out, the floor of spares and the breaker."""

from laggard.health.draft import DAY_S, Draft, stable_id
from laggard.health.evidence import FATAL_KINDS
from laggard.schema.node_health import Breaker, Observation


def claim_drain(draft: Draft, name: str, seen: Observation) -> str:
    """Counts one automatic drain against the caps, or says why it may not happen."""
    caps, memory = draft.policy.caps, draft.memory
    memory.wanted_s.setdefault(name, draft.now_s)
    if len(memory.wanted_s) >= caps.breaker_nodes_per_hour:
        _trip(draft, f"{len(memory.wanted_s)} nodes were blamed within an hour")
    if memory.breaker.tripped:
        return "the breaker is tripped"
    if len(memory.drains_s) >= caps.drains_per_hour:
        return f"caps.drains_per_hour = {caps.drains_per_hour} is reached"
    if sum(node.taken for node in draft.nodes.values() if node.name != name) >= caps.nodes_out:
        return f"caps.nodes_out = {caps.nodes_out} is reached"
    if caps.min_spares:
        spares = _unclaimed_spares(draft, name, seen)
        if spares is None:
            return "the number of spares is unknown, and caps.min_spares is set"
        if spares <= caps.min_spares:
            return f"it would leave fewer than caps.min_spares = {caps.min_spares}"
    memory.drains_s.append(draft.now_s)
    return ""


def check_false_drains(draft: Draft) -> None:
    """Trips the breaker if many nodes drained as slow pass their sweeps: the findings are unreliable."""
    since_s = max(draft.now_s - DAY_S, draft.memory.breaker.since_s)
    count = sum(
        strike.acquitted and strike.time_s > since_s and strike.kind not in FATAL_KINDS
        for strike in draft.memory.strikes
    )
    if count >= draft.policy.caps.breaker_acquittals_per_day:
        _trip(draft, f"{count} nodes drained as slow within a day passed their sweeps")


def reset_breaker(draft: Draft, reason: str) -> None:
    before = draft.memory.breaker
    draft.memory.breaker, draft.memory.wanted_s = Breaker(False, draft.now_s, reason), {}
    draft.log("breaker_reset", reason, alert=stable_id("breaker", before.since_s), resolved=True)


def _trip(draft: Draft, why: str) -> None:
    if not draft.memory.breaker.tripped:
        draft.memory.breaker = Breaker(True, draft.now_s, why)
        reason = f"{why}. No drain, restart or repair starts until `laggard breaker reset`."
        draft.log("breaker_tripped", reason, alert=stable_id("breaker", draft.now_s))


def _unclaimed_spares(draft: Draft, name: str, seen: Observation) -> int | None:
    """A node that we drained claims a spare while it still counts as one, or its job still runs."""
    spares = seen.spares_for(name)
    if spares is None or seen.machines is None:
        return None
    own = seen.machines.get(name)
    taken = (seen.machines.get(node.name) for node in draft.nodes.values() if node.taken)
    rivals = (one for one in taken if one and (own is None or one.can_replace(own)))
    return spares - sum(not (one.idle and one.drain != "none") for one in rivals)
