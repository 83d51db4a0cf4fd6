"""The look-alikes that stop a job, as the detectors see them live."""

import pytest

from laggard.pipeline import Pipeline
from laggard.sim import Emulation, load_scenario

JOB = {"tp": 2, "parameters_b": 7, "timeout_s": 700}


def every_revision(fault, seconds):
    scenario = {"steps": 30, "cluster": {"nodes": 3}, "jobs": [JOB], "faults": [fault | {"start": 8}]}
    emulation, pipeline, findings = Emulation(load_scenario(scenario)), Pipeline(), []
    for batch in emulation.batches(every_s=seconds):
        pipeline.feed(batch)
        if batch.table in ("progress", "events"):
            findings += pipeline.flush().findings
    end = pipeline.finish()
    return findings + end.findings, end.jobs[0]


@pytest.mark.parametrize(
    "fault",
    [
        {"kind": "pause", "silent": True, "seconds": 60},
        {"kind": "pause", "phase": "eval", "seconds": 660},
        {"kind": "suspend"},
        {"kind": "clock_jump"},
    ],
    ids=str,
)
def test_a_pause_is_at_most_a_stall_and_the_job_goes_on(fault):
    findings, job = every_revision(fault | {"rank": 11}, fault.get("seconds", 200) / 4)
    assert (job.verdict, job.end_reason, job.steps) == ("healthy", "finished", 30)
    assert {finding.kind for finding in findings} <= {"stall"}
    assert {rank for one in findings for rank in one.ranks} == ({11} if fault["kind"] == "pause" else set())


@pytest.mark.parametrize(
    ("error", "end_reason"),
    [
        ("storage_timeout", "error"),
        ("key_error", "error"),
        ("device_assert", "error"),
        ("out_of_memory_beside_xid", "out_of_memory"),
        ("host_memory", "error"),
    ],
)
def test_a_crash_of_the_programs_own_names_its_rank_and_never_a_node(error, end_reason):
    findings, job = every_revision({"kind": "crash", "error": error, "rank": 11}, 100)
    assert (job.verdict, job.end_reason) == ("failed", end_reason)
    assert not any(finding.nodes for finding in findings)
    assert [finding.ranks for finding in findings if finding.kind == "rank_crash"][-1] == [11]


def test_a_node_that_goes_down_is_blamed_long_before_the_timeout():
    findings, _ = every_revision({"kind": "node_down", "node": 1}, 50)
    first = next(finding for finding in findings if finding.nodes)
    assert (first.kind, first.nodes, first.evidence.attribution.conclusive) == ("rank_hang", ["node1"], True)
    assert first.revision < 120  # It counts the seconds of the standstill.
