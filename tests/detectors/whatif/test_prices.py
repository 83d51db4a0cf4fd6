import numpy as np
import polars as pl
import pytest

import laggard
from laggard.detectors.whatif.schedule import pipeline_times
from laggard.sim.pipelining import run_pipeline
from tests.detectors.toy import Job, diagnose

TABLES = ["ranks", "groups", "events", "steps", "collectives"]
PASS_SHARES = np.array([1 / 3, 2 / 3])


@pytest.mark.parametrize("stages", [2, 4, 8])
@pytest.mark.parametrize("microbatches", [1, 2, 4, 8, 32])
def test_the_closed_form_follows_a_schedule_that_is_run_pass_by_pass(stages, microbatches):
    rng = np.random.default_rng(stages * microbatches)
    blocks = rng.uniform(0.97, 1.03, (200, stages))
    blocks[np.arange(200), rng.integers(stages, size=200)] *= rng.uniform(1, 3, 200)
    passes = PASS_SHARES[:, None, None, None, None] * blocks.T[None, None, :, :, None] / microbatches
    ran = run_pipeline(passes.repeat(microbatches, axis=1), np.zeros((2, stages, 200, 1)))
    assert pipeline_times(blocks, microbatches) == pytest.approx(ran.ended[1, -1, 0, :, 0], rel=0.02)


def mean_step(recording, since):
    rows = pl.read_parquet(recording.path / "steps*.parquet").filter(pl.col("step") >= since, rank=0)
    return (rows["end_ns"] - rows["start_ns"]).mean()


HEAVY = {"pp": 4, "tp": 2, "microbatches": 8, "last_stage": 1.5}


@pytest.mark.parametrize(
    ("job", "fault", "timed_every"),
    [
        (HEAVY, {"kind": "gpu", "rank": 3, "factor": 1.4}, 1),
        (HEAVY, {"kind": "gpu", "rank": 11, "factor": 2.2}, 8),
        (HEAVY, {"kind": "gpu", "rank": 27, "factor": 1.4}, 1),
        ({"sequence_skew": 0.1}, {"kind": "cpu", "rank": 9, "factor": 1.4}, 1),
        ({"sequence_skew": 0.1, "packed": True}, {"kind": "gpu", "rank": 9, "factor": 1.3}, 1),
        ({"microbatches": 4}, {"kind": "gpu", "rank": 9, "factor": 1.5}, 32),
        ({}, {"kind": "gpu", "rank": 9, "factor": 3, "shape": "intermittent", "duty": 0.4, "period": 5}, 1),
        ({"microbatches": 8}, {"kind": "nvlink", "rank": 9, "factor": 3}, 1),
    ],
)
def test_a_fault_costs_what_the_same_job_without_it_shows(tmp_path, job, fault, timed_every):
    telemetry = {"tables": TABLES, "timed_every": timed_every}
    scenario = {
        "steps": 60 + 20 * timed_every,
        "cluster": {"nodes": 4},
        "jobs": [job],
        "telemetry": telemetry,
    }
    healthy = laggard.simulate(scenario, tmp_path / "healthy")
    slow = laggard.simulate(scenario | {"faults": [fault | {"start": 0.3}]}, tmp_path / "slow")
    start = slow.truth[-1].first_step
    found = laggard.replay(slow).findings.filter(pl.col("ranks").list.contains(fault["rank"]))
    assert found["job_slowdown"].item() == pytest.approx(
        mean_step(slow, start) / mean_step(healthy, start), abs=0.03
    )
    lost_hours = (slow.seconds - healthy.seconds) * slow.gpus / 3600
    assert found["gpu_hours_lost"].item() == pytest.approx(lost_hours, rel=0.15)


def test_the_hours_of_nodes_that_slow_together_add_up_to_what_the_job_lost():
    job = Job(ranks=64, steps=100)
    job.own *= 100
    healthy_s = job.own.max(axis=1).sum()
    job.own[40:, 8:24] *= 1.4
    slow = [one for one in diagnose(job).findings if one.kind == "rank_slow"]
    assert len(slow) == 4
    assert [one.job_slowdown for one in slow] == pytest.approx([1.38] * 4, abs=0.03)
    lost_hours = (job.own.max(axis=1).sum() - healthy_s) * 64 / 3600
    assert sum(one.gpu_hours_lost for one in slow) == pytest.approx(lost_hours, rel=0.02)


@pytest.mark.parametrize(("trace", "published"), [("AR", 1.973), ("ST", 1.179)])
def test_slowdown_is_that_of_the_traces_authors(real_data, trace, published):
    jobs = laggard.replay(real_data / f"op-traces/trace-{trace}.parquet").jobs
    assert jobs["slowdown"].item() == pytest.approx(published, rel=0.05)


def test_slowdown_counts_the_bubbles_of_uneven_microbatches(tmp_path):
    shape = microbatches, stages, steps, replicas = 8, 2, 20, 4
    lengths = np.random.default_rng(0).lognormal(0, 0.6, (microbatches, 1, steps, replicas))
    work = PASS_SHARES[:, None, None, None, None] * np.broadcast_to(lengths, shape)
    ran = run_pipeline(work, np.zeros((2, stages, steps, replicas)))
    rows = []
    for direction, batch, stage, step, replica in np.ndindex(work.shape):
        at, name = (direction, batch, stage, step, replica), ("forward", "backward")[direction]
        who = {"dp_rank": replica, "step": step}
        spans = [(stage, "compute", ran.began[at], ran.ended[at])]
        if direction != stage:
            spans += [
                (stage, "recv", ran.posted[at], ran.began[at]),
                (1 - stage, "send", ran.began[at] - 1e-4, ran.began[at]),
            ]
        for owner, op, start, end in spans:
            place = {"stage": owner, "rank": owner * replicas + replica}
            rows.append(who | place | {"optype": f"{name}-{op}", "start_ts": start, "duration": end - start})
    ends = ran.ended[1, -1, 0].max(axis=1)
    operations = pl.DataFrame(rows)
    last = operations.unique(["rank", "step"]).with_columns(
        optype=pl.lit("optimizer"), start_ts=pl.lit(pl.Series(ends)).gather("step"), duration=0.5
    )
    pl.concat([operations, last]).write_parquet(tmp_path / "trace.parquet")
    ideal = lengths.mean() * (microbatches + stages - 1) + 0.5
    slowdown = laggard.replay(tmp_path).jobs["slowdown"].item()
    assert slowdown == pytest.approx((ends.mean() + 0.5) / ideal, rel=0.02)
