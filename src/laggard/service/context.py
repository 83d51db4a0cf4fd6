"""What the parts of a running server share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from laggard.detectors.model.online import Correction
from laggard.detectors.slow_network.cluster import place_in_fabric
from laggard.fabric.clos import Clos
from laggard.schema.config import Config
from laggard.schema.queries import Selection
from laggard.schema.results import Results
from laggard.service.node_health.loop import HealthLoop
from laggard.store import Store

if TYPE_CHECKING:
    from laggard.service.doctor.checks import DoctorReport


@dataclass
class FeedStatus:
    """How the telemetry is arriving. Only the thread that reads the feed writes to it."""

    reachable: bool = True
    caught_up: bool = False
    """Every message that was there at the last poll has been processed, and its results are stored."""
    lag_messages: int = 0
    dead_letters: int = 0


@dataclass
class Service:
    store: Store
    config: Config = field(default_factory=Config)
    token: str | None = field(default=None, repr=False)
    status: FeedStatus = field(default_factory=FeedStatus)
    examine: "Callable[[str | None], DoctorReport] | None" = None
    """Checks the rollout, given the nodes that should report. None where the server has no feed."""
    learned: Correction | None = None
    """What the labels have taught so far."""
    fabric: Clos | None = None

    def write(self, results: Results) -> None:
        """Stores results. One job's slow network may explain another's, so the open ones are placed anew."""
        with self.store.transaction():
            self.store.write(results)
            news = {finding.id for finding in results.findings if finding.kind == "network_slow"}
            if self.fabric and news:
                stored = {one.id: one for one in self.store.findings(Selection(open=True))}
                findings = [*(stored | {one: self.store.finding(one) for one in news}).values()]
                exchanges = self.store.exchanges_around(findings)
                placed = place_in_fabric(findings, self.store.jobs(), exchanges, self.fabric)
                self.store.write(Results(findings=placed))

    @cached_property
    def health(self) -> HealthLoop:
        return HealthLoop(
            self.store, self.config.policy, leaves=self.fabric.leaves_by_rail() if self.fabric else None
        )
