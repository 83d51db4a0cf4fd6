"""The ways to run the cluster that the studies compare."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

from laggard.evaluation.studies._fleet import assumptions as assumed
from laggard.health.sweep.judge import judge
from laggard.schema.config.policy import PolicyConfig, Sweeps
from laggard.schema.node_health import SweepReadings, SweepVerdict

BURN_IN_S, NODE_SWEEP_S = 5 * assumed.MINUTE_S, 20 * assumed.MINUTE_S
# A burn-in asks whether the node works. It fails one only below half speed.
_BURN_IN = Sweeps(compute_tolerance=1, host_tolerance=1, bandwidth_tolerance=1)
_UNLIMITED = 10**6


@dataclass(frozen=True)
class Management:
    name: str
    sweep: Literal["burn_in", "node", "enhanced", "perfect"]
    sight: Literal["people", "detectors", "perfect"]
    transfers: bool = False
    """Whether the detectors get that table, beside what a default install records."""
    conditions: assumed.Conditions = field(default_factory=assumed.Conditions)

    def policy(self) -> PolicyConfig:
        """The product's defaults, with acting switched on and the cluster's costs."""
        lengths_s = {"enhanced": Sweeps().seconds, "node": NODE_SWEEP_S}
        costs = {
            "checkpoint_interval_s": self.conditions.checkpoint_s,
            "restart_s": self.conditions.restart_s,
        }
        settings: dict[str, object] = {
            "mode": "act",
            "scheduler": "emulator",
            "restart": {"allowed": True, **costs},
            "sweep": {"seconds": lengths_s.get(self.sweep, BURN_IN_S)},
            "repairs": [
                {"name": name, "timeout_s": 2 * time_s} for name, time_s in assumed.REPAIRS_S.items()
            ],
        }
        if self.sight == "perfect":
            caps = dict.fromkeys(("drains_per_hour", "nodes_out", "breaker_nodes_per_hour"), _UNLIMITED)
            settings |= {"settle_s": 0, "confirm_s": 0, "shared_nodes": _UNLIMITED, "caps": caps}
        return PolicyConfig.model_validate(settings)

    def judge(self, readings: SweepReadings, is_faulty: Callable[[str], bool]) -> list[SweepVerdict]:
        if self.sweep == "enhanced":
            return judge(readings, Sweeps())
        burn_in = judge(readings, _BURN_IN)
        if self.sweep == "burn_in":
            return burn_in
        if self.sweep == "perfect":
            return [replace(one, verdict="fail" if is_faulty(one.node) else "pass") for one in burn_in]
        alone = judge(SweepReadings([one for one in readings.measurements if len(one.nodes) == 1]), Sweeps())
        return [
            first if first.verdict == "fail" else replace(second, tests=first.tests)
            for first, second in zip(burn_in, alone, strict=True)
        ]
