"""The ways to run the cluster that the studies compare."""

from dataclasses import dataclass, field
from typing import Literal

from laggard.evaluation.studies._fleet import assumptions as assumed
from laggard.evaluation.studies._fleet.episodes import SWEPT_NODE
from laggard.health.sweep.judge import judge
from laggard.schema.config.policy import PolicyConfig, Sweeps
from laggard.schema.node_health import Measurement, SweepReadings, SweepResult

BURN_IN_S, NODE_SWEEP_S = 5 * assumed.MINUTE_S, 20 * assumed.MINUTE_S
# A burn-in asks whether the node works. It fails one only below half speed.
_BURN_IN = Sweeps(compute_tolerance=1, host_tolerance=1, bandwidth_tolerance=1)
_UNLIMITED = 10**6


@dataclass(frozen=True)
class Management:
    name: str
    sweep: Literal["burn_in", "node", "enhanced", "perfect"]
    sight: Literal["people", "detectors", "perfect"]
    people: assumed.People = field(default_factory=assumed.People)

    def policy(self) -> PolicyConfig:
        """The product's defaults, with acting switched on. The commands are emulated."""
        run = {"command": ["emulated"]}
        lengths_s = {"enhanced": Sweeps().seconds, "node": NODE_SWEEP_S}
        costs = {"checkpoint_interval_s": assumed.CHECKPOINT_S, "restart_s": assumed.RESTART_S}
        settings: dict[str, object] = {
            "mode": "act",
            "restart": {"allowed": True, **run, **costs},
            "sweep": {**run, "seconds": lengths_s.get(self.sweep, BURN_IN_S)},
            "repairs": [
                {"name": name, "timeout_s": 2 * time_s, **run} for name, time_s in assumed.REPAIRS_S.items()
            ],
        }
        if self.sight == "perfect":
            caps = dict.fromkeys(("drains_per_hour", "nodes_out", "breaker_nodes_per_hour"), _UNLIMITED)
            settings |= {"settle_s": 0, "confirm_s": 0, "shared_nodes": _UNLIMITED, "caps": caps}
        return PolicyConfig.model_validate(settings)

    def verdict(self, measurements: list[Measurement]) -> SweepResult:
        if self.sweep == "enhanced":
            return _verdict(measurements, Sweeps())
        burn_in = _verdict(measurements, _BURN_IN)
        if self.sweep == "burn_in" or burn_in == "fail":
            return burn_in
        return _verdict([one for one in measurements if len(one.nodes) == 1], Sweeps())


def _verdict(measurements: list[Measurement], rules: Sweeps) -> SweepResult:
    return next(one.verdict for one in judge(SweepReadings(measurements), rules) if one.node == SWEPT_NODE)
