"""What went wrong for users of similar tools."""

import os
import time

import pytest

from laggard.schema.findings import InputReport
from laggard.schema.node_health import SweepReadings
from laggard.store import health
from tests.health.bench import FOR_EVER, NODES, measurements

HOUR_S = 3600
HANG = {"kind": "rank_hang", "cause": "unknown", "lasted_s": 0}


def test_h1_a_replayed_topic_rebuilds_history_and_takes_no_action(bench):
    b = bench()
    for _ in range(2):
        b.store.execute("DELETE FROM findings")
        b.report("n5", age_s=3 * HOUR_S)
        b.report("n6", age_s=3 * HOUR_S, **HANG)
        b.restart_server()
        b.tick()
    assert b.events("n5") == b.events("n6") == ["past"]
    assert b.cluster.writes == [] and not b.fleet.pending and not b.fleet.memory.strikes


def test_h1_a_recent_finding_waits_until_the_feed_has_caught_up(bench):
    b = bench()
    b.report("n5")
    b.loop.tick(lambda job: False)
    b.report("n5", status="resolved", revision=1)
    b.tick()
    assert b.cluster.writes == [] and b.events("n5") == ["past"]


def test_what_replay_stored_is_never_acted_on(bench):
    b = bench()
    b.report("n5")
    b.store.write_replay_input([("train", 0)], InputReport())
    b.report("n6", job="live")
    b.tick()
    assert b.cluster.writes == [("drain", "n6")]


def test_h2_a_pass_does_not_undo_an_admins_drain(bench):
    b = bench()
    b.cluster.set("n5", drain="theirs", reason="bad DIMM")
    b.report("n5")
    b.tick()
    [*_, verdict] = b.loop.accept_sweep(SweepReadings(measurements(["n0", "n1", "n5"])))
    b.tick(HOUR_S)
    assert (verdict.node, verdict.verdict) == ("n5", "pass")
    assert b.cluster.writes == [] and b.cluster.nodes["n5"].reason == "bad DIMM"
    assert b.out() == ["n5"] and "bad DIMM" in b.reasons("n5")


@pytest.mark.parametrize("answers", [True, False])
def test_h2_a_drain_taken_over_during_the_sweep_stays_even_if_the_query_fails(bench, answers):
    b = bench()
    b.sweeps_show("n5")
    b.report("n5")
    b.until(lambda: "sweeping" in b.events())
    b.cluster.set("n5", drain="theirs", reason="bad DIMM")
    b.cluster.down = not answers
    b.tick()
    b.until(lambda: b.node("n5").sweep == "pass")
    b.tick(HOUR_S)
    b.cluster.down = False
    b.tick(HOUR_S)
    assert b.cluster.writes == [("drain", "n5")] and b.out() == ["n5"]
    assert b.cluster.nodes["n5"].reason == "bad DIMM"


def test_h2_an_adopted_node_is_ours_to_return(bench):
    b = bench()
    b.cluster.set("n5", drain="theirs", reason="bad DIMM")
    b.sweeps_show("n5")
    b.say("adopt", "n5")
    assert "bad DIMM" in b.cluster.nodes["n5"].reason
    b.until(lambda: ("resume", "n5") in b.cluster.writes)


@pytest.mark.parametrize("through", ["laggard", "scheduler"])
def test_h3_a_return_during_the_sweep_cancels_it(bench, tmp_path, through):
    b = bench(sweep={"command": ["sh", "-c", 'echo $$ >"$0"; exec sleep 300', str(tmp_path / "pid")]})
    b.report("n5")
    b.until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
    if through == "laggard":
        b.say("release", "n5")
    else:
        b.cluster.set("n5", drain="none")
    b.tick(1)
    assert b.node("n5").state == "probation" and not b.fleet.pending
    assert "the sweep is cancelled" in b.reasons("n5")
    with pytest.raises(ProcessLookupError):
        for _ in range(1000):
            os.kill(int((tmp_path / "pid").read_text()), 0)
            time.sleep(0.01)
    b.tick(1)  # The finding is still open and fresh, but the person has answered it.
    assert b.out() == [] and b.cluster.nodes["n5"].drain == "none"


def test_h4_a_node_that_passes_and_relapses_backs_off_and_is_then_held(bench):
    b = bench()
    b.sweeps_show("n5")
    for attempt in range(3):
        b.tick(4 * 24 * HOUR_S)
        b.report("n5", attempt=attempt)
        b.tick()
        if attempt == 1:
            b.tick(HOUR_S - 1)
            assert b.node("n5").state == "quarantined"
            b.tick(1)
        if attempt < 2:
            b.until(lambda: b.node("n5").state == "probation")
    b.loop.accept_sweep(SweepReadings(measurements(["n0", "n1", "n5"])))
    b.tick(100 * HOUR_S)
    assert b.node("n5").held and b.out() == ["n5"] and b.events("n5").count("sweeping") == 2


def test_h5_observing_writes_nothing_and_logs_every_decision(bench, tmp_path):
    touch = ["touch", str(tmp_path / "ran")]
    b = bench(mode="observe", restart={"allowed": True, "command": touch}, sweep={"command": touch})
    b.report("n5")
    b.report("n6", job="other", **HANG | {"cause": "gpu"})
    b.report("n7", job="third", action="watch")
    b.tick()
    b.tick(10)
    b.say("quarantine", "n8")
    b.say("adopt", "n9")
    b.say("release", "n8")
    assert b.cluster.writes == [] and not b.fleet.pending and not (tmp_path / "ran").exists()
    assert b.events("n5") == b.events("n6") == ["quarantined", "would_drain", "advice"]
    assert b.events("n7") == ["watched"] and b.out() == ["n5", "n6", "n9"]


def test_h6_a_drained_node_is_not_swept_while_its_job_runs(bench):
    b = bench(sweep={"command": FOR_EVER})
    b.cluster.set("n5", idle=False)
    b.report("n5")
    for _ in range(3):
        b.tick(300)
    assert b.node("n5").state == "quarantined" and b.events("n5").count("waiting") == 1
    b.cluster.set("n5", idle=True)
    b.tick()
    assert b.node("n5").state == "sweeping"


@pytest.mark.parametrize("command", [FOR_EVER, ["true"], ["no-such-program"]])
def test_h7_a_sweep_that_never_reports_is_retried_and_then_escalated(bench, command):
    b = bench(sweep={"command": command})
    b.report("n5")
    for _ in range(9):
        b.tick(2 * HOUR_S if "drained" in b.events() else 0)
    assert b.node("n5").held and b.events("n5").count("sweeping") == 3
    assert b.cluster.writes == [("drain", "n5")] and health.log_entries(b.store)[-1].alert


def test_h8_forty_nodes_under_one_switch_are_one_incident_across_jobs(bench):
    b = bench()
    slow = {"kind": "network_slow", "cause": "nic", "lasted_s": 0}
    for number, name in enumerate(NODES[:40]):
        b.report(name, job=f"job{number % 8}", **slow)
        if number in (0, 1, 20):  # Jobs report at different moments.
            b.tick(20)
    b.tick(120)
    [incident] = b.fleet.memory.incidents
    assert len(incident.nodes) == 40 and len(incident.jobs) == 8
    assert b.cluster.writes == [] and not b.fleet.memory.breaker.tripped
    b.store.execute("UPDATE findings SET status = 'resolved'")
    b.tick(10)
    alerts = [entry for entry in health.entries_after(b.store, 0).values() if entry.alert]
    assert [(entry.alert, entry.resolved) for entry in alerts] == [(incident.id, False), (incident.id, True)]


def test_h8_links_of_one_switch_join_across_jobs_and_others_do_not(bench):
    b = bench()
    for job, link in (("a", "leaf3>spine0"), ("b", "spine1>leaf3"), ("c", "leaf7>spine5")):
        b.report(job=job, kind="network_slow", cause="link", links=[link], action="watch")
    b.tick()
    assert [incident.jobs for incident in b.fleet.memory.incidents] == [("a", "b")]


@pytest.mark.parametrize("resubmitted", [False, True])
def test_h9_a_hang_that_follows_its_rank_leaves_out_no_further_node(bench, resubmitted):
    b = bench(restart={"allowed": True, "command": ["true"]}, sweep={"command": []})
    for attempt in range(5):
        run = {"job": f"job{attempt}"} if resubmitted else {"attempt": attempt}
        b.report(f"n{10 + attempt}", **run, **HANG)
        b.tick()
        b.tick(1200)
    assert b.cluster.writes == [] and b.events().count("left_out") == 1
    assert b.events().count("restart") == 1 and b.events().count("software") == 4


def test_h9_hardware_evidence_still_drains_the_next_node_of_that_rank(bench):
    b = bench()
    b.report("n10", **HANG)
    b.tick()
    b.tick(1200)
    b.report("n11", attempt=1, **HANG | {"cause": "gpu"})
    b.tick()
    assert b.out() == ["n11"]
