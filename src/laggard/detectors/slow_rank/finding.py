"""Says what is wrong with a slow node, why, and on what evidence."""

import numpy as np

from laggard.detectors import wording
from laggard.detectors.context import Context
from laggard.detectors.hardware.monitor import HardwareMonitor
from laggard.detectors.hardware.symptoms import possible_causes, throttled
from laggard.detectors.slow_rank.episode import Episode
from laggard.detectors.stacks.difference import StackDifference
from laggard.detectors.stacks.monitor import StackMonitor
from laggard.detectors.stats.arrays import Floats, Ints, Mask, column_medians, mean, median
from laggard.schema.attribution import Observations, attribute, with_attribution
from laggard.schema.findings import Cause, Evidence, Finding, Series, Wait
from laggard.schema.wording import counted

_SAMPLED_PEERS = 256
_ADVICE: dict[Cause, str] = {
    "thermal": "Check the node's fans, airflow and heat sinks.",
    "power": "Check the GPU's power limit (nvidia-smi -q -d POWER), its cables and the power supplies.",
    "gpu": "Run dcgmi diag on the GPU.",
    "cpu": "Look for other processes on the node, and check its CPU frequency and core pinning.",
    "input": "Check this rank's data loader: its workers, its disk or mount, and its shard.",
    "gc": "Look at what this rank allocates; collect garbage on all ranks at the same step.",
}
_DEFAULT_ADVICE = "No counter shows why. Sweep the node before it runs another job."

_STORAGE_ADVICE = "Look at the file system or object store that these nodes share."
_CHORE_ADVICE = (
    "See what this rank does for the others, such as logging or reading, and do less of it or spread it."
)
_STAGE_ADVICE = "It may also be a heavy pipeline stage: give `role` in `ranks`, or `groups`, to tell."
_SUSPECT_ADVICE = "Nothing to do yet. It is blamed if this lasts, and withdrawn if it passes."


def cause_of(context: Context, episode: Episode) -> Cause:
    signs = _signs(context, episode)
    cause = context.model.likeliest(possible_causes(signs), signs)
    # A rank that does a chore idles its GPU too.
    return "unknown" if cause == "cpu" and episode.lead.standing != "fault" else cause


def describe(context: Context, episode: Episode, culprits: Mask) -> Finding:
    layout, ranks, lead = context.layout, episode.ranks, episode.lead
    peers, waiting = _healthy_peers(context, episode, culprits), np.flatnonzero(~culprits)
    sampled = peers[:: max(1, peers.size // _SAMPLED_PEERS)]
    episode.factor = _factor(context, episode, sampled)
    stacks = context.detector(StackMonitor).slow(context, ranks, episode.first_step) or StackDifference()
    seen = _observations(context, episode, stacks)
    attribution = attribute(seen)
    named = episode.holds_job_up
    finding = Finding(
        kind="rank_slow",
        cause=episode.cause,
        incident=episode.incident,
        ranks=ranks if named else [],
        devices=layout.gpu_names(ranks) if named else [],
        factor=episode.factor,
        job_slowdown=episode.loss.slowdown,
        gpu_hours_lost=context.gpu_hours(episode.loss.total_ns) if named else None,
        confidence=min(0.999, lead.probability),
        action=context.action_for(episode.loss.slowdown) if attribution.points_at == "machine" else "watch",
        summary=_summary(context, episode, peers),
        evidence=Evidence(
            facts=_facts(episode),
            peers=peers[: wording.LISTED].tolist(),
            peer_count=peers.size,
            waiting=waiting[: wording.LISTED].tolist(),
            waiting_count=waiting.size,
            series=_series(context, lead.rank, sampled),
            counters=episode.symptoms.counters,
            chain=_chain(context, ranks, lead.rank),
            advice=_advice(context, episode, seen),
        ),
    )
    stacks.add_to(finding)
    return with_attribution(finding, attribution, layout.nodes_of(ranks) if named else layout.places(ranks))


def _healthy_peers(context: Context, episode: Episode, culprits: Mask) -> Ints:
    """The lead's healthy peers. Failing those, any healthy ranks, and failing those, any others."""
    others = context.recent.reporting(culprits.size).copy()
    others[episode.ranks] = False
    healthy = others & ~culprits
    peers = context.layout.peers.of(episode.lead.rank) & healthy
    return np.flatnonzero(next((chosen for chosen in (peers, healthy) if chosen.any()), others))


def _gpu_error(context: Context, episode: Episode) -> str:
    hardware, names = context.detector(HardwareMonitor), context.layout.gpu_names([episode.lead.rank])
    return next((hardware.gpu_error(name, episode.first_step - 1) for name in names), "")


def _signs(context: Context, episode: Episode) -> dict[str, float]:
    """The lead's features, with the counters of all the samples that were taken while it was slow."""
    errors = {"errors": float(bool(_gpu_error(context, episode)))}
    return episode.lead.features | episode.symptoms.features() | errors


def _observations(context: Context, episode: Episode, stacks: StackDifference) -> Observations:
    lead, layout = episode.lead, context.layout
    counters, is_throttled = episode.symptoms.text(episode.cause), throttled(_signs(context, episode))
    also_waiting = episode.companions_waiting if episode.cause == "input" else 0
    # Two nodes may each have had a slow disk from the start.
    shared = also_waiting > lead.chronic
    chance = f"The model puts the chance of a faulty machine at {lead.probability:.0%}"
    return Observations(
        symptom="slowdown",
        doubt=""
        if lead.standing == "fault"
        else f"{chance}, under the {context.model.threshold:.0%} for blame",
        hardware_error=_gpu_error(context, episode),
        throttling=(counters or "its GPU says so") if is_throttled else "",
        odd_counters="" if is_throttled else counters,
        stack_differs=stacks.place if stacks.differs else "",
        same_stack=stacks.same,
        shared_storage=counted(also_waiting, "other node") if shared else "",
        # The model has weighed a chore already, and blames such a rank only where none would explain it.
        first_or_last=bool(lead.features.get("end_rank")) and lead.standing != "fault",
        whole_node=1 < len(episode.ranks) == np.count_nonzero(layout.host == layout.host[lead.rank]),
    )


def _summary(context: Context, episode: Episode, peers: Ints) -> str:
    layout, ranks, lead = context.layout, episode.ranks, episode.lead
    on_host = episode.cause in ("input", "gc") or lead.features["host_time"] or lead.standing == "habit"
    verb = "take" if on_host or lead.features["inferred"] else "compute"
    verb += "s" * (len(ranks) == 1 or layout.nodes[lead.rank] is not None)
    summary = f"{wording.culprit(layout, ranks)} {verb} {episode.factor:.2f}x longer"
    has_peers = layout.peers.of(lead.rank)[peers].any()
    summary += f" than its {counted(peers.size, 'peer')}" if has_peers else " than before"
    if lead.shape.intermittent:
        summary += f" on average, in bursts of {np.exp(lead.shape.height):.2f}x"
    summary += f"; {detail}." if (detail := _detail(context, episode)) else "."
    if episode.incident:
        summary += f" {counted(episode.companions, 'other node')} slowed with it."
    return summary if episode.holds_job_up else f"{summary} That may still be its work, or noise."


def _factor(context: Context, episode: Episode, peers: Ints) -> float:
    recent, lead, slots = context.recent, episode.lead, episode.slots(context)
    if slots.size and context.layout.peers.of(lead.rank)[peers].any():
        theirs = column_medians(recent.times(recent.own, slots, peers).T)
        ratios = recent.times(recent.own, slots, [lead.rank])[:, 0] / theirs
        factor = mean(ratios) if lead.shape.intermittent else median(ratios)
        # A fast GPU that has slowed may still be no slower than its peers.
        if factor > np.exp(lead.shape.excess / 2):
            return factor
    return episode.factor or float(np.exp(lead.shape.excess))


def _detail(context: Context, episode: Episode) -> str:
    recent, cause = context.recent, episode.cause
    if cause in ("input", "gc"):
        ring = recent.input if cause == "input" else recent.gc
        spent = mean(recent.times(ring, episode.slots(context), [episode.lead.rank]))
        doing = "waits for data" if cause == "input" else "collects garbage"
        return f"it {doing} for {wording.duration(spent)} a step" if spent > 0 else f"it {doing}"
    if episode.lead.features["host_time"]:
        return "the time goes on the host, outside compute and collectives"
    return _gpu_error(context, episode) or episode.symptoms.text(cause)


def _advice(context: Context, episode: Episode, seen: Observations) -> str:
    if seen.shared_storage:
        return _STORAGE_ADVICE
    if not episode.holds_job_up:
        return _SUSPECT_ADVICE
    if episode.cause == "unknown" and (seen.first_or_last or seen.stack_differs):
        return _CHORE_ADVICE if context.layout.knows_roles else f"{_CHORE_ADVICE} {_STAGE_ADVICE}"
    return _ADVICE.get(episode.cause, _DEFAULT_ADVICE)


def _facts(episode: Episode) -> list[str]:
    lead = episode.lead
    source = "inferred from how little it waits in collectives" if lead.features["inferred"] else "measured"
    against = "has been over its peers' throughout" if lead.chronic else "rose against its own past"
    return [
        f"Its own time ({source}, per token where known) {against}.",
        f"When judged, that had lasted {lead.shape.length} timed steps, and the model put the chance"
        f" of a fault at {min(lead.probability, 0.999):.1%}.",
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
    groups = sorted(context.layout.groups_of(lead), key=lambda name: (len(members[name]), name))
    links = [
        Wait(name, [r for r in members[name] if r not in ranks][: wording.LISTED], ranks) for name in groups
    ]
    return [link for link in links if link.waiting][:6]
