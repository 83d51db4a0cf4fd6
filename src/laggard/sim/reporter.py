"""An attempt's own telemetry: layout, events, steps, collectives, heartbeats and transfers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from laggard.sim import stacks
from laggard.sim.arrays import Flags, Floats, Ints, nanoseconds, stream
from laggard.sim.hardware import Hardware
from laggard.sim.layout import ParallelLayout
from laggard.sim.network import Wire
from laggard.sim.outbox import Outbox
from laggard.sim.positions import MESSAGES, SequenceCounts, while_running
from laggard.sim.sampling import StepPicker
from laggard.sim.scenario import Scenario
from laggard.sim.timeline import StepTimeline
from laggard.sim.traffic import PIPELINE_TRAFFIC, Traffic
from laggard.sim.workload import Work

_PHASES = pl.Series(["train", "warmup", "checkpoint"])
_HEARTBEAT_SPREAD_S = 0.2
_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class StepBatch:
    """Consecutive steps, computed together."""

    steps: Ints
    since_start: Ints
    bounds_s: Floats
    """When each step starts, and when the last one ends."""
    work: Work
    timeline: StepTimeline
    wires: Sequence[Wire]
    wire_of_step: Ints

    @property
    def phases(self) -> Ints:
        return np.where(self.work.saving, 2, self.work.warming)

    def locate(self, times_s: Floats) -> tuple[Ints, Floats]:
        """The row of the step that holds each time, and how far into it that is."""
        rows = np.searchsorted(self.bounds_s[1:-1], times_s, side="right")
        return rows, times_s - self.bounds_s[rows]


def sample_times(start_s: float, end_s: float, every_s: float) -> Floats:
    return np.arange(math.ceil(start_s / every_s), math.ceil(end_s / every_s), dtype=np.float64) * every_s


class RowWriter:
    """Posts an attempt's rows, given as columns that broadcast to samples x entities."""

    def __init__(self, outbox: Outbox, job: str, attempt: int) -> None:
        self.wants = outbox.wants
        self._outbox = outbox
        self._whose = pl.lit(job).alias("job"), pl.lit(attempt).alias("attempt")

    def post(self, slot: str, shape: tuple[int, int], due_s: Floats | float, **columns: Any) -> None:
        """A column is an array, a value for all rows, a Series by entity or by row, or None for none."""
        if not shape[0] * shape[1]:
            return
        full, constant = {}, list(self._whose)
        for name, column in columns.items():
            if isinstance(column, np.ndarray):
                full[name] = pl.Series(np.broadcast_to(column, shape).ravel())
            elif isinstance(column, pl.Series):
                by_row = len(column) == shape[0] * shape[1]
                full[name] = column if by_row else column.gather(np.tile(np.arange(shape[1]), shape[0]))
            elif column is not None:
                constant.append(pl.lit(column).alias(name))
        self._outbox.post(
            slot, pl.DataFrame(full).with_columns(constant), np.broadcast_to(due_s, shape).ravel()
        )


class Reporter:
    def __init__(
        self, scenario: Scenario, hardware: Hardware, layout: ParallelLayout, gpus: Ints, writer: RowWriter
    ) -> None:
        self._telemetry, self._hardware, self._layout = scenario.telemetry, hardware, layout
        self._gpus, self._nodes, self._writer = gpus, gpus // hardware.gpus_per_node, writer
        self._seed, self._timed = scenario.seed, StepPicker(scenario.telemetry.timed_every, layout)
        spread_s = min(_HEARTBEAT_SPREAD_S, self._telemetry.heartbeat_s / 2)
        self._beat_delay_s = stream(scenario.seed, layout.spec.name, "beats").uniform(
            0, spread_s, layout.world
        )

    def started(self, now_s: float) -> None:
        hardware, layout, shape = self._hardware, self._layout, (1, self._layout.world)
        self._writer.post(
            "ranks",
            shape,
            now_s,
            rank=layout.ranks,
            node=hardware.node_names.gather(self._nodes),
            gpu=self._gpus % hardware.gpus_per_node,
            gpu_uuid=pl.Series(hardware.uuids(self._gpus)),
            nic=hardware.nic_of(self._gpus) % hardware.nics_per_node,
            role="stage" + pl.Series(layout.stage).cast(pl.String) if self._telemetry.roles else None,
        )
        for exchange in layout.exchanges:
            kind = None if exchange is layout.barrier else exchange.kind
            self._writer.post(
                "groups", shape, now_s, group=exchange.axis.group_names, rank=layout.ranks, kind=kind
            )
        self.job_event("started", now_s)

    def job_event(self, event: str, now_s: float, message: str | None = None) -> None:
        time_ns = self._hardware.clock_ns(self._nodes[:1], now_s)
        slot = "started" if event == "started" else "ended"
        self._writer.post(
            slot, (1, 1), now_s, time_ns=time_ns, event=event, world_size=self._layout.world, message=message
        )

    def crashed(self, ranks: Ints, now_s: float, message: str) -> None:
        due_s = now_s + self._beat_delay_s[ranks]
        time_ns = self._hardware.clock_ns(self._nodes[ranks], due_s)
        self._writer.post(
            "ended", (1, len(ranks)), due_s, time_ns=time_ns, event="crashed", rank=ranks, message=message
        )

    def report(self, batch: StepBatch, traffic: Traffic) -> None:
        wants = self._writer.wants
        origin_ns = self._hardware.clock_ns(self._nodes, batch.bounds_s[:, None])
        own_s = batch.work.compute_s + batch.work.input_s
        timed = self._timed.choose(batch.steps, batch.since_start, batch.timeline.step_s, own_s)
        if wants("steps"):
            self._steps(batch, origin_ns, timed)
        if wants("collectives"):
            self._collectives(batch, origin_ns[:-1], timed)
        if wants("transfers"):
            self._transfers(batch, origin_ns[:-1], traffic)
        if wants("stacks"):
            self._stacks(batch, origin_ns[1:])
        if wants("progress"):
            times_s = sample_times(batch.bounds_s[0], batch.bounds_s[-1], self._telemetry.heartbeat_s)
            rows, into_s = batch.locate(times_s)
            if len(rows):
                into_s = into_s[:, None] + self._beat_delay_s
                position = while_running(self._layout, batch.timeline, rows, into_s)
                self.beat(times_s, position, batch.steps[rows], batch.since_start[rows], batch.phases[rows])

    def _phases(self, phases: Ints, width: int) -> pl.Series | None:
        return _PHASES.gather(np.repeat(phases, width)) if self._telemetry.phases else None

    def _steps(self, batch: StepBatch, bounds_ns: Ints, timed: Flags) -> None:
        work = batch.work
        own_s = {"compute_ns": work.compute_s + work.saving_s, "input_ns": work.input_s, "gc_ns": work.gc_s}
        untimed = np.flatnonzero(np.repeat(~timed, self._layout.world))
        timers = {name: pl.Series(nanoseconds(s).ravel()).scatter(untimed, None) for name, s in own_s.items()}
        self._writer.post(
            "steps",
            (len(batch.steps), self._layout.world),
            batch.bounds_s[1:, None],
            rank=self._layout.ranks,
            step=batch.steps[:, None],
            start_ns=bounds_ns[:-1],
            end_ns=bounds_ns[1:],
            duration_ns=np.diff(bounds_ns, axis=0),
            tokens=work.tokens if self._telemetry.tokens else None,
            phase=self._phases(batch.phases, self._layout.world),
            **(timers if self._telemetry.compute_ns else {}),
        )

    def _stacks(self, batch: StepBatch, ends_ns: Ints) -> None:
        is_reported = (batch.steps * _GOLDEN_RATIO % 1 * stacks.STEPS_PER_REPORT < 1) & ~batch.work.warming
        for row in np.flatnonzero(is_reported).tolist():
            step, name = int(batch.steps[row]), self._layout.spec.name
            samples = stacks.draw_samples(
                batch.work, row, batch.timeline.step_s[row], self._seed, name, "stacks", step
            )
            ranks, places = np.nonzero(samples)
            self._writer.post(
                "stacks",
                (1, len(ranks)),
                batch.bounds_s[row + 1],
                rank=ranks,
                time_ns=ends_ns[row, ranks],
                stack=stacks.TEXTS.gather(places),
                samples=samples[ranks, places],
                step=step,
            )

    def standing_stacks(self, times_s: Floats, step: int, places: Ints, alive: Flags) -> None:
        """Where the ranks `alive` stand, as places in `stacks.TEXTS`."""
        ranks = np.flatnonzero(alive)
        due_s = times_s[:, None] + self._beat_delay_s[ranks]
        self._writer.post(
            "stacks",
            (len(times_s), len(ranks)),
            due_s,
            rank=ranks,
            time_ns=self._hardware.clock_ns(self._nodes[ranks], due_s),
            stack=stacks.TEXTS.gather(places[ranks]),
            step=step,
        )

    def _collectives(self, batch: StepBatch, origin_ns: Ints, timed: Flags) -> None:
        summed = self._telemetry.summed
        for span in batch.timeline.spans:
            exchange, ranks = span.exchange, self._layout.ranks[span.ranks]
            count = exchange.count if summed else 1
            rows, done = np.divmod(np.arange(0, len(batch.steps) * exchange.count, count), exchange.count)
            rows, done = rows[timed[rows]], done[timed[rows]]
            if summed:
                sums_s = span.start_s, span.end_s, span.duration_s, span.blocked_s
                start_s, end_s, duration_s, blocked_s = (times_s[rows] for times_s in sums_s)
            else:
                start_s, end_s, blocked_s = (times_s[done, rows] for times_s in span.singles())
                duration_s = end_s - start_s
            self._writer.post(
                "collectives",
                (len(rows), len(ranks)),
                batch.bounds_s[rows + 1, None],
                group=exchange.axis.group_names[span.ranks],
                seq=(batch.since_start[rows] * exchange.count + done + 1)[:, None],
                rank=ranks,
                op=span.op,
                start_ns=origin_ns[rows, span.ranks] + nanoseconds(start_s),
                end_ns=origin_ns[rows, span.ranks] + nanoseconds(end_s),
                count=count,
                duration_ns=nanoseconds(duration_s),
                blocked_ns=nanoseconds(blocked_s) if self._telemetry.blocked_ns else None,
                bytes=(exchange.op_bytes * count * batch.work.volume(exchange.kind)[rows]).astype(np.int64),
                step=batch.steps[rows, None],
                peer=ranks + span.peer_offset if span.peer_offset else None,
            )

    def _transfers(self, batch: StepBatch, origin_ns: Ints, traffic: Traffic) -> None:
        layout, work = self._layout, batch.work
        ends_s = np.zeros_like(work.compute_s)
        for span in batch.timeline.spans:
            if span.op == "recv" or span.exchange is layout.barrier:
                continue
            kind = PIPELINE_TRAFFIC[span.peer_offset < 0] if span.peer_offset else span.exchange.kind
            picked = np.flatnonzero(traffic.kind[traffic.remote] == kind)
            rows = traffic.remote[picked]
            src, scale = traffic.src[rows], work.volume(kind)
            ends_s[:, span.ranks] = span.end_s
            wire_s = np.stack([wire.connection_s[rows] for wire in batch.wires])[batch.wire_of_step]
            sizes = np.stack([wire.bytes[rows] for wire in batch.wires])[batch.wire_of_step]
            self._writer.post(
                "transfers",
                (len(batch.steps), len(rows)),
                batch.bounds_s[1:, None],
                src_rank=src,
                dst_rank=traffic.dst[rows],
                connection=kind + pl.Series(traffic.lane[rows]).cast(pl.String),
                time_ns=origin_ns[:, src] + nanoseconds(ends_s[:, src]),
                bytes=(sizes * scale).astype(np.int64),
                duration_ns=nanoseconds(wire_s * scale * work.wire_noise[:, src]).clip(1),
                step=batch.steps[:, None],
                path=self._paths(batch, picked) if self._telemetry.paths else None,
            )

    @staticmethod
    def _paths(batch: StepBatch, picked: Ints) -> pl.Series:
        known = pl.concat([wire.paths.gather(picked) for wire in batch.wires], rechunk=True)
        return known.gather((batch.wire_of_step[:, None] * len(picked) + np.arange(len(picked))).ravel())

    def beat(
        self,
        times_s: Floats,
        position: SequenceCounts,
        steps: Ints,
        since_start: Ints,
        phases: Ints,
        *,
        alive: Flags | None = None,
        own_phase: tuple[int, str | None] = (0, None),
        timed_out: bool = False,
        odd_ops: Mapping[str, pl.Series] | None = None,
    ) -> None:
        """Heartbeats of the ranks `alive`. `odd_ops` gives, by kind of group, what each rank called.

        `own_phase` is a rank, and a phase that it alone is in.
        """
        layout = self._layout
        ranks = layout.ranks if alive is None else np.flatnonzero(alive)
        due_s = times_s[:, None] + self._beat_delay_s[ranks]
        labels, (apart, its_phase) = self._phases(phases, len(ranks)), own_phase
        if labels is not None and its_phase:
            labels = labels.scatter(np.flatnonzero(np.tile(ranks == apart, len(times_s))), its_phase)
        shared = {
            "rank": ranks,
            "time_ns": self._hardware.clock_ns(self._nodes[ranks], due_s),
            "step": steps[:, None],
            "phase": labels,
        }

        def post(group: pl.Series, per_step: Ints | int, keys: Sequence[str], op: object, p2p: bool) -> None:
            entered, finished = (
                since_start[:, None] * per_step + sum(counts[key][:, ranks] for key in keys)
                for counts in (position.entered, position.finished)
            )
            self._writer.post(
                "progress",
                (len(times_s), len(ranks)),
                due_s,
                group=group.gather(ranks),
                entered_seq=entered,
                finished_seq=finished,
                p2p=p2p,
                op=op,
                timed_out=timed_out and entered > finished,
                **shared,
            )

        for exchange in layout.collectives:
            op = odd_ops[exchange.kind].gather(ranks) if odd_ops and exchange.kind in odd_ops else exchange.op
            post(exchange.axis.group_names, exchange.count, [exchange.kind], op, p2p=False)
        if layout.spec.pp > 1:
            neighbours = (layout.stage > 0).astype(np.int64) + (layout.stage < layout.spec.pp - 1)
            receiving = (position.pending("recv") & ~position.pending("send"))[:, ranks]
            ops = pl.Series(MESSAGES).gather(receiving.ravel().astype(np.int64))
            groups = layout.activations.axis.group_names
            post(groups, 0, [], None, p2p=False)
            post(groups, 2 * layout.activations.count * neighbours[ranks], MESSAGES, ops, p2p=True)
