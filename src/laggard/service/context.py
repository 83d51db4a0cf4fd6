"""What the parts of a running server share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from laggard.schema.config import Config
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

    @cached_property
    def health(self) -> HealthLoop:
        return HealthLoop(self.store, self.config.policy)
