"""When each rank enters and leaves each operation, from own times, wire times and dependencies."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from laggard.sim.arrays import Floats
from laggard.sim.layout import Exchange, ParallelLayout
from laggard.sim.pipelining import BACKWARD, FORWARD, Passes, run_pipeline
from laggard.sim.singles import SingleOps, background_operations, layer_operations, messages
from laggard.sim.workload import Work

_PASS_SHARES = np.array([1 / 3, 2 / 3])
_ALL = slice(None)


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
    singles: Callable[[], SingleOps]
    peer_offset: int = 0
    """For sends and receives, the peer's rank less one's own."""


@dataclass(frozen=True)
class StepTimeline:
    spans: list[Span]
    step_s: Floats


def build_timeline(layout: ParallelLayout, work: Work, wire_s: Mapping[str, Floats]) -> StepTimeline:
    """`wire_s` holds, for each kind of traffic, each rank's time on the wire in each step."""
    own_s = work.compute_s + work.input_s + work.gc_s
    busy_s, waits_s = own_s, []
    for exchange in layout.blocking:
        done_s = exchange.axis.latest(busy_s) + exchange.axis.latest(wire_s[exchange.kind])
        waits_s.append(done_s - busy_s)
        busy_s = done_s
    block_s = layout.by_block(busy_s)
    inbound_s = _inbound(layout, wire_s, own_s)
    block_inbound_s = layout.by_block(inbound_s)
    work_s = np.einsum("d,psl,slm->dmpsl", _PASS_SHARES, block_s, work.microbatch_shares, order="C")
    passes = run_pipeline(work_s, block_inbound_s / layout.spec.microbatches)

    # A rank whose message or last exchange ends before its block's waits in the layer's first exchange.
    early_s = layout.by_rank(block_inbound_s) - inbound_s
    if waits_s:
        waits_s[0] += layout.by_rank(block_s) - busy_s + early_s.sum(axis=0)
    spans = [*_in_layers(layout, passes, own_s, waits_s), *_messages(layout, passes, early_s)]
    last_s = layout.by_rank(passes.ended[BACKWARD, -1])
    if layout.gradients.axis.size > 1:
        backward_s = layout.by_rank(work_s[BACKWARD, -1])
        spans.append(_gradients(layout.gradients, last_s, backward_s, wire_s["dp"]))
        last_s = spans[-1].end_s
    spans.append(_barrier(layout.barrier, last_s + work.saving_s, wire_s["world"]))
    return StepTimeline(spans, spans[-1].end_s[:, 0] + work.logging_s)


def _inbound(layout: ParallelLayout, wire_s: Mapping[str, Floats], like: Floats) -> Floats:
    """Directions x steps x ranks: the wire time of what each rank receives from its neighbouring stage."""
    inbound_s = np.zeros((2, *like.shape))
    if layout.spec.pp > 1:
        hop = layout.stage_ranks
        inbound_s[FORWARD, :, hop:] = wire_s["forward"][:, :-hop]
        inbound_s[BACKWARD, :, :-hop] = wire_s["backward"][:, hop:]
    return inbound_s


def _in_layers(
    layout: ParallelLayout, passes: Passes, own_s: Floats, waits_s: list[Floats]
) -> Iterator[Span]:
    first_s, last_s = layout.by_rank(passes.began[FORWARD, 0]), layout.by_rank(passes.ended[BACKWARD, -1])
    after_s = sum(waits_s, np.zeros_like(own_s))
    for exchange, wait_s in zip(layout.blocking, waits_s, strict=True):
        after_s = after_s - wait_s
        singles = partial(layer_operations, layout, passes, exchange.count, wait_s, after_s)
        yield Span(
            exchange, exchange.op, _ALL, first_s + own_s / exchange.count, last_s, wait_s, wait_s, singles
        )


def _messages(layout: ParallelLayout, passes: Passes, all_early_s: Floats) -> Iterator[Span]:
    """Receives hold up compute. Sends run beside it, and last until the receiver has the data."""
    if layout.spec.pp == 1:
        return
    hop = layout.stage_ranks
    earlier, later = (slice(None, -1), slice(None, -hop)), (slice(1, None), slice(hop, None))
    for direction, offset, (from_stages, senders), (to_stages, receivers) in (
        (FORWARD, hop, earlier, later),
        (BACKWARD, -hop, later, earlier),
    ):
        arrived_s, early_s = passes.began[direction][:, to_stages], all_early_s[direction][:, receivers]
        for op, called_s, ranks, peer_offset in (
            ("send", passes.ended[direction][:, from_stages], senders, offset),
            ("recv", passes.posted[direction][:, to_stages], receivers, -offset),
        ):
            duration_s = layout.by_rank((arrived_s - called_s).sum(axis=0)) - early_s
            yield Span(
                layout.activations,
                op,
                ranks,
                start_s=layout.by_rank(called_s[0]),
                end_s=layout.by_rank(arrived_s[-1]),
                duration_s=duration_s,
                blocked_s=duration_s * (op == "recv"),
                singles=partial(messages, layout, called_s, arrived_s, early_s, blocks=op == "recv"),
                peer_offset=peer_offset,
            )


def _gradients(exchange: Exchange, computed_s: Floats, backward_s: Floats, wire_s: Floats) -> Span:
    """Buckets fill during the last backward pass, and are reduced in turn beside it."""
    bucket_s = exchange.axis.latest(wire_s) / exchange.count
    starts_s: list[Floats] = []
    ends_s: list[Floats] = []
    for still_empty in reversed(range(exchange.count)):
        filled_s = computed_s - backward_s * (still_empty / exchange.count)
        starts_s.append(np.maximum(filled_s, ends_s[-1]) if ends_s else filled_s)
        ends_s.append(exchange.axis.latest(starts_s[-1]) + bucket_s)
    duration_s = np.subtract(sum(ends_s), sum(starts_s))
    singles = partial(background_operations, starts_s, ends_s, computed_s)
    return Span(
        exchange, exchange.op, _ALL, starts_s[0], ends_s[-1], duration_s, ends_s[-1] - computed_s, singles
    )


def _barrier(exchange: Exchange, arrival_s: Floats, wire_s: Floats) -> Span:
    end_s = exchange.axis.latest(arrival_s) + wire_s
    singles = partial(background_operations, [arrival_s], [end_s], arrival_s)
    return Span(exchange, exchange.op, _ALL, arrival_s, end_s, end_s - arrival_s, end_s - arrival_s, singles)
