"""The features by which the model classifies a rank that looks slow. All are relative to its peers."""

from dataclasses import dataclass, field

import numpy as np

from laggard.detectors.context import Context
from laggard.detectors.hardware.monitor import HardwareMonitor
from laggard.detectors.hardware.symptoms import Features, Symptoms, throttled
from laggard.detectors.stats.arrays import Ints, column_means, mean, median
from laggard.detectors.stats.shape import Shape
from laggard.detectors.stats.tracker import Candidate, Tracker

PEERS, REPLICA, HOST_TIME = "peers", "mates", "host time"
_SAMPLED_PEERS = 256


@dataclass
class RankEvidence:
    """The evidence against one rank."""

    view: str
    shape: Shape
    first_step: int
    timing: Features
    symptoms: Symptoms = field(default_factory=Symptoms)
    probability: float = 0.0

    @classmethod
    def of(
        cls, context: Context, view: str, tracker: Tracker, candidate: Candidate, measured: bool
    ) -> "RankEvidence":
        layout, history, shape, rank = context.layout, tracker.history, candidate.shape, candidate.unit
        neighbours = np.flatnonzero(layout.host == layout.host[rank])
        levels = column_means(history.table(neighbours, shape.length))
        levels = levels if candidate.chronic else levels - history.bases(shape.length, neighbours)
        timing = {
            "margin": float(np.clip(np.log(candidate.margin), -1, 0.5)),
            "height": float(np.log(np.clip(shape.height, 0.02, 0.2) / 0.02)),
            "length": float(np.log(shape.length / 8)),
            "chronic": float(candidate.chronic),
            "intermittent": float(shape.intermittent),
            "mates": float(view == REPLICA),
            "host_time": float(view == HOST_TIME),
            "inferred": float(not measured),
            "whole_node": float((levels >= shape.excess / 2).sum() - 1)
            / max(np.isfinite(levels).sum() - 1, 1),
        }
        return cls(view, shape, history.step_at(shape.length), timing)

    def features(self, context: Context, hardware: HardwareMonitor, rank: int) -> Features:
        errors = any(
            hardware.gpu_error(name, self.first_step - 1) for name in context.layout.gpu_names([rank])
        )
        sigmas = hardware.scales.sigmas()
        features = self.timing | self.symptoms.features(sigmas) | self._host_shares(context, rank)
        features["errors"] = float(errors)
        return features | {"throttled": float(throttled(features))}

    def take_sample(self, context: Context, hardware: HardwareMonitor, rank: int, since_step: int) -> None:
        for name in context.layout.gpu_names([rank]):
            self.symptoms.take(hardware.gpus, name, since_step, -np.expm1(-self.shape.height))

    def _host_shares(self, context: Context, rank: int) -> Features:
        """How much of the excess went on waiting for data, and on garbage collection."""
        recent, peers = context.recent, sampled(np.flatnonzero(context.layout.peers.of(rank)))
        slots = recent.slots(since=self.first_step, latest=32)
        excess = mean(recent.times(recent.own, slots, [rank])) * -np.expm1(-self.shape.excess)
        shares = {}
        for name, ring in (("input", recent.input), ("gc", recent.gc)):
            extra = mean(recent.times(ring, slots, [rank]))
            if extra > 0:
                extra -= np.nan_to_num(median(column_means(recent.times(ring, slots, peers))))
            shares[name] = float(np.clip(np.nan_to_num(extra / excess), 0, 1))
        return shares


def sampled(ranks: Ints) -> Ints:
    """Enough of them for a median."""
    return ranks[:: max(1, ranks.size // _SAMPLED_PEERS)]
