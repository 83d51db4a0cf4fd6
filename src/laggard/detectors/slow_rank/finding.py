"""Says what is wrong with a slow node, why, and on what evidence."""

import numpy as np

from laggard.detectors import wording
from laggard.detectors.context import Context
from laggard.detectors.hardware.monitor import HardwareMonitor
from laggard.detectors.hardware.symptoms import possible_causes
from laggard.detectors.slow_rank.episode import Episode, healthy_peers
from laggard.detectors.slow_rank.features import HOST_TIME, RankEvidence, sampled
from laggard.detectors.stats.arrays import Floats, Ints, Mask, column_medians, mean, median
from laggard.schema.findings import Cause, Evidence, Finding, Series, Wait
from laggard.schema.wording import counted

_ADVICE: dict[Cause, str] = {
    "thermal": "Check the node's fans, airflow and heat sinks.",
    "power": "Check the GPU's power limit (nvidia-smi -q -d POWER), its cables and the power supplies.",
    "gpu": "Run dcgmi diag on the GPU.",
    "cpu": "Look for other processes on the node, and check its CPU frequency and core pinning.",
    "input": "Check this rank's data loader: its workers, its disk or mount, and its shard.",
    "gc": "Look at what this rank allocates; collect garbage on all ranks at the same step.",
}
_DEFAULT_ADVICE = "No counter shows why. Sweep the node before it runs another job."


def describe(context: Context, episode: Episode, hardware: HardwareMonitor, culprits: Mask) -> Finding:
    layout, ranks, (rank, evidence) = context.layout, sorted(episode.ranks), episode.lead
    peers, waiting = np.flatnonzero(healthy_peers(context, rank, culprits)), np.flatnonzero(~culprits)
    episode.factor = _factor(context, episode, sampled(peers))
    if episode.last_slow_step == context.step:
        episode.cause = _cause(context, episode, hardware)
    detail = _detail(context, episode, hardware)

    computes = (
        not evidence.timing["inferred"]
        and episode.cause not in ("input", "gc")
        and evidence.view != HOST_TIME
    )
    verb = ("compute" if computes else "take") + "s" * (len(ranks) == 1 or layout.nodes[rank] is not None)
    summary = f"{wording.culprit(layout, ranks)} {verb} {episode.factor:.2f}x longer"
    has_peers = layout.peers.of(rank)[peers].any()
    summary += f" than its {counted(peers.size, 'peer')}" if has_peers else " than before"
    if evidence.shape.intermittent:
        summary += f" on average, in bursts of {np.exp(evidence.shape.height):.2f}x"
    return Finding(
        kind="rank_slow",
        cause=episode.cause,
        nodes=layout.nodes_of(ranks),
        ranks=ranks,
        devices=layout.gpu_names(ranks),
        factor=episode.factor,
        job_slowdown=episode.job_slowdown,
        gpu_hours_lost=context.gpu_hours(episode.loss.total_ns),
        confidence=min(0.999, max(each.probability for each in episode.ranks.values())),
        action=context.action_for(episode.job_slowdown),
        summary=f"{summary}; {detail}." if detail else f"{summary}.",
        evidence=Evidence(
            facts=_facts(evidence),
            peers=peers[: wording.LISTED].tolist(),
            peer_count=peers.size,
            waiting=waiting[: wording.LISTED].tolist(),
            waiting_count=waiting.size,
            series=_series(context, rank, sampled(peers)),
            counters=evidence.symptoms.counters,
            chain=_chain(context, ranks, rank),
            advice=_ADVICE.get(episode.cause, _DEFAULT_ADVICE),
        ),
    )


def _factor(context: Context, episode: Episode, peers: Ints) -> float:
    recent, (rank, evidence), slots = context.recent, episode.lead, episode.slots(context)
    if evidence.view != HOST_TIME and slots.size and context.layout.peers.of(rank)[peers].any():
        theirs = column_medians(recent.times(recent.own, slots, peers).T)
        factor = (mean if evidence.shape.intermittent else median)(
            recent.times(recent.own, slots, [rank])[:, 0] / theirs
        )
        # A fast GPU that has slowed may still be no slower than its peers.
        if factor > np.exp(evidence.shape.excess / 2):
            return factor
    return episode.factor or float(np.exp(evidence.shape.excess))


def _cause(context: Context, episode: Episode, hardware: HardwareMonitor) -> Cause:
    rank, evidence = episode.lead
    features = evidence.features(context, hardware, rank)
    return context.model.likeliest(possible_causes(features), features)


def _detail(context: Context, episode: Episode, hardware: HardwareMonitor) -> str:
    recent, (rank, evidence), cause = context.recent, episode.lead, episode.cause
    if cause in ("input", "gc"):
        spent = mean(
            recent.times(recent.input if cause == "input" else recent.gc, episode.slots(context), [rank])
        )
        doing = "waits for data" if cause == "input" else "collects garbage"
        return f"it {doing} for {wording.duration(spent)} a step" if spent > 0 else f"it {doing}"
    if evidence.view == HOST_TIME:
        return "the time goes on the host, outside compute and collectives"
    errors = (hardware.gpu_error(name, episode.first_step - 1) for name in context.layout.gpu_names([rank]))
    return next(filter(None, errors), "") or evidence.symptoms.text(cause)


def _facts(evidence: RankEvidence) -> list[str]:
    timing = evidence.timing
    source = "inferred from how little it waits in collectives" if timing["inferred"] else "measured"
    against = "has been over its peers' throughout" if timing["chronic"] else "rose against its own past"
    return [
        f"Its own time ({source}, per token where known) {against}.",
        f"When found, that had lasted {evidence.shape.length} observed steps, and the model put the chance"
        f" of a fault at {min(evidence.probability, 0.999):.1%}.",
    ]


def _series(context: Context, rank: int, peers: Ints) -> Series:
    recent = context.recent
    slots = recent.slots()

    def seconds(values: Floats) -> list[float | None]:
        return [None if np.isnan(value) else value for value in np.round(values / 1e9, 4).tolist()]

    own, others = recent.times(recent.own, slots, [rank])[:, 0], recent.times(recent.own, slots, peers)
    return Series(
        "own time", "s", recent.steps[slots].tolist(), seconds(own), seconds(column_medians(others.T))
    )


def _chain(context: Context, ranks: list[int], lead: int) -> list[Wait]:
    """The groups through which the delay first spreads, smallest first."""
    members = context.layout.members
    groups = sorted(context.layout.groups_of.get(lead, ()), key=lambda name: (len(members[name]), name))
    links = [
        Wait(name, [r for r in members[name] if r not in ranks][: wording.LISTED], ranks) for name in groups
    ]
    return [link for link in links if link.waiting][:6]
