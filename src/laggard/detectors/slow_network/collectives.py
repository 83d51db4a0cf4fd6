"""Communication slow, from `collectives` alone: a group's shortest duration, free of waiting, rises."""

from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from laggard.detectors.context import Context
from laggard.detectors.contract import ClosedSteps, JobDetector, Step
from laggard.detectors.hardware.monitor import HardwareMonitor
from laggard.detectors.signals.collective_waits import Cells
from laggard.detectors.signals.layout import Layout
from laggard.detectors.slow_network.episode import (
    NetworkEpisode,
    Place,
    excess_by_step,
    exposed_ns,
    report_episodes,
    still_open,
    wire_limits,
)
from laggard.detectors.slow_network.exchanges import NORMAL, SLOW, exchange_rows, ring_connections
from laggard.detectors.slow_network.location import locate
from laggard.detectors.slow_network.sends import IN_LAYERS, SURE, SendTimes
from laggard.detectors.slow_network.tomography import Tomography
from laggard.detectors.slow_network.transfers import SlowTransferDetector
from laggard.detectors.stats.arrays import (
    Floats,
    Ints,
    Mask,
    column_medians,
    extremes_by,
    grown,
    mean,
    median,
    medians_by,
    no_floats,
    no_ints,
    step_slices,
)
from laggard.detectors.stats.grouping import factorize, largest_by, least_by
from laggard.detectors.stats.history import DEPTH
from laggard.detectors.stats.tracker import Candidate, Tracker
from laggard.schema.wording import listed

_MIN_CLASS_SIZE = 4
_MIN_SHARE_OF_STEP = 0.01
_SAME_ONSET_STEPS = 4
_MANY_HOSTS = 3
# Jitter does not make a group this much slower, so it is reported even while compute hides it.
_PLAINLY_SLOW = 1.5
# A group that moves far less, or takes far longer for a byte, waits for latency and feels no slow link.
_LATENCY_BOUND = 16


@dataclass
class GroupSample:
    """One step's time on the wire, by group."""

    unit: Ints
    wire_ns: Floats
    bytes: Floats
    rank: Ints
    """A member."""
    like: Ints
    """Equal for groups that should be equally fast: those inside a host, or those across the same hosts."""
    local: Mask
    skew_ns: Floats


@dataclass
class SlowCollectiveDetector(JobDetector):
    index: dict[str, int] = field(default_factory=dict)
    wire_ns: Floats = field(default_factory=no_floats)
    bytes: Floats = field(default_factory=no_floats)
    rank: Ints = field(default_factory=no_ints)
    local: Mask = field(default_factory=lambda: np.zeros(0, bool))
    tracker: Tracker = field(default_factory=Tracker)
    episodes: list[NetworkEpisode] = field(default_factory=list)
    listed: bool = False
    """Whether its groups are stored, as evidence for other jobs' findings."""
    _samples: list[GroupSample] = field(default_factory=list, init=False)

    def read(self, context: Context, closed: ClosedSteps) -> None:
        self._samples = [] if closed.cells is None else self._reduce(closed.cells, closed.steps, context)

    def update(self, context: Context, step: Step) -> None:
        if step.sample.training and self._samples:
            self._track(context, self._samples[step.index])

    def refresh(self, context: Context) -> None:
        history = self.tracker.history
        if self.listed or history.length < context.config.min_slow_steps:
            return
        self.listed = True
        remote = np.flatnonzero(~self.local & (history.seen > 0))
        if remote.size:
            heaviest = int(remote[self.wire_ns[remote].argmax()])
            names = list(self.index)
            usual = {
                names[unit]: NORMAL for unit in self._bound_by_bandwidth(heaviest, history.centre[heaviest])
            }
            context.store("exchanges", exchange_rows(context, ring_connections(context.layout, usual)))

    def finish(self, context: Context) -> None:
        self._report(context)

    def _reduce(self, cells: Cells, steps: Ints, context: Context) -> list[GroupSample]:
        layout, groups = context.layout, cells.groups
        # If the latest member is not among those who report, the shortest duration is a wait too.
        whole = np.bincount(cells.meeting)[cells.meeting] >= np.maximum(groups.size, 2)[cells.group]
        chosen = np.flatnonzero(~cells.p2p & whole & (cells.wire_ns > 0))
        label, members = cells.meeting[chosen], cells.rank[chosen]
        meetings = np.flatnonzero(np.bincount(label))
        size = int(meetings.max(initial=-1)) + 1
        rank = least_by(members, label, size)[meetings]
        last_rank = largest_by(members, label, size)[meetings]
        wire_ns, moved, skew_ns = (
            extremes_by(np.fmax, values[chosen], label)[meetings]
            for values in (cells.wire_ns, np.maximum(cells.bytes, 1), _skew_ns(cells, layout))
        )
        index, group = np.divmod(meetings, max(len(groups.names), 1))
        ids = np.zeros(len(groups.names), np.int64)
        met = list(dict.fromkeys(group.tolist()))
        ids[met] = [self.index.setdefault(groups.names[one], len(self.index)) for one in met]
        unit, local = ids[group], groups.host[group] >= 0
        like = np.where(local, -1, layout.host[rank] * layout.size + layout.host[last_rank])
        for trait in (groups.kind[group], groups.size[group], layout.role[rank]):
            like = factorize(like * (trait.max(initial=0) + 1) + trait)[0]
        parts = step_slices(index, np.arange(steps.size))
        return [
            GroupSample(unit[p], wire_ns[p], moved[p], rank[p], like[p], local[p], skew_ns[p]) for p in parts
        ]

    def _track(self, context: Context, wire: GroupSample) -> None:
        has_transfers = context.detector(SlowTransferDetector).tracker.history.length > 0
        if not wire.unit.size:
            return
        size = len(self.index)
        self.wire_ns, self.rank = grown(self.wire_ns, size, np.nan), grown(self.rank, size, 0)
        self.local = grown(self.local, size, False)
        self.wire_ns[wire.unit], self.rank[wire.unit], self.local[wire.unit] = (
            wire.wire_ns,
            wire.rank,
            wire.local,
        )
        self.bytes = grown(self.bytes, size, np.nan)
        self.bytes[wire.unit] = wire.bytes
        per_byte = np.log(wire.wire_ns / wire.bytes)
        # Without sizes these are plain nanoseconds, which would not fit the tracker's range.
        per_byte -= 15 * (wire.bytes == 1)
        values, peers = np.full(size, np.nan), np.full(size, np.nan)
        values[wire.unit] = np.where(wire.local | (not has_transfers), per_byte, np.nan)
        # Collisions make groups across hosts differ too, and only the sends can tell those from a fault.
        comparable = wire.local | bool(context.detector(SendTimes).length)
        enough = comparable & (np.bincount(wire.like)[wire.like] >= _MIN_CLASS_SIZE)
        peers[wire.unit] = np.where(enough, medians_by(per_byte, wire.like)[wire.like], np.nan)

        found = self.tracker.update(
            context.step,
            values,
            peers,
            context.layout.host[self.rank],
            wire_limits(context, pinned_down=True),
        )
        skew_ns = np.zeros(size)
        skew_ns[wire.unit] = wire.skew_ns
        held = [one for one in found if self._passes_vetoes(context, one, skew_ns[one.unit])]
        crowd = (
            len({context.layout.host[self.rank[c.unit]] for c in held if self.local[c.unit]}) >= _MANY_HOSTS
        )
        for candidate in sorted(held, key=lambda candidate: (candidate.chronic, -candidate.shape.excess)):
            if candidate.unit not in self.tracker.watched:
                self._join(
                    context, candidate, self.local[candidate.unit] and (candidate.chronic or not crowd)
                )
        self.episodes = still_open(context, self.episodes, self.tracker)
        if held or context.refresh:
            self._report(context)

    def _members(self, context: Context, unit: int) -> list[int]:
        return context.layout.members.get(list(self.index)[unit], [])

    def _passes_vetoes(self, context: Context, candidate: Candidate, skew_ns: float) -> bool:
        """The shortest sum of many operations holds some jitter, so the job or its sends must show it."""
        recent, onset = context.recent, self.tracker.history.step_at(candidate.shape.length)
        extra_ns = self.wire_ns[candidate.unit] * -np.expm1(-candidate.shape.excess)
        step_ns = mean(recent.step_ns[recent.slots(since=onset)])
        pinned_down = self.local[candidate.unit]
        small = np.expm1(candidate.shape.height) < context.config.min_network_excess
        # Members that come back from the network at different times wait for each other here, each in turn.
        if extra_ns <= skew_ns if pinned_down else small:
            self.tracker.dismiss(candidate)
            return False
        felt_ns = exposed_ns(context, recent.slots(since=onset)) - exposed_ns(
            context, recent.slots(before=onset, latest=16)
        )
        felt_ns = np.fmax(felt_ns, step_ns - median(recent.step_ns[recent.slots(before=onset, latest=16)]))
        plain = not pinned_down and np.exp(candidate.shape.height) >= _PLAINLY_SLOW
        matters = extra_ns >= _MIN_SHARE_OF_STEP * step_ns / (4 if pinned_down or plain else 1)
        felt = pinned_down if candidate.chronic else plain or felt_ns >= extra_ns / 8
        if not (matters and felt) and (pinned_down or not self._sends_agree(context, candidate)):
            always = candidate.shape.length >= min(self.tracker.history.length, DEPTH)
            if not matters or (candidate.chronic and always):
                self.tracker.dismiss(candidate)
            return False
        slow_ranks = [f for f in context.findings.open.values() if f.kind == "rank_slow"]
        if pinned_down:
            return not context.compared.culprits[self._members(context, candidate.unit)].any()
        return not any(abs((f.first_step or 0) - onset) <= _SAME_ONSET_STEPS for f in slow_ranks)

    def _sends_agree(self, context: Context, candidate: Candidate) -> bool:
        """Whether a member's sends are surely slow: both ways, if the group never was well."""
        sends = self._weigh_sends(context, candidate).filter(pl.col("weight") >= SURE)
        members = set(self._members(context, candidate.unit))
        senders, receivers = (members.intersection(sends[end]) for end in ("src_rank", "dst_rank"))
        return bool(senders & receivers if candidate.chronic else senders | receivers)

    def _slow_and_calm_steps(self, lead: Candidate) -> tuple[Ints, Ints]:
        steps, excess = excess_by_step(self.tracker, lead)
        height = lead.shape.height
        return steps[excess >= height / 2], steps[excess < height / 4]

    def nic_ns_per_byte(self, context: Context) -> float:
        """The usual pace of the quickest group across hosts, or NaN."""
        history = self.tracker.history
        remote = np.flatnonzero(~self.local & (history.seen > 0)) if history.length else no_ints()
        if not remote.size:
            return np.nan
        unit = int(remote[history.centre[remote].argmin()])
        return self._at_one_nic(context, unit, float(history.centre[unit]))

    def _at_one_nic(self, context: Context, unit: int, level: float) -> float:
        """A group's log time per byte as a NIC's time. An all-reduce takes each byte twice through a node."""
        members = self._members(context, unit)
        per_host = len(members) / max(np.unique(context.layout.host[members]).size, 1)
        has_sizes = grown(self.bytes, unit + 1, np.nan)[unit] > 1
        return float(np.exp(level) * per_host / 2) if has_sizes else np.nan

    def _weigh_sends(self, context: Context, lead: Candidate) -> pl.DataFrame:
        extra = float(self._at_one_nic(context, lead.unit, lead.base) * np.expm1(lead.shape.height))
        slow_steps, calm_steps = self._slow_and_calm_steps(lead)
        # A slow group inside the layers holds its stage up, and so changes what every send waits.
        facts = context.layout.group_facts.filter(pl.col("kind").is_in(IN_LAYERS), pl.col("host").is_null())
        slow_units = {lead.unit, *self.tracker.watched}
        waits_moved = any(self.index.get(group) in slow_units for group in facts["group"])
        return context.detector(SendTimes).weigh(context.layout, slow_steps, calm_steps, extra, waits_moved)

    def _bound_by_bandwidth(self, like: int, its_base: float) -> list[int]:
        """The groups across hosts that would feel a slow link, as the group `like` does."""
        history = self.tracker.history
        usual_ns = self.wire_ns[like] * np.exp(its_base - history.series(like, 1)[0])
        heavy = self.wire_ns >= np.fmin(usual_ns, self.wire_ns[like]) / _LATENCY_BOUND
        return list(
            np.flatnonzero(
                ~self.local & heavy & (history.centre <= its_base + np.log(_LATENCY_BOUND))
            ).tolist()
        )

    def _weigh_groups(self, episode: NetworkEpisode) -> dict[str, float]:
        history, lead, names = self.tracker.history, episode.lead, list(self.index)
        steps, _ = excess_by_step(self.tracker, lead)
        during = np.isin(steps, self._slow_and_calm_steps(lead)[0])
        levels = (
            column_medians(history.table(slice(None))[during]) if during.any() else history.centre * np.nan
        )
        excess = levels - history.bases(int((steps >= episode.first_step).sum()))
        weights = {
            names[unit]: NORMAL
            for unit in self._bound_by_bandwidth(lead.unit, lead.base)
            if excess[unit] < min(lead.shape.height / 4, np.log(1.1)) and unit not in self.tracker.watched
        }
        return weights | {names[unit]: SLOW for unit in episode.units}

    def _join(self, context: Context, candidate: Candidate, inside_host: bool) -> None:
        layout, members = context.layout, self._members(context, candidate.unit)
        episode = NetworkEpisode.begin(
            context, list(self.index)[candidate.unit], self.tracker, candidate, Place("")
        )
        self.tracker.watch(candidate)
        if inside_host:
            node = layout.place(members[0])
            episode.place = Place(f"Collectives inside {node}", "interconnect", members)
            same = [e for e in self.episodes if e.place.subject == episode.place.subject]
        else:
            near = [e for e in self.episodes if abs(e.first_step - episode.first_step) <= _SAME_ONSET_STEPS]
            same = [e for e in near if e.place.cause != "interconnect"]
        if same:
            same[0].units.append(candidate.unit)
        else:
            self.episodes.append(episode)

    def _report(self, context: Context) -> None:
        for episode in self.episodes:
            if not episode.place.ranks:
                episode.place = self._by_counters(context, episode) or self._by_tomography(context, episode)

        def blocking(unit: int) -> list[int]:
            return self._members(context, unit) if self.local[unit] else []

        report_episodes(context, self.episodes, self.tracker, self.wire_ns, blocking)

    def _subject(self, episode: NetworkEpisode) -> str:
        names = list(self.index)
        return f"Collectives in {listed(sorted(names[unit] for unit in episode.units), 3)}"

    def _by_counters(self, context: Context, episode: NetworkEpisode) -> Place | None:
        layout = context.layout
        faults = context.detector(HardwareMonitor).nic_faults(episode.first_step - 1)
        ranks = sorted({rank for unit in episode.units for rank in self._members(context, unit)})
        faulty = [rank for rank in ranks if layout.nic_name(rank) in faults]
        if len(layout.nodes_of(faulty)) != 1:
            return None
        nics = list(dict.fromkeys(map(layout.nic_name, faulty)))
        return Place(self._subject(episode), "nic", faulty, nics, note=f"{nics[0]}: {faults[nics[0]]}")

    def _by_tomography(self, context: Context, episode: NetworkEpisode) -> Place:
        layout, subject, sends = context.layout, self._subject(episode), context.detector(SendTimes)
        if self.local[episode.units].all():
            ranks = [rank for unit in episode.units for rank in self._members(context, unit)]
            return Place(
                subject, suspects=ranks, note="no rank arrives late, so it is the links inside the nodes"
            )
        slow_steps, calm_steps = self._slow_and_calm_steps(episode.lead)
        weighed = self._weigh_sends(context, episode.lead)
        # Once the steps from before the fault have passed out of memory, only a first slow send is news.
        had_slow_sends = len(episode.slow_exchanges) > len(episode.units)
        is_news = sends.remembers(calm_steps) or (not had_slow_sends and (weighed["weight"] >= SURE).any())
        if episode.place.subject and (not slow_steps.size or (sends.length and not is_news)):
            return replace(episode.place, subject=subject)
        connections = pl.concat([ring_connections(layout, self._weigh_groups(episode)), weighed])
        if connections.is_empty():
            return Place(subject, note="no rank arrives late, so it is the network")
        episode.store_exchanges(context, connections)
        seen = Tomography(exchange_rows(context, connections))
        found = locate(seen, seen.explain(), np.ones(connections.height, bool))
        named = set(found.suspects)
        suspects = [rank for rank in range(layout.size) if layout.place(rank) in named]
        return Place(
            subject, found.cause, devices=found.devices, suspects=suspects, note=found.note, facts=found.facts
        )


def _skew_ns(cells: Cells, layout: Layout) -> Floats:
    """For each cell, how much longer the network holds up some ranks of its block than others."""
    skew_ns, owner = np.zeros(cells.rank.size), cells.owner
    across = cells.in_groups(*IN_LAYERS) & (cells.groups.host < 0)[cells.group]
    for marked in (one for one in (cells.p2p, across) if one.any()):
        block = cells.index * layout.size + layout.blocks[cells.rank]
        total_ns = np.asarray(np.bincount(owner, cells.duration_ns * marked), np.float64)[owner]
        skew_ns += (extremes_by(np.fmax, total_ns, block) - extremes_by(np.fmin, total_ns, block))[block]
    return skew_ns
