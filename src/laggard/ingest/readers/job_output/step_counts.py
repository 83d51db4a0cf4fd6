"""Tells a step that is printed again from the next epoch, and from a restart."""

from dataclasses import dataclass, field, replace

from laggard.ingest.readers.job_output.prefixes import Speaker
from laggard.ingest.readers.job_output.steps import TQDM, StepLine

# A bar is not drawn for every step, so an epoch's last one may be missing.
_END_OF_EPOCH = 0.9


@dataclass
class _Count:
    last: StepLine
    before_last: int | None = None
    earlier_epochs: int = 0
    """The steps in them."""
    earlier_ns: int = 0
    drawn: set[tuple[int, int | None, int | None]] = field(default_factory=set)
    """A log of several ranks may hold a whole bar several times."""


class StepCounts:
    """Follows each process's count in each format."""

    def __init__(self) -> None:
        self._counts: dict[tuple[Speaker, str, int | None], _Count] = {}

    def is_repeat(self, speaker: Speaker, line: StepLine) -> bool:
        """Ranks that share a file without prefixes print the same steps, a little out of order."""
        if not (count := self._counts.get(_key(speaker, line))):
            return False
        if (line.step, line.clock_ns, line.duration_ns) in count.drawn:
            return True
        is_earlier = bool(line.end_ns and count.last.end_ns and line.end_ns <= count.last.end_ns)
        is_late = line.step == count.before_last and not _ends_epoch(count.last)
        return line.step == count.last.step or is_late or (is_earlier and line.step < count.last.step)

    def went_back(self, speaker: Speaker, line: StepLine, has_ended: bool) -> bool:
        """A restart from a checkpoint. A bar also starts again for each epoch and each evaluation."""
        count = self._counts.get(_key(speaker, line))
        if not count or line.step > count.last.step:
            return False
        return has_ended if line.format == TQDM else True

    def count(self, speaker: Speaker, line: StepLine) -> StepLine:
        """The line, with a bar's steps counted from its first epoch."""
        count = self._counts.setdefault(_key(speaker, line), _Count(line))
        if line.step < count.last.step and _ends_epoch(count.last):
            count.earlier_epochs += count.last.total or count.last.step
            count.earlier_ns += count.last.clock_ns or 0
        count.before_last, count.last = count.last.step, line
        if line.format == TQDM:
            count.drawn.add((line.step, line.clock_ns, line.duration_ns))
        if not count.earlier_epochs:
            return line
        return replace(
            line, step=count.earlier_epochs + line.step, clock_ns=count.earlier_ns + (line.clock_ns or 0)
        )


def _key(speaker: Speaker, line: StepLine) -> tuple[Speaker, str, int | None]:
    return speaker, line.format, line.total if line.format == TQDM else None


def _ends_epoch(line: StepLine) -> bool:
    return line.format == TQDM and line.step >= _END_OF_EPOCH * (line.total or 0)
