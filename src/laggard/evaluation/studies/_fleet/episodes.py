"""Emulates one fault or one sweep, and runs the real detectors or the real sweep rules on it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations
from typing import Any

import polars as pl

from laggard.evaluation.studies._fleet import assumptions as assumed
from laggard.evaluation.studies._fleet.faults import FaultCase
from laggard.pipeline import Pipeline, load_model
from laggard.schema.findings import Finding
from laggard.schema.node_health import Measurement, SweepTest
from laggard.sim import Emulation, Scenario
from laggard.sim.scenario import FaultSpec

SWEPT_NODE = "node0"
# The steps that the detectors see before the fault, and how often their findings are read after it.
_STEPS_BEFORE = {True: 6, False: 24}
_POLLS_S = {True: (10, 30, 45, 60, 75, 90, 120, 300, 630), False: (60, 120, 240, 420)}
# A job that labels its phases has the short grace period, and one with long pauses has a long timeout.
_PAUSING_JOB = {"warmup_steps": 1, "timeout_s": 3 * assumed.TIMEOUT_S}
_PACED_STEPS = 40
_END_SHARE = 0.25


@dataclass(frozen=True)
class Detection:
    """The detectors' findings, this long after the fault began."""

    after_s: float
    findings: list[Finding]


class Episodes:
    """Caches its results, so that the configurations of one run share them."""

    def __init__(self) -> None:
        self._model = load_model(None)
        self.slowdown, self.detections, self.sweep = cache(_slowdown), cache(self._detections), cache(_sweep)

    def _detections(self, case: FaultCase, from_the_start: bool) -> list[Detection]:
        """The fault is alone in its job. Watching ends when a finding calls for action."""
        stops = case.stops_job or case.pauses_job
        steps_before = 0 if from_the_start else _STEPS_BEFORE[stops]
        polls_s: Sequence[float] = _POLLS_S[stops]
        if case.pauses_job:
            # The first heartbeats after a pause are where a gap could be taken for a hang.
            seconds = case.spec["seconds"]
            polls_s = [*(each for each in polls_s if each < seconds), seconds, seconds + 5, seconds + 30]
        emulation, pipeline = (
            _job(
                case.seed,
                _placed(case) | {"start": steps_before},
                **(_PAUSING_JOB if case.pauses_job else {}),
            ),
            Pipeline(model=self._model),
        )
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
            if any(one.action != "watch" for one in found) or not job.active:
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
    return max(_pace(_job(case.seed, _placed(case) | {"start": 0})) / _pace(_job(case.seed)), 1)


def _sweep(cases: tuple[FaultCase, ...], seconds: float, seed: int) -> list[Measurement]:
    """Of a node with these faults, and two healthy partners."""
    emulation = Emulation(Scenario.of({"seed": seed, "cluster": {"nodes": 3}}))
    for case in cases:
        # A stress test on a node that is down gets nothing done, as on a broken GPU.
        dead = {"kind": "crash", "hardware": True} if case.spec["kind"] == "node_down" else case.spec
        emulation.inject(FaultSpec(**dead, node=0))
    sweep = emulation.sweep(emulation.nodes, list(combinations(emulation.nodes, 2)), seconds)
    gpu, node = pl.format("gpu{}", "gpu"), pl.concat_list("node")
    ending = sweep.gpus.filter(pl.col("second") > (1 - _END_SHARE) * seconds)
    tables: dict[SweepTest, pl.DataFrame] = {
        "matmul": sweep.gpus.select(node, gpu, "tflops"),
        "matmul_end": ending.select(node, gpu, "tflops"),
        "host": sweep.hosts.select(node, pl.lit(""), "speed"),
        "copy": sweep.gpu_pairs.select(node, pl.format("gpu{}-{}", "src_gpu", "dst_gpu"), "gbps"),
        "collective": sweep.node_pairs.select(pl.concat_list("src", "dst").list.sort(), gpu, "gbps"),
    }
    return [one for test, table in tables.items() for one in _measurements(test, table.rows())]


def _measurements(test: SweepTest, rows: Sequence[tuple[Any, ...]]) -> list[Measurement]:
    """One for each device: a collective goes at the pace of its slower direction."""
    values: dict[tuple[tuple[str, ...], str], list[float]] = {}
    for nodes, device, value in rows:
        values.setdefault((tuple(nodes), device), []).append(value)
    return [
        Measurement(
            test, "emulated", nodes, device, min(seen) if test == "collective" else sum(seen) / len(seen)
        )
        for (nodes, device), seen in values.items()
    ]


def _placed(case: FaultCase) -> dict[str, Any]:
    return case.spec | {"node": case.node}


def _job(seed: int, *faults: dict[str, Any], **settings: float) -> Emulation:
    job = assumed.JOB | {"timeout_s": assumed.TIMEOUT_S} | settings
    cluster = {"nodes": assumed.NODES_PER_JOB, "gpus_per_node": assumed.GPUS_PER_NODE}
    return Emulation(
        Scenario.of({"seed": seed, "steps": 10_000, "cluster": cluster, "jobs": [job], "faults": faults})
    )


def _pace(emulation: Emulation) -> float:
    job = next(iter(emulation.jobs.values()))
    emulation.skip(_PACED_STEPS * job.step_s)
    return job.time_s / job.step


def _feed(emulation: Emulation, pipeline: Pipeline, seconds: float) -> None:
    for batch in emulation.advance(seconds):
        pipeline.feed(batch)
