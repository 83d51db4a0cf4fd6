"""Pass, fail or inconclusive for each node, against measurements of the same test and setup."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

from laggard.health.sweep.pairs import Blame, by_partners, on_one_rail
from laggard.health.sweep.probe import ALL_RAILS
from laggard.schema.config.policy import Sweeps
from laggard.schema.node_health import Measurement, SweepReadings, SweepResult, SweepTest, SweepVerdict
from laggard.schema.wording import listed

# With only two measurements that differ, either could be the outlier.
_FEWEST_PEERS = 3
_NAMES: dict[SweepTest, str] = {
    "matmul": "matrix multiplication",
    "matmul_end": "matrix multiplication at the end of the run",
    "host": "the host",
    "copy": "copying",
    "collective": "the collective",
}
_NO_PEERS = f"too little to compare with: sweep {_FEWEST_PEERS} or more like nodes, or give --reference"
_REASONS_SHOWN = 2
_DEVICE = re.compile("[gc]pu[0-9]{1,4}")

Rated = list[tuple[Measurement, float]]
"""Runs, each with its share of the normal rate."""


@dataclass
class _Record:
    faults: list[tuple[float, str]] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    tests: set[SweepTest] = field(default_factory=set)
    worst: float = math.inf

    def verdict(self, node: str) -> SweepVerdict:
        reasons = [text for _, text in sorted(self.faults)] or list(dict.fromkeys(self.doubts))
        result: SweepResult = "fail" if self.faults else "inconclusive" if self.doubts else "pass"
        more = len(reasons) - _REASONS_SHOWN
        text = "; ".join(reasons[:_REASONS_SHOWN]) + (f"; and {more} more" if more > 0 else "")
        text = text or f"its slowest test reached {self.worst:.0%} of normal"
        return SweepVerdict(node, result, text, tuple(sorted(self.tests)))


class _Norms:
    """A given reference comes first, then the fleet's earlier passes, then the nodes swept together."""

    def __init__(self, *sources: tuple[Sequence[Measurement], int]) -> None:
        self._norms: dict[tuple[str, ...], float] = {}
        for measurements, fewest in sources:
            pools = defaultdict(list)
            for one in measurements:
                if one.value and not one.error:
                    pools[_pool(one)].append(one)
            for key, pool in pools.items():
                if len(pool) >= fewest and len({node for one in pool for node in one.nodes}) >= fewest:
                    self._norms.setdefault(key, _typical(pool))

    def of(self, measurement: Measurement) -> float | None:
        return self._norms.get(_pool(measurement))


def judge(readings: SweepReadings, rules: Sweeps, fleet: Sequence[Measurement] = ()) -> list[SweepVerdict]:
    measurements = readings.measurements
    norms = _Norms((readings.reference, 1), (fleet, _FEWEST_PEERS), (measurements, _FEWEST_PEERS))
    records: dict[str, _Record] = defaultdict(_Record)
    alike = defaultdict(list)
    for one in measurements:
        alike[one.test, one.setup].append(one)
    rated = defaultdict(list)
    for one in measurements:
        norm = norms.of(one)
        if norm is None and not one.error:
            for node in one.nodes:
                records[node].doubts.append(_NO_PEERS)
            # Without peers, a device can still fall behind the others in its own node.
            siblings = [other for other in alike[one.test, one.setup] if other.nodes == one.nodes]
            if not one.test.startswith("matmul") or len(siblings) < _FEWEST_PEERS:
                continue
            norm = _typical(siblings)
        rated[one.test, one.setup, one.device].append(
            (one, one.value / norm if norm and not one.error else 0)
        )
    all_at_once = []
    # Slurm's topology gives a node one leaf, however many switches its NICs are on.
    exact = any(len(rails) > 1 for rails in readings.leaves.values())
    for (test, setup, device), runs in rated.items():
        floor = 1 / (1 + _tolerance(runs[0][0], rules))
        outcomes = [(one.nodes, share >= floor) for one, share in runs]
        if test == "collective" and setup.endswith(ALL_RAILS):
            all_at_once.append((runs, floor, on_one_rail(outcomes, _leaves(readings, device), exact)))
        elif test == "collective" and device:
            _record(runs, floor, on_one_rail(outcomes, _leaves(readings, device), exact), records)
        else:
            _record(runs, floor, by_partners(outcomes), records)
    _record_all_at_once(all_at_once, records)
    for node in readings.unfinished:
        records[node].doubts.append("a run on it did not finish")
    return [records[node].verdict(node) for node in sorted(records)]


def _leaves(readings: SweepReadings, device: str) -> dict[str, str]:
    """Each node's leaf on the rail of this device. GPUs share the NICs evenly, in order."""
    if not readings.leaves or not _DEVICE.fullmatch(device):
        return {}
    devices = {one.device for one in readings.measurements}
    count = 1 + max(int(name[3:]) for name in devices if _DEVICE.fullmatch(name))
    by_node = {node: rails for node, rails in readings.leaves.items() if rails}
    return {
        node: rails[int(device[3:]) * len(rails) // max(count, len(rails))] for node, rails in by_node.items()
    }


def _record(runs: Rated, floor: float, blame: Blame, records: dict[str, _Record]) -> None:
    for one, share in runs:
        culprits = set(one.nodes) if len(one.nodes) == 1 else blame.blamed.intersection(one.nodes)
        explained = bool(culprits or blame.shared.keys() & set(one.nodes))
        for node in one.nodes:
            record = records[node]
            record.tests.add(one.test)
            if share >= floor:
                record.worst = min(record.worst, share)
            elif node in culprits:
                record.faults.append((share, _shortfall(one, share, node)))
            elif node in blame.shared:
                record.doubts.insert(0, f"{_NAMES[one.test]} on {one.device} is slow: {blame.shared[node]}")
            elif not explained or node not in blame.fast:
                record.doubts.append(f"{_shortfall(one, share, node)}, and no one node explains it")


def _record_all_at_once(by_rail: list[tuple[Rated, float, Blame]], records: dict[str, _Record]) -> None:
    """With all rails at once, two GPUs that share a NIC show. So do flows that collide between switches.

    So a node is blamed only if it has other rails, and they never collided.
    """
    for node in {node for _, _, blame in by_rail for node in blame.blamed}:
        elsewhere = [
            share < floor
            for runs, floor, blame in by_rail
            for one, share in runs
            if node in one.nodes and node in blame.fast
        ]
        for runs, _, blame in by_rail:
            own = [(share, _shortfall(one, share, node)) for one, share in runs if node in one.nodes]
            if node in blame.blamed and elsewhere and not any(elsewhere):
                records[node].faults += [(share, f"with all rails at once, {text}") for share, text in own]


def _shortfall(one: Measurement, share: float, node: str) -> str:
    others = [name for name in one.nodes if name != node]
    partners = (
        f" with {listed(others) if len(others) < 3 else f'{len(others)} other nodes'}" if others else ""
    )
    what = f"{_NAMES[one.test]}{f' on {one.device}' if one.device else ''}{partners}"
    return f"{what} failed ({one.error})" if one.error else f"{what} reached {share:.0%} of normal"


def _pool(one: Measurement) -> tuple[str, ...]:
    """Two GPUs of a node may be joined by NVLink, and two others only by PCIe."""
    return one.test, one.setup, one.device if one.test == "copy" else ""


def _typical(pool: Sequence[Measurement]) -> float:
    values = sorted(one.value for one in pool)
    # One bad node of three slows two of the three pairs, so the median would be a slow one.
    return values[math.ceil(0.75 * (len(values) - 1))] if pool[0].test == "collective" else median(values)


def _tolerance(one: Measurement, rules: Sweeps) -> float:
    if one.setup.startswith("cpu"):
        return rules.cpu_only_tolerance
    if one.test in ("copy", "collective"):
        return rules.bandwidth_tolerance
    return rules.host_tolerance if one.test == "host" else rules.compute_tolerance
