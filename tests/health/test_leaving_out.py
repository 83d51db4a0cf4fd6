"""The step between watching and draining, and what a withdrawn finding undoes."""

from dataclasses import replace

import pytest

from laggard.schema.findings import Attribution, Evidence
from laggard.schema.results import Results
from tests.health.bench import summary

HOUR_S = 3600
HANG = {"kind": "rank_hang", "cause": "unknown", "lasted_s": 0}
DEAD_NODE = HANG | {"evidence": Evidence(attribution=Attribution("machine", ["Silent."], conclusive=True))}
NO_SWEEPS = {"command": []}


@pytest.fixture
def restarts(tmp_path):
    """The policy's `restart` section, and a function that gives the restarts so far."""
    log = tmp_path / "restarts"
    log.touch()
    command = ["sh", "-c", 'echo "$@" >>"$0"', str(log), "{job}", "{nodes}"]
    return {"allowed": True, "command": command}, lambda: log.read_text().splitlines()


def withdraw(b, found):
    b.store.write(Results(findings=[replace(found, status="withdrawn", nodes=[], ranks=[], revision=9)]))


@pytest.mark.parametrize("is_slow", [False, True])
def test_a_hang_with_no_hardware_sign_leaves_the_node_out_and_a_sweep_decides(bench, restarts, is_slow):
    b = bench(restart=restarts[0])
    b.sweeps_show("n5", slow=is_slow)
    b.cluster.set("n5", idle=False)
    b.report("n5", **HANG)
    b.until(lambda: "restarted" in b.events())
    assert restarts[1]() == ["train n5"] and b.node("n5").sweep_when_idle
    assert (b.cluster.writes, b.fleet.memory.strikes, b.fleet.pending) == ([], [], {})
    b.cluster.set("n5", idle=True)
    b.until(lambda: b.node("n5").sweep)
    b.tick()
    assert b.cluster.writes == [("drain", "n5")] * is_slow
    assert b.node("n5").state == ("triage" if is_slow else "healthy")


def test_the_suspect_of_a_hang_is_left_out_too(bench, restarts):
    b = bench(restart=restarts[0], sweep=NO_SWEEPS)
    b.report(suspects=["n0"], ranks=[0], evidence=Evidence(attribution=Attribution("neither", [])), **HANG)
    b.until(lambda: "restarted" in b.events())
    assert restarts[1]() == ["train n0"] and b.cluster.writes == []


@pytest.mark.parametrize(
    ("ranks", "days_later", "drained"), [([40], 2, True), ([8], 2, False), ([40], 8, False)]
)
def test_the_same_node_again_under_other_ranks_is_drained(bench, ranks, days_later, drained):
    b = bench(sweep=NO_SWEEPS)
    b.report("n5", **HANG)
    b.tick()
    b.tick(days_later * 24 * HOUR_S)
    b.report("n5", job="other", ranks=ranks, **HANG)
    b.tick()
    assert b.out() == ["n5"] * drained


def test_a_sweep_that_gives_nothing_holds_no_node_that_is_in_service(bench):
    b = bench(sweep={"command": ["true"]})
    b.report("n5", **HANG)
    b.until(lambda: b.events().count("sweep_inconclusive") == 3)
    b.tick(25 * HOUR_S)
    assert (b.node("n5").state, b.cluster.writes, b.events().count("sweep_started")) == ("healthy", [], 3)


def test_a_job_that_someone_cancelled_is_not_restarted(bench, restarts):
    b = bench(restart=restarts[0], sweep=NO_SWEEPS)
    b.report("n5", **DEAD_NODE)
    b.store.write(Results([replace(summary(), ended=True, end_reason="cancelled")]))
    b.tick()
    assert b.out() == ["n5"] and "restart" not in b.events()


@pytest.mark.parametrize("fields", [HANG, DEAD_NODE])
def test_e9_a_withdrawn_finding_returns_its_node_and_leaves_no_strike(bench, fields):
    b = bench(sweep=NO_SWEEPS)
    found = b.report("n5", **fields)
    b.tick()
    withdraw(b, found)
    b.tick(10)
    assert b.cluster.writes == ([("drain", "n5"), ("resume", "n5")] if fields is DEAD_NODE else [])
    assert (b.node("n5").state, b.node("n5").sweep_when_idle) == ("healthy", False)
    assert b.fleet.memory.strikes == b.fleet.memory.left_out == []


@pytest.mark.parametrize("since", ["an operator holds it", "it failed a sweep", "a crash blames it"])
def test_e9_a_node_stays_out_for_what_came_after_the_withdrawn_finding(bench, since):
    b = bench(sweep={} if since == "it failed a sweep" else NO_SWEEPS)
    b.sweeps_show("n5", slow=True)
    found = b.report("n5", kind="hardware_warning", cause="gpu", lasted_s=0)
    b.tick()
    if since == "an operator holds it":
        b.say("quarantine", "n5")
    elif since == "it failed a sweep":
        b.until(lambda: b.node("n5").sweep == "fail")
    else:
        b.report("n5", id="crash", kind="rank_crash", cause="gpu", lasted_s=0)
    withdraw(b, found)
    b.tick(10)
    assert b.cluster.writes == [("drain", "n5")] and b.out() == ["n5"]
