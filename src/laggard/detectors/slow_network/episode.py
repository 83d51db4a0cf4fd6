"""One episode of slowness on the wire: its cost and its finding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from laggard.detectors import wording
from laggard.detectors.context import Context
from laggard.detectors.slow_network.exchanges import exchange_rows
from laggard.detectors.slow_network.location import MOST_LEFT_OUT
from laggard.detectors.stats.arrays import Floats, Ints, mean, median, row_maxima
from laggard.detectors.stats.tracker import Candidate, Limits, Tracker
from laggard.detectors.whatif.prices import Loss, SlowedWire
from laggard.schema.attribution import Observations, attribute, with_attribution
from laggard.schema.findings import Cause, Cell, Evidence, Finding, Series

_ADVICE: dict[Cause, str] = {
    "nic": "Check the NIC's link rate, error counters, cable and PCIe width.",
    "interconnect": "Check NVLink and PCIe on the node (nvidia-smi nvlink -s, lspci -vv).",
    "link": "Check the link's rate and error counters on both switches, or plan traffic around it.",
    "congestion": "Look for other traffic on these links. `laggard plan` spreads it.",
}
_SWITCH_ADVICE = (
    "Check the switch's log, temperature and port counters. `laggard plan` routes around a spine, and "
    "`laggard place` keeps a restart away from a leaf."
)
_SUSPECTS_ADVICE = "Test the suspects in pairs with `laggard sweep`, and check their NICs' error counters."
_FABRIC_ADVICE = "Check the rates and error counters of the ports between switches."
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
    facts: list[str] = field(default_factory=list)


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
    slow_exchanges: list[str] = field(default_factory=list)
    """As they were last stored."""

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

    def store_exchanges(self, context: Context, connections: pl.DataFrame) -> None:
        """For `cluster`, which has the fabric and the other jobs. They are stored only when they change."""
        slow = connections.filter(pl.col("weight") >= 2)["exchange"].unique().sort().to_list()
        if slow != self.slow_exchanges:
            self.slow_exchanges = slow
            context.store("exchanges", exchange_rows(context, connections, context.findings.id_of(self.key)))

    def slow_until(self, tracker: Tracker) -> int:
        watch = tracker.watched.get(self.lead.unit)
        return watch.last_slow_step if watch else max(self.last_step, self.first_step)

    def excess_during(self, tracker: Tracker) -> Floats:
        """The lead unit's log excess in the episode's latest steps."""
        steps, series = excess_by_step(tracker, self.lead)
        return series[(steps >= self.first_step) & (steps <= self.slow_until(tracker))][-32:]

    def factor(self, tracker: Tracker) -> float:
        average = mean if self.lead.shape.intermittent else median
        return float(np.exp(np.fmax(average(self.excess_during(tracker)), self.lead.shape.excess / 2)))

    def post(self, context: Context, tracker: Tracker) -> None:
        layout, place, factor = context.layout, self.place, self.factor(tracker)
        steps, series = excess_by_step(tracker, self.lead)
        ratios: list[float | None] = [round(float(np.exp(x)), 3) if np.isfinite(x) else None for x in series]
        congested = not place.ranks and _comes_in_bursts(self.excess_during(tracker), tracker.history.noise)
        cause = "congestion" if congested else place.cause
        suspects = layout.places(place.suspects)
        narrowed = cause == "nic" and len(suspects) <= min(MOST_LEFT_OUT, layout.node_count // 4)
        against = "like ones" if self.lead.chronic else "before"
        finding = Finding(
            kind="network_slow",
            cause=cause,
            nodes=layout.nodes_of(place.ranks),
            ranks=place.ranks,
            devices=place.devices,
            links=place.links[: wording.LISTED],
            suspects=suspects,
            factor=factor,
            job_slowdown=self.loss.slowdown,
            gpu_hours_lost=context.gpu_hours(self.loss.total_ns),
            confidence=self.lead.confidence,
            action=context.action_for(self.loss.slowdown) if place.ranks or narrowed else "watch",
            summary=with_note(f"{place.subject} take {factor:.2f}x longer than {against}.", place.note),
            evidence=Evidence(
                facts=["This is time on the wire: waiting for late ranks is not in it.", *place.facts],
                series=Series("time per byte over normal", "x", steps.tolist(), ratios, [1.0] * len(steps)),
                matrix=place.matrix,
                advice=advice_for(cause, bool(place.ranks or place.links), suspects, place.devices),
            ),
        )
        if place.ranks:
            bad_link = place.note or f"{place.subject[:1].lower()}{place.subject[1:]} are slow"
            finding = with_attribution(
                finding, attribute(Observations(symptom="slowdown", bad_link=bad_link)), finding.nodes
            )
        context.post(self.key, finding, self.first_step, self.started_ns)


def report_episodes(
    context: Context,
    episodes: list[NetworkEpisode],
    tracker: Tracker,
    wire_ns: Floats,
    blocking: Callable[[int], Sequence[int]] = lambda _: (),
) -> None:
    """`wire_ns` is each unit's time on the wire in a step. `blocking` gives its ranks if compute waits."""
    # A lead unit that has recovered before the others has no slow steps left, so its finding stands as it is.
    current = [
        episode
        for episode in episodes
        if np.isfinite(episode.excess_during(tracker)).any() or episode.key not in context.findings.open
    ]
    slowed = [
        SlowedWire(
            ranks=blocking(episode.lead.unit),
            first_step=episode.first_step,
            last_step=episode.slow_until(tracker),
            loss=episode.loss,
            in_bursts=episode.lead.shape.intermittent,
            extra_ns=float(wire_ns[episode.lead.unit]) * (1 - 1 / episode.factor(tracker)),
            chronic=episode.lead.chronic,
        )
        for episode in current
    ]
    if slowed:
        context.what_if.price_wire(context.layout, slowed)
    for episode in current:
        episode.post(context, tracker)


def excess_by_step(tracker: Tracker, lead: Candidate) -> tuple[Ints, Floats]:
    series = tracker.history.series(lead.unit) - lead.base
    return np.array([tracker.history.step_at(back) for back in range(series.size, 0, -1)]), series


def with_note(summary: str, note: str) -> str:
    """A summary says what is slow, and then where the fault is. This replaces the second part."""
    subject, joint, rest = summary.removesuffix(".").partition("x longer than ")
    return f"{subject}{joint}{rest.partition(';')[0]}{note and '; '}{note}."


def advice_for(cause: Cause, blames: bool, suspects: Sequence[str], devices: Sequence[str] = ()) -> str:
    if cause == "link" and blames and devices:
        return _SWITCH_ADVICE
    if cause in _ADVICE and (blames or cause == "congestion"):
        return _ADVICE[cause]
    return _SUSPECTS_ADVICE if suspects else _FABRIC_ADVICE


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
