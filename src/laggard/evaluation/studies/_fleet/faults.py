"""The faults of a run, drawn from a seed or read from a real history. All configurations share them."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from laggard.evaluation.studies._fleet import assumptions as assumed
from laggard.evaluation.studies._fleet.assumptions import DAY_S, NODES_PER_JOB
from laggard.schema.errors import LaggardError
from laggard.schema.text import read_text
from laggard.sim.scenario import FATAL_KINDS, PAUSE_KINDS

Nature = Literal["broken", "flaky", "software", "lasting", "passing", "pause"]
Spec = dict[str, Any]

_GPU_CRASH: Spec = {"kind": "crash", "hardware": True}
_DEAD_LINK: Spec = {"kind": "network_hang"}
_DEAD_HOST: Spec = {"kind": "node_down"}
_FAILURES: tuple[Spec, ...] = (
    _GPU_CRASH,
    _DEAD_LINK,
    _DEAD_HOST,
    {"kind": "rank_hang", "hardware": True},
    {"kind": "network_hang", "counters": False},
)
_BUGS: tuple[Spec, ...] = ({"kind": "crash"}, {"kind": "rank_hang"}, {"kind": "mismatch"})
_ORDINARY: tuple[Spec, ...] = (
    {"kind": "pause", "seconds": 25, "silent": True},
    {"kind": "pause", "seconds": 70},
    {"kind": "pause", "seconds": 660, "phase": "eval"},
    {"kind": "suspend", "seconds": 900},
    {"kind": "clock_jump", "seconds": 2},
    *(
        {"kind": "crash", "error": error}
        for error in (
            "storage_timeout",
            "key_error",
            "device_assert",
            "out_of_memory_beside_xid",
            "host_memory",
        )
    ),
)
_COMPUTE_KINDS, _WIRE_KINDS = ("heat", "power", "gpu", "cpu"), ("nic", "pcie", "nvlink", "nic_failover")
_WIRE_SHARE = 1 / 3
_LONGEST_HISTORY_DAYS = 3650
_SEEDS = 1 << 40


@dataclass(frozen=True, eq=False)
class FaultCase:
    """What the emulator is given: a fault, the seed of the job around it, and its node in that job."""

    spec: Spec
    seed: int
    node: int

    @property
    def stops_job(self) -> bool:
        return self.spec["kind"] in FATAL_KINDS

    @property
    def pauses_job(self) -> bool:
        return self.spec["kind"] in PAUSE_KINDS


@dataclass(frozen=True, eq=False)
class ScheduledFault:
    time_s: float
    place: int
    """It strikes whichever node then has this place, counted over all jobs."""
    nature: Nature
    case: FaultCase
    seed: int
    cured_by: int
    """The first repair that cures it."""
    lasts_s: float = math.inf

    @property
    def lot(self) -> float:
        """From 0 to 1, to pick a share of the faults."""
        return self.seed / _SEEDS


@dataclass(frozen=True)
class FaultSchedule:
    faults: list[ScheduledFault]
    days: float
    jobs: int = assumed.JOBS


class _Maker:
    """Emulating is the cost of a study, so faults that are exactly alike share a few cases."""

    def __init__(self, seed: int, cases_per_kind: int) -> None:
        self.rng, self._cases_per_kind = np.random.default_rng(seed), cases_per_kind
        self._cases: dict[tuple[str, int], FaultCase] = {}

    def times_s(self, per_day: float, days: float) -> list[float]:
        return list(self.rng.uniform(0, days * DAY_S, self.rng.poisson(per_day * days)).tolist())

    def pick(self, specs: Sequence[Spec]) -> Spec:
        return specs[int(self.rng.integers(len(specs)))]

    def fault(self, time_s: float, nature: Nature, spec: Spec, place: int | None = None) -> ScheduledFault:
        rng = self.rng
        place = int(rng.integers(assumed.JOBS * NODES_PER_JOB)) if place is None else place
        seed, cured_by = (
            int(rng.integers(_SEEDS)),
            int(rng.choice(len(assumed.CURED_BY), p=assumed.CURED_BY)),
        )
        key = repr(spec), seed % self._cases_per_kind
        case = self._cases.setdefault(key, FaultCase(spec, seed, place % NODES_PER_JOB))
        lasts_s = rng.exponential(assumed.PASSING_S) if nature == "passing" else spec.get("seconds", math.inf)
        return ScheduledFault(time_s, place, nature, case, seed, cured_by, lasts_s)


def draw(seed: int, days: float, cases_per_kind: int, slowdowns: bool) -> FaultSchedule:
    """With `slowdowns` come the ordinary events too."""
    make, nodes = _Maker(seed, cases_per_kind), assumed.JOBS * NODES_PER_JOB
    faults = []
    for time_s in make.times_s(assumed.FAILURES * nodes / 1000, days):
        nature: Nature = "flaky" if make.rng.random() < assumed.FLAKY_SHARE else "broken"
        faults.append(make.fault(time_s, nature, make.pick(_FAILURES)))
    for time_s in make.times_s(assumed.SOFTWARE_FAILURES_PER_JOB_DAY * assumed.JOBS, days):
        faults.append(make.fault(time_s, "software", make.pick(_BUGS)))
    if slowdowns:
        for _ in range(make.rng.binomial(nodes, assumed.SLOW_FROM_THE_START)):
            faults.append(make.fault(0, "lasting", {"kind": "gpu", "factor": 1.1}))
        for time_s in make.times_s(assumed.LASTING_SLOWDOWNS * nodes / 1000, days):
            faults.append(make.fault(time_s, "lasting", _slowdown(make.rng)))
        for time_s in make.times_s(assumed.PASSING_SLOWDOWNS * nodes / 1000, days):
            faults.append(make.fault(time_s, "passing", {"kind": "cpu", "factor": assumed.PASSING_FACTOR}))
        for time_s in make.times_s(assumed.ORDINARY_EVENTS_PER_JOB_DAY * assumed.JOBS, days):
            spec = make.pick(_ORDINARY)
            faults.append(make.fault(time_s, "software" if spec["kind"] == "crash" else "pause", spec))
    return FaultSchedule(faults, days)


def read_history(path: Path, most_days: float, cases_per_kind: int) -> FaultSchedule:
    """A JSON list of events with `node_id`, `event_time` in days, `event_type` and `fault_type.Class`."""
    try:
        events = json.loads(read_text(path))
        starts = [
            (float(event["event_time"]), str(event["node_id"]), str(event["fault_type"]["Class"]))
            for event in events
            if event["event_type"] == "fault_start"
        ]
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise LaggardError(
            f"{path}: not a fault history ({type(error).__name__}: {error}). It is a JSON list of events "
            "with node_id, event_time, event_type and fault_type.Class"
        ) from None
    if not starts or not all(0 <= day <= _LONGEST_HISTORY_DAYS for day, _, _ in starts):
        raise LaggardError(f"{path}: needs fault_start events, with event_time in days from the start")
    make, names = _Maker(0, cases_per_kind), sorted({node for _, node, _ in starts})
    jobs = math.ceil(len(names) / NODES_PER_JOB)
    places = dict(zip(names, make.rng.permutation(jobs * NODES_PER_JOB).tolist(), strict=False))
    days = min(math.floor(max(starts)[0]) + 1, most_days)
    faults = [make.fault(day * DAY_S, "broken", _of_class(part), places[node]) for day, node, part in starts]
    return FaultSchedule([fault for fault in faults if fault.time_s < days * DAY_S], days, jobs)


def _of_class(part: str) -> Spec:
    words = part.lower().split()
    return _GPU_CRASH if "gpu" in words else _DEAD_LINK if {"nic", "cable"} & set(words) else _DEAD_HOST


def _slowdown(rng: np.random.Generator) -> Spec:
    wire = rng.random() < _WIRE_SHARE
    kind = str(rng.choice(_WIRE_KINDS if wire else _COMPUTE_KINDS))
    factor = math.exp(rng.uniform(*np.log(assumed.WIRE_FACTORS if wire else assumed.COMPUTE_FACTORS)))
    return {"kind": kind} if kind == "nic_failover" else {"kind": kind, "factor": factor}
