"""How far the stored results are behind the telemetry, job by job."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from laggard.kafka.sender import home_partition
from laggard.schema.wording import counted, listed

FRESH_S = 10.0
"""A busy topic is never read to its very end, so results this far behind still count as current."""


@dataclass
class FeedStatus:
    """How the telemetry is arriving. The thread that reads the feed reports it."""

    reachable: bool = True
    caught_up: bool = False
    """No job is behind."""
    lag_messages: int = 0
    dead_letters: int = 0
    processed_until_s: float = 0.0
    """All that arrived before this time has been through the detectors, and its results are stored."""
    partition_lag_s: list[float] = field(default_factory=lambda: [math.inf])
    """Infinite until a partition has first been read to its end. A folder is one partition."""
    overdue_s: dict[str, float] = field(default_factory=dict)
    """For the jobs whose worker is late in running the detectors, how long their rows have waited."""
    _reported_s: float = math.inf

    def report_lag(self, partition_lag_s: list[float], overdue_s: dict[str, float]) -> None:
        self.partition_lag_s, self.overdue_s = partition_lag_s, overdue_s
        self.caught_up = self.reachable and max(partition_lag_s) <= FRESH_S and not overdue_s
        self._reported_s = time.monotonic()

    def expire(self) -> None:
        """A feed that is stuck, as on a hung file system, reports nothing, and is behind all the same."""
        if (age_s := time.monotonic() - self._reported_s) > FRESH_S:
            self.partition_lag_s, self.caught_up = (
                [max(lag_s, age_s) for lag_s in self.partition_lag_s],
                False,
            )

    def lag_s(self, key: str) -> float:
        """`key` is a job, or a node that runs none."""
        lags_s = self.partition_lag_s
        return lags_s[home_partition(key.encode(), len(lags_s))] + self.overdue_s.get(key, 0.0)

    def is_fresh(self, key: str) -> bool:
        if self.caught_up:
            return True
        return self.reachable and key not in self.overdue_s and self.lag_s(key) <= FRESH_S

    def explain(self, jobs: Iterable[str], nodes: Iterable[str]) -> str:
        """What the policy cannot do for lag. `jobs` are running, and `nodes` wait for its decision."""
        if self.caught_up:
            return ""
        behind = sorted(job for job in jobs if not self.is_fresh(job))
        if not self.reachable:
            text = "The broker or folder does not answer, so the policy acts on no finding."
        elif behind:
            longest_s = max(map(self.lag_s, behind))
            how_far = f" by up to {longest_s:,.0f} s" if math.isfinite(longest_s) else ""
            text = (
                f"Results are behind{how_far} for {counted(len(behind), 'job')} ({listed(behind)}). "
                "The policy acts on a job's findings only when it has caught up."
            )
        else:
            text = "Some telemetry has not been read yet, and the policy cannot act on it."
        waiting = sorted(set(nodes))
        return f"{text} Blamed meanwhile: {listed(waiting)}." if waiting else text
