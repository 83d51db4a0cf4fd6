"""Which ranks form which groups, and how much each computes and sends, from the model's size."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from laggard.sim.arrays import Floats, Ints
from laggard.sim.scenario import JobSpec

_VALUE_BYTES = 2
_FLOPS_PER_PARAMETER_AND_TOKEN = 6
_ATTENTION_WEIGHTS = 4
"""Per layer, in units of hidden squared. The other weights are the experts'."""
_EXPERTS_PER_TOKEN = 2
_QUERY_HEADS_PER_KEY = 8


@dataclass(frozen=True)
class Axis:
    """One way to cut the ranks into groups: `size` members, `stride` ranks apart."""

    kind: str
    size: int
    stride: int
    world: int

    @cached_property
    def members(self) -> Ints:
        """Groups x members."""
        cube = np.arange(self.world).reshape(-1, self.size, self.stride)
        return cube.transpose(0, 2, 1).reshape(-1, self.size)

    @cached_property
    def group_names(self) -> pl.Series:
        """Each rank's group."""
        if self.kind == "world":
            return pl.repeat("world", self.world, eager=True)
        ranks = np.arange(self.world)
        index = ranks // (self.size * self.stride) * self.stride + ranks % self.stride
        return self.kind + pl.Series(index).cast(pl.String)

    def latest(self, values: Floats) -> Floats:
        """For each rank (the last dimension), the largest value in its group."""
        cube = values.reshape(*values.shape[:-1], -1, self.size, self.stride)
        return np.broadcast_to(cube.max(axis=-2, keepdims=True), cube.shape).reshape(values.shape)


@dataclass(frozen=True)
class Exchange:
    """One step's operations in the groups of one axis."""

    axis: Axis
    op: str
    count: int
    op_bytes: int
    """The whole buffer of one operation."""

    @property
    def kind(self) -> str:
        return self.axis.kind


class ParallelLayout:
    """Ranks in Megatron's order: TP varies fastest, then CP, DP (which EP subdivides) and PP."""

    def __init__(self, spec: JobSpec, world: int) -> None:
        self.spec = spec
        self.world = world
        self.cell = spec.tp * spec.cp
        self.dp = world // (self.cell * spec.pp)
        self.stage_ranks = world // spec.pp
        self.block = self.cell * spec.ep
        """This many consecutive ranks meet in every layer, so they advance together."""
        self.pipelines = self.dp // spec.ep
        self.ranks = np.arange(world)
        self.stage = self.ranks // self.stage_ranks
        self.replica = self.ranks // self.cell % self.dp
        self.microbatch_tokens = spec.sequence_length // spec.cp

        self.layer_passes = spec.layer_count // spec.pp * spec.microbatches
        """Forward passes through a layer, per rank and step."""

        tokens = self.microbatch_tokens
        activations = tokens * spec.hidden_size * _VALUE_BYTES
        shard = max(activations // spec.tp, 1)
        # Each pass through a layer has two of every exchange: for CP, the keys and then the values.
        in_step = 4 * self.layer_passes
        keys = shard * spec.cp // _QUERY_HEADS_PER_KEY
        gradients = int(spec.parameters_b * 1e9 * _VALUE_BYTES / (spec.tp * spec.pp))
        buckets = spec.gradient_buckets

        def exchange(kind: str, size: int, stride: int, op: str, count: int, op_bytes: int) -> Exchange:
            return Exchange(Axis(kind, size, stride, world), op, count, max(op_bytes, 1))

        in_layers = (
            exchange("tp", spec.tp, 1, "all_reduce", in_step, activations),
            exchange("cp", spec.cp, spec.tp, "all_gather", in_step, keys),
            exchange("ep", spec.ep, self.cell, "all_to_all", in_step, _EXPERTS_PER_TOKEN * shard),
        )
        self.blocking = [each for each in in_layers if each.axis.size > 1]
        """Exchanges inside every layer, in their order. Compute waits for them."""
        self.activations = exchange("pp", spec.pp, self.stage_ranks, "send", spec.microbatches, shard)
        self.gradients = exchange(
            "dp", self.dp * spec.cp, spec.tp, "all_reduce", buckets, gradients // buckets
        )
        self.barrier = exchange("world", world, 1, "all_reduce", 1, 4)
        """The gradient norm, which ends the step on all ranks together."""
        self.collectives = [
            *self.blocking,
            *([self.gradients] * (self.gradients.axis.size > 1)),
            self.barrier,
        ]
        self.exchanges = self.collectives + [self.activations] * (spec.pp > 1)

    @property
    def rank_flops(self) -> float:
        """One rank's work in one step."""
        spec = self.spec
        parameters = (spec.active_parameters_b or spec.parameters_b) * 1e9 / (spec.tp * spec.pp)
        return _FLOPS_PER_PARAMETER_AND_TOKEN * parameters * self.rank_tokens

    @property
    def projection_flops(self) -> float:
        """One hidden x hidden product of one microbatch, forward."""
        return 2 * self.microbatch_tokens * self.spec.hidden_size**2 / self.spec.tp

    @property
    def expert_share(self) -> float:
        """Of a rank's weights."""
        attention = _ATTENTION_WEIGHTS * self.spec.layer_count * self.spec.hidden_size**2
        return max(1 - attention / (self.spec.parameters_b * 1e9), 0)

    @property
    def rank_tokens(self) -> int:
        return self.microbatch_tokens * self.spec.microbatches

    def by_block(self, values: Floats) -> Floats:
        """From ... x steps x ranks to ... x stages x steps x pipelines, keeping each block's largest."""
        blocks = values.reshape(*values.shape[:-1], self.spec.pp, self.pipelines, self.block)
        return np.asarray(blocks.max(axis=-1)).swapaxes(-3, -2)

    def by_rank(self, values: Floats) -> Floats:
        """From ... x stages x steps x pipelines to ... x steps x ranks."""
        by_step = values.swapaxes(-3, -2)
        return np.repeat(by_step.reshape(*by_step.shape[:-2], -1), self.block, axis=-1)
