"""One run of a job on fixed nodes: its steps under the faults, and how it stops."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from laggard.fabric.railx import RailX
from laggard.sim.arrays import Flags, Floats, Ints
from laggard.sim.counters import CounterModel, Load
from laggard.sim.faults import Fault, Levels
from laggard.sim.hardware import Hardware
from laggard.sim.layout import ParallelLayout
from laggard.sim.network import EmulatedNetwork, Wire
from laggard.sim.outbox import Outbox
from laggard.sim.positions import SequenceCounts, behind_rank, inside_collective
from laggard.sim.reporter import Reporter, RowWriter, StepBatch, sample_times
from laggard.sim.scenario import WIRE_KINDS, Scenario
from laggard.sim.stacks import standing_still
from laggard.sim.stops import CLOCK_JUMP_S, SIGTERM, last_words, pause_s
from laggard.sim.switching import switching_waits
from laggard.sim.timeline import build_timeline
from laggard.sim.traffic import Traffic
from laggard.sim.workload import WorkModel


@dataclass(frozen=True)
class SharedCluster:
    """What all jobs share."""

    scenario: Scenario
    hardware: Hardware
    network: EmulatedNetwork
    outbox: Outbox
    faults: list[Fault]


@dataclass(frozen=True)
class Stuck:
    fault: Fault
    rank: int
    step: int
    position: SequenceCounts
    odd_ops: dict[str, pl.Series]
    alive: Flags
    """The ranks that still send heartbeats."""
    ends_at_s: float
    resumes: bool
    """Otherwise the job times out then."""


class EmulatedAttempt:
    def __init__(
        self, shared: SharedCluster, layout: ParallelLayout, number: int, nodes: Ints, step: int, now_s: float
    ) -> None:
        scenario, hardware, name = shared.scenario, shared.hardware, layout.spec.name
        self._shared, self._layout = shared, layout
        self.number, self.first_step, self._started_s = number, step, now_s
        self.gpus = hardware.gpus_of(nodes)
        self.traffic = Traffic(layout, self.gpus, hardware.gpus_per_node, hardware.fabric)
        self.workload = WorkModel(scenario, layout, number, hardware.slowness[self.gpus])
        writer = RowWriter(shared.outbox, name, number)
        self.reporter = Reporter(scenario, hardware, layout, self.gpus, writer)
        self._counters = CounterModel(
            hardware, nodes, writer, scenario.seed, name, number, lag_s=scenario.telemetry.counters_lag_s
        )
        shared.network.carry(name, self.traffic)
        self.reporter.started(now_s)

    def ranks_under(self, fault: Fault) -> Ints:
        if fault.place.rank is not None:
            return np.array([fault.place.rank])
        return np.flatnonzero(np.isin(self.gpus, fault.place.gpus))

    def compute(self, steps: Ints, now_s: float, levels: Levels) -> tuple[StepBatch, Load]:
        since_start = steps - self.first_step
        work = self.workload.draw(steps, since_start, self._started_s)
        working_s, launching_s = work.compute_s - work.chores_s, work.chores_s.copy()
        for fault, level in levels:
            if fault.slows_compute:
                ranks = self.ranks_under(fault)
                before_s = work.compute_s[:, ranks]
                fault.slow_down(work, ranks, level)
                if fault.kind == "cpu" and fault.spec.counters:
                    launching_s[:, ranks] += work.compute_s[:, ranks] - before_s
        wires, wire_of_step = self._wires(levels, len(steps))
        wire_s = {
            kind: np.stack([wire.rank_s[kind] for wire in wires])[wire_of_step]
            * work.volume(kind)
            * work.wire_noise
            + latency_s
            for kind, latency_s in self.traffic.latency_s.items()
        }
        if isinstance(fabric := self._shared.hardware.fabric, RailX):
            waits_s = switching_waits(self._layout, fabric.settings, wires[0].turns, work.compute_s)
            wire_s |= {kind: wire_s[kind] + wait_s for kind, wait_s in waits_s.items()}
        timeline = build_timeline(self._layout, work, wire_s)
        bounds_s = np.concatenate([[now_s], timeline.step_s]).cumsum()
        idle_s = launching_s + work.input_s + work.gc_s + work.saving_s
        load = Load(working_s / timeline.step_s[:, None], idle_s / timeline.step_s[:, None])
        return StepBatch(steps, since_start, bounds_s, work, timeline, wires, wire_of_step), load

    def _wires(self, levels: Levels, steps: int) -> tuple[list[Wire], Ints]:
        """Each state of the network in these steps, and the state of each step."""
        on_wire = [(fault, level) for fault, level in levels if fault.kind in WIRE_KINDS]
        states = [
            tuple(fault.damage(level[row]) for fault, level in on_wire if level[row]) for row in range(steps)
        ]
        numbers = {state: number for number, state in enumerate(dict.fromkeys(states))}
        wires = [self._shared.network.wire(self._layout.spec.name, state) for state in numbers]
        return wires, np.array([numbers[state] for state in states])

    def report(self, batch: StepBatch, load: Load, levels: Levels) -> None:
        self.reporter.report(batch, self.traffic)
        every_s = self._shared.scenario.telemetry.counters_s
        times_s = sample_times(batch.bounds_s[0], batch.bounds_s[-1], every_s)
        rows, into_s = batch.locate(times_s)
        sampled = [(fault, level[rows]) for fault, level in levels]
        self._counters.sample_gpus(times_s, Load(load.working[rows], load.idle[rows]), sampled)

        nics, totals = self._counters.nics, self._shared.hardware.nic_sent
        per_step = np.stack([wire.nic_bytes[nics] for wire in batch.wires]).round()[batch.wire_of_step]
        after = totals[nics] + per_step.cumsum(axis=0)
        unsent = per_step[rows] * (1 - into_s / batch.timeline.step_s[rows])[:, None]
        self._counters.sample_nics(times_s, after[rows] - unsent, sampled, every_s)
        totals[nics] = after[-1]

    def get_stuck(self, fault: Fault, step: int, now_s: float) -> Stuck:
        layout, rank, odd_ops = self._layout, int(self.ranks_under(fault)[0]), {}
        if fault.kind not in ("network_hang", "mismatch"):
            position = behind_rank(layout, rank, int(fault.trait * layout.spec.microbatches))
        else:
            per_node = self._shared.hardware.gpus_per_node
            position, kind = inside_collective(layout, rank, fault.kind == "network_hang", per_node)
            if fault.kind == "mismatch":
                odd_ops[kind] = pl.Series(np.where(layout.ranks == rank, "all_gather", "all_reduce"))
        alive = ~self._silenced(fault, rank)
        if fault.kind == "crash":
            self._crash(fault, rank, now_s)
        elif fault.kind == "node_down":
            self._counters.dead_node = self._node_of(rank)
        seconds = pause_s(fault.spec)
        # The watchdogs of a suspended job are suspended too.
        resumes = seconds is not None and (seconds < layout.spec.timeout_s or fault.kind == "suspend")
        ends_at_s = now_s + (seconds if seconds and resumes else layout.spec.timeout_s)
        return Stuck(fault, rank, step, position, odd_ops, alive, ends_at_s, resumes)

    def _silenced(self, fault: Fault, rank: int) -> Flags:
        ranks, per_node = self._layout.ranks, self._shared.hardware.gpus_per_node
        is_crash = fault.kind == "crash"
        if fault.kind == "suspend":
            return np.ones(ranks.size, bool)
        if fault.kind == "node_down" or (is_crash and last_words(fault.spec).ends_siblings):
            return np.asarray(ranks // per_node == rank // per_node)
        return np.asarray((ranks == rank) & (is_crash or fault.spec.silent))

    def _crash(self, fault: Fault, rank: int, now_s: float) -> None:
        words = last_words(fault.spec)
        if words.message:
            self.reporter.crashed(np.array([rank]), now_s, words.message)
        if words.xid:
            self._counters.xids[int(self.gpus[rank])] = words.xid
        siblings = np.flatnonzero(self._silenced(fault, rank) & (self._layout.ranks != rank))
        if siblings.size:
            self.reporter.crashed(siblings, now_s + 1, SIGTERM)

    def _node_of(self, rank: int) -> int:
        return int(self.gpus[rank]) // self._shared.hardware.gpus_per_node

    def resume(self, stuck: Stuck) -> None:
        if stuck.fault.kind == "suspend":
            # The ranks wake in the step in which they were stopped.
            self._beat_stuck(replace(stuck, alive=~stuck.alive), np.array([stuck.ends_at_s]), timed_out=False)
        elif stuck.fault.kind == "clock_jump":
            self._shared.hardware.move_clock(self._node_of(stuck.rank), CLOCK_JUMP_S)

    def report_stuck(self, stuck: Stuck, start_s: float, end_s: float, lasting: list[Fault]) -> None:
        """Heartbeats and counters while nothing moves. `lasting` are the other faults that show meanwhile."""
        telemetry, waiting = self._shared.scenario.telemetry, stuck.position.waiting
        beats_s = sample_times(start_s, end_s, telemetry.heartbeat_s)
        if stuck.alive.any():
            self._beat_stuck(stuck, beats_s, timed_out=False)
            places = standing_still(stuck.fault.spec, stuck.rank, waiting[0])
            self.reporter.standing_stacks(beats_s, stuck.step, places, stuck.alive)
        times_s = sample_times(start_s, end_s, telemetry.counters_s)
        levels = [(fault, np.ones(len(times_s))) for fault in (stuck.fault, *lasting)]
        self._counters.sample_gpus(
            times_s, Load(np.zeros(waiting.shape), np.where(waiting, 0.0, 1.0)), levels
        )
        sent = self._shared.hardware.nic_sent[self._counters.nics]
        self._counters.sample_nics(times_s, sent, levels, telemetry.counters_s)

    def time_out(self, stuck: Stuck) -> float:
        """The watchdogs of the waiting ranks fire, and the launcher ends the job. Returns when."""
        self._beat_stuck(stuck, np.array([stuck.ends_at_s]), timed_out=True)
        message = f"Watchdog caught collective operation timeout after {self._layout.spec.timeout_s:g} s"
        waiting = np.flatnonzero(stuck.position.waiting[0] & stuck.alive)
        self.reporter.crashed(waiting, stuck.ends_at_s + 1, message)
        return stuck.ends_at_s + 2

    def _beat_stuck(self, stuck: Stuck, times_s: Floats, timed_out: bool) -> None:
        steps = np.full(len(times_s), stuck.step)
        self.reporter.beat(
            times_s,
            stuck.position,
            steps,
            steps - self.first_step,
            np.zeros_like(steps),
            alive=stuck.alive,
            own_phase=(stuck.rank, stuck.fault.spec.phase),
            timed_out=timed_out,
            odd_ops=stuck.odd_ops,
        )
