"""Communication slow, from `collectives` alone: a group's shortest duration, free of waiting, rises."""

from dataclasses import dataclass, field

import numpy as np
import polars as pl

from laggard.detectors.context import Context
from laggard.detectors.contract import ClosedSteps, JobDetector, Step
from laggard.detectors.hardware.monitor import HardwareMonitor
from laggard.detectors.slow_network.episode import NetworkEpisode, Place, exposed_ns, still_open, wire_limits
from laggard.detectors.slow_network.transfers import SlowTransferDetector
from laggard.detectors.stats.arrays import (
    Floats,
    Ints,
    Mask,
    floats,
    grown,
    mean,
    median,
    medians_by,
    no_floats,
    no_ints,
    step_slices,
)
from laggard.detectors.stats.tracker import Candidate, Tracker
from laggard.schema.wording import listed

_MIN_CLASS_SIZE = 4
_MIN_SHARE_OF_STEP = 0.01
_SAME_ONSET_STEPS = 4
_MANY_HOSTS = 3


@dataclass
class GroupSample:
    """One step's time on the wire, by group."""

    unit: Ints
    wire_ns: Floats
    bytes: Floats
    rank: Ints
    """A member."""
    like: Ints
    """Equal for groups inside one host that should be equally fast; -1 for all other groups."""
    local: Mask


@dataclass
class SlowCollectiveDetector(JobDetector):
    index: dict[str, int] = field(default_factory=dict)
    wire_ns: Floats = field(default_factory=no_floats)
    rank: Ints = field(default_factory=no_ints)
    local: Mask = field(default_factory=lambda: np.zeros(0, bool))
    tracker: Tracker = field(default_factory=Tracker)
    episodes: list[NetworkEpisode] = field(default_factory=list)
    _samples: list[GroupSample] = field(default_factory=list, init=False)

    def read(self, context: Context, closed: ClosedSteps) -> None:
        self._samples = [] if closed.cells is None else self._reduce(closed.cells, closed.steps, context)

    def update(self, context: Context, step: Step) -> None:
        if step.sample.training and self._samples:
            self._track(context, self._samples[step.index])

    def finish(self, context: Context) -> None:
        self._report(context)

    def _reduce(self, cells: pl.DataFrame, steps: Ints, context: Context) -> list[GroupSample]:
        # If the latest member is not among those who report, the shortest duration is a wait too.
        whole = pl.col("reporting") >= pl.col("size").fill_null(2).clip(2)
        groups = (
            cells.lazy()
            .filter(~pl.col("p2p"), whole, pl.col("wire_ns") > 0)
            .group_by("meeting")
            .agg(
                pl.col("step", "group", "kind", "size", "host", "wire_ns").first(),
                pl.col("rank").min(),
                pl.col("bytes").max(),
            )
            .sort("meeting")
            .collect()
        )
        names = groups["group"].unique(maintain_order=True)
        ids = np.array([self.index.setdefault(name, len(self.index)) for name in names], np.int64)
        unit = ids[groups["group"].cast(pl.Enum(names)).to_physical().to_numpy()]
        rank, local = groups["rank"].to_numpy(), groups["host"].is_not_null().to_numpy()
        classes = groups.select("kind", "size", role=context.layout.role[rank]).to_struct().rank("dense")
        like = np.where(local, classes.to_numpy().astype(np.int64), -1)
        wire_ns, moved = floats(groups["wire_ns"]), np.maximum(floats(groups["bytes"]), 1)
        parts = step_slices(groups["step"].to_numpy(), steps)
        return [GroupSample(unit[p], wire_ns[p], moved[p], rank[p], like[p], local[p]) for p in parts]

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
        per_byte = np.log(wire.wire_ns / wire.bytes)
        # Without sizes these are plain nanoseconds, which would not fit the tracker's range.
        per_byte -= 15 * (wire.bytes == 1)
        values, peers = np.full(size, np.nan), np.full(size, np.nan)
        values[wire.unit] = np.where(wire.local | (not has_transfers), per_byte, np.nan)
        # Placement makes groups across hosts differ for good reason, so those meet only their own past.
        labels = wire.like + 1
        enough = (labels > 0) & (np.bincount(labels)[labels] >= _MIN_CLASS_SIZE)
        peers[wire.unit] = np.where(enough, medians_by(per_byte, labels)[labels], np.nan)

        found = self.tracker.update(
            context.step,
            values,
            peers,
            context.layout.host[self.rank],
            wire_limits(context, pinned_down=True),
        )
        held = [candidate for candidate in found if self._passes_vetoes(context, candidate)]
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

    def _passes_vetoes(self, context: Context, candidate: Candidate) -> bool:
        """The shortest sum of many operations still holds some jitter, so the job must feel it too."""
        recent, onset = context.recent, self.tracker.history.step_at(candidate.shape.length)
        extra_ns = self.wire_ns[candidate.unit] * -np.expm1(-candidate.shape.excess)
        step_ns = mean(recent.step_ns[recent.slots(since=onset)])
        pinned_down = self.local[candidate.unit]
        small = np.expm1(candidate.shape.height) < context.config.min_network_excess
        if not extra_ns >= _MIN_SHARE_OF_STEP * step_ns / (4 if pinned_down else 1) or (
            small and not pinned_down
        ):
            self.tracker.dismiss(candidate)
            return False
        felt_ns = exposed_ns(context, recent.slots(since=onset)) - exposed_ns(
            context, recent.slots(before=onset, latest=16)
        )
        felt_ns = np.fmax(felt_ns, step_ns - median(recent.step_ns[recent.slots(before=onset, latest=16)]))
        if not candidate.chronic and not felt_ns >= extra_ns / 8:
            return False
        slow_ranks = [f for f in context.findings.open.values() if f.kind == "rank_slow"]
        if pinned_down:
            return not context.compared.culprits[self._members(context, candidate.unit)].any()
        return not any(abs((f.first_step or 0) - onset) <= _SAME_ONSET_STEPS for f in slow_ranks)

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
                episode.place = self._place(context, episode)
            unit = episode.lead.unit
            blocking = self._members(context, unit) if self.local[unit] else []
            episode.report(context, self.tracker, float(self.wire_ns[unit]), blocking)

    def _place(self, context: Context, episode: NetworkEpisode) -> Place:
        layout, every = context.layout, list(self.index)
        names = sorted(every[unit] for unit in episode.units)
        members = [layout.members.get(name, []) for name in names]
        ranks = sorted({rank for group in members for rank in group})
        subject = f"Collectives in {listed(names, 3)}"
        faults = context.detector(HardwareMonitor).nic_faults(episode.first_step - 1)
        faulty = [rank for rank in ranks if layout.nic_name(rank) in faults]
        if len(layout.nodes_of(faulty)) == 1:
            nics = list(dict.fromkeys(map(layout.nic_name, faulty)))
            return Place(subject, "nic", faulty, nics, note=f"{nics[0]}: {faults[nics[0]]}")
        shared = set.intersection(*(set(layout.host[group]) for group in members))
        suspects = [rank for rank in ranks if layout.host[rank] in shared]
        return Place(subject, suspects=suspects or ranks, note="no rank arrives late, so it is the network")
