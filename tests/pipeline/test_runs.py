"""M4: a name and attempt that are used again, or steps that go back, are a new run."""

import polars as pl
import pytest

import laggard
from laggard.pipeline import Pipeline
from laggard.schema.config import Config
from laggard.service.worker.jobs import JobPipelines
from tests.detectors.toy import SECOND, Job, Outcome, batches, diagnose

HOUR_NS = 3600 * SECOND


def run(slow_rank, after_ns=0, first_step=0, events=True, nodes="n", skewed=False):
    job = Job(ranks=16, steps=60, seed=slow_rank)
    job.own[:, slow_rank] *= 1.4
    job.offset_ns += after_ns + skewed * 5 * HOUR_NS * (job.rank // 4 == 3)
    job.nodes = [name.replace("n", nodes) for name in job.nodes]
    job.step = job.step + first_step
    tables, (start, end) = job.tables(), job.clocks()
    if events:
        times = {"started": start[0] - SECOND, "finished": end[-1] + SECOND}
        rows = (
            pl.DataFrame({"rank": job.rank, "time_ns": at, "event": event}) for event, at in times.items()
        )
        tables["events"] = pl.concat(rows)
    return tables


def blamed(findings):
    return sorted((one.attempt, one.ranks, one.nodes) for one in findings if one.ranks)


SECOND_RUNS = {
    "a reused name": ({"events": True}, {"after_ns": HOUR_NS}),
    "a reused name whose steps go on": ({"events": True}, {"after_ns": HOUR_NS, "first_step": 60}),
    "steps that go back": ({"events": False}, {"after_ns": HOUR_NS, "first_step": 20}),
    "steps that go back at once": ({"events": False}, {"after_ns": 92 * SECOND, "first_step": 20}),
    "one clock hours ahead": ({"events": False, "skewed": True}, {"after_ns": HOUR_NS, "first_step": 20}),
}
each_second_run = pytest.mark.parametrize(("both", "second"), SECOND_RUNS.values(), ids=SECOND_RUNS)


@each_second_run
def test_m4_a_stream_judges_the_second_run_afresh(both, second):
    pipeline, outcome = Pipeline(), Outcome()
    for tables in (run(5, **both), run(9, **both, **second)):
        for batch in batches(tables) * 2:
            pipeline.feed(batch)
        outcome.take(pipeline.flush())
        pipeline.restore("job", pipeline.snapshot("job"))
    outcome.take(pipeline.finish())
    assert blamed(outcome.findings) == [(0, [5], ["n1"]), (1, [9], ["n2"])]
    assert [job.steps for job in outcome.jobs.values()] == [60, 60]


@each_second_run
def test_m4_a_replay_judges_the_second_run_afresh(both, second, tmp_path):
    nodes = "m" if both["events"] else "n"
    for name, tables in (("a", run(5, **both)), ("b", run(9, **both, **second, nodes=nodes))):
        for batch in batches(tables):
            batch.rows.write_parquet(tmp_path / f"{batch.table}-{name}.parquet")
    results = laggard.replay(tmp_path)
    assert results.findings.select("attempt", "ranks", "nodes").rows() == [
        (0, [5], ["n1"]),
        (1, [9], [f"{nodes}2"]),
    ]
    assert results.jobs["steps"].to_list() == [60, 60]


@pytest.mark.parametrize("layout_first", [False, True])
def test_m4_the_second_run_has_its_own_nodes_and_a_later_attempt_moves_up(layout_first):
    second = run(9, HOUR_NS, nodes="m")
    second = second if layout_first else {"events": second["events"]} | second
    outcome = diagnose(batches(run(5)) + batches(second) + batches(run(2, 2 * HOUR_NS), attempt=1))
    assert blamed(outcome.findings) == [(0, [5], ["n1"]), (1, [9], ["m2"]), (2, [2], ["n0"])]


def test_m4_a_worker_that_has_freed_a_job_drops_its_repeats_and_takes_its_next_run():
    jobs, outcome = JobPipelines(Config(), None, {}), Outcome()
    for tables in (run(5), run(5), run(9, HOUR_NS, nodes="m"), run(5)):
        for batch in batches(tables):
            jobs.feed(batch)
        jobs.detect()
        jobs.pass_time(60)
        outcome.take(jobs.take_results()[0])
        jobs = JobPipelines(Config(), None, jobs.checkpoint()[0])
    assert blamed(outcome.findings) == [(0, [5], ["n1"]), (1, [9], ["m2"])]
    assert [job.end_reason for job in outcome.jobs.values()] == ["finished", "finished"]


@pytest.mark.parametrize("says_started", [False, True])
def test_m3_a_job_that_a_worker_gives_up_on_is_not_healthy(says_started):
    jobs, tables = JobPipelines(Config(), None, {}), Job().tables()
    if says_started:
        tables["events"] = pl.DataFrame({"time_ns": 1, "event": "started"})
    for batch in batches(tables):
        jobs.feed(batch)
    jobs.detect()
    jobs.pass_time(7 * 3600)
    assert Outcome().take(jobs.take_results()[0]).verdict == "unknown"


def test_a_clock_that_is_set_back_an_hour_starts_no_run_even_if_all_is_sent_twice():
    job = Job(steps=60)
    job.offset_ns[30:] -= HOUR_NS
    assert len(diagnose(job.batches() * 2).jobs) == 1


@pytest.mark.parametrize("numbered", [True, False], ids=["numbered attempts", "a reused name"])
def test_dead_attempts_leave_the_saved_state_and_their_repeats_are_late(numbered):
    runs = [batches(run(n + 1, n * HOUR_NS), attempt=n * numbered) for n in range(4)]
    pipeline, outcome, sizes = Pipeline(), Outcome(), []
    for rows in [*runs, runs[0]]:
        for batch in rows:
            pipeline.feed(batch)
        outcome.take(pipeline.flush())
        saved, pipeline = pipeline.snapshot("job"), Pipeline()
        pipeline.restore("job", saved)
        sizes.append(len(saved))
    assert sizes[-1] < 1.2 * sizes[0]
    assert pipeline.late_rows >= sum(one.rows.height for one in runs[0] if one.table == "steps")
    outcome.take(pipeline.finish())
    whole = diagnose([batch for rows in runs for batch in rows])
    assert (outcome.jobs, outcome.findings) == (whole.jobs, whole.findings)
