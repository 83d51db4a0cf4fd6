import time
from dataclasses import asdict, astuple

import numpy as np
import polars as pl
import pytest
from prometheus_client.parser import text_string_to_metric_families

import laggard
from laggard.pipeline import Pipeline
from laggard.schema.goodput import with_goodput
from laggard.schema.results import Results
from laggard.service.context import Service
from laggard.service.http.metrics import metrics
from laggard.sim import Emulation, load_scenario
from laggard.store import Store, stream
from tests.detectors.toy import Job, batches, diagnose, ns


def summary(outcome):
    (job,) = outcome.jobs.values()
    return job


def loading(seconds, **settings):
    """A job whose ranks wait for data. `seconds` broadcasts to steps x ranks."""
    job = Job(**settings)
    job.extra["input_ns"] = ns(np.broadcast_to(seconds, job.own.shape))
    job.own += seconds
    return job


def test_the_parts_are_those_of_the_mean_rank_and_sum_to_the_step():
    job = loading(0.1)
    parts = summary(diagnose(job.batches(blocked=True))).breakdown
    assert (parts.compute, parts.input, parts.gc) == (pytest.approx(1, abs=0.002), pytest.approx(0.1), None)
    assert parts.communication == pytest.approx(0.105, abs=0.002)
    assert parts.waiting == pytest.approx(job.own.max(axis=1).mean() - job.own.mean(), abs=0.002)
    start, end = job.clocks()
    assert parts.step_seconds == pytest.approx((end - start).mean() / 1e9, rel=1e-4)


def test_step_times_alone_give_no_parts_and_no_slowdown():
    job = summary(diagnose(batches({"steps": {"step": np.arange(30), "duration_ns": ns([2.0] * 30)}})))
    assert astuple(job.breakdown) == (None, None, None, None, None, 2.0)
    assert (job.slowdown, job.goodput, job.wall_seconds) == (None, 1.0, 60.0)


def test_the_parts_describe_the_job_since_its_pace_changed_and_job_slow_names_the_one_that_grew():
    outcome = diagnose(loading(np.repeat([0.0, 0.15], 40)[:, None]))
    finding, job = outcome.only("job_slow"), summary(outcome)
    assert (outcome.kinds, finding.cause) == ({"job_slow"}, "input")
    assert "What grew: waiting for data by 150 ms." in finding.summary
    assert job.breakdown.step_seconds == pytest.approx(job.step_seconds, rel=0.01)
    assert job.lost_time.other == pytest.approx(40 * 0.15 / job.wall_seconds, rel=0.1)


@pytest.mark.parametrize("bursts", [False, True])
def test_a_job_that_waits_for_data_is_input_bound(bursts):
    waits = np.tile([0, 0, 0, 4.0], 20)[:, None] if bursts else 1.0
    outcome = diagnose(loading(waits))
    finding, job = outcome.only("input_bound"), summary(outcome)
    assert (outcome.verdict, outcome.kinds, outcome.blamed) == ("degraded", {"input_bound"}, set())
    assert finding.job_slowdown == pytest.approx(2.13 / 1.13, rel=0.05)
    assert job.breakdown.input == pytest.approx(1)
    assert job.goodput == pytest.approx(1.13 / 2.13, abs=0.02)


def test_a_wait_that_begins_and_ends_is_one_incident_that_counts_once():
    outcome = diagnose(loading(np.repeat([0.0, 1.0, 0.0], 50)[:, None], steps=150))
    bound, slow = outcome.only("input_bound"), outcome.only("job_slow")
    assert (bound.status, bound.first_step, bound.last_step, slow.incident) == ("resolved", 50, 99, bound.id)
    assert (outcome.verdict, slow.gpu_hours_lost) == ("healthy", None)
    job = summary(outcome)
    assert (1 - job.goodput) * job.wall_seconds == pytest.approx(50, rel=0.03)


@pytest.mark.parametrize("waits", ["one node", "one step"])
def test_one_nodes_loader_or_the_start_of_an_epoch_is_not_the_jobs(waits):
    seconds = np.zeros((80, 32))
    seconds[np.s_[30:, 8:12] if waits == "one node" else 70] = 1 if waits == "one node" else 30
    assert "input_bound" not in diagnose(loading(seconds)).kinds


def test_labelled_pauses_count_by_their_excess():
    job = Job(steps=60)
    phases = np.array(["warmup"] * 2 + ["train"] * 58, "U10")
    phases[[20, 40]], phases[50] = "checkpoint", "eval"
    job.own[[0, 20, 40, 50]] += np.array([[30], [10], [10], [5]])
    job.extra["phase"] = phases[:, None]
    found = summary(diagnose(job))
    seconds = {name: share * found.wall_seconds for name, share in asdict(found.lost_time).items() if share}
    assert seconds == pytest.approx({"restarts": 30, "checkpoints": 20, "evaluation": 5}, abs=0.1)
    assert found.breakdown.step_seconds == pytest.approx(1.13, abs=0.01)


@pytest.fixture(scope="module")
def restarted():
    """A slow GPU, a hang and a restart: the results of each attempt, and the goodput by the emulator."""
    plain = {"steps": 120, "cluster": {"nodes": 2}}
    job = {"checkpoint_every": 40, "warmup_steps": 3, "timeout_s": 150}
    faults = [{"kind": "gpu", "factor": 1.3, "start": 20}, {"kind": "rank_hang", "start": 70}]
    emulation, healthy = (
        Emulation(load_scenario(plain | {"jobs": [job], "faults": faults})),
        Emulation(load_scenario(plain)),
    )
    attempts = []
    for _ in range(2):
        if attempts:
            emulation.restart("train", 90)
        attempts.append(list(Pipeline().run(emulation.batches()))[-1])
    list(healthy.batches())
    return attempts, healthy.jobs["train"].time_s / emulation.jobs["train"].time_s


def test_goodput_over_all_attempts_is_the_emulators(restarted):
    attempts, goodput = restarted
    last = with_goodput(job for results in attempts for job in results.jobs)[-1]
    assert last.goodput == pytest.approx(goodput, abs=0.01)
    assert last.goodput + sum(astuple(last.lost_time)) == pytest.approx(1, abs=0.001)
    assert last.lost_time.hangs * last.wall_seconds == pytest.approx(150, abs=3)
    assert last.lost_time.repeated_steps == pytest.approx(last.goodput * 30 / 120, rel=0.03)


@pytest.mark.parametrize("order", [1, -1])
def test_the_store_joins_attempts_that_no_worker_held_together(restarted, tmp_path, order):
    attempts, _ = restarted
    with Store.open(tmp_path / "results.duckdb") as store:
        for results in attempts[::order]:
            store.write(results)
        assert store.jobs() == with_goodput(job for results in attempts for job in results.jobs)


def test_steps_with_no_rows_take_the_time_that_the_clock_shows():
    job = Job(ranks=4, steps=200)
    job.own[[150, 175]] += 20
    steps = job.tables()["steps"]
    found = summary(diagnose(job.batches({"steps": steps.filter(pl.col("step") % 10 == 0)})))
    assert found.wall_seconds == pytest.approx(191 * 1.12 + 40, abs=1)
    assert found.lost_time.checkpoints * found.wall_seconds == pytest.approx(40, abs=1)


def test_traced_steps_that_were_laid_end_to_end_stand_for_those_between_them():
    job = Job(ranks=4, steps=20)
    job.step *= 10
    found = summary(diagnose(job.batches(collectives=False)))
    assert (found.wall_seconds, found.goodput) == pytest.approx((191 * 1.12, 1), rel=0.01)


def two_attempts(first_phase=None, finished=False, clocks=True):
    """Each does 20 steps from step 0, and the second begins a minute after the first."""
    given = []
    for attempt in (0, 1):
        job = Job(ranks=4, steps=20, attempt=attempt)
        job.offset_ns += ns(60 * attempt)
        steps = job.tables()["steps"].with_columns(
            phase=pl.when(pl.col("step") == 0).then(pl.lit(first_phase, pl.String)),
            duration_ns=pl.col("end_ns") - pl.col("start_ns"),
        )
        given += job.batches({"steps": steps if clocks else steps.drop("start_ns", "end_ns")})
        if finished:
            ends = steps.filter(step=19).select("rank", time_ns="end_ns", event=pl.lit("finished"))
            given += job.batches({"events": ends})
    return with_goodput(diagnose(given).jobs.values())[-1]


def test_a_job_that_starts_over_repeats_its_steps():
    job = two_attempts()
    assert job.lost_time.repeated_steps == pytest.approx(job.goodput, abs=0.01)
    assert job.goodput == pytest.approx(22.4 / 82.4, abs=0.01)


@pytest.mark.parametrize("sign", [{"first_phase": "warmup"}, {"finished": True}])
def test_the_recorders_own_count_or_a_finished_attempt_shows_no_repeats(sign):
    assert two_attempts(**sign).lost_time.repeated_steps == 0


def test_a_restart_of_unknown_length_gives_no_goodput():
    job = two_attempts(clocks=False)
    assert (job.goodput, job.lost_time, job.wall_seconds) == (None, None, None)


def test_the_terminal_gives_one_length_of_the_step(cli, tmp_path):
    steps = Job(ranks=4, steps=60, noise=0.2).tables()["steps"]
    steps.write_parquet(tmp_path / "steps.parquet")
    mean_s = (steps["end_ns"] - steps["start_ns"]).mean() / 1e9
    headline, parts = cli("replay", tmp_path).out.splitlines()[:2]
    assert f"steps of {mean_s:.3g} s" in headline and parts.startswith(f"  Step {mean_s:.3g} s = ")


def test_a_live_job_has_gauges(tmp_path):
    with Store.open(tmp_path / "results.duckdb") as store:
        store.write(Results([summary(diagnose(loading(1.0, steps=20)))]))
        stream.write_heard(store, ["job"], time.time())
        families = text_string_to_metric_families(metrics(Service(store)).body.decode())
    values = {
        (one.name, *sorted(one.labels.values())): one.value for family in families for one in family.samples
    }
    assert values["laggard_step_part_seconds", "input", "job"] == 1
    assert values["laggard_step_slowdown", "job"] == pytest.approx(1.01, abs=0.005)
    assert values["laggard_goodput", "job"] + values[
        "laggard_lost_time_share", "input", "job"
    ] == pytest.approx(1, abs=0.001)


def test_the_terminal_the_json_and_the_exports_say_where_the_time_goes(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tables = loading(2.0, steps=20, ranks=4).tables()
    (tmp_path / "run").mkdir()
    for name, rows in tables.items():
        rows.write_parquet(f"run/{name}.parquet")
    line = cli("replay", "run", "--db", "laggard.duckdb").out.splitlines()[1]
    assert line.startswith("  Step 3.12 s = 2 input + 1 compute") and "goodput 36% (lost: 64% input)" in line
    (job,) = cli("findings", "--json").json["jobs"]
    assert list(job["breakdown"]) == ["compute", "input", "gc", "communication", "waiting", "other"]
    assert laggard.open_results().jobs.row(0, named=True) == job
    cli("export", "out")
    assert pl.read_csv("out/jobs.csv")["breakdown_input"].item() == 2
