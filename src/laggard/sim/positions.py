"""How many of a step's operations each rank has entered and finished: while running, and once stuck."""

from dataclasses import dataclass

import numpy as np

from laggard.sim.arrays import Flags, Floats, Ints
from laggard.sim.layout import ParallelLayout
from laggard.sim.pipelining import BACKWARD, FORWARD, run_pipeline
from laggard.sim.timeline import StepTimeline

MESSAGES = ("send", "recv")


@dataclass
class SequenceCounts:
    """By kind of group, or `send` and `recv`: counts with ranks as the last dimension."""

    entered: dict[str, Ints]
    finished: dict[str, Ints]

    @classmethod
    def at_start(cls, layout: ParallelLayout, samples: int = 1) -> "SequenceCounts":
        keys = [*(exchange.kind for exchange in layout.collectives), *MESSAGES]
        entered, finished = ({key: np.zeros((samples, layout.world), np.int64) for key in keys} for _ in "ef")
        return cls(entered, finished)

    def pending(self, key: str) -> Flags:
        return self.entered[key] > self.finished[key]

    @property
    def waiting(self) -> Flags:
        return np.asarray(np.any([self.pending(key) for key in self.entered], axis=0))


def while_running(
    layout: ParallelLayout, timeline: StepTimeline, rows: Ints, into_step_s: Floats
) -> SequenceCounts:
    """Operations are spread evenly from when the last member starts. `rows` picks each sample's step."""
    position = SequenceCounts.at_start(layout, len(rows))
    for span in timeline.spans:
        count, now_s = span.exchange.count, into_step_s[:, span.ranks]
        start_s, end_s = span.start_s[rows], span.end_s[rows]
        all_in_s = start_s if span.peer_offset else span.exchange.axis.latest(start_s)
        length_s = np.maximum(end_s - all_in_s, 1e-9)
        part, done = np.modf(count * ((now_s - all_in_s) / length_s).clip(0, 1))
        inside = (now_s < all_in_s) | (part >= 1 - span.duration_s[rows] / length_s)
        key = span.op if span.peer_offset else span.exchange.kind
        finished = done.astype(np.int64)
        position.finished[key][:, span.ranks] += finished
        position.entered[key][:, span.ranks] += finished + (inside & (now_s >= start_s) & (done < count))
    return position


def behind_rank(layout: ParallelLayout, rank: int, microbatch: int) -> SequenceCounts:
    """Everyone runs on until they need something that a rank, stopped in a forward pass, never gives."""
    stopped = layout.ranks == rank
    block = np.unravel_index(rank // layout.block, (layout.spec.pp, layout.pipelines))
    position, through = _run_out(layout, (FORWARD, microbatch, int(block[0]), 0, int(block[1])))
    for exchange in layout.blocking:
        held = exchange.axis.latest(stopped.astype(float)) > 0
        position.entered[exchange.kind] += held & ~stopped
        stopped = held
    after_passes = layout.collectives[len(layout.blocking)]
    position.entered[after_passes.kind] += through * after_passes.count
    return position


def inside_collective(
    layout: ParallelLayout, rank: int, needs_network: bool, gpus_per_node: int
) -> tuple[SequenceCounts, str]:
    """All of a rank's group enter the gradient exchange, or else the barrier, and none of them leaves it."""
    position, _ = _run_out(layout, None)
    members = layout.gradients.axis.members
    group = members[(members == rank).any(axis=1)][0]
    spread = np.unique(group // gpus_per_node if needs_network else group)
    held = np.isin(layout.ranks, group) & (len(spread) > 1)
    if "dp" in position.entered:
        position.entered["dp"] += layout.gradients.count
        position.finished["dp"] += layout.gradients.count * ~held
    position.entered["world"] += ~held
    return position, "dp" if held.any() else "world"


def _run_out(layout: ParallelLayout, endless: tuple[int, ...] | None) -> tuple[SequenceCounts, Flags]:
    """Runs the schedule with one pass that never ends. Also says which ranks get through all their passes."""
    spec = layout.spec
    work_s = np.ones((2, spec.microbatches, spec.pp, 1, layout.pipelines))
    if endless is not None:
        work_s[endless] = np.inf
    passes = run_pipeline(work_s, np.zeros_like(work_s[:, 0]))

    def reached(times_s: Floats) -> Ints:
        """Directions x ranks."""
        return np.repeat(np.isfinite(times_s).sum(axis=1).reshape(2, -1), layout.block, axis=1)

    posted, began, ended = reached(passes.posted), reached(passes.began), reached(passes.ended)
    position = SequenceCounts.at_start(layout)
    for exchange in layout.blocking:
        done = ended.sum(axis=0) * (exchange.count // (2 * spec.microbatches))
        position.entered[exchange.kind] += done
        position.finished[exchange.kind] += done
    if spec.pp > 1:
        earlier, later = slice(None, -layout.stage_ranks), slice(layout.stage_ranks, None)
        for direction, senders, receivers in ((FORWARD, earlier, later), (BACKWARD, later, earlier)):
            position.entered["send"][:, senders] += ended[direction, senders]
            position.finished["send"][:, senders] += began[direction, receivers]
            position.entered["recv"][:, receivers] += posted[direction, receivers]
            position.finished["recv"][:, receivers] += began[direction, receivers]
    return position, ended[BACKWARD] == spec.microbatches
