"""What stacks add to a finding."""

from dataclasses import dataclass, field

from laggard.schema.findings import Finding, Hotspot, StackGroup


@dataclass
class StackDifference:
    differs: bool = False
    """The ranks are in code that their peers are not in, which counts for the job and not against a node."""
    same: bool = False
    """They do just what their peers do, so no chore of theirs explains it."""
    place: str = ""
    """Such as `wait_for_lock (data.py:88)`. Empty where no line sets them apart."""
    sentence: str = ""
    groups: list[StackGroup] = field(default_factory=list)
    hotspots: list[Hotspot] = field(default_factory=list)

    def add_to(self, finding: Finding) -> None:
        if self.sentence:
            finding.summary = f"{finding.summary} {self.sentence}"
        finding.evidence.stacks, finding.evidence.hotspots = self.groups, self.hotspots
