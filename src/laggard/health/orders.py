"""Operators' orders. They are not subject to the caps, and are logged under the operator's name."""

from collections.abc import Sequence

from laggard.health import caps, lifecycle, reviews
from laggard.health.draft import Draft
from laggard.schema.config.policy import PolicyConfig
from laggard.schema.errors import LaggardError
from laggard.schema.findings import Finding
from laggard.schema.node_health import Decision, Fleet, Label, Node, Order

_LONGEST_NAME = 253


def apply_order(
    fleet: Fleet,
    order: Order,
    policy: PolicyConfig,
    now_s: float,
    incident: Sequence[Finding] = (),
    live: Sequence[Finding] = (),
) -> Decision:
    """Only a review needs findings: its own, then the others of its incident; and all that are open."""
    if not order.reason.strip() and order.verb not in ("acknowledge", "undo"):
        raise LaggardError("--reason is empty; the log needs to say why")
    draft = Draft(fleet, policy, now_s, order.who)
    if order.is_review:
        reviews.review(draft, order, incident, live)
    elif order.verb == "reset":
        if not fleet.memory.breaker.tripped:
            raise LaggardError("the breaker is not tripped")
        caps.reset_breaker(draft, order.reason)
    elif not order.node.strip() or len(order.node) > _LONGEST_NAME:
        raise LaggardError(f"a node's name has 1 to {_LONGEST_NAME} characters")
    else:
        verbs = {"quarantine": _quarantine, "release": _release, "adopt": _adopt, "label": _label}
        verbs[order.verb](draft, draft.node(order.node), order)
    return draft.decision


def _quarantine(draft: Draft, node: Node, order: Order) -> None:
    """The node is held, because a sweep may not detect the fault that the operator knows of."""
    if not node.out:
        lifecycle.quarantine(draft, node.name, order.reason, held=True)
        return
    draft.cancel(node.name, f"{order.who} holds the node", ("sweep", "repair"))
    draft.change(node.name, finding="")
    draft.move(node.name, "retired" if node.state == "retired" else "quarantined", order.reason, held=True)
    if node.drain == "none":
        lifecycle.drain(draft, node.name, order.reason)


def _release(draft: Draft, node: Node, order: Order) -> None:
    if node.state == "healthy":
        raise LaggardError(f"{node.name} is in service already; `laggard nodes` lists those that are not")
    if not order.force and (node.sweep == "fail" or node.state == "retired"):
        why = "failed its last sweep" if node.sweep == "fail" else "is retired"
        raise LaggardError(f"{node.name} {why}. Sweep it again, or release it with --force")
    if not node.out:
        lifecycle.end_suspicion(draft, node.name, order.reason)
        draft.change(node.name, returned_s=draft.now_s, sweep=None)
        return
    _clear_strikes_if_replaced(draft, node)
    lifecycle.return_to_service(draft, node.name, order.reason)
    draft.change(node.name, sweep=None)
    if node.drain == "theirs":
        draft.change(node.name, drain="none")
        draft.log("theirs", "it stays drained in the scheduler, because someone else drained it", node.name)


def _adopt(draft: Draft, node: Node, order: Order) -> None:
    """Hands the node to the health loop: it is swept, and returns to service if it passes."""
    _clear_strikes_if_replaced(draft, node)
    draft.cancel(node.name, f"{order.who} has it swept afresh")
    draft.change(node.name, finding="", sweep_when_idle=False)
    draft.move(
        node.name,
        "quarantined",
        order.reason,
        held=False,
        sweep="fail" if node.sweep == "fail" else None,
        sweep_tries=0,
        repairs=node.repairs if node.out and node.state != "retired" else 0,
        due_s=0,
    )
    lifecycle.drain(draft, node.name, order.reason, overrule=True)


def _label(draft: Draft, node: Node, order: Order) -> None:
    if order.healthy is None:
        raise LaggardError("say what the node is: --healthy or --unhealthy")
    draft.decision.labels.append(Label(node.name, order.healthy, "operator", order.reason, draft.now_s))
    draft.change(node.name)
    draft.log("labelled", f"{'healthy' if order.healthy else 'unhealthy'}: {order.reason}", node.name)


def _clear_strikes_if_replaced(draft: Draft, node: Node) -> None:
    """Clears a retired node's strikes, as it has new parts. Those of its old GPUs stay with the GPUs."""
    if node.state == "retired":
        strikes = draft.memory.strikes
        draft.memory.strikes = [strike for strike in strikes if strike.node != node.name or strike.gpu_uuids]
