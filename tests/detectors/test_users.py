"""A user's own detector in a replay, and the own times that it starts from."""

import polars as pl
import pytest

import laggard
from tests.detectors.toy import Job, diagnose

GIVEN = []


class Slowest:
    def update(self, window):
        GIVEN.append(window)
        means = window.own_times.group_by("node").agg(pl.col("fair_ns").max())
        for node in means.filter(pl.col("fair_ns") > 1.5 * pl.col("fair_ns").median())["node"]:
            yield laggard.Alarm(node, window.last_step, 2.0)


class Broken:
    def update(self, window):
        return 1 / 0


class Stranger:
    def update(self, window):
        return [laggard.Alarm("nowhere", 0)]


def test_its_alarm_is_only_a_suspect_and_ends_when_it_falls_silent():
    job = Job(ranks=16, steps=70)
    job.own[10, 5] *= 2
    outcome = diagnose(job, detectors=[f"{__name__}:Slowest"])
    alarm = outcome.only("user_alarm")
    assert (alarm.suspects, alarm.first_step, alarm.status) == (["n1"], 8, "resolved")
    assert (outcome.nodes, outcome.blamed, outcome.verdict) == (set(), set(), "healthy")


@pytest.mark.parametrize(("name", "why"), [("Broken", "ZeroDivisionError"), ("Stranger", "'nowhere'")])
def test_one_that_fails_is_reported_and_stops_nothing(name, why):
    job = Job(ranks=16, tp=2, steps=40)
    job.own[20:, 5] *= 1.5
    outcome = diagnose(job, detectors=[f"{__name__}:{name}"])
    assert why in outcome.only("data_gap").summary
    assert outcome.nodes == {"n1"}


def test_replay_and_evaluate_give_it_the_same_own_times(cli, tmp_path):
    scenario = {"steps": 30, "cluster": {"nodes": 4}, "telemetry": {"timed_every": 2}}
    run = laggard.simulate(scenario | {"faults": [{"kind": "gpu", "node": 2, "factor": 2}]}, tmp_path / "run")
    GIVEN.clear()
    findings = cli("replay", run.path, "--detector", f"{__name__}:Slowest", "--json").json["findings"]
    assert [one["suspects"] for one in findings if one["kind"] == "user_alarm"] == [["node2"]]
    assert [window.first_step for window in GIVEN] == list(range(0, 30, 4))
    replayed = pl.concat(window.own_times for window in GIVEN)
    steps = pl.concat(window.steps for window in GIVEN).drop_nulls("compute_ns").sort("step", "rank")
    assert (
        replayed["own_ns"].to_list() == (steps["compute_ns"] + steps["input_ns"] + steps["gc_ns"]).to_list()
    )

    GIVEN.clear()
    assert laggard.evaluate(run.path, detectors=Slowest).summary["detectors"][0]["fnr"] == 0
    assert pl.concat(window.own_times for window in GIVEN).equals(replayed)
    refused = cli("replay", run.path, "--detector", "absent:Class")
    assert (refused.status, "cannot be loaded" in refused.err) == (2, True)
