"""Nodes that keep turning up in findings, against how much each has run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from laggard.schema.wording import counted

SLOW_PACE = 1.06
"""Healthy GPUs of one model stay under this, against their peers' median."""

# A suspicion and a slow job are weaker than blame, and count as these shares of a mark.
_SUSPECTED, _SLOW = 0.5, 0.25


@dataclass(kw_only=True)
class Offender:
    """Counts are of job attempts."""

    node: str
    jobs: int
    hours: float
    """That it ran."""
    blamed: int
    suspected: int
    """Without being blamed."""
    suspicion: float
    """The same, with each attempt divided among the nodes that it suspected."""
    slow: int
    """In which a rank of it was slower than a healthy one can be, and no finding named it."""
    pace: float | None
    """Its slowest rank's own time over the peers', as a mean over the attempts."""
    gpu_hours_lost: float
    """By the jobs, to findings that blame it."""
    score: float = 0.0
    """Its marks over those of an average node that ran as long."""

    @property
    def record(self) -> str:
        """`blamed in 3, suspected in 1 of 6 jobs`."""
        counts = {"blamed": self.blamed, "suspected": self.suspected, "slower than its peers": self.slow}
        said = ", ".join(f"{sign} in {count:,}" for sign, count in counts.items() if count)
        return f"{said} of {counted(self.jobs, 'job')}"

    @property
    def marks(self) -> float:
        return self.blamed + _SUSPECTED * self.suspicion + _SLOW * self.slow


def worst_first(nodes: Sequence[Offender]) -> list[Offender]:
    """Takes every node that ran, and returns those with blame, or with weaker signs in several attempts.

    Those blamed more than once come first, then those blamed once, then the others, each by score. The score
    is an empirical Bayes rate ratio, whose prior of one expected mark tempers the luck of short records.
    """
    marks_per_hour = sum(node.marks for node in nodes) / (sum(node.hours for node in nodes) or 1)
    scored = [
        replace(node, score=round((node.marks + 1) / (marks_per_hour * node.hours + 1), 2))
        for node in nodes
        if node.blamed or node.suspected + node.slow > 1
    ]
    return sorted(
        scored, key=lambda node: (-min(node.blamed, 2), -node.score, -node.gpu_hours_lost, node.node)
    )
