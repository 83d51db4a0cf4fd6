import numpy as np
import polars as pl
import pytest

from tests.detectors.toy import Job, batches, diagnose, ns, where


def test_a_heavy_stage_blames_nobody():
    job = Job(stages=4)
    job.own[:, 24:] *= 1.4
    outcome = diagnose(job)
    assert (outcome.kinds, outcome.blamed, outcome.verdict) == ({"stage_imbalance"}, set(), "degraded")
    assert outcome.only("stage_imbalance").factor == pytest.approx(1.4, abs=0.02)


def test_a_heavy_stage_is_not_blamed_when_roles_are_unknown():
    job = Job(stages=4)
    job.own[:, 24:] *= 1.4
    tables = job.tables(collectives=False)
    del tables["groups"]
    outcome = diagnose(batches(tables))
    assert (outcome.blamed, outcome.kinds) == (set(), {"work_imbalance"})


@pytest.mark.parametrize("tokens_known", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_long_sequences_for_several_steps_running_blame_nobody(tokens_known, seed):
    job = Job(steps=400, noise=0.02, seed=seed)
    load = np.ones(job.own.shape)
    for start in job.rng.integers(0, 394, 120):
        length, rank = job.rng.integers(3, 7), job.rng.integers(32)
        # Two bursts that join are one slowdown of eight steps or more, and that is a fault.
        if (load[max(start - 1, 0) : start + length + 1, rank] == 1).all():
            load[start : start + length, rank] = 1.3
    load[job.rng.integers(0, 400, 20), job.rng.integers(0, 32, 20)] = 2
    job.own *= load
    if tokens_known:
        job.extra["tokens"] = (8192 * load).astype(int)
    outcome = diagnose(job)
    assert outcome.blamed == set()
    assert "work_imbalance" in outcome.kinds


@pytest.mark.parametrize("length", [3, 5, 7])
def test_one_burst_in_a_quiet_job_blames_nobody(length):
    job = Job()
    job.own[:, 9] *= 1.04
    job.own[40 : 40 + length, 9] *= 1.3
    job.own[41, 9] = 2
    assert diagnose(job).blamed == set()


@pytest.mark.parametrize("power", [0.0, 0.6, 1.6])
def test_time_need_not_be_proportional_to_tokens(power):
    job = Job(steps=100)
    load = job.rng.uniform(0.7, 1.3, 32) * job.rng.uniform(0.95, 1.05, job.own.shape)
    job.own *= load**power
    job.own[60:, 3] *= 1.15
    job.extra["tokens"] = (8192 * load).astype(int)
    assert diagnose(job).blamed == {3}


def test_a_replica_that_is_slow_on_all_its_nodes_is_workload():
    job = Job(stages=2, tp=4)
    job.own[40:, [4, 5, 6, 7, 20, 21, 22, 23]] *= 1.25
    tables = job.tables()
    pipelines = pl.DataFrame(
        {"group": [f"pp{rank % 16}" for rank in job.rank], "rank": job.rank, "kind": "pp"}
    )
    outcome = diagnose(batches(tables | {"groups": pl.concat([tables["groups"], pipelines])}))
    assert (outcome.blamed, outcome.kinds) == (set(), {"work_imbalance"})


def test_garbage_collection_in_turn_is_pauses():
    job = Job()
    pause = np.zeros(job.own.shape)
    pause[job.step, job.step * 7 % 32] = 0.3
    job.own += pause
    job.extra["gc_ns"] = ns(pause)
    outcome = diagnose(job)
    assert (outcome.kinds, outcome.blamed, outcome.only("pauses").cause) == ({"pauses"}, set(), "gc")


def test_a_whole_job_change_blames_nobody():
    job = Job(steps=200)
    job.own[50:120] *= 1.3
    outcome = diagnose(job)
    finding = outcome.only("job_slow")
    assert (outcome.blamed, finding.first_step, finding.last_step, finding.status) == (
        set(),
        50,
        119,
        "resolved",
    )
    assert finding.job_slowdown == pytest.approx(1.27, abs=0.03)


def test_a_bigger_batch_is_workload_and_leaves_the_job_healthy():
    job = Job()
    job.own[40:] *= 2
    job.extra["tokens"] = np.where(job.step >= 40, 8192, 4096)[:, None]
    outcome = diagnose(job)
    assert (outcome.only("job_slow").cause, outcome.verdict) == ("workload", "healthy")


@pytest.mark.parametrize("every", [5, 10, 25])
def test_unlabelled_warm_up_checkpoints_and_evaluation_blame_nobody(every):
    job = Job(steps=200)
    job.own[:4] *= job.rng.uniform(2, 6, (4, 32))
    job.own[::every, 0] += 8
    for start in (61, 121, 181):
        job.own[start : start + 3] *= 0.3
    outcome = diagnose(job)
    assert outcome.blamed == set()
    assert "job_slow" not in outcome.kinds


def test_labelled_phases_are_not_judged():
    job = Job()
    job.own[30:50, 0] *= 3
    job.extra["phase"] = np.where((job.step >= 30) & (job.step < 50), "eval", "train")[:, None]
    assert diagnose(job).kinds == set()


def test_a_hot_gpu_at_full_speed_is_only_a_warning():
    job = Job()
    outcome = diagnose(batches(job.tables() | {"gpus": job.gpus(temperature_c=where(job.rank == 5, 86.0))}))
    warning = outcome.only("hardware_warning")
    assert (warning.suspects, warning.nodes, warning.cause, outcome.verdict) == (
        ["n1"],
        [],
        "thermal",
        "healthy",
    )
