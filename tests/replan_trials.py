"""An emulated job whose telemetry reaches a server's store, and whose traffic follows that server's plans."""

from statistics import median

from laggard.health.schedulers.base import Scheduler
from laggard.pipeline import Pipeline
from laggard.schema.config import Config
from laggard.schema.config.policy import PolicyConfig
from laggard.schema.node_health import Outcome
from laggard.service.context import Service
from laggard.service.replanning import Replanner
from laggard.sim import Emulation, Scenario
from laggard.sim.emulation import EPOCH_NS
from laggard.store.replans import replans
from tests.network_trials import STOCK_TABLES, as_recorded


class Network(Scheduler):
    """It takes plans and nothing else, so that no drain or restart hides what they do."""

    applies_plans = True

    def __init__(self, emulation):
        self.emulation, self.applied = emulation, []

    def machines(self):
        return {}

    def carry_out(self, action):
        return Outcome("failed")

    def apply_plan(self, plan):
        self.emulation.apply_plan(plan.flows)
        self.applied.append(plan.id)
        return Outcome("done")

    def now_s(self):
        return EPOCH_NS / 1e9 + self.emulation.now_s


class Replanned:
    def __init__(self, store, scenario, transfers=False, timed_every=1, mode="act", **config):
        telemetry = {"tables": STOCK_TABLES + ["transfers"] * transfers, "timed_every": timed_every}
        self.emulation = Emulation(Scenario.of({"telemetry": telemetry} | scenario))
        self.store, self.network, self.fabric = store, Network(self.emulation), self.emulation.fabric
        self.policy = PolicyConfig(mode=mode, replan=config)
        self._service = Service(store, Config(), fabric=self.fabric if self.fabric.kind == "clos" else None)
        self._pipeline = Pipeline()
        self.restart_server()

    def restart_server(self):
        self.replanner = Replanner(self.store, self.policy, self.fabric, self.network, self.network.now_s)

    def run(self, every_s=10, until=lambda: False):
        while not self.emulation.quiet and not until():
            for batch in self.emulation.advance(every_s):
                self._pipeline.feed(as_recorded(batch))
            self._service.write(self._pipeline.flush())
            self.replanner.tick()
        return self

    @property
    def replans(self):
        """The oldest first."""
        return replans(self.store, 100)[::-1]

    def pace_s(self, first, last, job="train"):
        sql = "SELECT duration_ns FROM step_times WHERE job = ? AND step >= ? AND step < ?"
        return median(self.store.query(sql, [job, first, last])["duration_ns"]) / 1e9
