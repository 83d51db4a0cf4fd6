"""The log lines behind the rows. Detectors never see them; they are added to findings afterwards."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from laggard.files.input_file import printable
from laggard.schema.findings import Finding
from laggard.schema.kinds import KINDS

_QUOTED_CHARS = 300
_QUOTES_SHOWN = 4


@dataclass(frozen=True, slots=True)
class Quote:
    path: Path
    line: int
    text: str

    def __str__(self) -> str:
        text = " ".join(self.text.split())
        cut = text[:_QUOTED_CHARS] + ("..." if len(text) > _QUOTED_CHARS else "")
        return printable(f"{self.path}:{self.line}: {cut}")


@dataclass
class Quotes:
    endings: dict[tuple[str, int], list[Quote]] = field(default_factory=lambda: defaultdict(list))
    """By job and attempt: why it stopped, the first cause first."""
    steps: dict[tuple[str, int], dict[int, Quote]] = field(default_factory=dict)
    hardware: dict[str, list[Quote]] = field(default_factory=lambda: defaultdict(list))
    """By node, the worst first."""

    def behind(self, finding: Finding) -> list[str]:
        owner = finding.job, finding.attempt
        nodes = dict.fromkeys(finding.nodes + finding.suspects)
        hardware = [quote for node in nodes for quote in self.hardware.get(node, [])[:2]]
        if finding.kind == "hardware_warning":
            quotes = hardware
        elif KINDS[finding.kind].stops_job or (finding.kind == "stall" and finding.status == "open"):
            quotes = self.endings.get(owner, [])[: _QUOTES_SHOWN - 1] + hardware
        else:
            quotes = _around(self.steps.get(owner, {}), finding.first_step)
        return [str(quote) for quote in dict.fromkeys(quotes)][:_QUOTES_SHOWN]


def _around(steps: dict[int, Quote], first_step: int | None) -> list[Quote]:
    """The last step before a change, and the first after it."""
    if first_step is None or first_step not in steps:
        return []
    before = max((step for step in steps if step < first_step), default=first_step)
    return [steps[before], steps[first_step]]
