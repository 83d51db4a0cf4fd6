"""What stress tests would measure on idle nodes. `laggard.health.sweep` gives the verdicts."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import polars as pl

from laggard.fabric.settings import BYTES_PER_GBIT
from laggard.schema.node_health import Measurement, SweepTest
from laggard.sim.arrays import Floats, Ints
from laggard.sim.attempt import SharedCluster
from laggard.sim.faults import Fault
from laggard.sim.scenario import WIRE_KINDS

_SAMPLES = 12
_HEATING_S = 600
_COMPUTE_NOISE, _WIRE_NOISE = 0.003, 0.01
_HOST_NOISE = 0.01
_END_SHARE = 0.25


@dataclass(frozen=True)
class Sweep:
    gpus: pl.DataFrame
    """node, gpu, second, tflops: matrix multiplication over the run; 0 for a GPU that fails."""
    gpu_pairs: pl.DataFrame
    """node, src_gpu, dst_gpu, gbps: copies inside a node, one at a time."""
    node_pairs: pl.DataFrame
    """src, dst, gpu, gbps: each GPU to the same index on the other node, all at once, in each direction."""
    hosts: pl.DataFrame
    """node, speed: a loop bound by the CPU and the data loader, relative to a healthy host."""

    def measurements(self) -> list[Measurement]:
        """As `laggard sweep` reports them. A collective goes at the pace of its slower direction."""
        gpu, node = pl.format("gpu{}", "gpu"), pl.concat_list("node")
        ending = self.gpus.filter(pl.col("second") > (1 - _END_SHARE) * pl.col("second").max())
        tables: dict[SweepTest, pl.DataFrame] = {
            "matmul": self.gpus.select(node, gpu, "tflops"),
            "matmul_end": ending.select(node, gpu, "tflops"),
            "host": self.hosts.select(node, pl.lit(""), "speed"),
            "copy": self.gpu_pairs.select(node, pl.format("gpu{}-{}", "src_gpu", "dst_gpu"), "gbps"),
            "collective": self.node_pairs.select(pl.concat_list("src", "dst").list.sort(), gpu, "gbps"),
        }
        values: dict[tuple[SweepTest, tuple[str, ...], str], list[float]] = {}
        for test, table in tables.items():
            for nodes, device, value in table.iter_rows():
                values.setdefault((test, tuple(nodes), device), []).append(value)
        return [
            Measurement(test, "emulated", nodes, device, min(seen) if test == "collective" else fmean(seen))
            for (test, nodes, device), seen in values.items()
        ]


def run_sweep(
    shared: SharedCluster,
    nodes: Ints,
    pairs: Sequence[tuple[int, int]],
    start_s: float,
    seconds: float,
    rng: np.random.Generator,
    by_rail: bool = False,
) -> Sweep:
    into_s = np.linspace(0, seconds, _SAMPLES + 1)[1:]
    levels = [
        (fault, fault.level(fault.owner.ticks_at(np.array([start_s])) + into_s / fault.owner.step_s))
        for fault in shared.faults
        if not fault.repaired
    ]
    sweeper = _Sweeper(shared, [(fault, level) for fault, level in levels if level.any()], rng)
    return Sweep(
        sweeper.multiply(nodes, into_s),
        sweeper.copy(nodes),
        sweeper.exchange(pairs, by_rail),
        sweeper.load(nodes),
    )


@dataclass(frozen=True)
class _Sweeper:
    shared: SharedCluster
    levels: list[tuple[Fault, Floats]]
    rng: np.random.Generator

    def multiply(self, nodes: Ints, into_s: Floats) -> pl.DataFrame:
        hardware = self.shared.hardware
        gpus = hardware.gpus_of(nodes)
        tflops = self.shared.scenario.cluster.gpu_tflops / hardware.slowness[gpus, None]
        tflops = tflops * self.rng.lognormal(0, _COMPUTE_NOISE, (len(gpus), _SAMPLES))
        for fault, level in self.levels:
            struck = np.isin(gpus, fault.place.gpus)
            if fault.kind in ("heat", "power", "gpu"):
                # A GPU that starts cold takes minutes to throttle, so short tests miss it.
                heated = 1 - np.exp(-into_s / _HEATING_S) if fault.kind == "heat" else 1
                tflops[struck] /= fault.slowdown(level * heated)
            elif fault.spec.hardware or fault.kind == "node_down":
                tflops[struck] *= level == 0
        each = np.repeat(gpus, _SAMPLES)
        return pl.DataFrame(
            {
                "node": self._names(each),
                "gpu": each % hardware.gpus_per_node,
                "second": np.tile(into_s, len(gpus)),
                "tflops": tflops.ravel(),
            }
        )

    def copy(self, nodes: Ints) -> pl.DataFrame:
        per_node = self.shared.hardware.gpus_per_node
        first, second = np.nonzero(~np.eye(per_node, dtype=bool))
        src, dst = ((nodes[:, None] * per_node + local).ravel() for local in (first, second))
        gbps = self._gbps(src, dst, np.arange(len(src)))
        return pl.DataFrame(
            {"node": self._names(src), "src_gpu": src % per_node, "dst_gpu": dst % per_node, "gbps": gbps}
        )

    def exchange(self, pairs: Sequence[tuple[int, int]], by_rail: bool) -> pl.DataFrame:
        hardware = self.shared.hardware
        ends = np.array([*pairs, *(pair[::-1] for pair in pairs)], np.int64).reshape(-1, 2)
        src, dst = hardware.gpus_of(ends[:, 0]), hardware.gpus_of(ends[:, 1])
        pair, rail = np.divmod(np.arange(len(src)), hardware.gpus_per_node)
        gbps = self._gbps(src, dst, rail if by_rail else pair)
        return pl.DataFrame(
            {
                "src": self._names(src),
                "dst": self._names(dst),
                "gpu": src % hardware.gpus_per_node,
                "gbps": gbps,
            }
        )

    def load(self, nodes: Ints) -> pl.DataFrame:
        per_node = self.shared.hardware.gpus_per_node
        speed = self.rng.lognormal(0, _HOST_NOISE, len(nodes))
        for fault, level in self.levels:
            if fault.kind in ("cpu", "input"):
                speed[nodes == fault.place.gpus[0] // per_node] /= fault.slowdown(level).mean()
        return pl.DataFrame({"node": self._names(nodes * per_node), "speed": speed})

    def _names(self, gpus: Ints) -> pl.Series:
        return self.shared.hardware.node_names.gather(gpus // self.shared.hardware.gpus_per_node)

    def _gbps(self, src: Ints, dst: Ints, cohort: Ints) -> Floats:
        """The mean over the run."""
        if not len(src):
            return np.zeros(0)
        on_wire = [(f, level) for f, level in self.levels if f.kind in (*WIRE_KINDS, "network_hang")]
        states = [
            tuple(f.damage(level[row]) for f, level in on_wire if level[row]) for row in range(_SAMPLES)
        ]
        rates = {state: self.shared.network.probe(src, dst, cohort, state) for state in set(states)}
        mean: Floats = np.mean([rates[state] for state in states], axis=0)
        return mean / BYTES_PER_GBIT / (1 + _WIRE_NOISE * self.rng.standard_exponential(len(src)))
