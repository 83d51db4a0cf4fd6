"""Which job a recording is of, and how it ended."""

import subprocess
import sys

import pytest

from tests.recorder.jobs import RECORDED, TRAIN, read_rows, torch_environment


def names(job):
    return {(row["job"], row["attempt"]) for row in job.rows("steps")}


def test_torchrun_records_an_unedited_script_with_none_of_laggards_dependencies(torch_python, tmp_path):
    lacking = subprocess.run([torch_python, "-c", "import polars"], capture_output=True)
    assert lacking.returncode, "this test needs a Python without Laggard's dependencies"
    # torchrun's own store would listen on every address. This one is a file, and the ranks meet in another.
    torchrun = [torch_python, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-id=tiny"]
    store = ["--rdzv-backend=c10d", f"--rdzv-endpoint={tmp_path}/agents", "--rdzv-conf=store_type=file"]
    env = {"INIT_METHOD": f"file://{tmp_path}/ranks", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    command = [*torchrun, *store, "--local-addr=127.0.0.1", *RECORDED, TRAIN, "--steps=4", "--work-ms=1"]
    ran = subprocess.run(command, cwd=tmp_path, env=torch_environment() | env, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    steps = read_rows(tmp_path / "laggard-recording", "steps")
    assert sorted((row["job"], row["rank"], row["step"]) for row in steps) == [
        ("tiny", rank, step) for rank in (0, 1) for step in range(4)
    ]


def test_slurm_names_the_job_and_node_and_both_kinds_of_restart_count(scenario):
    slurm = {"SLURM_JOB_ID": 4711, "SLURM_RESTART_COUNT": 2, "SLURMD_NODENAME": "gpu-007"}
    elastic = {"TORCHELASTIC_RUN_ID": "x", "TORCHELASTIC_MAX_RESTARTS": 3, "TORCHELASTIC_RESTART_COUNT": 1}
    job = scenario("plain", LAGGARD_JOB="", LAGGARD_NODE="", **slurm, **elastic).wait()
    assert names(job) == {("4711", 9)}
    assert {row["node"] for row in job.rows("ranks")} == {"gpu-007"}


def test_ranks_agree_on_a_made_up_name(scenario):
    job = scenario("plain", LAGGARD_JOB="", TORCHELASTIC_RUN_ID="none").wait()
    [(name, attempt)] = names(job)
    assert name.startswith("scenarios-") and attempt == 0


def test_a_second_run_under_one_name_is_a_new_attempt_and_a_name_is_no_path(scenario):
    scenario("plain", LAGGARD_JOB="../a b").wait()
    job = scenario("plain", LAGGARD_JOB="../a b").wait()
    assert names(job) == {("../a b", 0), ("../a b", 1)}


def test_a_new_default_group_starts_a_new_attempt(scenario):
    job = scenario("restarts_in_process").wait()
    assert [(row["attempt"], row["step"]) for row in job.rows("steps", rank=1)] == [
        (attempt, step) for attempt in (0, 1) for step in range(3)
    ]
    assert [row["event"] for row in job.rows("events", rank=1)] == ["started", "finished"] * 2


def test_cleanup_that_kills_the_peers_does_not_make_them_the_first_to_crash(scenario):
    job = scenario("fails_with_cleanup").wait(check=False)
    first, second = sorted(job.rows("events", event="crashed"), key=lambda row: row["time_ns"])
    assert (first["rank"], second["rank"]) == (1, 0)
    assert first["message"].startswith("ValueError: bad batch (at ") and "scenarios.py:" in first["message"]
    assert job.status(1) == 1 and "ValueError: bad batch" in job.log(1)


@pytest.mark.parametrize(("status", "event"), [(0, "finished"), (3, "crashed")])
def test_the_scripts_exit_status_is_passed_on_and_recorded(scenario, status, event):
    job = scenario("exits", status, runner=RECORDED, ranks=1).wait(check=False)
    assert job.status(0) == status
    assert job.rows("events")[-1]["event"] == event


def test_a_module_runs_with_its_arguments_and_a_process_that_never_trains_says_so(launcher, tmp_path):
    job = launcher.start(tmp_path, [*RECORDED, "-m", "calendar", 1999, 12], ranks=1).wait()
    assert "December 1999" in job.log(0) and "could not record anything" in job.log(0)
    assert not job.recording.exists()


@pytest.mark.parametrize(("args", "says"), [([], "usage:"), (["absent.py"], "no script 'absent.py'")])
def test_bad_usage_gets_one_message(args, says):
    ran = subprocess.run([sys.executable, *RECORDED, *args], capture_output=True, text=True)
    assert ran.returncode == 2 and says in ran.stderr and "Traceback" not in ran.stderr


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_ranks_started_by_multiprocessing_are_recorded_with_their_own_errors(scenario, method):
    job = scenario("spawns", method, runner=RECORDED, ranks=1).wait()
    assert sorted((row["rank"], row["step"]) for row in job.rows("steps")) == [
        (rank, step) for rank in (0, 1) for step in range(3)
    ]
    ends = [row for row in job.rows("events") if row["event"] != "started"]
    assert [(row["rank"], row["event"]) for row in ends] == [(0, "finished"), (1, "crashed")]
    assert ends[1]["message"].startswith("ValueError: bad batch")


def test_a_child_that_is_no_rank_imports_no_torch_and_keeps_its_own_sitecustomize(launcher, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('customized')")
    child = "import sys; print('torch' in sys.modules)"
    (script := tmp_path / "parent.py").write_text(
        f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}], check=True)"
    )
    job = launcher.start(tmp_path, [*RECORDED, script], ranks=1, env={"PYTHONPATH": tmp_path}).wait()
    assert job.log(0).startswith("customized\nFalse\n")


def test_replay_says_which_ranks_were_not_recorded(scenario, diagnose):
    job = scenario("plain", ranks=3).wait()
    assert not diagnose(job.recording)["findings"]
    for path in job.recording.rglob("*-[12]-*.jsonl"):
        path.unlink()
    result = diagnose(job.recording)
    [finding] = result["findings"]
    assert finding["kind"] == "data_gap" and "missing ranks 1-2, of 3" in finding["summary"]
    assert result["jobs"][0]["verdict"] == "unknown"
