"""The cluster's machines: their fabric, their clocks, and how healthy GPUs differ."""

import math
from statistics import NormalDist

import numpy as np
import polars as pl

from laggard.fabric import ClosSettings, FabricSettings, build_fabric
from laggard.fabric.railx import RailX
from laggard.schema.errors import LaggardError
from laggard.schema.tables import MAX_RANKS
from laggard.sim.arrays import Floats, Ints, nanoseconds, stream
from laggard.sim.scenario import Scenario

# SGEMM time over the median, by percentile, of 392 V100s (hal-uw/blox-pal, Longhorn). The three GPUs beyond
# 1.06 are left out: such outliers are what the faults model.
_PERCENTILES = (0, 1, 5, 10, 25, 50, 75, 90, 95, 98, 99, 100)
_SLOWNESS = (0.952, 0.964, 0.974, 0.979, 0.988, 1.0, 1.011, 1.021, 1.027, 1.038, 1.05, 1.06)
# In the same sample, temperatures spread by 5.5 C and correlate with time at 0.52.
_TEMPERATURE_SPREAD_C = 5.5
_TEMPERATURE_CORRELATION = 0.52
_MOST_NODES_PER_LEAF = 32


def default_fabric(nodes: int, gpus_per_node: int, oversubscription: float | None = None) -> ClosSettings:
    """Rail-optimised, with four or more leaves per rail, so that spines are used."""
    rails = gpus_per_node if gpus_per_node <= 64 else 1
    per_leaf = min(max(nodes // 4, 1), _MOST_NODES_PER_LEAF)
    return ClosSettings(
        leaves=rails * math.ceil(nodes / per_leaf),
        spines=max(per_leaf, 2),
        nodes_per_leaf=per_leaf,
        nics_per_node=rails,
        rail_optimised=True,
        oversubscription=oversubscription,
    )


def fabric_of(scenario: Scenario) -> FabricSettings:
    cluster = scenario.cluster
    nodes = cluster.nodes + cluster.spares
    return scenario.fabric or default_fabric(nodes, cluster.gpus_per_node, cluster.oversubscription)


class Hardware:
    """A GPU's number is `node * gpus_per_node + gpu`."""

    def __init__(self, scenario: Scenario, epoch_ns: int) -> None:
        cluster, seed = scenario.cluster, scenario.seed
        self.node_count = cluster.nodes + cluster.spares
        self.gpus_per_node = cluster.gpus_per_node
        self.fabric = build_fabric(fabric_of(scenario))
        self.order = np.arange(self.node_count)
        """The nodes that jobs take, and then the spares."""
        if isinstance(self.fabric, RailX):
            self._arrange(self.fabric, cluster.nodes)
        self.gpu_count = self.node_count * self.gpus_per_node
        self.nics_per_node = self.fabric.nics_per_node
        self._check_fabric()
        self.node_names = pl.Series(self.fabric.nodes[: self.node_count])

        score, other = stream(seed, "gpus").standard_normal((self.gpu_count, 2)).T
        percentile = 100 * np.vectorize(NormalDist().cdf)(score)
        self.slowness: Floats = np.interp(percentile, _PERCENTILES, _SLOWNESS) ** scenario.noise.gpu_spread
        warmth = _TEMPERATURE_CORRELATION * score + math.sqrt(1 - _TEMPERATURE_CORRELATION**2) * other
        self.warmth_c: Floats = _TEMPERATURE_SPREAD_C * warmth.clip(-3, 3)
        offsets_s = stream(seed, "clocks").normal(0, scenario.telemetry.clock_offset_s, self.node_count)
        self._zero_ns = epoch_ns + nanoseconds(offsets_s)
        self._serials = stream(seed, "serials").integers(1 << 62, size=self.gpu_count)
        self.nic_sent = np.zeros(self.node_count * self.nics_per_node)
        self.nic_errors = np.zeros(self.node_count * self.nics_per_node, np.int64)

    def _arrange(self, fabric: RailX, wanted: int) -> None:
        """Spare rows and columns belong to the cluster, since new circuits may need any of them."""
        wired = fabric.rank_order()
        if fabric.settings.grid and wanted > len(wired):
            raise LaggardError(f"the fabric has {len(wired)} wired nodes, and the cluster needs {wanted}")
        if fabric.settings.grid:
            self.node_count = len(fabric.nodes)
            failed = [fabric.node_number(name) for name in fabric.settings.failed_nodes]
            self.order = np.append(wired, np.setdiff1d(np.arange(self.node_count), [*wired, *failed]))
        else:
            self.order = wired[wired < self.node_count]
        if self.node_count * self.gpus_per_node > MAX_RANKS:
            raise LaggardError(f"the grid has over {MAX_RANKS:,} chips")

    def _check_fabric(self) -> None:
        if len(self.fabric.nodes) < self.node_count:
            raise LaggardError(
                f"the fabric has {len(self.fabric.nodes)} nodes, and the cluster needs {self.node_count}"
            )
        if self.fabric.kind == "railx" and self.gpus_per_node != self.nics_per_node:
            raise LaggardError(
                f"cluster.gpus_per_node must be {self.nics_per_node}, the chips of a RailX node"
            )
        if self.nics_per_node > self.gpus_per_node:
            raise LaggardError(f"fabric.nics_per_node is more than gpus_per_node = {self.gpus_per_node}")

    def node_number(self, node: int | str) -> int:
        number = node if isinstance(node, int) else self.fabric.node_number(node)
        if not 0 <= number < self.node_count:
            names = self.node_names
            raise LaggardError(f"node {node} is not in the cluster ({names[0]} to {names[-1]})")
        return number

    def gpus_of(self, nodes: Ints) -> Ints:
        return (nodes[:, None] * self.gpus_per_node + np.arange(self.gpus_per_node)).ravel()

    def nics_of(self, nodes: Ints) -> Ints:
        return (nodes[:, None] * self.nics_per_node + np.arange(self.nics_per_node)).ravel()

    def nic_of(self, gpus: Ints) -> Ints:
        """The fabric's endpoint that each GPU uses."""
        return gpus * self.nics_per_node // self.gpus_per_node

    def uuids(self, gpus: Ints) -> list[str]:
        return [f"GPU-{serial:016x}" for serial in self._serials[gpus].tolist()]

    def move_clock(self, node: int, seconds: float) -> None:
        self._zero_ns[node] += nanoseconds(seconds)

    def clock_ns(self, nodes: Ints, seconds: Floats | float) -> Ints:
        """What these nodes' own clocks read at an emulated time."""
        return self._zero_ns[nodes] + nanoseconds(seconds)
