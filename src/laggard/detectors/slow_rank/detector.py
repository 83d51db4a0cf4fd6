"""Non-communication slow: finds the ranks whose own time makes the others wait."""

import json
from dataclasses import dataclass, field
from itertools import product
from typing import get_args

import numpy as np
import polars as pl

from laggard.detectors.context import Context, PeerComparison
from laggard.detectors.contract import JobDetector, Step, worsen
from laggard.detectors.model import expit, logit
from laggard.detectors.slow_rank.candidates import Candidates
from laggard.detectors.slow_rank.episode import RECOVERY_STEPS, Episode, Slowdown, Standing
from laggard.detectors.slow_rank.features import Features
from laggard.detectors.slow_rank.incidents import report
from laggard.detectors.slow_rank.patterns import patterns
from laggard.detectors.slow_rank.proposer import Proposer
from laggard.detectors.slow_rank.scan import PEERS, REPLICA
from laggard.detectors.slow_rank.workload_rules import one_replica_on_several_hosts, slow_in_turn
from laggard.detectors.stacks.monitor import StackMonitor
from laggard.detectors.stats.arrays import Floats, Mask
from laggard.detectors.stats.shape import Shape
from laggard.schema.findings import JobSummary

# In log odds under the model's threshold: how far a suspect may be, and a candidate that labels can refer to.
_SUSPECT_MARGIN, _STORED_MARGIN = 2.0, 7.0
# A candidate is plainly slow, and has the given class, from this probability.
_SURE = 0.9
# A chore outlasts a replica's turn at long documents.
_CHORE_STEPS = 24
_HEAVY_STEPS = 16
_STANDINGS = get_args(Standing)


@dataclass
class NodeScore:
    node: str
    step: int
    rank: int
    score: float
    features: str


@dataclass
class SlowRankDetector(JobDetector):
    """Statistics propose candidates, and the model says for each: fault, workload, burst or noise."""

    proposer: Proposer = field(default_factory=Proposer)
    episodes: dict[str, Episode] = field(default_factory=dict)
    """One for a node, and another for a first or last rank that is slow alone there."""
    heavy: dict[int, int] = field(default_factory=dict)
    """The ranks that the model puts down to the workload, each with the count of compared steps by then."""
    compared_steps: int = 0
    scores: dict[str, NodeScore] = field(default_factory=dict)
    """Each node's best candidate since these were last stored."""

    def update(self, context: Context, step: Step) -> None:
        proposed = self.proposer.update(context, step, self._ranks(context, "fault"))
        changed: list[str] = []
        if proposed.excess.size:
            self.compared_steps += 1
            self._follow(context)
        if proposed.candidates:
            changed = self._judge(context, proposed.candidates, proposed.features)
        if context.refresh:
            self._revise(context)
        elif changed:
            report(context, self.episodes, changed)
        self._publish(context)
        context.compared.excess = proposed.excess
        named = (self.episodes[name] for name in changed)
        context.compared.onsets = [episode.first_step for episode in named if episode.holds_job_up]

    def finish(self, context: Context) -> None:
        self._revise(context)
        self._publish(context)

    def summarise(self, context: Context, job: JobSummary) -> None:
        if self.compared_steps < context.config.min_slow_steps:
            worsen(job, "unknown")

    def _ranks(self, context: Context, *standings: Standing) -> Mask:
        chosen = np.zeros(context.layout.size, bool)
        for episode in self.episodes.values():
            if episode.lead.standing in standings:
                chosen[episode.ranks] = True
        return chosen

    def _publish(self, context: Context) -> None:
        culprits = self._ranks(context, "fault", "habit")
        heavy = [rank for rank in sorted(self.heavy) if not culprits[rank]]
        context.compared = PeerComparison(culprits, heavy, noise=self.proposer.scan.peers.noise)

    def _revise(self, context: Context) -> None:
        for episode in self.episodes.values():
            if episode.lead.standing == "fault":
                episode.gather_ranks(context, self.proposer.scan)
                episode.notice_bursts(self.proposer.scan)
        report(context, self.episodes, list(self.episodes))
        self.heavy = {rank: at for rank, at in self.heavy.items() if at > self.compared_steps - _HEAVY_STEPS}
        scores, self.scores = self.scores, {}
        if scores:
            context.store("node_scores", pl.DataFrame([scores[node] for node in sorted(scores)]))

    def _judge(self, context: Context, found: Candidates, features: Features) -> list[str]:
        """Asks the model, and returns the episodes that have begun or have a new standing."""
        _rule_out_chores(context, found, features)
        log_odds, if_harmless = context.model.log_odds(features), context.model.if_harmless(features)
        short = logit(context.model.threshold) - log_odds
        plainly_slow = if_harmless["noise"] <= 1 - _SURE
        changed, whole_replica = [], one_replica_on_several_hosts(features)
        for index in np.flatnonzero((short <= _STORED_MARGIN) | plainly_slow).tolist():
            if slow_in_turn(context, self.proposer.scan, found, features, index):
                continue
            lead = _slowdown(found, features, expit(log_odds), index)
            if short[index] <= _STORED_MARGIN:
                self._keep_score(context, lead)
            standing = (
                None if whole_replica[index] else _standing(context, lead, short[index], plainly_slow[index])
            )
            if standing and (name := self._open(context, lead, standing)):
                changed.append(name)
            if standing is None and if_harmless["workload"][index] >= _SURE:
                ranks = lead.slow_ranks(context, self.proposer.scan.peers, lead.shape.length)
                self.heavy |= dict.fromkeys(ranks, self.compared_steps)
        # A node's episode may have replaced that of its first or last rank in this very step.
        return [name for name in dict.fromkeys(changed) if name in self.episodes]

    def _keep_score(self, context: Context, lead: Slowdown) -> None:
        place = context.layout.place(lead.rank)
        if place not in self.scores or lead.probability > self.scores[place].score:
            seen = json.dumps({name: round(value, 3) for name, value in lead.features.items()})
            self.scores[place] = NodeScore(place, context.step, lead.rank, round(lead.probability, 4), seen)

    def _open(self, context: Context, lead: Slowdown, standing: Standing) -> str | None:
        """The episode's name, unless it stands as high already."""
        scan, name = self.proposer.scan, context.layout.place(lead.rank)
        if _alone_at_an_end(lead):
            name = f"{name}/{lead.rank}"
        earlier = self.episodes.get(name)
        if earlier and _STANDINGS.index(earlier.lead.standing) >= _STANDINGS.index(standing):
            return None
        lead.standing = standing
        episode = Episode.of(context, scan, lead, earlier)
        for other_name, other in list(self.episodes.items()):
            if other_name != name and set(other.ranks) & set(episode.ranks):
                if _STANDINGS.index(other.lead.standing) >= _STANDINGS.index(standing):
                    return None
                context.findings.withdraw(self.episodes.pop(other_name).key, context.now_ns)
        self.episodes[name] = episode
        if standing == "fault":
            for view in scan.views.values():
                for rank in episode.ranks:
                    view.history.unlearn(rank, None if lead.chronic else lead.shape.length)
        return name

    def _follow(self, context: Context) -> None:
        scan = self.proposer.scan
        for episode in self.episodes.values():
            episode.follow(context, scan)
        over = [name for name, episode in self.episodes.items() if episode.watch.over]
        report(context, self.episodes, over)
        for episode in map(self.episodes.pop, over):
            if not episode.holds_job_up:
                context.findings.withdraw(episode.key, context.now_ns)
                continue
            context.findings.resolve(episode.key, episode.watch.last_slow_step, context.now_ns)
            for history, rank in product((view.history for view in scan.views.values()), episode.ranks):
                if episode.lead.standing == "fault":
                    history.restart(rank, episode.watch.calm_needed)
                elif episode.waits_for_shared_storage:
                    # Left in the history, the waits would hide a fault that begins during them or soon after.
                    history.unlearn(rank, int(np.sum(history.latest_steps() >= episode.first_step)))
                    history.restart(rank, RECOVERY_STEPS)


def _rule_out_chores(context: Context, found: Candidates, features: Features) -> None:
    """A first or last rank whose stacks are like its peers' is judged as any other rank."""
    for index in np.flatnonzero(features["end_rank"]).tolist():
        rank, first_step = int(found.ranks[index]), int(found.first_step[index])
        stacks = context.detector(StackMonitor).slow(context, [rank], first_step)
        if stacks and stacks.same:
            features["end_rank"][index] = features["touches_end"][index] = 0
            features |= patterns(features)


def _slowdown(found: Candidates, features: Features, probabilities: Floats, index: int) -> Slowdown:
    seen = {name: float(values[index]) for name, values in features.items()}
    sizes = float(found.excess[index]), float(found.height[index])
    return Slowdown(
        rank=int(found.ranks[index]),
        view=REPLICA if found.by_replica[index] else PEERS,
        shape=Shape(int(found.length[index]), *sizes, intermittent=bool(seen["intermittent"])),
        first_step=int(found.first_step[index]),
        features=seen,
        probability=float(probabilities[index]),
    )


def _alone_at_an_end(lead: Slowdown) -> bool:
    return bool(lead.features["end_rank"]) and lead.features["whole_node"] < 0.5


def _standing(context: Context, lead: Slowdown, short: float, plainly_slow: bool) -> Standing | None:
    """`short` is how far the log odds of a fault are under the threshold."""
    seen = lead.features
    if short <= 0:
        return "fault"
    steadily_slow = plainly_slow and seen["duty"] >= _SURE
    lasted = context.step - lead.first_step >= _CHORE_STEPS
    chore = _alone_at_an_end(lead) and lasted and not seen["crowd"]
    if steadily_slow and (chore or seen["input"] >= 0.5):
        return "habit"
    return "suspect" if short <= _SUSPECT_MARGIN or (steadily_slow and lead.probability >= 0.5) else None
