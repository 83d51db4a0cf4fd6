"""Undoes what was done to a node for a finding that is withdrawn, or that no longer accuses it."""

from collections.abc import Sequence
from dataclasses import replace

from laggard.health import lifecycle
from laggard.health.draft import Draft
from laggard.health.evidence import accused, shows_hardware
from laggard.schema.findings import Finding


def undo(draft: Draft, findings: Sequence[Finding]) -> None:
    """A finding that is resolved was right while it lasted, and changes nothing here."""
    by_id = {finding.id: finding for finding in findings}
    for record in [*draft.memory.strikes, *draft.memory.left_out]:
        finding = by_id.get(record.finding)
        if finding is None or finding.status == "resolved":
            continue
        if finding.status == "withdrawn" or record.node not in accused(finding):
            _undo(draft, record.node, finding, findings)


def _undo(draft: Draft, name: str, finding: Finding, findings: Sequence[Finding]) -> None:
    node, memory = draft.node(name), draft.memory
    if node.out and node.sweep == "fail":
        return  # The sweep has since found a fault.
    own = (name, finding.id)
    memory.left_out = [one for one in memory.left_out if (one.node, one.finding) != own]
    # A hardware warning gives way to the hang or the crash that follows it.
    proofs = (one for one in findings if one.status == "open" and name in one.nodes and shows_hardware(one))
    if node.out and node.finding == finding.id and (successor := next(proofs, None)):
        draft.change(name, finding=successor.id)
        memory.strikes = [
            replace(one, finding=successor.id, kind=successor.kind) if (one.node, one.finding) == own else one
            for one in memory.strikes
        ]
        return
    memory.strikes = [one for one in memory.strikes if (one.node, one.finding) != own]
    if node.finding != finding.id:
        return
    fate = "marked wrong" if finding.review == "wrong" else "withdrawn"
    reason = f"the finding against it was {fate}: {finding.summary}"
    if node.out:
        lifecycle.return_to_service(draft, name, reason, cleared=True)
    else:
        lifecycle.end_suspicion(draft, name, reason)
