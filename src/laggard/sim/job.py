"""A job over all its attempts: it runs, gets stuck, times out, finishes and restarts."""

import math
from typing import Literal

import numpy as np

from laggard.schema.errors import LaggardError
from laggard.sim.arrays import Floats, Ints
from laggard.sim.attempt import EmulatedAttempt, SharedCluster, Stuck
from laggard.sim.faults import Fault, Levels
from laggard.sim.layout import ParallelLayout
from laggard.sim.scenario import JobSpec
from laggard.sim.truth_log import TruthLog

# Bounds on one batch of steps, and so on memory.
_RANK_SAMPLES_AT_ONCE = 1 << 18
_PASSES_AT_ONCE = 1 << 21
# A job sees other jobs' faults and ends only between batches of steps.
_STEPS_BESIDE_OTHERS = 16
_STEPS_BEFORE_RELAPSE = 10
_SAMPLED_STEPS = 8
_REQUEUED = "cancelled due to job requeue"


class EmulatedJob:
    def __init__(self, shared: SharedCluster, spec: JobSpec, nodes: Ints) -> None:
        self._shared, self.spec, self.name = shared, spec, spec.name
        self.nodes = nodes
        """Of the next attempt."""
        self.layout = ParallelLayout(spec, len(nodes) * shared.hardware.gpus_per_node)
        self.truth_log = TruthLog(shared, spec.name)
        self.state: Literal["running", "stuck", "stopped", "crashed", "finished"] = "running"
        self.time_s = 0.0
        """How far it has been worked out."""
        self.step = self.ticks = 0
        self._stuck: Stuck | None = None
        self._saving_s = spec.checkpoint_s / spec.checkpoint_every if spec.checkpoint_every else 0
        self.attempt = self._begin(0)
        self.step_s = self.attempt.workload.nominal_s
        """The mean of the latest ordinary steps."""

    def _begin(self, number: int) -> EmulatedAttempt:
        self.saved_s = self.time_s
        """When it wrote its last checkpoint, or began this attempt."""
        attempt = EmulatedAttempt(self._shared, self.layout, number, self.nodes, self.step, self.time_s)
        self.truth_log.begin(attempt)
        return attempt

    @property
    def active(self) -> bool:
        return self.state in ("running", "stuck")

    @property
    def checkpoint_step(self) -> int:
        """Where a restart begins."""
        every = self.spec.checkpoint_every
        return self.step // every * every if every else 0

    def ticks_at(self, time_s: Floats) -> Floats:
        return np.maximum(self.ticks + (time_s - self.time_s) / self.step_s * (self.state == "running"), 0)

    def stop(self, now_s: float) -> None:
        """As a scheduler does that requeues it. The step that is under way still ends."""
        self.time_s = max(self.time_s, now_s)
        if self.active:
            self._end("crashed" if self._stuck else "finished", None if self._stuck else _REQUEUED)
        self.state = "stopped"

    def restart(self, now_s: float, delay_s: float) -> None:
        self.stop(now_s)
        self.time_s += delay_s
        self.step, self.state, self._stuck = self.checkpoint_step, "running", None
        self.attempt = self._begin(self.attempt.number + 1)

    def advance(self, until_s: float) -> None:
        """Computes one batch of steps, which ends at most about a step after `until_s`."""
        if self._stuck:
            self._wait(self._stuck, until_s)
            return
        ahead = np.arange(
            self._steps_before_stop(math.ceil(min(self._steps_until(until_s), self._steps_at_once())))
        )
        if len(ahead):
            levels = self._levels(ahead)
            batch, load = self.attempt.compute(self.step + ahead, self.time_s, levels)
            self.attempt.report(batch, load, levels)
            ordinary = ~(batch.work.saving | batch.work.warming)
            if ordinary.any():
                self.step_s = float(batch.timeline.step_s[ordinary][-_SAMPLED_STEPS:].mean())
            if batch.work.saving.any():
                self.saved_s = float(batch.bounds_s[1:][batch.work.saving][-1])
            self._move(len(ahead), float(batch.bounds_s[-1]))

    def skip(self, until_s: float) -> None:
        """Like `advance` with no telemetry: a few sampled steps stand for all up to the next change."""
        if self._stuck:
            self.time_s = min(until_s, self._stuck.ends_at_s)
            self._wait(self._stuck, self.time_s)
            return
        saving_s = self._saving_s
        wanted = min(math.ceil((until_s - self.time_s) / (self.step_s + saving_s)), self._steps_to_change())
        if not (count := self._steps_before_stop(wanted)):
            return
        ahead = np.unique(np.linspace(0, count - 1, _SAMPLED_STEPS).astype(np.int64))
        batch, _ = self.attempt.compute(self.step + ahead, self.time_s, self._levels(ahead))
        self.step_s = float((batch.timeline.step_s - batch.work.saving_s[:, 0]).mean())
        count = min(count, math.ceil((until_s - self.time_s) / (self.step_s + saving_s)))
        self._move(count, self.time_s + count * (self.step_s + saving_s))

    def _move(self, steps: int, time_s: float) -> None:
        self.step, self.ticks, self.time_s = self.step + steps, self.ticks + steps, time_s
        if self.step >= self._shared.scenario.steps:
            self._end("finished")

    def _end(self, state: Literal["crashed", "finished"], message: str | None = None) -> None:
        self.state = state
        self.attempt.reporter.job_event(state, self.time_s, message)
        self._shared.network.carry(self.name, None)

    def _steps_until(self, until_s: float) -> float:
        """An underestimate that stops where steps may grow longer, so that commands take effect in time."""
        if until_s == math.inf:
            return math.inf if self.step > self.attempt.first_step else 1
        if self.step - self.attempt.first_step <= self.spec.warmup_steps:
            return 1
        steps = max(0.9 * (until_s - self.time_s) / self.step_s, 1)
        if every := self.spec.checkpoint_every:
            steps = min(steps, every - self.step % every)
        unsteady = [
            fault.factor
            for fault in self._shared.faults
            if not (fault.repaired or fault.stops_job)
            and fault.start < fault.owner.ticks + steps
            and (
                fault.owner.ticks < fault.start + fault.ramp + _SAMPLED_STEPS
                or fault.spec.shape == "intermittent"
            )
        ]
        return steps / max(unsteady, default=1)

    def check(self) -> None:
        """Refuses a job that its network cuts in two, or whose size is a typing error."""
        wire_s = self._shared.network.wire(self.name).connection_s.max(initial=0)
        if (days := (self.step_s + wire_s) / 86_400) > 1:
            raise LaggardError(
                f"job '{self.name}' would take {days:,.1f} days for a step; "
                "check its size against the speeds of the GPUs and links"
            )

    def _steps_at_once(self) -> float:
        layout, spec, scenario = self.layout, self.spec, self._shared.scenario
        telemetry = scenario.telemetry
        slowest = max((fault.factor for fault in self._shared.faults if fault.spec.factor), default=1)
        longest_s = self.step_s * slowest + self._saving_s
        rows = max(1, longest_s / min(telemetry.heartbeat_s, telemetry.counters_s))
        rows += (
            0 if telemetry.summed else sum(each.count for each in layout.exchanges) / len(layout.exchanges)
        )
        width = max(layout.world * rows, len(self.attempt.traffic.remote) / 4)
        passes = max(
            layout.world // layout.block * spec.microbatches, layout.world * spec.gradient_buckets // 4
        )
        most = min(_RANK_SAMPLES_AT_ONCE / width, _PASSES_AT_ONCE / passes)
        return min(most, _STEPS_BESIDE_OTHERS) if len(scenario.jobs) > 1 else most

    def _steps_to_change(self) -> int:
        """Until the warm-up ends, or a fault starts, grows by a part or ends."""
        coming: list[float] = [self.attempt.first_step + self.spec.warmup_steps - self.step]
        for fault in self._shared.faults:
            if not fault.repaired:
                marks = np.append(fault.start + fault.ramp * np.linspace(0, 1, 5), fault.end)
                ahead = (marks - self._ticks_for(fault, np.zeros(1, np.int64))) * fault.owner.step_s
                coming += (ahead / self.step_s).round(6).tolist()
        return math.ceil(min([self._shared.scenario.steps, *(steps for steps in coming if steps > 0)]))

    def _ticks_for(self, fault: Fault, ahead: Ints) -> Floats | Ints:
        if fault.owner is self:
            return self.ticks + ahead
        return fault.owner.ticks_at(self.time_s + ahead * self.step_s)

    def _levels(self, ahead: Ints) -> Levels:
        """Of the faults that slow these coming steps. Records them in the truth log."""
        levels = []
        for fault in self._shared.faults:
            if fault.stops_job:
                continue
            ticks = self._ticks_for(fault, ahead)
            if fault.repaired or ticks[-1] >= fault.end:
                self.truth_log.over(self.attempt, fault)
            if not fault.repaired and (level := fault.level(ticks)).any():
                self.truth_log.held(self.attempt, fault, self.step + ahead[level > 0])
                levels.append((fault, level))
        return levels

    def _steps_before_stop(self, wanted: int) -> int:
        """How many of the next steps will finish. If none, the job is now stuck."""
        count = min(wanted, self._shared.scenario.steps - self.step)
        for fault in filter(self._threatens, self._shared.faults):
            ahead = np.arange(count)
            ready = (self.step + ahead - self.attempt.first_step >= _STEPS_BEFORE_RELAPSE) | (
                not fault.strikes
            )
            struck = np.flatnonzero((fault.level(self._ticks_for(fault, ahead)) > 0) & ready)
            count = int(struck[0]) if len(struck) else count
            if not count:
                fault.strikes += 1
                if fault.kind != "clock_jump":
                    self.truth_log.held(self.attempt, fault, np.array([self.step]))
                self.state, self._stuck = "stuck", self.attempt.get_stuck(fault, self.step, self.time_s)
                break
        return count

    def _threatens(self, fault: Fault) -> bool:
        if not fault.stops_job or fault.repaired:
            return False
        if fault.place.rank is not None:
            return fault.owner is self and (fault.spec.repeats or not fault.strikes)
        return len(self.attempt.ranks_under(fault)) > 0

    def _wait(self, stuck: Stuck, until_s: float) -> None:
        telemetry = self._shared.scenario.telemetry
        beats = max(_RANK_SAMPLES_AT_ONCE // self.layout.world, 1)
        most_s = beats * min(telemetry.heartbeat_s, telemetry.counters_s)
        end_s = min(until_s, stuck.ends_at_s, self.time_s + most_s)
        now = np.zeros(1, np.int64)
        dead_nics = [
            fault
            for fault in self._shared.faults
            if fault.kind == "nic_failover"
            and not fault.repaired
            and fault.level(self._ticks_for(fault, now))[0]
        ]
        self.attempt.report_stuck(stuck, self.time_s, end_s, dead_nics)
        self.time_s = end_s
        if end_s >= stuck.ends_at_s and stuck.resumes:
            self.attempt.resume(stuck)
            self.state, self._stuck = "running", None
        elif end_s >= stuck.ends_at_s:
            self.time_s = self.attempt.time_out(stuck)
            self._end("crashed")
