"""The suspects of a slow network stay in service, and are swept together, in pairs, once they are idle."""

from collections.abc import Sequence

from laggard.health import lifecycle
from laggard.health.draft import HOUR_S, Draft
from laggard.health.evidence import detected_s, network_suspects
from laggard.schema.findings import Finding


def mark(draft: Draft, current: Sequence[Finding], seen: Sequence[Finding]) -> None:
    """`current` are the findings that are open and fresh, and `seen` all that were looked at."""
    marked = draft.memory.network_suspects
    for finding in current:
        for name in network_suspects(finding):
            node = draft.node(name)
            if node.out or max(node.passed_s, node.returned_s) >= detected_s(finding):
                continue
            due_s = max(draft.now_s + draft.policy.watch_hours * HOUR_S, node.due_s)
            if name in marked:
                draft.change(name, due_s=due_s if due_s > node.due_s + HOUR_S else node.due_s)
            elif (not node.sweep_when_idle or node.finding == finding.id) and draft.is_new(
                "suspect", finding.id, name
            ):
                marked[name] = finding.id
                if not node.sweep_when_idle:
                    reason = f"a suspect, to be swept when idle: {finding.summary}"
                    state = "watched" if node.state == "healthy" else node.state
                    draft.move(name, state, reason, finding.job, finding.id, due_s=due_s)
                    draft.change(name, sweep_when_idle=True, sweep_tries=0, finding=finding.id)

    still_suspects = {one.id: set(network_suspects(one)) for one in seen if one.status != "resolved"}
    for name, finding_id in list(marked.items()):
        node = draft.node(name)
        if node.out or not node.sweep_when_idle or node.finding != finding_id:
            del marked[name]
        elif name not in still_suspects.get(finding_id, {name}):
            del marked[name]
            lifecycle.end_suspicion(draft, name, "the finding has since been narrowed to other parts")
