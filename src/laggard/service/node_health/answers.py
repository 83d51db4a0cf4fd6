"""Carries out an operator's order, and says in plain words what it did."""

from collections.abc import Iterator

from laggard.schema.config.policy import PolicyConfig
from laggard.schema.node_health import Entry, Node, Order, OrderAnswer
from laggard.schema.queries import NotFoundError
from laggard.schema.wording import listed
from laggard.service.node_health.loop import HealthLoop
from laggard.store import Store, health

_NODES_TOLD_OF = 4


def answer_order(loop: HealthLoop, store: Store, policy: PolicyConfig, order: Order) -> OrderAnswer:
    """An order for an unknown node stands, because a new node has run no job yet."""
    is_for_a_node = not order.is_review and order.verb != "reset" and order.node.strip()
    unknown = health.unknown_node(store, order.node) if is_for_a_node else ""
    if unknown and order.verb == "release":
        raise NotFoundError(unknown)
    entries = loop.apply_order(order)
    if order.dry_run:
        summary = "A dry run: nothing has changed."
    else:
        summary = " ".join(_sentences(store, policy, loop.scheduler is not None, order, entries))
    return OrderAnswer(entries, summary, [unknown] if unknown else [])


def _sentences(
    store: Store, policy: PolicyConfig, has_scheduler: bool, order: Order, entries: list[Entry]
) -> Iterator[str]:
    own = [one for one in entries if one.who == order.who]
    fleet = health.load_fleet(store)
    if order.verb == "reset":
        yield "The breaker is reset."
    elif order.verb == "label":
        yield f"{order.node} is labelled, and its state stays as it is."
    elif order.is_review:
        yield from _of_review(order, own)
    if order.verb in ("reset", "label", "acknowledge", "undo"):
        return
    names = sorted({one.node for one in own if one.node and one.event != "marked_wrong"})
    resumed = {one.node for one in entries if one.event == "resumed"}
    for name in names[:_NODES_TOLD_OF]:
        node = fleet.nodes.get(name) or Node(name)
        yield _of_state(node, stays=order.is_review)
        if not (order.is_review and node.out):
            yield _of_scheduler(node, policy.acts, has_scheduler, name in resumed)
    if more := names[_NODES_TOLD_OF:]:
        yield f"The log tells of {listed(more)}."


def _of_review(order: Order, entries: list[Entry]) -> Iterator[str]:
    ids = {one.finding for one in entries if one.event in ("acknowledged", "marked_wrong", "undone")}
    findings, them = ("The finding is", "it") if len(ids) == 1 else (f"{len(ids):,} findings are", "them")
    if order.verb == "acknowledge":
        yield f"{order.who} has this incident. It stays open, and the policy goes on as before."
    elif order.verb == "undo":
        yield f"{findings} back as the detectors left {them}, and the policy may act on {them}."
    else:
        yield f"{findings} marked wrong. Nothing more is alerted, drained or restarted for {them}."
        if any(one.event == "cancelled" and one.job for one in entries):
            yield "The job's restart is cancelled."


def _of_state(node: Node, stays: bool) -> str:
    if not node.out:
        return f"{node.name} is in service{', on probation' if node.state == 'probation' else ''}."
    if stays:
        why = "it failed its sweep" if node.sweep == "fail" else node.reason.rstrip(".")
        return f"{node.name} stays out of service until it is released ({why})."
    until = "until you release or adopt it" if node.held else "until it passes a sweep"
    return f"{node.name} is {'retired' if node.state == 'retired' else 'quarantined'} {until}."


def _of_scheduler(node: Node, acts: bool, has_scheduler: bool, resumed: bool) -> str:
    if not acts:
        left = "it can still start jobs there" if node.out else "it is still drained there"
        differs = node.out == (node.drain == "none")
        return f"Nothing was sent to the scheduler, because the policy only observes{f': {left}' * differs}."
    if not has_scheduler:
        return "No scheduler is set, so only the exclude list and the webhooks show it."
    if not node.out and node.taken:
        return "The scheduler has not resumed it yet; that is tried again."
    if not node.out:
        return "The scheduler has resumed it." if resumed else "Nothing was changed in the scheduler."
    return {
        "ours": "The scheduler has drained it: a job that runs there goes on, and no new one starts.",
        "asked": "The scheduler has not confirmed the drain yet; it is tried again.",
        "theirs": "Someone else has drained it in the scheduler already.",
        "none": f"It is not drained ({node.reason}).",
    }[node.drain]
