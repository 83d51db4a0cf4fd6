"""Real four-process jobs, from the injected fault to the verdict."""

import os
import signal

import pytest

pytestmark = pytest.mark.alone

STEADY = ["--work-ms", 80, "--steps", 36, "--from-step", 16]
STUCK = ["--work-ms", 40, "--steps", 100, "--from-step", 40]


def blamed(result):
    return [(f["kind"], f["ranks"]) for f in result["findings"] if f["ranks"] or f["nodes"]]


def culprit(result):
    [finding] = (f for f in result["findings"] if f["ranks"])
    return finding


def until_stuck(job, seconds=6):
    """Rank 0 has sent heartbeats for that long in the step in which the fault strikes."""
    return job.until(lambda: len({row["time_ns"] for row in job.rows("progress", rank=0, step=40)}) > seconds)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp2"])
@pytest.mark.parametrize(("fault", "rank"), [("compute", 2), ("input", 1)])
def test_the_slow_rank_is_named_with_its_cause(launcher, tmp_path, diagnose, parallel, fault, rank):
    job = launcher.train(tmp_path, *STEADY, "--parallel", parallel, "--fault", fault, "--rank", rank).wait()
    result = diagnose(job.recording)
    assert blamed(result) == [("rank_slow", [rank])]
    assert culprit(result)["nodes"] == ([f"node{rank}"] if fault == "compute" else [])
    # With no hardware counters, the data can say that a rank computes longer but not why.
    assert (culprit(result)["cause"] == "input") == (fault == "input")
    assert {"compute": "computes", "input": "waits for data"}[fault] in culprit(result)["summary"]
    assert 1.4 < culprit(result)["factor"] < 2.3


def test_a_slow_rank_is_named_from_sampled_steps_and_its_tp_partner_is_not(launcher, tmp_path, diagnose):
    args = ["--parallel", "tp-dp", "--fault", "compute", "--rank", 3, "--work-ms", 40, "--steps", 70]
    job = launcher.train(tmp_path, *args, "--from-step", 30, env={"LAGGARD_SAMPLE_EVERY": 2}).wait()
    assert blamed(diagnose(job.recording)) == [("rank_slow", [3])]


@pytest.mark.parametrize("parallel", ["ddp", "fsdp2"])
def test_a_healthy_run_blames_nobody(launcher, tmp_path, diagnose, parallel):
    result = diagnose(launcher.train(tmp_path, *STEADY, "--parallel", parallel).wait().recording)
    assert blamed(result) == []
    [job] = result["jobs"]
    assert (job["ranks"], job["nodes"], job["steps"]) == (4, 4, 36)
    # The verdict may be "degraded": a busy test machine really does slow the whole job.
    assert job["verdict"] in ("healthy", "degraded")


def test_garbage_collection_in_turn_blames_nobody(launcher, tmp_path, diagnose):
    job = launcher.train(tmp_path, *STEADY, "--fault", "gc").wait()
    pauses = [row for row in job.rows("steps") if row["step"] >= 16 and row["rank"] == row["step"] % 4]
    assert len(pauses) == 20 and all(row["gc_ns"] > 10_000_000 for row in pauses)
    result = diagnose(job.recording)
    assert blamed(result) == [] and result["jobs"][0]["verdict"] != "unknown"


def test_a_recording_that_has_lost_its_start_to_the_cap_still_names_the_node(scenario, diagnose):
    job = scenario("long_run", ranks=4, LAGGARD_MAX_MB=0.03).wait()
    assert job.rows("steps", rank=0)[0]["step"] > 0
    result = diagnose(job.recording)
    assert blamed(result) == [("rank_slow", [1])] and culprit(result)["nodes"] == ["node1"]


@pytest.fixture(scope="module")
def stuck_jobs(launcher, tmp_path_factory):
    """These mostly wait, so they can run side by side."""
    jobs = {}
    for name, args in {
        "hang": ["--parallel", "tp-dp", "--fault", "hang", "--rank", 3],
        "stop": ["--fault", "stop", "--rank", 1],
        "timeout": ["--parallel", "tp-dp", "--fault", "hang", "--rank", 2, "--timeout-s", 6],
    }.items():
        folder = tmp_path_factory.mktemp(name)
        jobs[name] = launcher.train(folder, *STUCK, *args, "--dumps", folder / "dumps", "--dump-after-s", 2)
    jobs["timeout"].wait([0, 1, 3], check=False).kill()
    for name, dumps in (("hang", 4), ("stop", 3)):
        job = until_stuck(jobs[name])
        job.until(lambda job=job, dumps=dumps: len(list(job.folder.glob("dumps/json/*"))) == dumps).kill()
    return jobs


@pytest.mark.parametrize("source", ["recording", "dumps/pickle", "dumps/json"])
def test_of_a_chain_of_waits_through_tp_and_dp_groups_only_the_root_is_named(stuck_jobs, diagnose, source):
    result = diagnose(stuck_jobs["hang"].folder / source)
    assert blamed(result) == [("rank_hang", [3])]
    assert result["jobs"][0]["verdict"] == "hung"


@pytest.mark.parametrize("source", ["recording", "dumps/pickle", "dumps/json"])
def test_a_rank_stopped_by_a_signal_is_named_from_its_silence(stuck_jobs, diagnose, source):
    result = diagnose(stuck_jobs["stop"].folder / source)
    assert blamed(result) == [("rank_hang", [1])]
    assert culprit(result)["inferred"]


def test_ranks_that_time_out_and_die_are_not_blamed_for_the_one_that_hangs(stuck_jobs, diagnose):
    job = stuck_jobs["timeout"]
    assert job.rows("progress", timed_out=True)
    assert blamed(diagnose(job.recording)) == [("rank_hang", [2])]


def test_a_rank_killed_by_sigkill_is_named_and_not_the_peers_that_raise(launcher, tmp_path, diagnose):
    job = launcher.train(tmp_path, "--work-ms", 40, "--steps", 1000)
    job.until(lambda: job.rows("steps", rank=1, step=5))
    os.kill(job.pids[1], signal.SIGKILL)
    job.wait([0, 2, 3], check=False)
    result = diagnose(job.recording)
    assert [ranks for _, ranks in blamed(result)] == [[1]]


def test_the_rank_that_raises_is_named_with_its_error_and_no_node(launcher, tmp_path, diagnose):
    job = launcher.train(tmp_path, "--work-ms", 20, "--from-step", 10, "--fault", "raise").wait(check=False)
    assert len(job.rows("events", event="crashed")) == 4
    result = diagnose(job.recording)
    assert blamed(result) == [("rank_crash", [2])]
    assert culprit(result)["nodes"] == [] and "the loss is not finite" in culprit(result)["summary"]
    assert result["jobs"][0]["verdict"] == "failed"


@pytest.mark.parametrize("first_slow_step", [0, 20])
def test_when_a_rank_looks_slow_all_time_more_steps_and_it_is_named_within_40(
    scenario, diagnose, first_slow_step
):
    job = scenario("slow_among_many_collectives", first_slow_step, ranks=3).wait()
    timed = [{row["step"] for row in job.rows("steps", rank=r) if "compute_ns" in row} for r in range(3)]
    assert len(set.intersection(*timed)) >= 12
    finding = culprit(diagnose(job.recording))
    assert (finding["kind"], finding["ranks"], finding["nodes"]) == ("rank_slow", [1], ["node1"])
