"""Emulates one fault or one sweep, and runs the real detectors or the real sweep rules on it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import count
from typing import Any

from laggard.evaluation.studies._fleet import assumptions as assumed
from laggard.evaluation.studies._fleet.faults import FaultCase
from laggard.fabric.rails import natural_order
from laggard.health.schedulers.emulated import probe
from laggard.pipeline import Pipeline, load_model
from laggard.schema.findings import Finding
from laggard.schema.node_health import Measurement
from laggard.sim import Emulation, Scenario
from laggard.sim.scenario import FaultSpec, Telemetry

# The steps that the detectors see before the fault, and how often their findings are read after it.
_STEPS_BEFORE = {True: 6, False: 160}
_POLLS_S = {True: (10, 30, 45, 60, 75, 90, 120, 300, 630), False: (60, 120, 240, 480, 960, 1920)}
# A job that labels its phases has the short grace period, and one with long pauses has a long timeout.
_PAUSING_JOB = {"warmup_steps": 1, "timeout_s": 3 * assumed.TIMEOUT_S}
# A finding that only says to watch is followed for this long.
_WATCHED_S = 480
_PACED_S = 400
_HEALTHY_SWEEPS = 16


@dataclass(frozen=True)
class Detection:
    """The detectors' findings, this long after the fault began."""

    after_s: float
    findings: list[Finding]


class Episodes:
    """Caches its results, so that the configurations of one run share them."""

    def __init__(self) -> None:
        self._model = load_model(None)
        self.slowdown, self.detections, self._sweep = cache(_slowdown), cache(self._detections), cache(_sweep)
        self._sweeps = count()

    def sweep(self, faults: Mapping[str, tuple[FaultCase, ...]], seconds: float) -> list[Measurement]:
        """Of these nodes, each with its faults."""
        nodes = natural_order(faults)
        seed = next(
            (case.seed for node in nodes for case in faults[node]), next(self._sweeps) % _HEALTHY_SWEEPS
        )
        names = {f"node{number}": node for number, node in enumerate(nodes)}
        measured = self._sweep(tuple(faults[node] for node in nodes), seconds, seed)
        return [replace(one, nodes=tuple(names[node] for node in one.nodes)) for one in measured]

    def _detections(self, case: FaultCase, from_the_start: bool, transfers: bool) -> list[Detection]:
        """The fault is alone in its job. Watching ends when a finding calls for action."""
        stops = case.stops_job or case.pauses_job
        steps_before = 0 if from_the_start else _STEPS_BEFORE[stops]
        polls_s: Sequence[float] = _POLLS_S[stops]
        if case.pauses_job:
            # The first heartbeats after a pause are where a gap could be taken for a hang.
            seconds = case.spec["seconds"]
            polls_s = [*(each for each in polls_s if each < seconds), seconds, seconds + 5, seconds + 30]
        fault, settings = _placed(case) | {"start": steps_before}, _PAUSING_JOB if case.pauses_job else {}
        tables = [table for table in Telemetry().tables if transfers or table != "transfers"]
        emulation, pipeline = _job(case.seed, [fault], settings, tables), Pipeline(model=self._model)
        job = next(iter(emulation.jobs.values()))
        while job.step < steps_before and job.active:
            _feed(
                emulation,
                pipeline,
                max(job.time_s - emulation.now_s, 0) + (steps_before - job.step) * job.step_s / 2,
            )
        began_s = job.time_s if job.active else emulation.now_s
        latest: dict[str, Finding] = {}
        detections = []
        for after_s in polls_s:
            _feed(emulation, pipeline, max(began_s + after_s - emulation.now_s, 0))
            latest |= {finding.id: finding for finding in pipeline.flush().findings}
            found = [one for one in latest.values() if one.status == "open" and one.action != "none"]
            found = [one for one in found if one.nodes or one.action != "watch"]
            detections.append(Detection(after_s, found))
            if any(one.action != "watch" or after_s >= _WATCHED_S for one in found) or not job.active:
                break
        return detections


@cache
def healthy_step_s() -> float:
    return _pace(_job(0))


def healthy_mfu() -> float:
    """Six operations per parameter and token, over the peak of the GPUs of one replica."""
    job = assumed.JOB
    flop = 6 * job["parameters_b"] * 1e9 * job["sequence_length"] * job["microbatches"]
    return flop / (healthy_step_s() * job["tp"] * job["pp"] * assumed.PEAK_TFLOPS * 1e12)


def _slowdown(case: FaultCase) -> float:
    """The emulated job's step time with the fault, over that without it."""
    return max(_pace(_job(case.seed, [_placed(case) | {"start": 0}])) / _pace(_job(case.seed)), 1)


def _sweep(faults: tuple[tuple[FaultCase, ...], ...], seconds: float, seed: int) -> list[Measurement]:
    emulation = Emulation(Scenario.of({"seed": seed, "cluster": {"nodes": len(faults)}}))
    for node, cases in enumerate(faults):
        for case in cases:
            emulation.inject(FaultSpec(**case.spec, node=node))
    return probe(
        lambda alone, pairs, by_rail: emulation.sweep(alone, pairs, seconds, by_rail).measurements(),
        emulation.nodes,
    )


def _placed(case: FaultCase) -> dict[str, Any]:
    return case.spec | {"node": case.node}


def _job(
    seed: int,
    faults: Sequence[dict[str, Any]] = (),
    settings: Mapping[str, float] | None = None,
    tables: Sequence[str] = (),
) -> Emulation:
    scenario = {
        "seed": seed,
        "steps": 10_000,
        "cluster": {"nodes": assumed.NODES_PER_JOB, "gpus_per_node": assumed.GPUS_PER_NODE},
        "telemetry": {"tables": tables, "timed_every": "auto"},
        "jobs": [{**assumed.JOB, "timeout_s": assumed.TIMEOUT_S, **(settings or {})}],
        "faults": faults,
    }
    return Emulation(Scenario.of(scenario))


def _pace(emulation: Emulation) -> float:
    job = next(iter(emulation.jobs.values()))
    for _ in emulation.advance(_PACED_S):
        pass
    return job.time_s / job.step


def _feed(emulation: Emulation, pipeline: Pipeline, seconds: float) -> None:
    for batch in emulation.advance(seconds):
        pipeline.feed(batch)
