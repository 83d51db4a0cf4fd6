"""Communication slow, from `transfers`: follows each connection's time per byte."""

import re
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np
import polars as pl

from laggard.detectors.context import REFRESH_STEPS, Context
from laggard.detectors.contract import ClosedSteps, JobDetector, Step
from laggard.detectors.hardware.monitor import HardwareMonitor
from laggard.detectors.signals.connection_sums import ConnectionSums, TransferSample
from laggard.detectors.slow_network.delay_matrix import DelayMatrix
from laggard.detectors.slow_network.episode import (
    NetworkEpisode,
    Place,
    report_episodes,
    still_open,
    wire_limits,
)
from laggard.detectors.slow_network.exchanges import NORMAL, SLOW, exchange_rows
from laggard.detectors.stats.arrays import (
    Floats,
    Ints,
    Mask,
    column_means,
    grown,
    medians_by,
    no_floats,
    no_ints,
    pair_labels,
)
from laggard.detectors.stats.grouping import places_in
from laggard.detectors.stats.tracker import Candidate, Tracker
from laggard.fabric.railx import SIDES
from laggard.schema.findings import Evidence, Finding
from laggard.schema.wording import counted

_KEY = ["src_rank", "dst_rank", "connection"]
_RAIL_PORT = re.compile(rf"/({'|'.join(SIDES)})[0-9]+(>|$)")
_MIN_CLASS_SIZE = 4
# With more of the connections slow from the start than this, it is how the fabric is, and no one fault.
_USUAL_SHARE = 0.05
_LOCATED_PER_STEP = 32
_NAMED = 8
_TRAFFIC_EVERY_STEPS = 200
_PLAINLY_SLOW = float(np.log(1.25))


@dataclass
class SlowTransferDetector(JobDetector):
    known: pl.DataFrame = field(
        default_factory=lambda: pl.DataFrame(
            schema={"src_rank": pl.Int64, "dst_rank": pl.Int64, "connection": pl.String, "unit": pl.Int64}
        )
    )
    paths: dict[str, int] = field(default_factory=lambda: {"": 0})
    path: Ints = field(default_factory=no_ints)
    bytes: Floats = field(default_factory=no_floats)
    duration_ns: Floats = field(default_factory=no_floats)
    """These three are from each connection's latest step."""
    usual: Ints = field(default_factory=no_ints)
    """1 for connections that have always been slow, as collisions and long paths make them."""
    tracker: Tracker = field(default_factory=Tracker)
    episodes: list[NetworkEpisode] = field(default_factory=list)
    listed: bool = False
    """Whether its connections are stored, as evidence for other jobs' findings."""
    _samples: list[TransferSample] = field(default_factory=list, init=False)
    _rails_crossed: Ints = field(default_factory=no_ints, init=False)
    """By path."""

    def read(self, context: Context, closed: ClosedSteps) -> None:
        self._samples = [] if closed.transfers is None else self._numbered(closed.transfers)

    def update(self, context: Context, step: Step) -> None:
        if step.sample.training and self._samples:
            self._track(context, self._samples[step.index], context.detector(HardwareMonitor))

    def refresh(self, context: Context) -> None:
        if context.steps_seen % _TRAFFIC_EVERY_STEPS == REFRESH_STEPS:
            self._store_traffic(context)
        if not self.listed and self.tracker.history.length >= context.config.min_slow_steps:
            self.listed = True
            usual = self._connections(context, np.full(self.known.height, NORMAL))
            context.store("exchanges", exchange_rows(context, usual))

    def finish(self, context: Context) -> None:
        self.report(context, context.detector(HardwareMonitor))
        self._store_traffic(context)

    def _numbered(self, sums: ConnectionSums) -> list[TransferSample]:
        """The samples, with connections and paths under the numbers that they keep for the whole job."""
        unit = places_in(*(rows[_KEY].hash_rows().to_numpy() for rows in (self.known, sums.connections)))
        if (unit < 0).any():
            new = sums.connections.with_row_index("place").filter(unit < 0).sort("step", *_KEY)
            numbers = np.arange(new.height) + self.known.height
            unit[new["place"].to_numpy()] = numbers
            self.known = pl.concat([self.known, new.select(*_KEY, unit=numbers)], rechunk=True)
        size = self.known.height
        self.path, self.usual = grown(self.path, size, 0), grown(self.usual, size, 0)
        self.bytes, self.duration_ns = grown(self.bytes, size, np.nan), grown(self.duration_ns, size, np.nan)

        path, taken = np.zeros((2, len(sums.paths)), np.int64)
        for sample in sums.samples:
            taken[sample.path] = 1
        used = np.flatnonzero(taken).tolist()
        path[used] = [self.paths.setdefault(sums.paths[one], len(self.paths)) for one in used]
        rails = [
            len(_RAIL_PORT.findall(name)) // 2 for name in islice(self.paths, len(self._rails_crossed), None)
        ]
        self._rails_crossed = np.append(self._rails_crossed, np.array(rails, np.int64))
        return [replace(one, unit=unit[one.unit], path=path[one.path]) for one in sums.samples]

    def _track(self, context: Context, moved: TransferSample, hardware: HardwareMonitor) -> None:
        if not moved.unit.size:
            return
        self.path[moved.unit], self.bytes[moved.unit] = moved.path, moved.bytes
        self.duration_ns[moved.unit] = moved.duration_ns
        values = np.full(self.known.height, np.nan)
        values[moved.unit] = np.log(moved.duration_ns / moved.bytes)
        src, dst = self.known["src_rank"].to_numpy(), self.known["dst_rank"].to_numpy()
        host = context.layout.host
        like = self._like_ones(values, host[src] != host[dst])

        peers = np.where(self.usual > 0, np.nan, like)
        found = self.tracker.update(
            context.step, values, peers, host[src], wire_limits(context, pinned_down=True)
        )
        found.sort(key=lambda candidate: (candidate.chronic, -candidate.shape.excess))
        opened = self._explain(context, found, like, hardware) if found else False
        self.episodes = still_open(context, self.episodes, self.tracker)
        if opened or context.refresh:
            self.report(context, hardware)

    def report(self, context: Context, hardware: HardwareMonitor) -> None:
        for episode in self.episodes:
            if not episode.place.ranks and episode.lead.unit in self.tracker.watched:
                # Counters come seldom, and other connections may have shown it since.
                base = np.full(self.known.height, episode.lead.base) if episode.lead.chronic else None
                matrix = self._locate(context, episode, base, hardware)
                if not episode.place.ranks and len(self.paths) == 1:
                    weights = np.where(matrix.slow, SLOW, NORMAL * np.isfinite(matrix.excess))
                    episode.store_exchanges(context, self._connections(context, weights))
        report_episodes(context, self.episodes, self.tracker, self.duration_ns)

    def _connections(self, context: Context, weights: Floats) -> pl.DataFrame:
        """Those between nodes, each as an exchange of its own."""
        host = context.layout.host
        remote = host[self.known["src_rank"].to_numpy()] != host[self.known["dst_rank"].to_numpy()]
        rows = self.known.select(
            "src_rank", "dst_rank", exchange=pl.format("{}>{} {}", *_KEY), weight=pl.Series(weights)
        )
        return rows.filter(remote & np.isfinite(self.bytes))

    def _like_ones(self, values: Floats, remote: Mask) -> Floats:
        """The median time per byte of connections of the same reach and about the same size."""
        size = np.nan_to_num(np.log(self.bytes) / np.log(4)).astype(np.int64)
        labels = 2 * size + remote
        if (rails := self._rails_crossed).any():
            # RailX gives each kind of traffic its own number of rails, so connections share them by design.
            sharing = np.where(rails[self.path] > 0, np.bincount(self.path)[self.path], 0)
            labels = pair_labels(labels, pair_labels(rails[self.path], sharing))
        enough = np.bincount(labels, np.isfinite(values))[labels] >= _MIN_CLASS_SIZE
        return np.where(enough, medians_by(values, labels)[labels], np.nan)

    def _explain(
        self, context: Context, found: list[Candidate], like: Floats, hardware: HardwareMonitor
    ) -> bool:
        located, usual_before = 0, int(self.usual.sum())
        for candidate in found:
            if candidate.unit in self.tracker.watched or (candidate.chronic and self.usual[candidate.unit]):
                continue
            if any(candidate.unit in episode.units for episode in self.episodes):
                self.tracker.watch(candidate)
            elif located < _LOCATED_PER_STEP:
                located += 1
                self._open(context, candidate, like, hardware)
            elif candidate.chronic:
                self.usual[candidate.unit] = 1
        if self.usual.sum() > usual_before:
            self._report_usual(context)
        return located > 0

    def _open(self, context: Context, lead: Candidate, like: Floats, hardware: HardwareMonitor) -> None:
        name = "/".join(map(str, self.known.row(lead.unit)[:3]))
        episode = NetworkEpisode.begin(context, name, self.tracker, lead, Place(""))
        matrix = self._locate(context, episode, like if lead.chronic else None, hardware)
        limits = wire_limits(context, pinned_down=False)
        if not episode.place.ranks and np.expm1(lead.shape.height) < (
            limits.min_chronic if lead.chronic else limits.min_change
        ):
            # A small difference that points at no device is how networks are.
            self.tracker.dismiss(lead)
            return
        if lead.chronic and not episode.place.ranks:
            # Flows that share a link get equal parts of it. Some of them may be another job's.
            # The link may be twice as fast as a NIC.
            sharing = np.exp(lead.shape.height) * np.array([1, 2])
            collide = any(
                abs(flows / round(flows) - 1) <= 0.05 and len(episode.units) <= round(flows)
                for flows in sharing
            )
            common = matrix.slow.sum() > max(
                len(episode.units), _USUAL_SHARE * np.isfinite(matrix.excess).sum()
            )
            if collide or common:
                self.usual[episode.units] = 1
                return
        self.tracker.watch(lead)
        layout = context.layout
        for other in self.episodes:
            if episode.place.ranks and layout.places(other.place.ranks) == layout.places(episode.place.ranks):
                other.units += episode.units
                return
        self.episodes.append(episode)

    def _locate(
        self, context: Context, episode: NetworkEpisode, base: Floats | None, hardware: HardwareMonitor
    ) -> DelayMatrix:
        history, lead = self.tracker.history, episode.lead
        if base is None:
            base = history.bases(lead.shape.length)
            for unit, watch in self.tracker.watched.items():
                base[unit] = watch.base
        excess = column_means(history.table(slice(None), lead.shape.length)) - base
        slow = excess >= max(
            min(excess[lead.unit] / 2, _PLAINLY_SLOW), np.log1p(context.config.min_nic_excess) / 2
        )
        for other in self.episodes:
            if other is not episode:
                excess[other.units], slow[other.units] = np.nan, False
        src, dst = self.known["src_rank"].to_numpy(), self.known["dst_rank"].to_numpy()
        matrix = DelayMatrix(context.layout, src, dst, self.path, list(self.paths), excess, slow)
        if slow[lead.unit]:
            episode.place, covered = matrix.locate(lead.unit, hardware.nic_faults(episode.first_step - 1))
            episode.units = sorted({*episode.units, *np.flatnonzero(covered).tolist()})
        elif not episode.place.subject:
            episode.place = Place(f"Transfers from rank {src[lead.unit]} to rank {dst[lead.unit]}")
        return matrix

    def _report_usual(self, context: Context) -> None:
        layout, pairs = (
            context.layout,
            self.known.filter(self.usual > 0).sort(_KEY)["src_rank", "dst_rank"].rows(),
        )
        named = [f"{layout.nic_name(src)} to {layout.nic_name(dst)}" for src, dst in pairs[:_NAMED]]
        finding = Finding(
            kind="network_slow",
            cause="congestion",
            suspects=layout.places(rank for pair in pairs for rank in pair) if len(pairs) == 1 else [],
            summary=f"{counted(int(self.usual.sum()), 'connection')} of"
            f" {np.isfinite(self.bytes).sum():,} have been slower than like ones from the start,"
            " as happens when flows share links. No node is at fault.",
            evidence=Evidence(
                facts=named, advice="`laggard plan` shows what better paths or placement would gain."
            ),
        )
        before = context.findings.open.get("wire/usual")
        first_step = (
            before.first_step
            if before
            else self.tracker.history.step_at(min(self.tracker.history.length, 64))
        )
        context.post("wire/usual", finding, first_step, None)

    def _store_traffic(self, context: Context) -> None:
        if not self.known.height:
            return
        ranks = context.layout.ranks
        src, dst = self.known["src_rank"], self.known["dst_rank"]
        traffic = self.known.with_columns(
            src=ranks["node"].gather(src),
            src_nic=ranks["nic"].gather(src),
            dst=ranks["node"].gather(dst),
            dst_nic=ranks["nic"].gather(dst),
            bytes=pl.Series(self.bytes, nan_to_null=True),
            path=pl.Series(list(self.paths)).gather(self.path).replace("", None),
        ).filter(pl.col("src") != pl.col("dst"), pl.col("bytes").is_not_null())
        context.store("traffic", traffic)
