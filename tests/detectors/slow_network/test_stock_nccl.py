"""Faults that show only in `collectives`. benchmarks/network.py runs many more."""

import json

import pytest

import laggard
from laggard.fabric import ClosSettings, build_fabric
from laggard.ingest import read_logs
from laggard.pipeline import Pipeline
from laggard.service.context import Service
from laggard.store import Store
from tests.network_trials import STOCK_TABLES, fabric_of, planned_and_measured_gain, run_trial, sweep_suspects

NIC = {"kind": "nic", "node": 5, "gpu": 3, "factor": 2, "counters": False}
LEAF = {"kind": "switch", "switch": "leaf11", "factor": 2}
RAILS, COLLIDING = fabric_of(16, False), fabric_of(32, True, 14)


def only(findings):
    (finding,) = (one for one in findings if one.kind == "network_slow")
    return finding


def failed(trial, with_fabric=False):
    return [one.node for one in sweep_suspects(trial, with_fabric)[0] if one.verdict == "fail"]


@pytest.mark.parametrize(
    ("fault", "job", "recorded"),
    [
        (NIC, {"tp": 4, "pp": 2}, True),
        (NIC | {"factor": 3}, {"tp": 1, "pp": 4}, False),
        ({"kind": "pcie", "node": 5, "gpu": 3, "shape": "chronic"}, {"tp": 8, "pp": 4}, False),
        (NIC, {"tp": 2, "pp": 2, "ep": 8}, False),
    ],
    ids=["as recorded", "no tensor parallelism", "from the start", "experts"],
)
def test_pipeline_sends_narrow_a_slow_group_to_a_nic_and_a_sweep_blames_it(fault, job, recorded):
    trial = run_trial(fault, [job], RAILS, 1, recorded)
    finding = only(trial.alone)
    assert (finding.suspects, finding.devices, trial.blamed) == (["node5"], ["node5/nic3"], set())
    assert "on rail 3" in finding.summary
    assert failed(trial) == ["node5"]


def test_without_a_pipeline_the_rail_is_named_and_one_sweep_clears_all_but_the_culprit():
    trial = run_trial(NIC, [{"tp": 8}], RAILS, 1)
    finding = only(trial.alone)
    assert "one of 16 NICs on rail 3" in finding.summary and "cannot separate" in finding.summary
    verdicts, rounds = sweep_suspects(trial, with_fabric=False)
    assert rounds == 3 and len(verdicts) == 16
    assert {one.node: one.verdict for one in verdicts if one.verdict != "pass"} == {"node5": "fail"}


def test_a_nic_that_collisions_hide_from_its_ring_shows_in_its_sends():
    trial = run_trial(NIC | {"factor": 2, "node": 15, "gpu": 5}, [{"tp": 8, "pp": 2}], COLLIDING, 14)
    finding = only(trial.alone)
    assert finding.summary.startswith("The sends of") and finding.suspects == ["node15", "node31"]
    assert (finding.first_step, finding.factor) == (22, pytest.approx(2, rel=0.1))
    assert failed(trial) == ["node15"]


def test_a_slow_leaf_is_a_rail_without_the_fabric_and_is_named_with_it():
    trial = run_trial(LEAF, [{"tp": 4, "pp": 2}], RAILS, 1)
    assert "a switch on rail 3" in only(trial.alone).summary
    assert only(trial.alone).suspects == ["node4", "node5", "node6", "node7"]
    named = only(trial.placed)
    assert (named.cause, named.devices, named.suspects) == ("link", ["leaf11"], [])
    assert set(named.links) <= set(trial.emulation.truth()[0].links)
    assert failed(trial) == []


def test_a_sweep_under_one_slow_leaf_blames_no_node():
    trial = run_trial(LEAF | {"switch": "leaf1", "factor": 3.5}, [{"tp": 8, "pp": 2}], COLLIDING, 14)
    assert only(trial.alone).suspects and failed(trial) == []


def test_collisions_alone_are_no_finding():
    assert run_trial(None, [{"tp": 2, "pp": 2, "ep": 8}], COLLIDING, 1).placed == []


def test_two_jobs_that_slow_together_name_the_leaf_that_they_share_in_replay_and_on_a_server(tmp_path, cli):
    shape = {"leaves": 24, "spines": 4, "nodes_per_leaf": 8, "nics_per_node": 8, "rail_optimised": True}
    scenario = {
        "steps": 60,
        "cluster": {"nodes": 24},
        "fabric": shape,
        "telemetry": {"tables": STOCK_TABLES},
        "jobs": [{"name": name, "tp": 8, "nodes": 12} for name in "ab"],
        "faults": [LEAF | {"factor": 4}],
    }
    recording, fabric = laggard.simulate(scenario, tmp_path / "run"), tmp_path / "fabric.toml"
    fabric.write_text(
        "[fabric]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in shape.items())
    )
    findings = cli("replay", recording.path, "--fabric", fabric, "--json").json["findings"]
    assert [(one["job"], one["devices"], one["nodes"]) for one in findings] == [
        (job, ["leaf11"], []) for job in "ab"
    ]

    with Store.open(tmp_path / "served.duckdb") as store, read_logs([recording.path]) as logs:
        service = Service(store, fabric=build_fabric(ClosSettings(**shape)))
        for results in Pipeline().run(logs.batches()):
            service.write(results)
        assert [one.summary for one in store.findings()] == [one["summary"] for one in findings]


@pytest.mark.parametrize(
    ("fault", "gain"),
    [({"kind": "link"}, 3), ({"kind": "switch", "switch": "spine2"}, 3), (LEAF, 1)],
    ids=["link", "spine", "leaf"],
)
def test_a_plan_gains_what_it_promises(tmp_path, fault, gain):
    planned, measured = planned_and_measured_gain(fault, RAILS, 1, tmp_path / "plan.duckdb")
    assert planned == pytest.approx(measured, rel=0.1) and measured == pytest.approx(gain, rel=0.1)
