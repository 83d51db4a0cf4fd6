"""The statistics' half of the slow-rank detector: from own times to candidates and their features."""

from dataclasses import dataclass, field

import numpy as np

from laggard.detectors.context import Context
from laggard.detectors.contract import Step
from laggard.detectors.hardware.monitor import HardwareMonitor
from laggard.detectors.slow_rank.candidates import Candidates, candidates_of
from laggard.detectors.slow_rank.counters import CounterTrends
from laggard.detectors.slow_rank.features import Features, timing_features
from laggard.detectors.slow_rank.patterns import patterns
from laggard.detectors.slow_rank.scan import PEERS, Scan
from laggard.detectors.stats.arrays import Floats, Mask, no_floats


@dataclass
class Proposed:
    excess: Floats = field(default_factory=no_floats)
    """Each rank's log excess over its peers. Empty if ranks could not be compared in this step."""
    candidates: Candidates | None = None
    features: Features = field(default_factory=dict)


@dataclass
class Proposer:
    scan: Scan = field(default_factory=Scan)
    counters: CounterTrends = field(default_factory=CounterTrends)

    def update(self, context: Context, step: Step, blamed: Mask) -> Proposed:
        """The hosts of `blamed` ranks are not proposed again, and those ranks are no reference."""
        self.counters.update(context.detector(HardwareMonitor).gpus, context.step)
        if not step.sample.training or np.isnan(step.own.fair).all():
            return Proposed()
        excesses = self.scan.excesses(context.layout, step.own.fair, blamed)
        if all(np.isnan(values).all() for values in excesses.values()):
            return Proposed()
        proposals = self.scan.update(context, excesses, blamed)
        found = candidates_of(context, self.scan, proposals) if proposals.ranks.size else None
        if found is None or not found.ranks.size:
            return Proposed(excesses[PEERS])
        features = timing_features(context, self.scan, found)
        features |= self.counters.features(context, found.ranks, found.first_step)
        features["inferred"] = np.full(found.ranks.size, float(not step.own.measured))
        features["tokens"] = np.isfinite(step.own.load[found.ranks]).astype(float)
        features["host_time"] = np.broadcast_to(step.own.untimed > 0, blamed.shape)[found.ranks].astype(float)
        return Proposed(excesses[PEERS], found, features | patterns(features))
