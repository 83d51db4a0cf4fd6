"""Non-communication slow: finds the ranks whose own time makes the others wait."""

import json
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from laggard.detectors.context import Context, PeerComparison
from laggard.detectors.contract import JobDetector, Step, worsen
from laggard.detectors.hardware.monitor import HardwareMonitor
from laggard.detectors.hardware.symptoms import corroborated
from laggard.detectors.signals.layout import Layout
from laggard.detectors.signals.own_time import OwnTime
from laggard.detectors.signals.step_sample import StepSample
from laggard.detectors.slow_rank.cost import estimate_cost
from laggard.detectors.slow_rank.episode import Episode
from laggard.detectors.slow_rank.features import HOST_TIME, PEERS, REPLICA, RankEvidence
from laggard.detectors.slow_rank.finding import describe
from laggard.detectors.stats.arrays import Floats, Mask, column_means, column_medians, mean, median, no_floats
from laggard.detectors.stats.tracker import Candidate, Limits, Tracker
from laggard.schema.findings import JobSummary

# The model sees candidates from this share of the statistical threshold. Without a sign in the counters,
# no model may blame one below the second share.
_CANDIDATE_MARGIN, _UNAIDED_MARGIN = 0.5, 0.8
# With this few hosts to compare with, one of them speeding up looks like another slowing down.
_FEW_HOSTS = 8
# Time that neither compute nor waits account for is evidence only in a job where there is little of it.
_ACCOUNTED_FOR = 0.1
_MIN_HOST_TIME = 0.1
_CROWD = 0.2
# This many nodes do not slow in the same step by chance.
_ONE_INCIDENT = 4


@dataclass
class NodeScore:
    node: str
    step: int
    rank: int
    score: float
    features: str


@dataclass
class SlowRankDetector(JobDetector):
    """Compares each rank in three ways, and keeps one episode per node.

    Against its *peers*, which do the same work. Against the ranks of its model *replica*, which work on the
    same tokens, so that uneven batches cancel. And for *host time* that its measured compute leaves out.
    """

    trackers: dict[str, Tracker] = field(default_factory=dict)
    episodes: dict[str, Episode] = field(default_factory=dict)
    heavy: dict[str, list[int]] = field(default_factory=dict)
    """By view, the ranks that are slow together with their whole replica: workload, not hardware."""
    compared_steps: int = 0
    scores: dict[str, NodeScore] = field(default_factory=dict)
    """Each node's best candidate since these were last stored."""

    def culprits(self, size: int) -> Mask:
        blamed = np.zeros(size, bool)
        blamed[[rank for episode in self.episodes.values() for rank in episode.ranks]] = True
        return blamed

    def update(self, context: Context, step: Step) -> None:
        if not step.sample.training:
            self._publish(context)
            return
        known, excess = set(self.episodes), no_floats()
        if np.isfinite(step.own.fair).any():
            excess = self._compare(context, step.sample, step.own, context.detector(HardwareMonitor))
        self._publish(context)
        context.compared.excess = excess
        context.compared.onsets = [self.episodes[place].first_step for place in self.episodes.keys() - known]
        if context.refresh:
            self._store_scores(context)

    def finish(self, context: Context) -> None:
        if self.episodes:
            self.report(context, context.detector(HardwareMonitor))
        self._publish(context)
        self._store_scores(context)

    def summarise(self, context: Context, job: JobSummary) -> None:
        if self.compared_steps < context.config.min_slow_steps:
            worsen(job, "unknown")

    def _publish(self, context: Context) -> None:
        heavy = sorted({rank for ranks in self.heavy.values() for rank in ranks})
        noise = self.trackers[PEERS].history.noise if PEERS in self.trackers else 0.0
        context.compared = PeerComparison(self.culprits(context.layout.size), heavy, noise=noise)

    def _store_scores(self, context: Context) -> None:
        scores, self.scores = self.scores, {}
        if scores:
            context.store("node_scores", pl.DataFrame([scores[node] for node in sorted(scores)]))

    def _compare(
        self, context: Context, sample: StepSample, own: OwnTime, hardware: HardwareMonitor
    ) -> Floats:
        """Returns each rank's log excess over its peers in this step."""
        views = self._views(context, sample, own)
        self.compared_steps += any(np.isfinite(values).any() for values, _ in views.values())
        changed: set[str] = set()
        for view, (values, peers) in views.items():
            tracker = self.trackers.setdefault(view, Tracker())
            for candidate in tracker.update(
                sample.step, values, peers, context.layout.host, _limits(context, view)
            ):
                if candidate.unit not in tracker.watched and self._passes_vetoes(
                    context, view, candidate, own
                ):
                    changed |= self._classify(context, view, candidate, own, hardware)
            self._release(context, view, tracker.recovered(sample.step))
        for episode in self.episodes.values():
            rank, evidence = episode.lead
            watch = self.trackers[evidence.view].watched.get(rank)
            if watch and watch.last_slow_step == sample.step and watch.calm == 0:
                episode.last_slow_step = sample.step
                evidence.take_sample(context, hardware, rank, sample.step)
        if self.episodes and (changed or context.refresh):
            self.report(context, hardware, None if context.refresh else changed)
        return views[PEERS][0]

    def report(self, context: Context, hardware: HardwareMonitor, places: set[str] | None = None) -> None:
        culprits, episodes = self.culprits(context.layout.size), list(self.episodes.values())
        estimate_cost(context, episodes, culprits)
        for place, episode in sorted(self.episodes.items()):
            if places is None or place in places:
                finding = describe(context, episode, hardware, culprits)
                together = [other for other in episodes if other.began_with(episode)]
                if len(together) >= _ONE_INCIDENT:
                    finding.incident = context.findings.id_of(together[0].key)
                context.post(episode.key, finding, episode.first_step, episode.started_ns)

    def _views(self, context: Context, sample: StepSample, own: OwnTime) -> dict[str, tuple[Floats, Floats]]:
        layout = context.layout
        log_own, level = np.log(own.fair), np.zeros(layout.size)
        over_peers = log_own - layout.peers.typical(
            log_own, self.culprits(layout.size) if self.episodes else None
        )
        views: dict[str, tuple[Floats, Floats]] = {PEERS: (over_peers, level)}
        if np.unique(layout.replica.pool).size < layout.size and (
            layout.replica.pool.any() or layout.role.any()
        ):
            # A stage on one host has no peers elsewhere, but its ratio to the other stages should not change.
            has_peers = layout.peers.hosts > 1
            values = np.where(has_peers, over_peers, log_own)
            over_replica = np.where(
                self._lacks_reference(layout), np.nan, values - layout.replica.typical(values)
            )
            views[REPLICA] = (over_replica, np.where(has_peers, 0.0, np.nan))
        if own.measured and sample.exact:
            unexplained = (sample.unblocked - own.actual) / own.actual
            if abs(median(unexplained)) < _ACCOUNTED_FOR:
                extra = unexplained - layout.peers.typical(unexplained)
                views[HOST_TIME] = (np.log1p(np.maximum(extra, -0.5)), level)
        return views

    def _lacks_reference(self, layout: Layout) -> Mask:
        """The ranks whose replica has culprits on other hosts. They would seem to slow when those heal."""
        if not self.episodes:
            return np.zeros(layout.size, bool)
        culprits = self.culprits(layout.size)
        return (layout.replica.typical(culprits.astype(float)) >= 0.25) & ~culprits

    def _passes_vetoes(self, context: Context, view: str, candidate: Candidate, own: OwnTime) -> bool:
        """Rules out the other reasons for which a rank can look slow."""
        layout, tracker, rank = context.layout, self.trackers[view], candidate.unit
        pool = layout.replica if view == REPLICA else layout.peers
        if view == HOST_TIME and (self.culprits(layout.size) & layout.replica.of(rank)).any():
            return False
        if view == REPLICA and not self._over_peers_too(context, candidate):
            return False
        few = pool.hosts[rank] <= _FEW_HOSTS and view != HOST_TIME
        if few and not candidate.chronic and not _own_time_rose(context, tracker, candidate):
            return False
        shared = view != REPLICA and self._replica_shares_it(context, tracker, candidate, own.measured)
        if shared or _maybe_a_stage(context, candidate, tracker):
            if candidate.margin >= 1:
                tracker.watch(candidate)
                self.heavy.setdefault(view, []).append(rank)
            return False
        return True

    def _over_peers_too(self, context: Context, candidate: Candidate) -> bool:
        """A rank is not slow because another of its replica is fast."""
        history, rank, length = self.trackers[PEERS].history, candidate.unit, candidate.shape.length
        noise = history.noise / np.sqrt(length)
        if candidate.chronic:
            return bool(mean(history.series(rank)) + 2 * noise >= np.log1p(context.config.min_chronic_excess))
        if context.layout.peers.hosts[rank] == 1:
            return True
        rise = mean(history.series(rank, length)) - history.base(rank, before=length)
        return not rise + 4 * noise < candidate.shape.excess / 2

    def _replica_shares_it(
        self, context: Context, tracker: Tracker, candidate: Candidate, measured: bool
    ) -> bool:
        layout, history, rank = context.layout, tracker.history, candidate.unit
        replica = layout.replica.of(rank)
        known_elsewhere = (layout.host != layout.host[rank]) & (layout.nodes[rank] is not None)
        far = replica & ((layout.role != layout.role[rank]) | known_elsewhere)
        if layout.nodes[rank] is not None:
            far &= known_elsewhere
        if measured:
            far &= ~self.culprits(layout.size)

        def excess(ranks: Mask) -> float:
            units = np.flatnonzero(ranks)
            levels = column_means(history.table(units, candidate.shape.length))
            return median(
                levels if candidate.chronic else levels - history.bases(candidate.shape.length, units)
            )

        half = candidate.shape.excess / 2
        if not far.any() or not half <= excess(far) <= 4 * half:
            return False
        # Replica ranks on its own host and stage that are not slow are waiting for it.
        return not excess(replica & ~far) < half

    def _classify(
        self, context: Context, view: str, candidate: Candidate, own: OwnTime, hardware: HardwareMonitor
    ) -> set[str]:
        """Asks the model, and returns the candidate's place if it is blamed."""
        tracker, rank, place = self.trackers[view], candidate.unit, context.layout.place(candidate.unit)
        evidence = RankEvidence.of(context, view, tracker, candidate, own.measured)
        evidence.take_sample(context, hardware, rank, evidence.first_step)
        features = evidence.features(context, hardware, rank)
        evidence.probability = context.model.probability(features)
        # Long sequences come in bursts too, so bursts get no benefit of the doubt.
        if candidate.margin < (1 if candidate.shape.intermittent else _UNAIDED_MARGIN) and not corroborated(
            features
        ):
            evidence.probability = min(evidence.probability, context.model.threshold * candidate.margin)
        if place not in self.episodes and (
            place not in self.scores or evidence.probability > self.scores[place].score
        ):
            seen = json.dumps({name: round(value, 3) for name, value in features.items()})
            self.scores[place] = NodeScore(place, context.step, rank, round(evidence.probability, 4), seen)
        if evidence.probability < context.model.threshold:
            return set()
        tracker.watch(candidate)
        if place not in self.episodes:
            self.episodes[place] = Episode.begin(context, place, evidence.first_step)
        blind = self._lacks_reference(context.layout)
        self.episodes[place].add(rank, evidence)
        self._reset_references(context.layout, candidate, blind)
        return {place}

    def _reset_references(self, layout: Layout, culprit: Candidate, blind_before: Mask) -> None:
        """Those who were measured against the culprit looked fast, which must not become their normal."""
        misled = {REPLICA: self._lacks_reference(layout) & ~blind_before}
        hosts = layout.peers.hosts[culprit.unit]
        pool, culprits = layout.peers.of(culprit.unit), self.culprits(layout.size)
        if hosts <= _FEW_HOSTS and culprits[pool].sum() + 1 >= pool.sum() / 3:
            misled[PEERS] = pool & ~culprits & (layout.host != layout.host[culprit.unit])
        for view in misled.keys() & self.trackers.keys():
            for rank in np.flatnonzero(misled[view]).tolist():
                self.trackers[view].forget(rank, None if culprit.chronic else culprit.shape.length)

    def _release(self, context: Context, view: str, recovered: dict[int, int]) -> None:
        for rank, last_step in recovered.items():
            if rank in self.heavy.get(view, ()):
                self.heavy[view].remove(rank)
                continue
            place = next(place for place, episode in self.episodes.items() if rank in episode.ranks)
            episode = self.episodes[place]
            if episode.release(rank, view):
                context.findings.resolve(episode.key, last_step, context.now_ns)
                del self.episodes[place]


def _limits(context: Context, view: str) -> Limits:
    config = context.config
    # Slices of time cut across steps, so overlap cannot be told from waiting and differences are magnified.
    caution = 1 if context.findings.numbered else 2
    floor = _MIN_HOST_TIME if view == HOST_TIME else 0
    return Limits(
        min_change=max(config.min_change * caution, floor),
        min_chronic=max(config.min_chronic_excess * caution, floor),
        min_steps=config.min_slow_steps,
        false_alarm_rate=config.false_alarm_rate,
        leader=0,
        min_margin=_CANDIDATE_MARGIN,
    )


def _own_time_rose(context: Context, tracker: Tracker, candidate: Candidate) -> bool:
    recent, onset = context.recent, tracker.history.step_at(candidate.shape.length)
    before = recent.times(recent.own, recent.slots(before=onset, latest=16), [candidate.unit])
    if before.shape[0] < 3:
        return True
    during = recent.times(recent.own, recent.slots(since=onset), [candidate.unit])
    rise = np.log(column_means(during)[0] / column_medians(before)[0])
    return not rise < candidate.shape.excess / 3


def _maybe_a_stage(context: Context, candidate: Candidate, tracker: Tracker) -> bool:
    """Without roles, a block of ranks that has always been equally slow may just be a pipeline stage."""
    layout = context.layout
    if layout.knows_roles or not candidate.chronic:
        return False
    levels = column_means(tracker.history.table(slice(None), candidate.shape.length))
    alike = np.flatnonzero(levels >= candidate.shape.excess / 2)
    hosts = np.unique(layout.host[alike]).size
    contiguous = alike.size > 1 and bool(np.isfinite(levels[alike[0] : alike[-1] + 1]).sum() == alike.size)
    return contiguous and hosts > 1 and alike.size >= _CROWD * np.isfinite(levels).sum()
