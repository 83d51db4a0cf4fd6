"""Network tomography: the fewest parts that explain which exchanges are slow and which are not.

An exchange is a group's collectives or a pair's sends, and its weight is the log likelihood ratio that it has
slowed. A part that is slow slows each exchange with some chance: nearly 1 for a NIC that it uses, and less
for a cable or spine that ECMP may have given it. The likeliest part is taken, with those that are nearly as
likely, and the search repeats on what is left: greedy set cover, with likelihoods in place of counts.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl

from laggard.detectors.slow_network.exchanges import SLOW
from laggard.detectors.stats.arrays import Floats, Ints, Mask
from laggard.fabric.clos import Clos
from laggard.fabric.rails import RailMap
from laggard.schema.errors import LaggardError

PartKind = Literal["nic", "node", "leaf", "leaf_rail", "uplink", "spine", "cable", "rail", "shared"]

# An exchange that is held back elsewhere does not feel a slow part.
_FELT = 0.93
# Log odds of a fault, against those of a leaf, or of one NIC in both directions.
_ONE_WAY, _WHOLE_NODE, _UNSEEN, _SOME_OF_A_RAIL, _ANYTHING_SHARED = -2.0, -2.5, -1.0, -3.5, -4.5
_NEARLY_AS_LIKELY = float(np.log(20))
_MOST_FAULTS = 8


@dataclass(frozen=True)
class Explanation:
    """One fault: the parts that the data cannot separate, and the exchanges that it explains."""

    parts: dict[PartKind, Ints]
    """By kind, the likeliest first. They index the leaves, or `Tomography`'s own numbers for that kind."""
    explains: Mask


@dataclass(frozen=True)
class _Family:
    """Parts of one kind, as rows of a part, an exchange, and the chance that the one slows the other."""

    kind: PartKind
    prior: Floats | float
    part: Ints
    exchange: Ints
    chance: Floats

    @classmethod
    def of(
        cls, kind: PartKind, prior: Floats | float, part: Ints, exchange: Ints, chance: Floats | float = _FELT
    ) -> "_Family":
        """A part may lie on several connections of one exchange, and any of them slows it."""
        width = int(exchange.max(initial=0)) + 1
        pairs, row = np.unique(part * width + exchange, return_inverse=True)
        missed = np.bincount(row, np.broadcast_to(np.log1p(-np.minimum(chance, _FELT)), row.shape))
        return cls(kind, prior, pairs // width, pairs % width, np.minimum(-np.expm1(missed), _FELT))

    def scores(self, weight: Floats) -> Floats:
        terms = np.log1p(self.chance * np.expm1(weight[self.exchange]))
        size = max(np.size(self.prior), int(self.part.max(initial=0)) + 1)
        # Sends are noisy, so they only choose among the parts that explain an exchange that was found slow.
        explains_any = np.bincount(self.part, weight[self.exchange] >= SLOW, size) > 0
        return np.where(explains_any, np.bincount(self.part, terms, size) + self.prior, -np.inf)


class Tomography:
    def __init__(self, rows: pl.DataFrame, fabric: Clos | None = None) -> None:
        """`rows` are those of the result table `exchanges`: one for each connection of each exchange."""
        self.fabric = fabric
        ends = pl.concat([rows.select(node=end, nic=f"{end}_nic") for end in ("src", "dst")]).fill_null("")
        self.nics = ends.unique().sort("node", "nic")
        self._src, self._dst = np.split(_labels(ends), 2)
        self.nodes, self.rails = (self.nics[name].unique().sort().to_list() for name in ("node", "nic"))
        self.nic_node, self.nic_rail = (_labels(self.nics.select(name)) for name in ("node", "nic"))
        self.exchange = _labels(rows.select("job", "attempt", "finding", "exchange"))
        """By row."""
        self.weight = np.zeros(int(self.exchange.max(initial=-1)) + 1)
        self.weight[self.exchange] = rows["weight"].to_numpy()
        self._ends, self._of_end = np.concatenate([self._src, self._dst]), np.tile(self.exchange, 2)
        self.nic_leaves = self._leaves()
        """By NIC and port, the leaf or -1."""
        listed = (self.nic_leaves >= 0).any(axis=1)
        nics_on_node = np.bincount(self.nic_node)[self.nic_node]
        # Slurm's topology gives a node one leaf, which may stand for a switch on each rail.
        self._folded = listed & (nics_on_node > (fabric.nics_per_node if fabric else 0))
        self._undescribed = ~listed | self._folded
        self.nic_leaf_rail = self.nic_leaves[:, 0] * len(self.rails) + self.nic_rail

    def _leaves(self) -> Ints:
        if self.fabric is None:
            return np.full((self.nics.height, 1), -1)
        rails = RailMap(self.fabric, self.nics.iter_rows(), fold=True)
        leaves = np.full((self.nics.height, self.fabric.port_leaf.shape[1]), -1)
        for number, (node, nic) in enumerate(self.nics.iter_rows()):
            if node in self.fabric.node_numbers:
                with suppress(LaggardError):
                    leaves[number] = self.fabric.port_leaf[rails.endpoint(node, nic)]
        return leaves

    def explain(self) -> list[Explanation]:
        families, weight = [*self._on_nodes(), *self._in_fabric()], self.weight.copy()
        found: list[Explanation] = []
        while (weight >= SLOW).any() and len(found) < _MOST_FAULTS:
            scored = [(family, family.scores(weight)) for family in (*families, *self._unknown(weight))]
            # Many NICs that each might be at fault make it likely that some NIC is.
            scored.sort(key=lambda pair: -np.logaddexp.reduce(pair[1]))
            first, scores = scored[0]
            parts: dict[PartKind, Ints] = {}
            for family, its_scores in scored:
                if np.logaddexp.reduce(its_scores) >= np.logaddexp.reduce(scores) - _NEARLY_AS_LIKELY:
                    likely = np.flatnonzero(its_scores >= its_scores.max() - _NEARLY_AS_LIKELY)
                    parts[family.kind] = np.union1d(parts.get(family.kind, likely), likely)
            explains = np.zeros(weight.size, bool)
            explains[first.exchange[first.part == scores.argmax()]] = True
            explains &= weight > 0
            found.append(Explanation(parts, explains))
            weight[explains] = 0
        return found

    def slow_throughout(self, explains: Mask) -> Ints:
        """The NICs that carry the most of these exchanges, and none that kept its pace."""
        size = self.nics.height
        carried = np.bincount(self._ends, np.where(explains, self.weight, 0)[self._of_end], size)
        slow = carried > 0.7 * carried.max()
        normal = np.bincount(self._ends, self.weight[self._of_end] <= -1, size) > 0
        return np.flatnonzero(slow & ~normal)

    def _on_nodes(self) -> Iterator[_Family]:
        yield _Family.of("nic", 0.0, self._ends, self._of_end)
        yield _Family.of("nic", _ONE_WAY, self._src, self.exchange)
        yield _Family.of("nic", _ONE_WAY, self._dst, self.exchange)
        yield _Family.of("node", _WHOLE_NODE, self.nic_node[self._ends], self._of_end)

    def _in_fabric(self) -> Iterator[_Family]:
        if (unseen := self._undescribed[self._ends]).any():
            # A fabric has about as many cables between switches as it has NICs.
            rail, cables = self.nic_rail[self._ends[unseen]], np.bincount(self.nic_rail)
            yield _Family.of("cable", _UNSEEN + np.log(cables), rail, self._of_end[unseen], 1 / cables[rail])
        if (folded := self._folded[self._ends]).any():
            yield _Family.of("leaf_rail", 0.0, self.nic_leaf_rail[self._ends[folded]], self._of_end[folded])
        if self.fabric is None:
            return
        fabric, ports = self.fabric, self.nic_leaves.shape[1]
        end, port = np.nonzero(self.nic_leaves[self._ends] >= 0)
        leaf, exchange = self.nic_leaves[self._ends[end], port], self._of_end[end]
        yield _Family.of("leaf", 0.0, leaf, exchange, 1 / ports)
        here, there = self.nic_leaves[self._src, 0], self.nic_leaves[self._dst, 0]
        rises = np.tile((here != there) & (here >= 0) & (there >= 0), 2)[end]
        cables = np.maximum(np.bincount(fabric.uplink_leaf, minlength=len(fabric.leaves)), 1)
        leaf, exchange = leaf[rises], exchange[rises]
        yield _Family.of("uplink", np.log(cables), leaf, exchange, 1 / (cables[leaf] * ports))
        # Each connection has two ends, and crosses one spine.
        spines = np.maximum((fabric.leaf_up >= 0).sum(axis=1), 1)
        chance = 1 - np.sqrt(1 - 1 / (spines[leaf] * ports))
        yield _Family.of("spine", _UNSEEN + np.log(spines.max()), np.zeros_like(leaf), exchange, chance)

    def _unknown(self, weight: Floats) -> Iterator[_Family]:
        """Switches that no fabric file describes. The share of exchanges that one slows is fitted."""
        wide: list[tuple[PartKind, float, Ints]] = [("shared", _ANYTHING_SHARED, np.zeros_like(self._ends))]
        if self._undescribed.any() and len(self.rails) > 1:
            wide.append(("rail", _SOME_OF_A_RAIL, self.nic_rail[self._ends]))
        for kind, prior, part in wide:
            every = _Family.of(kind, prior, part, self._of_end)
            slow, measured = (
                np.bincount(every.part, marked[every.exchange]) for marked in (weight > 0, weight != 0)
            )
            share = np.minimum(slow / np.maximum(measured, 1), _FELT)
            yield _Family(kind, prior, every.part, every.exchange, share[every.part])


def _labels(columns: pl.DataFrame) -> Ints:
    """Each row's place among the distinct rows, in sorted order."""
    return columns.to_struct().rank("dense").to_numpy().astype(np.int64) - 1
