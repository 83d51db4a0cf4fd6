"""One episode of slowness on the wire: its cost and its finding."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from laggard.detectors import wording
from laggard.detectors.context import Context
from laggard.detectors.stats.arrays import Floats, Ints, mean, median, row_maxima
from laggard.detectors.stats.tracker import Candidate, Limits, Tracker
from laggard.detectors.whatif.prices import Loss, SlowedWire
from laggard.schema.findings import Cause, Cell, Evidence, Finding, Series

_ADVICE: dict[Cause, str] = {
    "nic": "Check the NIC's link rate, error counters, cable and PCIe width.",
    "interconnect": "Check NVLink and PCIe on the node (nvidia-smi nvlink -s, lspci -vv).",
    "link": "Check the link's rate and error counters on both switches, or plan traffic around it.",
    "congestion": "Look for other traffic on these links. `laggard plan` spreads it.",
}
_DEFAULT_ADVICE = (
    "Test the suspects in pairs against a good node. NIC counters or paths would narrow it down."
)
# Delays on the wire are all on one side, so their means have a longer tail than the threshold allows for.
_MIN_MARGIN = 1.3
_BURST_SIGMAS, _BURST_SHARE = 3.0, 0.05


def wire_limits(context: Context, pinned_down: bool) -> Limits:
    config = context.config
    change = config.min_nic_excess if pinned_down else config.min_network_excess
    chronic = max(1.5 * change, config.min_chronic_excess)
    return Limits(
        change, chronic, config.min_slow_steps, config.false_alarm_rate, _MIN_MARGIN, most_slow_hosts=1
    )


@dataclass
class Place:
    """Where the slowness is. Only `ranks` are blamed."""

    subject: str
    cause: Cause = "unknown"
    ranks: list[int] = field(default_factory=list)
    devices: list[str] = field(default_factory=list)
    links: list[str] = field(default_factory=list)
    suspects: list[int] = field(default_factory=list)
    note: str = ""
    matrix: list[Cell] = field(default_factory=list)


@dataclass
class NetworkEpisode:
    key: str
    place: Place
    lead: Candidate
    units: list[int]
    """The units that it explains, whether or not they have been found slow yet."""
    first_step: int
    started_ns: int | None
    loss: Loss
    last_step: int = 0

    @classmethod
    def begin(
        cls, context: Context, name: str, tracker: Tracker, lead: Candidate, place: Place
    ) -> "NetworkEpisode":
        recent, first_step = context.recent, tracker.history.step_at(lead.shape.length)
        key = f"wire/{name}/{context.step}"
        return cls(
            key,
            place,
            lead,
            [lead.unit],
            first_step,
            recent.start_of(first_step),
            Loss(first_step - 1),
        )

    def report(
        self, context: Context, tracker: Tracker, wire_ns: float, blocking: Sequence[int] = ()
    ) -> None:
        """`wire_ns` is the lead unit's time on the wire in a step, as it is now.

        `blocking` are the ranks that wait for that unit in every layer, if any do.
        """
        layout, place, shape = context.layout, self.place, self.lead.shape
        series = tracker.history.series(self.lead.unit) - self.lead.base
        steps = [tracker.history.step_at(back) for back in range(series.size, 0, -1)]
        watch = tracker.watched.get(self.lead.unit)
        slow_until = watch.last_slow_step if watch else max(self.last_step, self.first_step)
        during = series[(np.array(steps) >= self.first_step) & (np.array(steps) <= slow_until)][-32:]
        if not np.isfinite(during).any() and self.key in context.findings.open:
            return  # The lead unit has recovered before the others, and its slow steps are no longer kept.
        average = mean if shape.intermittent else median
        factor = float(np.exp(np.fmax(average(during), shape.excess / 2)))

        slowed = SlowedWire(
            ranks=blocking,
            first_step=self.first_step,
            last_step=slow_until,
            loss=self.loss,
            in_bursts=shape.intermittent,
            extra_ns=wire_ns * (1 - 1 / factor),
            chronic=self.lead.chronic,
        )
        context.what_if.price_wire(layout, [slowed])
        job_slowdown = self.loss.slowdown

        against = "like ones" if self.lead.chronic else "before"
        ratios: list[float | None] = [round(float(np.exp(x)), 3) if np.isfinite(x) else None for x in series]
        congested = not place.ranks and _comes_in_bursts(during, tracker.history.noise)
        cause = "congestion" if congested else place.cause
        finding = Finding(
            kind="network_slow",
            cause=cause,
            nodes=layout.nodes_of(place.ranks),
            ranks=place.ranks,
            devices=place.devices,
            links=place.links[: wording.LISTED],
            suspects=layout.places(place.suspects)[: wording.LISTED],
            factor=factor,
            job_slowdown=job_slowdown,
            gpu_hours_lost=context.gpu_hours(self.loss.total_ns),
            confidence=self.lead.confidence,
            action=context.action_for(job_slowdown) if place.ranks else "watch",
            summary=f"{place.subject} take {factor:.2f}x longer than {against}"
            f"{place.note and '; '}{place.note}.",
            evidence=Evidence(
                facts=["This is time on the wire: waiting for late ranks is not in it."],
                series=Series("time per byte over normal", "x", steps, ratios, [1.0] * len(steps)),
                matrix=place.matrix,
                advice=_ADVICE.get(cause, _DEFAULT_ADVICE),
            ),
        )
        context.post(self.key, finding, self.first_step, self.started_ns)


def _comes_in_bursts(excess: Floats, noise: float) -> bool:
    """Whether the slow steps differ among themselves. Other traffic varies, and damaged hardware does not."""
    known = excess[np.isfinite(excess)]
    slow = known[known > known.max(initial=0) / 2]
    moves = np.diff(slow)
    # A creeping fault moves one way only, so the smaller of the two directions counts.
    swing = 2 * min(moves[moves > 0].sum(), -moves[moves < 0].sum()) / max(moves.size, 1)
    return bool(swing > max(_BURST_SIGMAS * noise, _BURST_SHARE * median(slow)))


def exposed_ns(context: Context, slots: Ints) -> float:
    """The part of a step in which even the slowest rank waits. Slow compute does not change it."""
    recent = context.recent
    busiest = row_maxima(recent.times(recent.own, slots, slice(None)))
    return median(recent.step_ns[slots] - np.nan_to_num(busiest))


def still_open(context: Context, episodes: list[NetworkEpisode], tracker: Tracker) -> list[NetworkEpisode]:
    """Resolves the episodes whose units have all recovered, and returns the others."""
    recovered = tracker.recovered(context.step)
    if not recovered:
        return episodes
    remaining = []
    for episode in episodes:
        episode.last_step = max([episode.last_step, *(recovered.get(unit, 0) for unit in episode.units)])
        if any(unit in tracker.watched for unit in episode.units):
            remaining.append(episode)
        else:
            context.findings.resolve(episode.key, episode.last_step, context.now_ns)
    return remaining
