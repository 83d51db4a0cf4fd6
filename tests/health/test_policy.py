import copy
import os

import pytest

from laggard.health.policy import decide
from laggard.health.restarts import advise
from laggard.schema.config.policy import PolicyConfig, Restarts
from laggard.schema.errors import LaggardError
from laggard.schema.node_health import Fleet, Observation
from tests.health.bench import NODES, finding, summary

NOW_S = 1_800_000_000.0
HOUR_S = 3600
NO_SWEEPS = {"command": []}


def decided(*findings, fleet=None):
    seen = Observation(findings, {"train": summary()})
    return decide(fleet or Fleet(), seen, PolicyConfig(mode="act"), NOW_S)


@pytest.mark.parametrize(
    ("fields", "state"),
    [
        ({"action": "watch", "job_slowdown": 1.03, "factor": 1.1, "lasted_s": 7000}, "watched"),
        ({"action": "watch", "job_slowdown": 1.03, "factor": 1.1, "lasted_s": 9000}, "quarantined"),
        ({"action": "watch", "job_slowdown": 1.03, "factor": 1.06, "lasted_s": 9000}, "watched"),
        ({"action": "watch", "job_slowdown": 1.004, "factor": 1.1, "lasted_s": 9000}, "watched"),
        ({"action": "at_checkpoint", "lasted_s": 600}, "watched"),
        ({"action": "at_checkpoint", "lasted_s": 900}, "quarantined"),
        ({"action": "restart_now"}, "quarantined"),
        ({"confidence": 0.5}, "watched"),
        ({"cause": "cpu", "lasted_s": 800}, "watched"),
        ({"cause": "cpu", "lasted_s": 900}, "quarantined"),
        ({"cause": "unknown", "action": "at_checkpoint", "lasted_s": 3500}, "watched"),
        ({"cause": "unknown", "action": "at_checkpoint", "lasted_s": 3600}, "quarantined"),
        ({"kind": "rank_hang", "cause": "gpu", "lasted_s": 0}, "quarantined"),
        ({"kind": "rank_hang", "cause": "unknown", "lasted_s": 9000}, "watched"),
        ({"kind": "hardware_warning", "cause": "gpu", "lasted_s": 0}, "quarantined"),
        ({"kind": "rank_hang", "cause": "software"}, None),
        ({"cause": "gc"}, None),
        ({"status": "withdrawn"}, None),
        ({"age_s": -HOUR_S}, None),
    ],
)
def test_the_response_follows_the_cost_and_the_evidence(fields, state):
    nodes = decided(finding(NOW_S, ["n5"], **fields)).fleet.nodes
    assert (nodes["n5"].state if nodes else None) == state


def test_deciding_changes_no_argument_and_deciding_again_adds_nothing():
    fleet = decided(finding(NOW_S, ["n4"])).fleet
    before = copy.deepcopy(fleet)
    first = decided(finding(NOW_S, ["n5"]), fleet=fleet)
    again = decided(finding(NOW_S, ["n5"]), fleet=first.fleet)
    assert fleet == before and first.entries
    assert again.entries == [] and again.fleet == first.fleet


@pytest.mark.parametrize(
    ("slowdown", "since_s", "spares", "when"),
    [
        (1.3, 300, True, "now"),
        (1.3, 1500, True, "at_checkpoint"),
        (1.1, 30, True, "now"),
        (1.1, 300, True, "at_checkpoint"),
        (3.0, 1500, True, "now"),
        (1.3, 300, False, "not_yet"),
        (1.005, 0, True, "not_yet"),
    ],
)
def test_a_restart_is_advised_only_where_it_loses_less_than_waiting(slowdown, since_s, spares, when):
    assert advise(slowdown, False, since_s, spares, Restarts()).when == when


def test_a_slow_job_is_restarted_once_just_after_its_checkpoint(bench, tmp_path):
    log, checkpoint = tmp_path / "restarts", tmp_path / "train.txt"
    command = ["sh", "-c", 'echo "$@" >>"$0"', str(log), "{job}", "{nodes}"]
    b = bench(restart={"allowed": True, "command": command, "checkpoint_file": f"{tmp_path}/{{job}}.txt"})
    b.cluster.set("n5", idle=False)
    checkpoint.touch()
    os.utime(checkpoint, (0, b.now_s - 1500))
    b.report("n5")
    b.tick()
    assert "restart at the next checkpoint" in b.reasons("n5") and "restart" not in b.events()
    checkpoint.touch()
    b.until(lambda: "restarted" in b.events())
    b.tick(10)
    assert log.read_text() == "train n5\n"


def test_a_hang_with_no_culprit_is_restarted_once_and_then_left_to_a_person(bench):
    b = bench(restart={"allowed": True, "command": ["true"]})
    for attempt in range(3):
        b.report(kind="network_hang", cause="unknown", attempt=attempt)
        b.tick()
        b.tick(12 * 3600)
    assert b.events().count("restart") == 1 and "no node is to blame" in b.reasons() and b.out() == []


def test_a_failing_node_climbs_the_ladder_with_a_sweep_after_each_repair(bench, tmp_path):
    note = ["sh", "-c", 'echo "$1" >>"$0"', str(tmp_path / "repairs")]
    ladder = [{"name": "reset", "command": [*note, "reset {node}"]}, {"name": "reseat"}]
    b = bench(repairs=ladder)
    b.sweeps_show("n5", slow=True)
    b.report("n5")
    b.tick()
    b.until(lambda: b.node("n5").held)
    assert "Next: reseat" in b.node("n5").reason
    b.say("adopt", "n5")
    b.until(lambda: b.node("n5").state == "retired")
    assert (tmp_path / "repairs").read_text() == "reset n5\n" and b.events("n5").count("sweep_failed") == 3
    # Only the sweep before any repair speaks of what the detectors saw.
    assert b.store.query("FROM labels").filter(node="n5").select("healthy", "source").rows() == [
        (False, "sweep")
    ]
    with pytest.raises(LaggardError, match="--force"):
        b.say("release", "n5")
    b.say("release", "n5", force=True)
    assert b.cluster.writes[-1] == ("resume", "n5")


@pytest.mark.parametrize(
    ("places", "state"),
    [
        ([("n5", "GPU-a"), ("n6", "GPU-a"), ("n7", "GPU-a")], "retired"),
        ([("n5", "GPU-a"), ("n5", "GPU-a"), ("n5", "GPU-new")], "quarantined"),
        ([("n5", None)] * 3, "retired"),
    ],
)
def test_three_strikes_follow_the_gpu_and_not_its_slot(bench, places, state):
    b = bench(sweep=NO_SWEEPS)
    for attempt, (name, uuid) in enumerate(places):
        for out in b.out():
            b.say("release", out)
        b.tick(24 * HOUR_S)
        b.report(name, attempt=attempt, uuid=uuid)
        b.tick()
    assert b.node(places[-1][0]).state == state


def test_a_storm_trips_the_breaker_and_only_a_person_resets_it(bench):
    b = bench(sweep=NO_SWEEPS)
    for number, name in enumerate(NODES[:8]):
        b.report(name, job=name, lasted_s=1000 * (number + 1))
    b.tick()
    assert len(b.out()) == 3 and b.fleet.memory.breaker.tripped
    b.tick(48 * HOUR_S)
    b.report("n20", job="later")
    b.tick()
    assert "n20" not in b.out() and "the breaker is tripped" in b.reasons("n20")
    b.say("reset")
    b.tick()
    assert "n20" in b.out()


def test_slow_nodes_that_keep_proving_healthy_trip_the_breaker(bench):
    b = bench(caps={"breaker_acquittals_per_day": 2})
    for name in ("n5", "n6"):
        assert not b.fleet.memory.breaker.tripped
        b.tick(HOUR_S)
        b.sweeps_show(name)
        b.report(name, job=name)
        b.until(lambda name=name: ("resume", name) in b.cluster.writes)
    assert b.fleet.memory.breaker.tripped


def test_the_last_spares_are_kept(bench):
    b = bench(caps={"min_spares": 2}, sweep=NO_SWEEPS)
    for name in NODES[3:]:
        b.cluster.set(name, idle=False)
    b.report("n5", job="a", job_slowdown=1.3)
    b.report("n6", job="b", job_slowdown=2.0)
    b.tick()
    b.tick(10)
    assert b.out() == ["n6"] and "min_spares" in b.reasons("n5")


def test_probation_and_watching_end_by_themselves(bench):
    b = bench(sweep=NO_SWEEPS)
    b.say("quarantine", "n5")
    b.say("release", "n5")
    b.report("n6", action="watch")
    b.tick()
    b.tick(25 * HOUR_S)
    assert (b.node("n5").state, b.node("n6").state) == ("probation", "healthy")
    b.tick(48 * HOUR_S)
    assert b.node("n5").state == "healthy"
