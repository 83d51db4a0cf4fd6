"""A running cluster: it yields telemetry, and takes commands in between."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
import polars as pl

from laggard.fabric import RailXSettings
from laggard.fabric.build import build_railx, expand_hosts
from laggard.fabric.clos import Clos
from laggard.fabric.railx import RailX
from laggard.files.rows import located
from laggard.schema.errors import LaggardError
from laggard.schema.plans import Plan
from laggard.schema.tables import Batch
from laggard.schema.truth import Truth
from laggard.sim.arrays import Ints, stream
from laggard.sim.attempt import SharedCluster
from laggard.sim.faults import Fault
from laggard.sim.hardware import Hardware
from laggard.sim.job import EmulatedJob
from laggard.sim.network import EmulatedNetwork, Pin
from laggard.sim.outbox import Outbox
from laggard.sim.placing import Placer
from laggard.sim.scenario import FaultSpec, Scenario
from laggard.sim.sweep import Sweep, run_sweep

EPOCH_NS = 1_767_600_000 * 10**9
"""2026-01-05 08:00 UTC. It is fixed so that a seed always gives the same telemetry."""
_DEFAULT_START = 0.4


class Emulation:
    def __init__(self, scenario: Scenario, epoch_ns: int = EPOCH_NS) -> None:
        self.scenario, self.epoch_ns = scenario, epoch_ns
        self.now_s = 0.0
        """Emulated seconds since the start. Every row that exists by now has been yielded."""
        try:
            self._build(epoch_ns)
        except LaggardError as error:
            raise LaggardError(f"{scenario.source}: {error}") from None

    def _build(self, epoch_ns: int) -> None:
        scenario = self.scenario
        hardware = self._hardware = Hardware(scenario, epoch_ns)
        network = EmulatedNetwork(hardware, scenario.cluster.nvlink_gbps)
        self._shared = SharedCluster(
            scenario, hardware, network, Outbox(scenario.telemetry, scenario.seed), []
        )
        self._placer = Placer(hardware, network)
        self._sweeps = stream(scenario.seed, "sweeps")
        self.nodes: list[str] = hardware.node_names.to_list()
        self.jobs = {
            spec.name: EmulatedJob(self._shared, spec, nodes)
            for spec, nodes in zip(scenario.jobs, self._first_nodes(), strict=True)
        }
        for job in self.jobs.values():
            job.check()
        # Faults come first, so that a seed puts them in the same places with a plan and without.
        self._add_scheduled_faults()
        if scenario.plan is not None:
            with located("the plan"):
                self._follow(scenario.plan)

    def _follow(self, plan: Plan) -> None:
        self.apply_plan(plan.flows)
        ends = ["src", "src_nic", "dst", "dst_nic"]
        if self.connections().join(plan.flows, on=ends, how="semi").is_empty():
            raise LaggardError("it has none of the jobs' connections; plan the same layout on the same hosts")

    def _first_nodes(self) -> list[Ints]:
        """Jobs that name no hosts take, in order, the nodes that the others leave."""
        hardware, jobs = self._hardware, self.scenario.jobs
        named = [[hardware.node_number(name) for name in expand_hosts(job.hosts or ())] for job in jobs]
        taken = Counter(node for nodes in named for node in nodes)
        for node in taken:
            if taken[node] > 1 or node not in hardware.order:
                raise LaggardError(
                    f"hosts: {self.nodes[node]} {'is named twice' if taken[node] > 1 else 'has failed'}"
                )
        free = (node for node in hardware.order.tolist() if node not in taken)
        counts = self.scenario.job_nodes()
        return [
            np.array(nodes or list(islice(free, count))) for nodes, count in zip(named, counts, strict=True)
        ]

    def _add_scheduled_faults(self) -> None:
        """Those that name their node come first, so that the others can avoid it."""
        taken: set[int] = set()
        numbered = enumerate(self.scenario.faults)
        for number, spec in sorted(numbered, key=lambda item: item[1].node is None and item[1].rank is None):
            try:
                self._add_fault(spec, 0 if spec.shape == "chronic" else _DEFAULT_START, taken)
            except LaggardError as error:
                raise LaggardError(f"faults.{number}: {error}") from None

    @property
    def quiet(self) -> bool:
        """No job runs, and all telemetry has been yielded."""
        return not (self._active() or self._shared.outbox.last_due_s)

    def batches(self, every_s: float | None = None) -> Iterator[Batch]:
        """All telemetry to the end of the jobs, in large batches, or in one per table for every `every_s`.

        While a batch is being handled, `now_s` is the time at which its last row exists.
        """
        outbox = self._shared.outbox
        while not self.quiet:
            if every_s:
                yield from self.advance(every_s)
                continue
            if self._active():
                self._earliest().advance(math.inf)
            yield from self._release(min((job.time_s for job in self._active()), default=outbox.last_due_s))

    def advance(self, seconds: float) -> Iterator[Batch]:
        """The telemetry of the next `seconds`. Time moves only as the iterator is used."""
        until_s = self.now_s + seconds
        while self._active() and (job := self._earliest()).time_s < until_s:
            job.advance(until_s)
            if len(self.jobs) == 1 and job.time_s < until_s:
                yield from self._release(job.time_s)
        yield from self._release(until_s)

    def skip(self, seconds: float) -> None:
        """Lets time pass with no telemetry but events. Jobs go on as fast as their faults allow."""
        self.now_s += seconds
        while self._active() and (job := self._earliest()).time_s < self.now_s:
            job.skip(self.now_s)

    def truth(self) -> list[Truth]:
        """The faults that have affected jobs so far, and their look-alikes."""
        return [truth for job in self.jobs.values() for truth in job.truth_log.truths()]

    def nodes_of(self, job: str) -> list[str]:
        """In rank order."""
        return [self.nodes[node] for node in self._job(job).nodes]

    def inject(self, spec: FaultSpec) -> None:
        """Adds a fault, also on an idle node. Its `start` and `end` count from now."""
        self._add_fault(spec, 0, set())

    def repair(self, node: str) -> None:
        """Ends the faults of a node that have begun."""
        for fault in self._faults_on(node):
            fault.repaired = fault.start <= fault.owner.ticks

    def stop(self, job: str) -> None:
        """Ends the attempt. The job waits for a restart."""
        self._unfinished(job).stop(self.now_s)

    def restart(self, job: str, delay_s: float = 0, nodes: Sequence[str] | None = None) -> None:
        """Ends the attempt, and after the delay starts another from the last checkpoint."""
        restarted = self._unfinished(job)
        if nodes is not None:
            restarted.nodes = np.array([self._hardware.node_number(node) for node in nodes])
        restarted.restart(self.now_s, delay_s)

    @property
    def fabric(self) -> Clos | RailX:
        """A copy, without what the faults do to it."""
        return self._shared.network.healthy_fabric()

    def rewire(self, settings: RailXSettings) -> None:
        """Sets other circuits on the same RailX. First stop the jobs that must move. A plan lapses."""
        old, new = self._hardware.fabric, build_railx(settings)
        if not isinstance(old, RailX) or (old.nodes, old.port_link.shape) != (new.nodes, new.port_link.shape):
            raise LaggardError("only the circuits of a RailX can change, and not its nodes or ports")
        self._hardware.fabric = new
        self._shared.network.take_fabric()
        for fault in self._shared.faults:
            links = old.links_in(new, np.array(fault.place.links, np.int64)).tolist()
            names = tuple(map(new.link_name, links)) if fault.place.link_names else ()
            fault.place = replace(fault.place, links=tuple(links), link_names=names)

    def connections(self) -> pl.DataFrame:
        """The running jobs' connections between nodes, with their bytes and healthy wire time per step."""
        hardware, frames = self._hardware, []
        for job in self._active():
            traffic = job.attempt.traffic
            rows = traffic.remote
            columns: dict[str, object] = {
                "job": job.name,
                "kind": pl.Series(traffic.kind[rows], dtype=pl.String),
            }
            for end, gpus in (("src", traffic.src_gpu[rows]), ("dst", traffic.dst_gpu[rows])):
                nodes, nics = np.divmod(hardware.nic_of(gpus), hardware.nics_per_node)
                columns |= {end: hardware.node_names.gather(nodes), f"{end}_nic": nics}
            wire_s = self._shared.network.wire(job.name).connection_s[rows]
            frames.append(
                pl.DataFrame({**columns, "bytes": traffic.bytes[rows].astype(np.int64), "seconds": wire_s})
            )
        return pl.concat(frames) if frames else pl.DataFrame()

    def apply_plan(self, flows: pl.DataFrame) -> None:
        """Pins connections to a plan, and frees all others. One whose path is down falls back to ECMP."""
        hardware, pins = self._hardware, defaultdict(list)
        nic, weight = range(hardware.nics_per_node), pl.col("weight")
        usable = (
            pl.col("src_nic").is_in(nic) & pl.col("dst_nic").is_in(nic) & weight.is_finite() & (weight > 0)
        )
        for flow in flows.filter(~usable).head(1).iter_rows(named=True):
            raise LaggardError(
                f"the connection from {flow['src']} to {flow['dst']} needs NICs from 0 to {nic[-1]} "
                "and a weight above 0"
            )
        for flow in flows.iter_rows(named=True):
            src, dst = (
                hardware.node_number(flow[end]) * hardware.nics_per_node + flow[f"{end}_nic"]
                for end in ("src", "dst")
            )
            pins[src, dst].append(Pin(tuple((flow["path"] or ())[1:-1]), flow["source_port"], flow["weight"]))
        self._shared.network.pin(dict(pins))

    def sweep(
        self,
        nodes: Sequence[str],
        pairs: Sequence[tuple[str, str]] = (),
        seconds: float = 3600,
        by_rail: bool = False,
    ) -> Sweep:
        """Tests `nodes` alone and `pairs` together, from now. It does not move the emulation's time.

        The pairs go one after another on all rails, or with `by_rail` all at once on one rail at a time.
        """
        number = self._hardware.node_number
        alone = np.array([number(node) for node in nodes], np.int64)
        together = [(number(first), number(second)) for first, second in pairs]
        return run_sweep(self._shared, alone, together, self.now_s, seconds, self._sweeps, by_rail)

    def _release(self, until_s: float) -> Iterator[Batch]:
        self.now_s = max(self.now_s, until_s)
        return self._shared.outbox.release(self.now_s)

    def _active(self) -> list[EmulatedJob]:
        return [job for job in self.jobs.values() if job.active]

    def _earliest(self) -> EmulatedJob:
        return min(self._active(), key=lambda job: job.time_s)

    def _job(self, name: str) -> EmulatedJob:
        if name not in self.jobs:
            raise LaggardError(f"there is no job '{name}' (there is {', '.join(self.jobs)})")
        return self.jobs[name]

    def _unfinished(self, name: str) -> EmulatedJob:
        if self._job(name).state == "finished":
            raise LaggardError(f"job '{name}' has finished")
        return self._job(name)

    def _owner(self, spec: FaultSpec) -> EmulatedJob:
        """The job that the fault names, else the one on its node, else the first."""
        if spec.job is not None:
            return self._job(spec.job)
        node = None if spec.node is None else self._hardware.node_number(spec.node)
        return next((job for job in self.jobs.values() if node in job.nodes), next(iter(self.jobs.values())))

    def _faults_on(self, node: str) -> list[Fault]:
        gpus = self._hardware.gpus_of(np.array([self._hardware.node_number(node)]))
        return [f for f in self._shared.faults if not f.repaired and np.isin(f.place.gpus, gpus).any()]

    def _add_fault(self, spec: FaultSpec, default_start: float, taken: set[int]) -> None:
        owner, rng = self._owner(spec), stream(self.scenario.seed, "fault", len(self._shared.faults))
        place = self._placer.place(spec, owner, taken, rng)
        start = self.scenario.step_at(default_start if spec.start is None else spec.start)
        fault = Fault(spec, place, owner, start, self.scenario, rng)
        if spec.kind == "link_down" and owner.active:
            self._shared.network.wire(
                owner.name, (fault.damage(1),)
            )  # Refuses now one that would cut a job in two.
        gpus = place.gpus if place.rank is None else owner.attempt.gpus[[place.rank]]
        taken.update((gpus // self._hardware.gpus_per_node).tolist())
        self._shared.faults.append(fault)
