"""An emulation as a scheduler's cluster, and the rounds in which its time moves."""

from collections.abc import Iterator, Sequence

import polars as pl

from laggard.fabric import RailXSettings, build_fabric
from laggard.fabric.build import build_railx
from laggard.health.schedulers.emulated import (
    ClusterModel,
    EmulatedScheduler,
    QueueEntry,
    QueueState,
    probe,
    with_spares,
)
from laggard.planner.railx.rewiring import bypass
from laggard.schema.errors import LaggardError
from laggard.schema.node_health import Measurement, Outcome, SweepReadings
from laggard.schema.plans import Plan
from laggard.schema.tables import Batch
from laggard.schema.wording import listed
from laggard.sim import Emulation, Scenario
from laggard.sim.hardware import fabric_of

# Two sweeps may run at once, and each borrows two nodes.
_SWEEP_PARTNERS = 4
_REFERENCE_NODES = 4
# Once no job runs, the policy has these pauses to give another order, and the longer ones if a node is out.
_PAUSES_S, _BACKOFFS_S = (10.0, 60.0), (600.0, 3600.0)
_STATES: dict[str, QueueState] = {"stopped": "queued", "crashed": "failed", "finished": "finished"}


def with_default_spares(scenario: Scenario) -> Scenario:
    """One for each fault and the partners of sweeps, as far as the fabric has room."""
    cluster = scenario.cluster
    if "spares" in cluster.model_fields_set:
        return scenario
    spares = len(scenario.faults) + _SWEEP_PARTNERS
    if scenario.fabric:
        spares = max(min(spares, len(build_fabric(scenario.fabric).nodes) - cluster.nodes), 0)
    return scenario.model_copy(update={"cluster": cluster.model_copy(update={"spares": spares})})


class ManagedCluster(ClusterModel):
    def __init__(self, emulation: Emulation, suffix: str = "") -> None:
        """`suffix` ends the jobs' names, in telemetry and in orders."""
        self.emulation, self.nodes, self._suffix = emulation, emulation.nodes, suffix
        self._started_s = dict.fromkeys(emulation.jobs, 0.0)
        self._nodes_of = {name: emulation.nodes_of(name) for name in emulation.jobs}
        """Where each job runs, or would."""
        self._quiet_rounds = 0
        self.fabric_settings = fabric_of(emulation.scenario)
        self._reference: list[Measurement] = []
        """From before the run, for a node that is swept with no peers."""
        if circuits := self.circuits:
            self.nodes = [name for name in self.nodes if name not in circuits.failed_nodes]
            self._reference = emulation.sweep(self.nodes[:_REFERENCE_NODES]).measurements()
        self.scheduler = EmulatedScheduler(self)

    @property
    def circuits(self) -> RailXSettings | None:
        """Of a RailX that has spare lines, and so bypasses a node where other fabrics swap it."""
        settings = self.fabric_settings
        return settings if isinstance(settings, RailXSettings) and settings.grid else None

    def next_round_s(self, usual_s: float, ordered: bool) -> float | None:
        """How far time may move before the policy looks again. None once nothing is left to happen.

        `ordered` says whether an order has come or been answered since the last round.
        """
        quiet = self.emulation.quiet
        self._quiet_rounds = self._quiet_rounds + 1 if quiet and not ordered else 0
        if not quiet:
            return usual_s
        if self._quiet_rounds < len(_PAUSES_S):
            return _PAUSES_S[self._quiet_rounds]
        if (end_s := self.scheduler.next_end_s) is not None:
            return end_s - self.clock_s() + 1
        is_out = any(machine.drain != "none" for machine in self.scheduler.machines().values())
        backoffs_s = _BACKOFFS_S[self._quiet_rounds - len(_PAUSES_S) :]
        return backoffs_s[0] if is_out and backoffs_s else None

    def advance(self, seconds: float) -> Iterator[Batch]:
        for batch in self.emulation.advance(seconds):
            yield Batch(batch.table, batch.rows.with_columns(pl.col("job") + self._suffix))
        self.scheduler.catch_up()

    def clock_s(self) -> float:
        return self._unix_s(self.emulation.now_s)

    def queue(self) -> dict[str, QueueEntry]:
        return {
            name + self._suffix: QueueEntry(
                self._nodes_of[name],
                "running" if job.active else _STATES[job.state],
                self._unix_s(self._started_s[name]),
                self._unix_s(job.saved_s) if job.spec.checkpoint_every else None,
            )
            for name, job in self.emulation.jobs.items()
        }

    def stop(self, job: str) -> None:
        self.emulation.stop(job.removesuffix(self._suffix))

    def start(self, job: str, free: Sequence[str]) -> str | None:
        name = job.removesuffix(self._suffix)
        before = self._nodes_of[name]
        if (circuits := self.circuits) and not set(before) <= set(free):
            return self._start_on_new_circuits(name, free, circuits)
        if (nodes := with_spares(before, free)) is None:
            return None
        swaps = [f"{new} for {old}" for old, new in zip(before, nodes, strict=True) if old != new]
        return f"{self._restart(name, nodes)}, {f'with {listed(swaps)}' if swaps else 'on the same nodes'}"

    def sweep(self, nodes: Sequence[str], seconds: float) -> SweepReadings:
        """A node that RailX has bypassed has no circuit to a partner, so it is tested alone."""
        wired = set(self.nodes)
        if self.circuits:
            fabric = build_railx(self.circuits)
            wired = {fabric.nodes[number] for number in fabric.wired.ravel().tolist()}

        def measure(
            alone: Sequence[str], pairs: Sequence[tuple[str, str]], by_rail: bool
        ) -> list[Measurement]:
            joined = [pair for pair in pairs if wired.issuperset(pair)]
            return self.emulation.sweep(alone, joined, seconds, by_rail).measurements()

        return SweepReadings(probe(measure, nodes), self._reference)

    def repair_s(self, repair: str) -> float:
        return self.emulation.scenario.cluster.repair_s

    def repair(self, node: str, repair: str) -> None:
        self.emulation.repair(node)

    def apply_plan(self, plan: Plan) -> Outcome:
        try:
            self.emulation.apply_plan(plan.flows)
        except LaggardError as error:
            return Outcome("failed", f"the plan does not fit the emulator's fabric: {error}")
        return Outcome("done", "applied in the emulator")

    def _start_on_new_circuits(self, name: str, free: Sequence[str], circuits: RailXSettings) -> str | None:
        emulation = self.emulation
        running = [other for other, job in emulation.jobs.items() if job.active]
        usable = set(free).union(*(self._nodes_of[other] for other in running))
        try:
            rewiring = bypass(build_railx(circuits), set(emulation.nodes) - usable)
        except LaggardError:
            return None
        moved = [other for other in running if not rewiring.moves.keys().isdisjoint(self._nodes_of[other])]
        for other in moved:
            emulation.stop(other)
        emulation.rewire(rewiring.settings)
        self.fabric_settings = rewiring.settings
        self._nodes_of = {
            job: [rewiring.moves.get(n, n) for n in nodes] for job, nodes in self._nodes_of.items()
        }
        for other in moved:
            self._restart(other, self._nodes_of[other])
        others = f" That also restarts {listed(moved)}." if moved else ""
        return f"{self._restart(name, self._nodes_of[name])}, on new circuits. {rewiring.summary()}{others}"

    def _restart(self, name: str, nodes: Sequence[str]) -> str:
        emulation = self.emulation
        emulation.restart(name, emulation.scenario.cluster.restart_s, nodes)
        self._started_s[name], self._nodes_of[name] = emulation.now_s, list(nodes)
        attempt = emulation.jobs[name].attempt
        return f"resumes from step {attempt.first_step} as attempt {attempt.number}"

    def _unix_s(self, emulated_s: float) -> float:
        return self.emulation.epoch_ns / 1e9 + emulated_s
