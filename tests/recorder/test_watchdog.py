"""What is recorded of a rank that cannot run Python, or is killed."""

import os
import signal
import time
from pathlib import Path

import pytest

from tests.recorder.jobs import wait_until


def has_died(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"


def watchdogs_of(job):
    commands = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            commands.append(path.read_text(errors="replace"))
        except OSError:
            continue
    return [command for command in commands if any(f'"pid": {pid},' in command for pid in job.pids)]


def test_a_rank_that_holds_the_interpreter_lock_is_placed_and_not_disturbed(scenario, diagnose):
    job = scenario("holds_the_interpreter_lock")
    job.until(lambda: any("hold_the_lock" in row["stack"] for row in job.rows("stacks", rank=1)))
    job.until(lambda: len(job.rows("progress", rank=0, step=4)) > 7)
    assert job.status(1) is None and "Timeout (0:00:02)" in job.log(1)
    assert len(watchdogs_of(job)) == 2
    job.kill()
    [finding] = (f for f in diagnose(job.recording)["findings"] if f["ranks"])
    assert (finding["ranks"], finding["nodes"]) == ([1], [])
    assert "rank 1 is in hold_the_lock (scenarios.py:" in finding["summary"]
    assert "rank 0 waits in all_reduce (scenarios.py:" in finding["summary"]
    wait_until(lambda: not watchdogs_of(job), lambda: "the watchdogs to end with their ranks")


def test_a_stopped_process_is_not_asked_for_its_stack_when_it_goes_on(launcher, tmp_path):
    job = launcher.train(tmp_path, "--steps", 60, "--work-ms", 40, ranks=2)
    job.until(lambda: job.rows("steps", rank=1))
    os.kill(job.pids[1], signal.SIGSTOP)
    time.sleep(5)
    os.kill(job.pids[1], signal.SIGCONT)
    assert not list(job.wait().recording.rglob("*watchdog*"))


def signalled(scenario, handler, number):
    job = scenario("waits_for_a_signal", handler)
    job.until(lambda: job.rows("progress", rank=0, step=3) and job.rows("progress", rank=1, step=3))
    assert not job.rows("events", event="crashed"), "a forked child's death is not the rank's"
    os.kill(job.pids[0], number)
    return job


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_still_kills_a_rank_that_is_blocked_and_is_recorded(scenario, number):
    job = signalled(scenario, "none", number)
    job.until(lambda: has_died(job.pids[0]) and job.rows("events", event="crashed")).kill()
    [event] = job.rows("events", event="crashed")
    assert (event["rank"], event["reason"], event["message"]) == (0, "terminated", f"Signal: {number.name}")


@pytest.mark.parametrize("handler", ["before", "after"])
def test_the_scripts_own_handler_decides(scenario, handler):
    job = signalled(scenario, handler, signal.SIGTERM).wait([0]).kill()
    assert "handled" in job.log(0)
    assert [row["event"] for row in job.rows("events", rank=0)] == ["started", "finished"]


def test_the_script_keeps_faulthandler_its_pipes_and_its_children_to_itself(scenario):
    job = scenario("uses_faulthandler_and_pipes")
    log = job.wait().log(0)
    assert log.count("Current thread") == 2 and "handled SIGUSR2\nhandled SIGTERM" in log
    assert [row["event"] for row in job.rows("events", rank=0)] == ["started", "finished"]


def test_ctrl_c_is_recorded(scenario):
    job = signalled(scenario, "after", signal.SIGINT).wait([0], check=False).kill()
    assert job.rows("events", rank=0)[-1]["message"] == "Signal: SIGINT"
