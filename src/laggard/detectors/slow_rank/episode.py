"""One node's episode of slowness."""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from laggard.detectors.context import Context
from laggard.detectors.hardware.monitor import HardwareMonitor
from laggard.detectors.hardware.symptoms import Symptoms
from laggard.detectors.slow_rank.scan import Scan
from laggard.detectors.stats.arrays import Ints, column_medians, median
from laggard.detectors.stats.history import History
from laggard.detectors.stats.shape import Shape
from laggard.detectors.stats.watch import Watch
from laggard.detectors.whatif.prices import Loss
from laggard.schema.findings import Cause

Standing = Literal["suspect", "habit", "fault"]
"""A suspect may not be slow at all. A habit holds the job up, for what looks like a reason of the job's."""

_ESTIMATE_STEPS = 32
_JOINING_SIGMAS = 4.0
# Under this height, noise alone breaks a steady slowdown into runs.
_BURST_SIGMAS = 6.0
# Storage has recovered once this many timed steps wait for data for under this share of what they did.
RECOVERY_STEPS, _RECOVERED_SHARE = 6, 0.25


@dataclass
class Slowdown:
    """One candidate as the model judged it."""

    rank: int
    view: str
    shape: Shape
    first_step: int
    features: dict[str, float]
    probability: float
    standing: Standing = "fault"

    @property
    def chronic(self) -> bool:
        return bool(self.features["chronic"])

    def slow_ranks(self, context: Context, history: History, latest: int) -> list[int]:
        """It, and the others of its host that have been at least half as slow in the `latest` timed steps."""
        host = context.layout.host
        mates = np.flatnonzero(host == host[self.rank])
        excess = column_medians(history.table(mates, latest))
        least = max(self.shape.height / 2, _JOINING_SIGMAS * history.noise / np.sqrt(latest))
        if self.chronic:
            least = max(least, np.log1p(context.config.min_chronic_excess))
        else:
            excess -= history.bases(latest, mates)
        slow = (excess >= least) | (mates == self.rank) | bool(self.features.get("pooled"))
        return list(mates[slow].tolist())


@dataclass
class Episode:
    key: str
    first_step: int
    started_ns: int | None
    loss: Loss
    lead: Slowdown
    watch: Watch
    ranks: list[int]
    symptoms: Symptoms = field(default_factory=Symptoms)
    factor: float | None = None
    cause: Cause = "unknown"
    incident: str = ""
    companions: int = 0
    """The most other nodes that have been slow with it at one time."""
    companions_waiting: int = 0
    """The same, of those that wait for data."""

    @classmethod
    def of(cls, context: Context, scan: Scan, lead: Slowdown, earlier: "Episode | None") -> "Episode":
        """Stronger evidence takes the place of an `earlier` episode's, in the same finding."""
        history, shape = scan.views[lead.view].history, lead.shape
        base = 0.0 if lead.chronic else history.base(lead.rank, before=shape.length)
        episode = cls(
            key=earlier.key
            if earlier
            else f"slow/{context.layout.place(lead.rank)}/{context.step}/{lead.rank}",
            first_step=lead.first_step,
            started_ns=context.recent.start_of(lead.first_step),
            loss=Loss(lead.first_step - 1),
            lead=lead,
            watch=Watch.begin(history, shape, base, lead.chronic),
            ranks=lead.slow_ranks(context, history, shape.length),
        )
        if earlier and earlier.lead.standing == "habit":
            # It has been priced from its start already.
            episode.first_step, episode.started_ns = earlier.first_step, earlier.started_ns
            episode.loss, episode.incident = earlier.loss, earlier.incident
        episode.sample_counters(context, lead.first_step)
        return episode

    @property
    def holds_job_up(self) -> bool:
        return self.lead.standing != "suspect"

    @property
    def waits_for_shared_storage(self) -> bool:
        return self.lead.standing == "habit" and self.cause == "input" and self.companions_waiting > 0

    def follow(self, context: Context, scan: Scan) -> None:
        history = scan.views[self.lead.view].history
        self.watch.follow(history, self.lead.rank)
        if self.waits_for_shared_storage:
            self._end_with_its_waits(context)
        if self.watch.last_slow_step == context.step:
            self.sample_counters(context, context.step)

    def _end_with_its_waits(self, context: Context) -> None:
        """The input timer says when storage has recovered. A node that stays slow has another reason."""
        recent = context.recent
        slots = recent.slots(since=self.first_step)
        waits = recent.times(recent.input, slots, [self.lead.rank])[:, 0]
        slots, waits = slots[np.isfinite(waits)], waits[np.isfinite(waits)]
        if waits.size <= RECOVERY_STEPS:
            return
        usual = median(waits[:-RECOVERY_STEPS][: self.lead.shape.length])
        waiting = np.flatnonzero(waits >= _RECOVERED_SHARE * usual)
        if waiting[-1] < waits.size - RECOVERY_STEPS:
            self.watch.last_slow_step = int(recent.steps[slots[waiting[-1]]])
            self.watch.calm = self.watch.calm_needed + self.watch.smoothing

    def gather_ranks(self, context: Context, scan: Scan) -> None:
        """Adds the ranks of its host that have slowed since."""
        history = scan.views[self.lead.view].history
        slow = self.lead.slow_ranks(context, history, context.config.min_slow_steps)
        self.ranks = sorted({*self.ranks, *slow})

    def notice_bursts(self, scan: Scan) -> None:
        """A fault that was blamed in its first burst may turn out to come and go."""
        history, lead = scan.views[self.lead.view].history, self.lead
        steps = history.latest_steps()[::-1]
        series = history.series(lead.rank)[(steps >= self.first_step) & (steps <= self.watch.last_slow_step)]
        slow = series[np.isfinite(series)] - self.watch.base > lead.shape.height / 2
        returns = np.count_nonzero(slow[1:] & ~slow[:-1])
        if returns >= 2 and slow.mean() < 0.8 and lead.shape.height > _BURST_SIGMAS * history.noise:
            lead.shape = replace(lead.shape, intermittent=True)
            bursting = Watch.begin(history, lead.shape, self.watch.base, lead.chronic)
            self.watch = replace(bursting, last_slow_step=self.watch.last_slow_step, calm=self.watch.calm)

    def sample_counters(self, context: Context, since_step: int) -> None:
        gauges, lost_share = context.detector(HardwareMonitor).gpus, -np.expm1(-self.lead.shape.height)
        for name in context.layout.gpu_names([self.lead.rank]):
            self.symptoms.take(gauges, name, since_step, lost_share)

    def slots(self, context: Context) -> Ints:
        """The latest steps in which it was slow. Those of its recovery would dilute the estimates."""
        until = context.step if self.lead.shape.intermittent else self.watch.last_slow_step
        return context.recent.slots(since=self.first_step, before=until + 1, latest=_ESTIMATE_STEPS)
