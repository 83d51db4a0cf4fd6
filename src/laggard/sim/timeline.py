"""When each rank enters and leaves each operation, from own times, wire times and dependencies."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from laggard.sim.arrays import Floats, Ints
from laggard.sim.layout import Exchange, Layout
from laggard.sim.pipelining import BACKWARD, FORWARD, Passes, run_pipeline
from laggard.sim.workload import Work

_PASS_SHARES = np.array([1 / 3, 2 / 3])


@dataclass(frozen=True)
class Span:
    """Some ranks' operations of one kind in one group, as steps x ranks of seconds into the step."""

    exchange: Exchange
    op: str
    ranks: slice
    start_s: Floats
    end_s: Floats
    duration_s: Floats
    blocked_s: Floats
    peer_offset: int = 0
    """For sends and receives, the peer's rank less one's own."""


@dataclass(frozen=True)
class Timeline:
    spans: list[Span]
    step_s: Floats


def build_timeline(layout: Layout, work: Work, wire_s: Mapping[str, Floats]) -> Timeline:
    """`wire_s` holds, for each kind of traffic, each rank's time on the wire in each step."""
    own_s = work.compute_s + work.input_s + work.gc_s
    busy_s, waits_s = own_s, []
    for exchange in layout.blocking:
        done_s = exchange.axis.latest(busy_s) + exchange.axis.latest(wire_s[exchange.kind])
        waits_s.append(done_s - busy_s)
        busy_s = done_s
    block_s = layout.by_block(busy_s)
    inbound_s = _inbound(layout, wire_s, own_s)
    block_inbound_s = np.stack([layout.by_block(each) for each in inbound_s])
    work_s = np.einsum("d,spl,slm->dmpsl", _PASS_SHARES, block_s, work.microbatch_shares, order="C")
    passes = run_pipeline(work_s, block_inbound_s.transpose(0, 2, 1, 3) / layout.spec.microbatches)

    # A rank whose message or last exchange ends before its block's waits in the layer's first exchange.
    early_s = np.stack([layout.by_rank(each) for each in block_inbound_s]) - inbound_s
    if waits_s:
        waits_s[0] += layout.by_rank(block_s) - busy_s + early_s.sum(axis=0)
    first_s = _ranks(layout, passes.began[FORWARD, 0])
    last_s = _ranks(layout, passes.ended[BACKWARD, -1])
    spans = [
        Span(exchange, exchange.op, slice(None), first_s + own_s / exchange.count, last_s, wait_s, wait_s)
        for exchange, wait_s in zip(layout.blocking, waits_s, strict=True)
    ]
    if layout.spec.pp > 1:
        spans += _messages(layout, passes, early_s)
    if layout.gradients.axis.size > 1:
        backward_s = _ranks(layout, work_s[BACKWARD, -1])
        spans.append(_gradients(layout.gradients, last_s, backward_s, wire_s["dp"]))
        last_s = spans[-1].end_s

    arrival_s = last_s + work.saving_s
    end_s = layout.barrier.axis.latest(arrival_s) + wire_s["world"][:, :1]
    wait_s = end_s - arrival_s
    spans.append(Span(layout.barrier, layout.barrier.op, slice(None), arrival_s, end_s, wait_s, wait_s))
    return Timeline(spans, end_s[:, 0] + work.logging_s)


def _ranks(layout: Layout, by_stage: Floats) -> Floats:
    return layout.by_rank(by_stage.transpose(1, 0, 2))


def _inbound(layout: Layout, wire_s: Mapping[str, Floats], like: Floats) -> Floats:
    """Directions x steps x ranks: the wire time of what each rank receives from its neighbouring stage."""
    inbound_s = np.zeros((2, *like.shape))
    if layout.spec.pp > 1:
        hop = layout.stage_ranks
        inbound_s[FORWARD, :, hop:] = wire_s["forward"][:, :-hop]
        inbound_s[BACKWARD, :, :-hop] = wire_s["backward"][:, hop:]
    return inbound_s


def _messages(layout: Layout, passes: Passes, early_s: Floats) -> list[Span]:
    """Receives hold up compute. Sends run beside it, and last until the receiver has the data."""
    hop, exchange, spans = layout.stage_ranks, layout.activations, []
    lower, upper = (slice(None, -1), slice(None, -hop)), (slice(1, None), slice(hop, None))
    for direction, offset, senders, receivers in (
        (FORWARD, hop, lower, upper),
        (BACKWARD, -hop, upper, lower),
    ):
        arrived_s = passes.began[direction][:, receivers[0]]
        end_s = _ranks(layout, arrived_s[-1])
        for op, called_s, ranks, peer_offset in (
            ("send", passes.ended[direction][:, senders[0]], senders[1], offset),
            ("recv", passes.posted[direction][:, receivers[0]], receivers[1], -offset),
        ):
            duration_s = _ranks(layout, (arrived_s - called_s).sum(axis=0))
            duration_s -= early_s[direction][:, receivers[1]]
            blocked_s = duration_s if op == "recv" else np.zeros_like(duration_s)
            start_s = _ranks(layout, called_s[0])
            spans.append(Span(exchange, op, ranks, start_s, end_s, duration_s, blocked_s, peer_offset))
    return spans


def _gradients(exchange: Exchange, computed_s: Floats, backward_s: Floats, wire_s: Floats) -> Span:
    """Buckets fill during the last backward pass, and are reduced in turn beside it."""
    bucket_s = exchange.axis.latest(wire_s) / exchange.count
    still_to_fill: Ints = np.arange(exchange.count)[::-1]
    reduced_s, duration_s = np.zeros_like(computed_s), np.zeros_like(computed_s)
    for left in still_to_fill:
        entered_s = np.maximum(computed_s - backward_s * (left / exchange.count), reduced_s)
        reduced_s = exchange.axis.latest(entered_s) + bucket_s
        duration_s += reduced_s - entered_s
    start_s = computed_s - backward_s * (1 - 1 / exchange.count)
    return Span(exchange, exchange.op, slice(None), start_s, reduced_s, duration_s, reduced_s - computed_s)
