"""A transformer's layout, and the bytes and arithmetic that one step asks of each GPU."""

import math
from dataclasses import dataclass
from typing import Annotated, Self, get_args

from pydantic import Field, model_validator

from laggard.fabric.settings import Parallelism
from laggard.schema.settings import Settings

KINDS: tuple[Parallelism, ...] = get_args(Parallelism)
GRADIENT_KINDS = ("cp", "ep", "dp")
"""Ranks that differ only in these hold the same weights, except that EP ranks have experts of their own."""

_VALUE_BYTES = 2
_ATTENTION_WEIGHTS, _MLP_WEIGHTS = 4, 8
"""Per layer, in units of hidden squared."""

Degree = Annotated[int, Field(ge=1, le=1 << 16)]


@dataclass(frozen=True)
class GroupTraffic:
    """All of a step's operations in one kind of group, as one."""

    op: str
    size_bytes: float
    expert_bytes: float = 0
    """The part of the gradients that belongs to experts."""


class Workload(Settings):
    """The defaults are about the size of Llama 3 70B."""

    tp: Degree = 1
    cp: Degree = 1
    ep: Degree = 1
    dp: Degree = 1
    pp: Degree = 1
    layers: Degree = 80
    hidden: Degree = 8192
    sequence_length: int = Field(default=8192, ge=1, le=1 << 24)
    microbatches: Degree = 16
    """Sequences that each pipeline handles in a step."""
    experts: Degree | None = None
    """By default, one per EP rank."""
    top_k: Degree = 2
    kv_share: float = Field(default=0.125, gt=0, le=1)
    """Key and value heads over query heads."""

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if self.pp > self.layers:
            raise ValueError(f"pp = {self.pp} stages cannot share {self.layers} layers")
        if self.experts and self.experts % self.ep:
            raise ValueError(f"ep = {self.ep} ranks cannot share {self.experts} experts evenly")
        return self

    @property
    def degrees(self) -> dict[Parallelism, int]:
        return {kind: getattr(self, kind) for kind in KINDS}

    @property
    def layout(self) -> str:
        return " x ".join(f"{kind} {degree}" for kind, degree in self.degrees.items())

    @property
    def ranks(self) -> int:
        return math.prod(self.degrees.values())

    @property
    def layer_passes(self) -> float:
        """Forward passes through a layer, per GPU and step."""
        return self.layers / self.pp * self.microbatches

    @property
    def _tokens(self) -> float:
        return self.sequence_length / self.cp

    @property
    def _active_experts(self) -> int:
        return min(self.top_k, self.experts or self.ep)

    @property
    def projection_flops(self) -> float:
        """One hidden x hidden product of one microbatch: what lies between attention and the experts."""
        return 2 * self._tokens * self.hidden**2 / self.tp

    @property
    def products(self) -> float:
        """A layer's arithmetic, in projections. Attention is causal."""
        return _ATTENTION_WEIGHTS + _MLP_WEIGHTS * self._active_experts + self.sequence_length / self.hidden

    @property
    def weights(self) -> float:
        """A layer's weights on one EP rank, in projections."""
        return _ATTENTION_WEIGHTS + _MLP_WEIGHTS * (self.experts or self.ep) / self.ep

    @property
    def step_flops(self) -> float:
        """Backward costs twice what forward does."""
        return 3 * self.layer_passes * self.products * self.projection_flops

    def exchanges(self) -> dict[Parallelism, GroupTraffic]:
        activations = _VALUE_BYTES * self._tokens * self.hidden
        shard = activations / self.tp
        gradients = _VALUE_BYTES * self.weights * self.hidden**2 * self.layers / self.pp / self.tp
        return {
            "tp": GroupTraffic("all_reduce", 4 * self.layer_passes * activations),
            # Keys and values are gathered forward and kept. Backward, their gradients are scattered.
            "cp": GroupTraffic("all_gather", 2 * self.layer_passes * 2 * self.kv_share * shard * self.cp),
            "ep": GroupTraffic("all_to_all", 4 * self.layer_passes * self._active_experts * shard),
            "dp": GroupTraffic("all_reduce", gradients, gradients * (1 - _ATTENTION_WEIGHTS / self.weights)),
            "pp": GroupTraffic("send", self.microbatches * shard),
        }
