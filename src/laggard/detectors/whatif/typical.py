"""What a slow rank's own time would have been in each step, on its own batch, had it been healthy."""

from dataclasses import dataclass, field

import numpy as np

from laggard.detectors.signals.layout import Layout
from laggard.detectors.stats.arrays import Floats, Ints, Mask, column_means, column_medians, median

_MOST_PEERS = 64
_MOST_OTHER_STAGES = 4


@dataclass
class HealthyRole:
    """A sample of a role's healthy ranks. The times are their medians, by step."""

    ranks: Ints
    own_ns: Floats
    fair_ns: Floats
    variance: float
    """Of a healthy rank's log time against that median, from step to step."""
    other_stages_ns: dict[int, Floats] = field(default_factory=dict)
    """By role, the own time of the other stages in these ranks' pipelines."""


class TypicalTimes:
    """Takes steps x ranks. Thousands of nodes may be slow at once, so what they share is worked out once."""

    def __init__(self, layout: Layout, own_ns: Floats, fair_ns: Floats, blamed: Mask) -> None:
        self._role, self._replica = layout.role, layout.replica.pool
        self._own_ns, self._fair_ns = own_ns, fair_ns
        self._healthy = np.flatnonzero(~blamed & np.isfinite(own_ns[-3:]).any(axis=0))
        self._by_replica = self._healthy[np.argsort(self._replica[self._healthy], kind="stable")]
        self._replicas_in_order = self._replica[self._by_replica]
        self._roles: dict[int, HealthyRole | None] = {}

    def of(self, ranks: Ints, slow_steps: Mask, factor: float | None) -> Floats:
        """Steps x `ranks`. Where they have no healthy peers, their times are divided by `factor`."""
        own_ns = self._own_ns[:, ranks]
        typical_ns = own_ns / (factor or 1.0)
        teams = self._replica[ranks] * self._role.size + self._role[ranks]
        for team in np.unique(teams):
            columns = np.flatnonzero(teams == team)
            expected_ns = self._expected(ranks[columns], slow_steps)
            known = np.isfinite(expected_ns) & np.isfinite(own_ns[:, columns])
            typical_ns[:, columns] = np.where(known, expected_ns, typical_ns[:, columns])
        return typical_ns

    def _expected(self, ranks: Ints, slow_steps: Mask) -> Floats:
        """For ranks of one role in one replica."""
        role, replica = int(self._role[ranks[0]]), self._replica[ranks[0]]
        start, end = np.searchsorted(self._replicas_in_order, [replica, replica + 1])
        same_batch = self._by_replica[start:end]
        if (same_work := same_batch[self._role[same_batch] == role]).size:
            # The rest of its tensor-parallel group.
            return _median_of(self._own_ns, same_work)[:, None]
        peers = self._healthy_role(role)
        if peers is None:
            return np.full((1, 1), np.nan)
        if same_batch.size:
            return (peers.own_ns * self._load(same_batch, peers))[:, None]

        # Tokens account for some of the batch. The excess in a step is the fault, and what they leave out.
        excess = np.log(self._fair_ns[:, ranks] / peers.fair_ns[:, None])
        if slow_steps.sum() > 2:
            # A Wiener filter: the batch gets as much of the excess's variation as healthy ranks show.
            swings = excess - column_means(excess[slow_steps])
            batch_share = np.nan_to_num(np.minimum(peers.variance / column_means(swings[slow_steps] ** 2), 1))
            excess = np.where(slow_steps[:, None], excess - batch_share * swings, excess)
        expected_ns: Floats = self._own_ns[:, ranks] / np.exp(excess)
        return expected_ns

    def _load(self, other_stages: Ints, peers: HealthyRole) -> Floats:
        """By step, a replica's batch over those of the peers, as its other stages show it."""
        loads = []
        for role in np.unique(self._role[other_stages])[:_MOST_OTHER_STAGES].tolist():
            if role not in peers.other_stages_ns:
                beside = np.isin(self._replica[self._healthy], self._replica[peers.ranks])
                ranks = self._healthy[beside & (self._role[self._healthy] == role)]
                peers.other_stages_ns[role] = _median_of(self._own_ns, ranks)
            stage = other_stages[self._role[other_stages] == role]
            loads.append(_median_of(self._own_ns, stage) / peers.other_stages_ns[role])
        load = column_medians(np.array(loads))
        return np.where(np.isnan(load), 1, load)

    def _healthy_role(self, role: int) -> HealthyRole | None:
        if role not in self._roles:
            ranks = _sample(self._healthy[self._role[self._healthy] == role])
            self._roles[role] = self._describe(ranks) if ranks.size else None
        return self._roles[role]

    def _describe(self, ranks: Ints) -> HealthyRole:
        fair_ns = _median_of(self._fair_ns, ranks)
        apart = np.log(self._fair_ns[:, ranks] / fair_ns[:, None])
        variance = median(column_means((apart - column_means(apart)) ** 2))
        # Few ranks lie closer to their own median than another rank would.
        return HealthyRole(ranks, _median_of(self._own_ns, ranks), fair_ns, variance * (1 + 4 / ranks.size))


def _sample(ranks: Ints) -> Ints:
    return ranks[:: ranks.size // _MOST_PEERS + 1]


def _median_of(times: Floats, ranks: Ints) -> Floats:
    """By step."""
    return column_medians(times[:, _sample(ranks)].T) if ranks.size else np.full(len(times), np.nan)
