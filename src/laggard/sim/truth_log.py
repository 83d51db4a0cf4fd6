"""The ground truth: which faults affected each attempt, from when to when, and how strongly."""

import numpy as np

from laggard.schema.truth import Truth
from laggard.sim.arrays import Ints
from laggard.sim.attempt import EmulatedAttempt, SharedCluster
from laggard.sim.faults import Fault
from laggard.sim.scenario import WIRE_KINDS

_FELT = 1.001


class TruthLog:
    def __init__(self, shared: SharedCluster, job: str) -> None:
        self._shared, self._job = shared, job
        self._look_alikes: list[Truth] = []
        self._felt: dict[tuple[int, Fault], Truth | None] = {}
        self._last_step: dict[tuple[int, Fault], int] = {}
        self._ended: set[tuple[int, Fault]] = set()

    def begin(self, attempt: EmulatedAttempt) -> None:
        self._look_alikes += attempt.workload.look_alikes(attempt.number)

    def held(self, attempt: EmulatedAttempt, fault: Fault, steps: Ints) -> None:
        """The fault was active in these steps."""
        key = attempt.number, fault
        if key not in self._felt:
            self._felt[key] = self._describe(attempt, fault, int(steps[0]))
        self._last_step[key] = int(steps[-1])

    def over(self, attempt: EmulatedAttempt, fault: Fault) -> None:
        """The attempt has run a step after the fault's end or repair."""
        self._ended.add((attempt.number, fault))

    def truths(self) -> list[Truth]:
        return self._look_alikes + [
            truth.model_copy(update={"last_step": self._last_step[key]}) if key in self._ended else truth
            for key, truth in self._felt.items()
            if truth
        ]

    def _describe(self, attempt: EmulatedAttempt, fault: Fault, step: int) -> Truth | None:
        hardware, ranks = self._shared.hardware, attempt.ranks_under(fault)
        factor = fault.factor if fault.slows_compute else None
        if fault.kind in WIRE_KINDS:
            factor = self._wire_factor(fault)
        if (factor is not None and factor < _FELT) or not (len(ranks) or fault.place.link_names):
            return None
        kind, cause = fault.labels
        if kind in ("hardware_warning", "collective_mismatch", "stall"):
            ranks = ranks[:0]
        node_is_sick = len(ranks) and (kind, cause) != ("rank_crash", "software")
        return Truth(
            job=self._job,
            attempt=attempt.number,
            kind=kind,
            cause=cause,
            node=hardware.node_names[int(attempt.gpus[ranks[0]]) // hardware.gpus_per_node]
            if node_is_sick
            else None,
            ranks=tuple(ranks.tolist()),
            links=fault.place.link_names,
            first_step=step,
            factor=factor,
        )

    def _wire_factor(self, fault: Fault) -> float:
        """Measured on the connection that suffers most, with this fault alone at full strength."""
        network = self._shared.network
        healthy, damaged = network.wire(self._job), network.wire(self._job, (fault.damage(1),))
        used = healthy.connection_s > 0
        return round(float(np.max(damaged.connection_s[used] / healthy.connection_s[used], initial=1)), 3)
