"""Matches findings to the ground truth, entry by entry."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from laggard.schema.findings import Finding
from laggard.schema.kinds import KINDS
from laggard.schema.truth import Truth

Outcome = Literal["found", "partly", "missed"]
_STOPS = [kind for kind, meaning in KINDS.items() if meaning.stops_job]


@dataclass(frozen=True)
class Match:
    truth: Truth
    outcome: Outcome
    """`partly` is the right culprit under another kind, or the right kind with no culprit named."""
    finding: Finding | None = None


@dataclass(frozen=True)
class Comparison:
    matches: list[Match]
    wrongly_blamed: list[Finding]
    """They name a node, rank or link that was healthy at the time. Withdrawing one does not undo that."""
    unexpected: list[Finding]
    """They blame nobody, and match nothing in the truth."""


def compare(truths: Sequence[Truth], findings: Sequence[Finding]) -> Comparison:
    standing = sorted((f for f in findings if f.status != "withdrawn"), key=lambda f: f.detected_step or 0)
    # A stall that has passed is withdrawn, and was still seen.
    stalls = [finding for finding in findings if finding.kind == "stall"]
    return Comparison(
        [_match(truth, stalls if truth.kind == "stall" else standing) for truth in truths],
        [finding for finding in findings if _blames_healthy(finding, truths)],
        [
            finding
            for finding in standing
            if not _blames(finding) and not any(_describes(finding, truth) for truth in truths)
        ],
    )


def _match(truth: Truth, findings: Sequence[Finding]) -> Match:
    later = [finding for finding in findings if _follows(finding, truth)]
    blameless = [finding for finding in later if _describes(finding, truth) and not _blames(finding)]
    if not truth.has_culprit:
        return Match(truth, "found", blameless[0]) if blameless else Match(truth, "missed")
    naming = [finding for finding in later if _names(finding, truth)]
    if exact := [finding for finding in naming if finding.kind == truth.kind]:
        return Match(truth, "found", exact[0])
    return Match(truth, "partly", (naming + blameless)[0]) if naming or blameless else Match(truth, "missed")


def _describes(finding: Finding, truth: Truth) -> bool:
    """With no culprit to go by, a warning about a NIC must not match one about heat."""
    same_cause = truth.kind != "hardware_warning" or truth.cause in (None, finding.cause)
    return finding.kind == truth.kind and same_cause and _follows(finding, truth)


def _follows(finding: Finding, truth: Truth) -> bool:
    """In the same attempt, and not before the fault. A stop may be dated by the last step that finished."""
    if (finding.job, finding.attempt) != (truth.job, truth.attempt):
        return False
    if finding.detected_step is None or truth.first_step is None:
        return True
    return finding.detected_step >= truth.first_step - (truth.kind in _STOPS)


def _blames(finding: Finding) -> bool:
    return bool(finding.nodes or finding.ranks or finding.links)


def _names(finding: Finding, truth: Truth) -> bool:
    return bool(
        truth.node in finding.nodes
        or set(truth.ranks) & set(finding.ranks)
        or set(truth.links) & set(finding.links)
    )


def _blames_healthy(finding: Finding, truths: Sequence[Truth]) -> bool:
    """Ranks are checked only where there is no node, because a node is what gets drained."""
    begun = [truth for truth in truths if _follows(finding, truth)]
    return bool(
        set(finding.nodes) - {truth.node for truth in begun}
        or set(finding.links) - {link for truth in begun for link in truth.links}
        or (not finding.nodes and set(finding.ranks) - {rank for truth in begun for rank in truth.ranks})
    )
