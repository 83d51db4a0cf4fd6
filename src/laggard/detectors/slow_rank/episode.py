"""One node's episode of slowness."""

from dataclasses import dataclass, field

from laggard.detectors.context import Context, Loss
from laggard.detectors.slow_rank.features import RankEvidence
from laggard.detectors.stats.arrays import Ints, Mask
from laggard.schema.findings import Cause

_ESTIMATE_STEPS = 32


@dataclass
class Episode:
    key: str
    first_step: int
    last_slow_step: int
    started_ns: int | None
    loss: Loss
    ranks: dict[int, RankEvidence] = field(default_factory=dict)
    """Every rank that has been slow in it, with the first evidence."""
    active: list[str] = field(default_factory=list)
    job_slowdown: float | None = None
    factor: float | None = None
    cause: Cause = "unknown"

    @classmethod
    def begin(cls, context: Context, place: str, first_step: int) -> "Episode":
        key, started_ns = f"slow/{place}/{context.step}", context.recent.start_of(first_step)
        return cls(key, first_step, context.step, started_ns, Loss(first_step - 1))

    def add(self, rank: int, evidence: RankEvidence) -> None:
        self.ranks.setdefault(rank, evidence)
        self.active.append(f"{rank}/{evidence.view}")

    def release(self, rank: int, view: str) -> bool:
        """Whether that was the last of it."""
        self.active.remove(f"{rank}/{view}")
        return not self.active

    @property
    def lead(self) -> tuple[int, RankEvidence]:
        slow = [item for item in self.ranks.items() if f"{item[0]}/{item[1].view}" in self.active]
        return max(slow or self.ranks.items(), key=lambda item: item[1].shape.excess)

    def began_with(self, other: "Episode") -> bool:
        chronic = self.lead[1].timing["chronic"] or other.lead[1].timing["chronic"]
        return not chronic and abs(self.first_step - other.first_step) <= 1

    def slots(self, context: Context) -> Ints:
        """The latest steps in which it was slow. Those of its recovery would dilute the estimates."""
        until = context.step if self.lead[1].shape.intermittent else self.last_slow_step
        return context.recent.slots(since=self.first_step, before=until + 1, latest=_ESTIMATE_STEPS)


def healthy_peers(context: Context, rank: int, culprits: Mask) -> Mask:
    """The rank's peers, or all the others where it has none."""
    reporting = context.recent.reporting(culprits.size)
    others: Mask = ~culprits & reporting
    peers = context.layout.peers.of(rank) & others
    return peers if peers.any() else others
