"""What the parts of a running server share."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from laggard.detectors.model.online import Correction
from laggard.detectors.slow_network.cluster import place_in_fabric
from laggard.fabric.clos import Clos
from laggard.fabric.railx import RailX
from laggard.health.evidence import accused
from laggard.health.schedulers.base import Scheduler
from laggard.schema.config import Config
from laggard.schema.queries import Selection
from laggard.schema.results import Results
from laggard.service.freshness import FeedStatus
from laggard.service.node_health.loop import HealthLoop
from laggard.service.node_health.notifier import Notifier
from laggard.service.replanning import Replanner
from laggard.store import Store, stream

if TYPE_CHECKING:
    from laggard.service.doctor.checks import DoctorReport


_ALARMS_KEPT = 1000


@dataclass
class Service:
    store: Store
    config: Config = field(default_factory=Config)
    token: str | None = field(default=None, repr=False)
    token_file: Path | None = None
    """Where the token is kept, unless it came from the environment."""
    open_reads: bool = False
    """Only changes need the token, as on a loopback server that made its own."""
    status: FeedStatus = field(default_factory=FeedStatus)
    examine: "Callable[[str | None], DoctorReport] | None" = None
    """Checks the rollout, given the nodes that should report. None where the server has no feed."""
    learned: Correction | None = None
    """What the labels have taught so far."""
    fabric: Clos | None = None
    network: Clos | RailX | None = None
    """What traffic is planned on. A finding can name switches only in `fabric`."""
    scheduler: Scheduler | None = None
    """An emulator's. The others follow from the config."""
    url: str = ""
    """Its own address, for links where `service.public_url` gives none."""
    alarm: threading.Event = field(default_factory=threading.Event)
    """Set when a finding newly calls for a restart, so that the policy does not wait for its timer."""
    _alarmed: deque[tuple[str, ...]] = field(default_factory=lambda: deque(maxlen=_ALARMS_KEPT))
    _replanner: Replanner | None = None
    _making: threading.Lock = field(default_factory=threading.Lock)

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
            for finding in results.findings:
                blame = finding.id, finding.kind, finding.cause, *accused(finding)
                if finding.action == "restart_now" and blame not in self._alarmed:
                    self._alarmed.append(blame)
                    self.alarm.set()

    def lag_text(self) -> str:
        """What the policy cannot act on for lag. Empty if nothing, or if the server has no feed."""
        if self.status.caught_up or self.examine is None:
            return ""
        running = (job.job for job in stream.live_jobs(self.store))
        return self.status.explain(running, self.health.deferred_nodes)

    def use_config(self, config: Config) -> None:
        """For a reload. The other parts read `config` whenever they need it."""
        self.config = config
        for part in (self.health, self.replanner, self.notifier):
            if part:
                part.use_policy(config.policy)

    def use_fabric(self, fabric: Clos | RailX) -> None:
        """For an emulator, which says what its fabric is."""
        self.network, self.fabric = fabric, fabric if isinstance(fabric, Clos) else None
        if self.replanner:
            self.replanner.fabric = fabric
        self.health.leaves = self.fabric.leaves_by_rail() if self.fabric else {}

    def tick(self) -> None:
        """One turn of each loop that acts. An emulator's time moves faster than their timers."""
        self.health.tick(self.status.is_fresh)
        if self.replanner:
            self.replanner.tick(self.status.is_fresh)

    @property
    def replanner(self) -> Replanner | None:
        with self._making:
            if self.network and not self._replanner:
                loop = self.health
                self._replanner = Replanner(
                    self.store, self.config.policy, self.network, loop.scheduler, loop.clock
                )
        return self._replanner

    @cached_property
    def notifier(self) -> Notifier:
        return Notifier(self.store, self.config.policy)

    @cached_property
    def health(self) -> HealthLoop:
        leaves = self.fabric.leaves_by_rail() if self.fabric else None
        return HealthLoop(self.store, self.config.policy, leaves=leaves, scheduler=self.scheduler)
