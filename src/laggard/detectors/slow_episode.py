"""One node's spell of slowness: what it costs, what causes it, and how to say it."""

from dataclasses import dataclass, field

import numpy as np

from laggard.detectors import words
from laggard.detectors.arrays import Floats, Ints, Mask, column_means, column_medians, largest, mean, median
from laggard.detectors.context import Context, Loss, slowdown
from laggard.detectors.hardware import Hardware
from laggard.detectors.shape import Shape
from laggard.schema.findings import Cause, Evidence, Finding, Series, Wait

_PRICED_STEPS = 32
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


@dataclass
class Slowness:
    view: str
    chronic: bool
    margin: float
    shape: Shape
    measured: bool
    confidence: float


@dataclass
class Episode:
    key: str
    first_step: int
    started_ns: int | None
    loss: Loss
    ranks: dict[int, Slowness] = field(default_factory=dict)
    """Every rank that has been slow in it, with the first evidence."""
    active: list[str] = field(default_factory=list)
    job_slowdown: float | None = None
    cause: Cause = "unknown"
    cause_text: str = ""

    @classmethod
    def begin(cls, context: Context, place: str, first_step: int) -> "Episode":
        key = f"slow/{place}/{context.step}"
        return cls(key, first_step, context.recent.start_of(first_step), Loss(first_step - 1))

    def add(self, rank: int, slowness: Slowness) -> None:
        self.ranks.setdefault(rank, slowness)
        self.active.append(f"{rank}/{slowness.view}")

    def release(self, rank: int, view: str) -> bool:
        """Whether that was the last of it."""
        self.active.remove(f"{rank}/{view}")
        return not self.active

    @property
    def lead(self) -> tuple[int, Slowness]:
        return max(sorted(self.ranks.items()), key=lambda item: item[1].shape.excess)

    def slots(self, context: Context) -> Ints:
        return context.recent.slots(since=self.first_step, latest=_PRICED_STEPS)


def price(context: Context, episodes: list[Episode], culprits: Mask) -> None:
    """Each episode is priced against a job with no culprit. The job loses only the worst, so they share it."""
    recent = context.recent
    slots = recent.slots(since=min(episode.first_step for episode in episodes))
    own = recent.times(recent.own, slots, slice(None))
    step_ns = recent.step_ns[slots]
    healthy_pace = np.array([largest(row[~culprits[: row.size]]) for row in own])
    lost = np.stack([_lost_ns(context, episode, slots, own, healthy_pace, culprits) for episode in episodes])
    worst = lost.max(axis=0)
    shares = lost * worst / np.maximum(lost.sum(axis=0), 1)
    for episode, alone, share in zip(episodes, lost, shares, strict=True):
        during = np.flatnonzero(recent.steps[slots] >= episode.first_step)
        for step, lost_ns in zip(recent.steps[slots][during].tolist(), share[during], strict=True):
            episode.loss.add(step, float(lost_ns))
        latest = during[-_PRICED_STEPS:]
        average = mean if episode.lead[1].shape.intermittent else median
        extra = average(alone[latest])
        episode.job_slowdown = slowdown(median((step_ns - worst)[latest]) + extra, extra)


def _lost_ns(
    context: Context, episode: Episode, slots: Ints, own: Floats, healthy_pace: Floats, culprits: Mask
) -> Floats:
    recent, (rank, slowness) = context.recent, episode.lead
    slowest = np.array([largest(row) for row in own[:, list(episode.ranks)]])
    if slowness.view == "host time":
        slowest = slowest * np.exp(slowness.shape.excess)
    lost = slowest - healthy_pace
    # Pipeline bubbles absorb a part. What is left shows as the other replicas' wait for this one.
    peers = _peers(context, rank, culprits) & (context.layout.mates.pool != context.layout.mates.pool[rank])
    if peers.any() and context.layout.role.any():
        waits = recent.times(recent.dp_wait, slots, np.flatnonzero(peers)[:_SAMPLED_PEERS])
        waited = column_medians(waits.T)
        lost = np.where(waited > lost / 2, np.fmin(lost, waited), lost)
    during = recent.steps[slots] >= episode.first_step
    result: Floats = np.clip(np.nan_to_num(lost), 0, 0.99 * recent.step_ns[slots]) * during
    return result


def _peers(context: Context, rank: int, culprits: Mask) -> Mask:
    reporting = np.isfinite(context.recent.own[context.recent.slots(latest=4)]).any(axis=0)
    reporting = np.pad(reporting, (0, culprits.size - reporting.size))
    peers = context.layout.peers.of(rank) & ~culprits & reporting
    return peers if peers.any() else ~culprits & reporting


def describe(context: Context, episode: Episode, hardware: Hardware, culprits: Mask) -> Finding:
    layout, recent, ranks = context.layout, context.recent, sorted(episode.ranks)
    rank, slowness = episode.lead
    peers = np.flatnonzero(_peers(context, rank, culprits))
    sampled = peers[:: max(1, peers.size // _SAMPLED_PEERS)]
    factor = _factor(context, episode, sampled)

    reading = hardware.read_gpus(layout.gpu_names(ranks), episode.first_step - 1)
    host_cause = _host_cause(context, episode, sampled, factor)
    cause, cause_text = host_cause or (reading.cause, reading.text)
    if cause != "unknown":
        # Counters recover before the verdict does; the cause that was seen stands.
        episode.cause, episode.cause_text = cause, cause_text

    verb = "computes" if slowness.measured and not host_cause else "takes"
    summary = f"{words.culprit(layout, ranks)} {verb} {factor:.2f}x longer than its {words.count(peers.size, 'peer')}"
    if len(ranks) > 1 and not layout.nodes[rank]:
        summary = summary.replace(f" {verb} ", f" {verb[:-1]} ")
    if slowness.shape.intermittent:
        summary += f" on average, in bursts of {np.exp(slowness.shape.height):.2f}x"
    waiting = np.flatnonzero(~culprits)
    return Finding(
        kind="rank_slow",
        cause=episode.cause,
        nodes=layout.nodes_of(ranks),
        ranks=ranks,
        devices=layout.gpu_names(ranks),
        factor=factor,
        job_slowdown=episode.job_slowdown,
        gpu_hours_lost=context.gpu_hours(episode.loss.total_ns),
        confidence=slowness.confidence,
        action=context.action_for(episode.job_slowdown),
        summary=f"{summary}; {episode.cause_text}." if episode.cause_text else f"{summary}.",
        evidence=Evidence(
            facts=_facts(episode),
            peers=peers[: words.LISTED].tolist(),
            peer_count=peers.size,
            waiting=waiting[: words.LISTED].tolist(),
            waiting_count=waiting.size,
            series=_series(context, rank, sampled),
            counters=reading.counters,
            chain=_chain(context, ranks, rank),
            advice=_ADVICE.get(episode.cause, _DEFAULT_ADVICE),
        ),
    )


def _factor(context: Context, episode: Episode, peers: Ints) -> float:
    recent, (rank, slowness) = context.recent, episode.lead
    if slowness.view == "host time" or not context.layout.peers.of(rank)[peers].any():
        return float(np.exp(slowness.shape.excess))
    slots = episode.slots(context)
    ratios = recent.times(recent.own, slots, [rank])[:, 0] / column_medians(
        recent.times(recent.own, slots, peers).T
    )
    if slowness.shape.intermittent:
        return mean(ratios)
    # The last few steps of an episode that is ending are already back to normal.
    slow = ratios[np.log(ratios) >= min(slowness.shape.excess / 2, np.log(median(ratios)))]
    factor = median(ratios) if np.log(median(ratios)) >= slowness.shape.excess / 2 else median(slow[slow > 1])
    return factor if np.isfinite(factor) else float(np.exp(slowness.shape.excess))


def _host_cause(context: Context, episode: Episode, peers: Ints, factor: float) -> tuple[Cause, str] | None:
    recent, (rank, slowness), slots = context.recent, episode.lead, episode.slots(context)
    if slowness.view == "host time":
        return "cpu", "the time goes on the host, outside compute and collectives"
    excess = mean(recent.times(recent.own, slots, [rank])) * (1 - 1 / factor)
    parts: tuple[tuple[Cause, Floats, str], ...] = (
        ("input", recent.input, "waits for data"),
        ("gc", recent.gc, "collects garbage"),
    )
    for cause, ring, doing in parts:
        spent, usual = (
            mean(recent.times(ring, slots, [rank])),
            median(column_means(recent.times(ring, slots, peers))),
        )
        if spent - np.nan_to_num(usual) >= excess / 2 > 0:
            return (
                cause,
                f"it {doing} {words.duration(spent)} a step against {words.duration(np.nan_to_num(usual))}",
            )
    return None


def _facts(episode: Episode) -> list[str]:
    _, slowness = episode.lead
    source = "measured" if slowness.measured else "inferred from how little it waits in collectives"
    against = "has been over its peers' throughout" if slowness.chronic else "rose against its own past"
    return [
        f"Its own time ({source}, per token where known) {against}.",
        f"When found, that had lasted {slowness.shape.length} observed steps and stood at"
        f" {slowness.margin:.1f} times the bar that this job's noise sets.",
    ]


def _series(context: Context, rank: int, peers: Ints) -> Series:
    recent = context.recent
    slots = recent.slots()

    def seconds(values: Floats) -> list[float | None]:
        return [round(float(value) / 1e9, 4) if np.isfinite(value) else None for value in values]

    own, others = recent.times(recent.own, slots, [rank])[:, 0], recent.times(recent.own, slots, peers)
    return Series(
        "own time", "s", recent.steps[slots].tolist(), seconds(own), seconds(column_medians(others.T))
    )


def _chain(context: Context, ranks: list[int], lead: int) -> list[Wait]:
    """The groups through which the delay first spreads, smallest first."""
    layout = context.layout
    groups = sorted(
        layout.groups.filter(rank=lead)["group"], key=lambda name: (len(layout.members[name]), name)
    )
    links = [
        Wait(name, [r for r in layout.members[name] if r not in ranks][: words.LISTED], ranks)
        for name in groups
    ]
    return [link for link in links if link.waiting][:6]
