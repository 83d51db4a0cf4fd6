"""A crash between deciding and acting neither repeats nor loses the action."""

import os
import signal
import time

import pytest

from laggard.health.commands import Commands, fill
from laggard.schema.errors import LaggardError
from laggard.store import health


class Crash(BaseException):
    pass


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("commits", [1, 2, 3])
def test_a_crash_around_any_commit_leaves_one_drain_and_one_restart(
    bench, tmp_path, monkeypatch, when, commits
):
    log = tmp_path / "restarts"
    command = ["sh", "-c", 'echo "$1" >>"$0"', str(log), "{job}"]
    b = bench(restart={"allowed": True, "command": command}, sweep={"command": []})
    b.report("n5", kind="rank_hang", lasted_s=0)
    commit, count = health.commit, 0

    def crashing(store, fleet, decision):
        nonlocal count
        count += bool(decision.entries)
        if count != commits or when == "after":
            commit(store, fleet, decision)
        if count == commits:
            raise Crash

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(health, "commit", crashing)
        b.until(lambda: False)
    b.restart_server()
    b.until(lambda: "restarted" in b.events())
    b.tick(1)
    assert b.cluster.writes == [("drain", "n5")] and log.read_text() == "train\n"
    assert b.events().count("quarantined") == b.events().count("restarted") == 1 and not b.fleet.pending


def test_a_drain_outlasts_an_outage_of_the_scheduler_and_a_long_one_is_escalated(bench):
    b = bench(sweep={"command": []})
    b.cluster.down = True
    b.report("n5")
    for _ in range(7):
        b.tick(0 if not b.events() else 600)
    assert b.node("n5").held and not b.node("n5").taken
    b.report("n6", job="other")
    b.tick()
    b.cluster.down = False
    b.tick(15)
    assert b.cluster.writes == [("drain", "n6")]


def test_a_command_that_vanished_is_reported_and_not_run_again(tmp_path):
    command = ["sh", "-c", 'echo ran >>"$0"; sleep 300', str(tmp_path / "log")]
    commands = Commands(tmp_path / "actions")
    assert commands.run("one", command) is None
    while not (tmp_path / "log").exists():
        time.sleep(0.01)
    os.killpg(int((tmp_path / "actions/one/started").read_text()), signal.SIGKILL)
    while (finished := Commands(tmp_path / "actions").run("one", command)) is None:
        time.sleep(0.01)
    assert finished.status is None and (tmp_path / "log").read_text() in ("ran\n", "")
    commands.stop_all_but(())
    assert not list((tmp_path / "actions").iterdir())


def test_a_name_with_shell_characters_reaches_a_command_as_one_argument(tmp_path):
    name = f"a b; touch {tmp_path}/ran $(touch {tmp_path}/ran) '{{job}}\""
    command = fill(["printf", "[%s]", "{node}", "{unknown}"], {"node": name, "job": "x"})
    while (finished := Commands(tmp_path / "actions").run("one", command)) is None:
        time.sleep(0.01)
    assert finished.output == f"[{name}][{{unknown}}]" and not (tmp_path / "ran").exists()
    with pytest.raises(LaggardError, match="plain argument"):
        fill(["ssh", "{node}"], {"node": "-oProxyCommand=x"})
