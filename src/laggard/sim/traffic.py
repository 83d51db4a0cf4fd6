"""An attempt's collectives as connections: NCCL's on a Clos, and the hierarchical ones on RailX."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from laggard.fabric import Fabric, collectives
from laggard.fabric.arrays import occurrences
from laggard.fabric.collectives import Flows
from laggard.fabric.hierarchical import Level, hierarchical
from laggard.fabric.railx import RailX
from laggard.fabric.railx_traffic import HOP_LATENCY_S
from laggard.fabric.striping import stripe_counts
from laggard.sim.arrays import Floats, Ints
from laggard.sim.layout import Exchange, ParallelLayout

_HOP_LATENCY_S = 3e-6
PIPELINE_TRAFFIC = ("forward", "backward")


@dataclass(frozen=True)
class _Phase:
    """Flows that run together, `count` times in a step. The phases of one kind follow one another."""

    kind: str
    name: str
    flows: Flows
    count: int
    hop_latency_s: float


class Traffic:
    """All connections of one attempt, as arrays of ranks, with each one's bytes per step."""

    def __init__(self, layout: ParallelLayout, gpus: Ints, gpus_per_node: int, fabric: Fabric) -> None:
        self.world = layout.world
        parts = [*_collectives(layout, gpus, gpus_per_node, fabric), *_messages(layout, fabric)]
        self.latency_s = dict.fromkeys((part.kind for part in parts), 0.0)
        for part in parts:
            self.latency_s[part.kind] += part.flows.steps * part.count * part.hop_latency_s
        self.latency_s["world"] = 2 * math.log2(layout.world + 1) * _HOP_LATENCY_S
        none = np.zeros(0, np.int64)
        src = np.concatenate([none, *(part.flows.src for part in parts)])
        dst = np.concatenate([none, *(part.flows.dst for part in parts)])
        sizes = np.concatenate([none, *(part.flows.bytes * part.count for part in parts)])
        split = np.where(src // gpus_per_node == dst // gpus_per_node, 1, layout.spec.connections)
        together = layout.block
        if isinstance(fabric, RailX):
            stripes = [stripe_counts(fabric, gpus[part.flows.src], gpus[part.flows.dst]) for part in parts]
            split, together = split * np.concatenate([none, *stripes]), max(together, gpus_per_node)
        phase = np.repeat(np.arange(len(parts)), [len(part.flows.src) for part in parts]).repeat(split)
        self.src, self.dst = src.repeat(split), dst.repeat(split)
        self.kind = np.array([part.kind for part in parts], str)[phase]
        self.phase = np.array([part.name for part in parts], str)[phase]
        self.phases = [(part.kind, np.flatnonzero(phase == number)) for number, part in enumerate(parts)]
        """Each one's kind and rows."""
        self.bytes: Floats = (sizes / split).repeat(split)
        self.lane = occurrences((phase * self.world + self.src) * self.world + self.dst)
        """Which of the connections between its two ranks it is."""
        self.src_gpu, self.dst_gpu = gpus[self.src], gpus[self.dst]
        self.remote = np.flatnonzero(self.src // gpus_per_node != self.dst // gpus_per_node)
        """The connections between nodes."""
        # Pipeline messages are short bursts: only those of one block, or RailX node, leave together.
        sender = gpus[self.src // together * together]
        self.cohort = np.where(np.isin(self.kind, PIPELINE_TRAFFIC), sender + 1, 0)


def _collectives(layout: ParallelLayout, gpus: Ints, gpus_per_node: int, fabric: Fabric) -> Iterator[_Phase]:
    for each in layout.collectives[:-1]:
        if not isinstance(fabric, RailX):
            flows = collectives.as_nccl_does(each.op, each.axis.members, each.op_bytes, gpus_per_node)
            yield _Phase(each.kind, each.kind, flows, each.count, _HOP_LATENCY_S)
            continue
        levels, expert_bytes = _levels(layout, each)
        for name, flows in hierarchical(
            fabric, gpus, each.kind, each.op, levels, each.op_bytes, expert_bytes
        ):
            yield _Phase(each.kind, name, flows, each.count, 0 if name.endswith("mesh") else HOP_LATENCY_S)


def _levels(layout: ParallelLayout, exchange: Exchange) -> tuple[list[Level], float]:
    """What the exchange's groups span, and the bytes that belong to experts."""
    if exchange is not layout.gradients:
        return [Level(exchange.kind, exchange.axis.size, exchange.axis.stride)], 0
    spec = layout.spec
    cp, ep = Level("cp", spec.cp, spec.tp), Level("ep", spec.ep, layout.cell)
    return [cp, ep, Level("dp", layout.pipelines, layout.block)], exchange.op_bytes * layout.expert_share


def _messages(layout: ParallelLayout, fabric: Fabric) -> Iterator[_Phase]:
    if layout.spec.pp > 1:
        message, hop = layout.activations, layout.stage_ranks
        earlier, later = layout.ranks[:-hop], layout.ranks[hop:]
        latency_s = HOP_LATENCY_S if isinstance(fabric, RailX) else _HOP_LATENCY_S
        for kind, src, dst in (("forward", earlier, later), ("backward", later, earlier)):
            yield _Phase(kind, kind, collectives.send(src, dst, message.op_bytes), message.count, latency_s)
