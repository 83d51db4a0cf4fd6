"""Real three-rank gloo jobs under each framework, and under torch 2.5, from the fault to the finding."""

import os
import re
import signal
from pathlib import Path

import pytest

from tests.recorder.jobs import RECORDED, Launcher

# The first test of each framework waits for all eight of its jobs.
pytestmark = pytest.mark.timeout(900)

FRAMEWORKS = ["trainer", "accelerate", "lightning", "deepspeed"]
# Those that save start their faulty runs from the checkpoint, so that their own step numbers are tested.
SAVED_AT, FAULT_AT, STEPS = 8, 26, 62
# A fault adds this much to a step. On a busy machine, a rank's own time varies by up to 100 ms.
WORK_MS = 140
# The frameworks want these to be set. The ranks meet in a file.
ENVIRONMENT = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1, "LOCAL_WORLD_SIZE": 3, "HF_TOKEN": "a-secret"}


@pytest.fixture(scope="module")
def frameworks(frameworks_python):
    # ZeRO imports the last of these as it starts, which takes longer than a job.
    modules = "transformers.trainer", "accelerate", "lightning", "deepspeed.runtime.zero.muon.muon_optimizer"
    with Launcher(frameworks_python, *modules) as launcher:
        yield launcher


@pytest.fixture(scope="module")
def old_torch(old_torch_python):
    with Launcher(old_torch_python) as launcher:
        yield launcher


@pytest.fixture(scope="module")
def jobs_of(frameworks, old_torch, tmp_path_factory):
    done = {}

    def run(name):
        if name not in done:
            done[name] = run_all(
                old_torch if name == "torch" else frameworks, name, tmp_path_factory.mktemp(name)
            )
        return done[name]

    return run


def run_all(launcher, name, folder):
    """Jobs whose timings are compared run beside only those that stand still."""
    script, saves = Path(__file__).with_name(f"with_{name}.py"), name in FRAMEWORKS

    def start(job, *args, runner=RECORDED):
        return launcher.start(folder / job, [*runner, script, *args], 3, ENVIRONMENT)

    def resumed(job, *args):
        resume = ["--resume", folder / "saved"] * saves
        return start(job, *resume, "--steps", STEPS, "--from-step", FAULT_AT, *args)

    jobs = {
        "saving": start("saving", "--save", folder / "saved"),
        "unrecorded": start("unrecorded", "--save", folder / "saved too", runner=[]),
    }
    for job in jobs.values():
        job.wait()
    jobs |= {fault: resumed(fault, "--fault", fault, "--work-ms", 5) for fault in ("hang", "kill")}
    jobs["kill"].wait([0, 2], check=False)
    hang = jobs["hang"].until(lambda: jobs["hang"].rows("progress", rank=0, step=FAULT_AT))
    for fault in ("healthy", "slow", "loader", "logs"):
        jobs[fault] = resumed(fault, "--work-ms", WORK_MS, *["--fault", fault] * (fault != "healthy")).wait()
    hang.until(lambda: len(hang.rows("progress", rank=0, step=FAULT_AT)) > 8)
    # Someone cancels the job. Lightning's handler cannot run in the ranks that are blocked.
    for pid in hang.pids:
        os.kill(pid, signal.SIGTERM)
    hang.until(lambda: hang.rows("events", rank=1, reason="terminated")).kill()
    return jobs


def line_of(text):
    lines = Path(__file__).with_name("workload.py").read_text().splitlines()
    [number] = (number for number, line in enumerate(lines, 1) if text in line)
    return number


def the_finding(result):
    [finding] = (f for f in result["findings"] if (f["ranks"] or f["nodes"]) and f["status"] != "withdrawn")
    return finding


every_job = pytest.mark.parametrize("name", [*FRAMEWORKS, "torch"])


@every_job
def test_losses_are_bit_identical_and_nothing_fails(jobs_of, name):
    jobs = jobs_of(name)
    off, on = (re.findall(r"^step .*", jobs[job].log(0), re.MULTILINE) for job in ("unrecorded", "saving"))
    assert off == on and len(set(on)) == 12
    assert not jobs["unrecorded"].recording.exists()
    assert all("laggard.recorder could not" not in job.log(0) for job in jobs.values())


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_steps_have_the_frameworks_numbers_tokens_and_phases(jobs_of, name):
    jobs = jobs_of(name)
    steps = jobs["saving"].rows("steps", rank=1)
    assert [step["step"] for step in steps] == list(range(12))
    labels = {step["step"]: step["phase"] for step in steps if "phase" in step}
    assert labels == {0: "warmup", 1: "warmup", 4: "eval", SAVED_AT: "checkpoint"}
    assert {step["tokens"] for step in steps if step.get("phase") != "eval"} == {12}
    # A heartbeat that said `train` would shorten the grace period.
    assert not jobs["saving"].rows("progress", phase="train")
    resumed = jobs["healthy"].rows("steps", rank=1)
    assert [step["step"] for step in resumed] == list(range(SAVED_AT, STEPS))
    assert all("compute_ns" in step for step in resumed[2:])


@every_job
def test_versions_and_settings_are_recorded_and_no_secret_is(jobs_of, name):
    job = jobs_of(name)["saving"]
    settings = {row["name"]: row["value"] for row in job.rows("settings", rank=None)}
    assert settings["torch"].startswith("2.5" if name == "torch" else "2.13")
    assert (settings["world_size"], settings["OMP_NUM_THREADS"]) == ("3", "1")
    assert name == "torch" or any(setting.startswith(f"{name}.") for setting in settings)
    assert all("a-secret" not in path.read_text() for path in job.recording.rglob("*.jsonl"))


@every_job
def test_a_healthy_job_blames_nobody(jobs_of, diagnose, name):
    result = diagnose(jobs_of(name)["healthy"].recording)
    assert not any(finding["nodes"] or finding["ranks"] for finding in result["findings"])
    [job] = result["jobs"]
    # A busy test machine really does slow the whole job.
    assert job["verdict"] in ("healthy", "degraded") and job["end_reason"] == "finished"


@every_job
@pytest.mark.parametrize(
    ("fault", "rank", "nodes", "function", "line"),
    [
        ("slow", 1, ["node1"], "forward", 'is_due("slow")'),
        ("loader", 1, [], "__getitem__", "/ BATCH)"),
        ("logs", 0, [], "log_metrics", "time.sleep(args.work_ms / 1000)"),
    ],
)
def test_a_slow_rank_is_named_with_its_line(jobs_of, diagnose, name, fault, rank, nodes, function, line):
    finding = the_finding(diagnose(jobs_of(name)[fault].recording))
    assert (finding["kind"], finding["ranks"], finding["nodes"]) == ("rank_slow", [rank], nodes)
    assert f"{function} (workload.py:{line_of(line)})" in finding["summary"]
    assert abs(finding["first_step"] - FAULT_AT) <= 3


@every_job
def test_a_hang_in_the_script_names_its_rank_and_line_and_no_node(jobs_of, diagnose, name):
    result = diagnose(jobs_of(name)["hang"].recording)
    finding = the_finding(result)
    assert (finding["kind"], finding["ranks"], finding["nodes"]) == ("rank_hang", [1], [])
    assert (
        f"rank 1 is in wait_for_lock (workload.py:{line_of('Event()')}); 2 ranks wait in "
        in finding["summary"]
    )
    assert (finding["first_step"], result["jobs"][0]["verdict"]) == (FAULT_AT, "hung")


@every_job
def test_a_killed_rank_is_named_and_no_node(jobs_of, cli, name):
    # With the defaults: under the impatient settings, the pause before the kill can count as a stall.
    result = cli("replay", jobs_of(name)["kill"].recording, "--json").json
    finding = the_finding(result)
    assert (finding["kind"], finding["ranks"], finding["nodes"]) == ("rank_crash", [1], [])
    assert (finding["first_step"], result["jobs"][0]["verdict"]) == (FAULT_AT, "failed")
