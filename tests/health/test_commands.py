"""`nodes`, `node` and `breaker`, on a database and through a server."""

import json
import threading
import time
from contextlib import contextmanager
from dataclasses import asdict
from urllib.request import Request, urlopen

import pytest

from laggard.pipeline import Pipeline
from laggard.schema.config import Config
from laggard.service.context import Service
from laggard.service.server import run
from laggard.sim import Emulation, load_scenario
from laggard.store import Store, health
from tests.health.bench import measurements


@contextmanager
def serving(folder, token):
    with (
        Store.open(folder / "served.duckdb") as store,
        run.listen("127.0.0.1", 0) as listener,
        run.answering(Service(store, token=token), listener) as url,
    ):
        yield url


@pytest.fixture
def served(tmp_path, monkeypatch):
    monkeypatch.setenv("LAGGARD_TOKEN", "sesame")
    with serving(tmp_path, "sesame") as url:
        yield url


@pytest.fixture(params=["db", "url"])
def target(request, tmp_path):
    if request.param == "db":
        return "--db", tmp_path / "laggard.duckdb"
    return "--url", request.getfixturevalue("served")


def test_an_operators_order_is_logged_and_a_failed_node_needs_force(cli, target, tmp_path):
    assert cli("node", "quarantine", "n5", "--reason", "fan \x1b[2J alarm", *target).status == 0
    assert cli("node", "quarantine", "n6", "--reason", "x", "--dry-run", *target).status == 0
    cli("node", "quarantine", "a,b; reboot", "--reason", "odd", *target)
    assert cli("nodes", "--exclude-list", *target).out == "n5\n"
    history = cli("nodes", "n5", *target).out
    assert "alarm" in history and "\x1b" not in history and "a person" in history

    rows = [asdict(row) for row in measurements(["n0", "n1", "n5"], slow="n5")]
    (tmp_path / "sweep.json").write_text(json.dumps({"format": 1, "measurements": rows}))
    assert cli("sweep", tmp_path / "sweep.json", *target).status == 1
    refused = cli("node", "release", "n5", "--reason", "fixed", *target)
    assert refused.status == 2 and "--force" in refused.err
    assert cli("node", "release", "n5", "--reason", "fixed", "--force", *target).status == 0
    states = {node["name"]: node["state"] for node in cli("nodes", "--json", *target).json["nodes"]}
    assert states["n5"] == "probation" and "n6" not in states

    assert cli("breaker", "status", "--json", *target).json["tripped"] is False
    for bad in (["breaker", "reset"], ["nodes", "n99"], ["node", "label", "n5", "--reason", "x"]):
        assert cli(*bad, *target).status == 2


def test_a_label_is_stored_and_leaves_the_state_alone(cli, tmp_path):
    db = tmp_path / "laggard.duckdb"
    assert cli("node", "release", "n5", "--reason", "typo", "--db", db).status == 2 and not db.exists()
    cli("node", "label", "n5", "--unhealthy", "--reason", "loose heat sink", "--db", db)
    assert cli("nodes", "--exclude-list", "--db", db).out == "\n"
    with Store.open(db) as store:
        assert store.query("FROM labels").drop("time", "finding").rows() == [
            ("n5", False, "operator", "loose heat sink")
        ]


@pytest.mark.parametrize(
    "command",
    [
        "node quarantine n5",
        "node release n5",
        "node adopt n5 --reason new",
        "node label n5 --healthy --reason fine",
        "finding acknowledge 9f",
        "finding wrong 9f --reason no",
        "finding wrong 9f --reason no --db named.duckdb",
        "finding undo 9f",
        "breaker reset",
        "breaker status",
        "nodes",
        "findings",
        "explain 9f",
        "export out",
        "report",
        "node quarantine n5 --db no/such/folder.duckdb",
    ],
)
def test_a_command_in_the_wrong_folder_fails_and_leaves_no_database(cli, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ran = cli(*command.split())
    assert (ran.status, ran.out, list(tmp_path.iterdir())) == (2, "", [])
    assert "no such database" in ran.err


def test_an_order_for_an_unknown_node_warns_and_suggests_names(cli, target):
    first = cli("node", "quarantine", "gpu-041", *target)
    assert first.status == 0 and ("new database" in first.err) == ("--db" in target)
    assert "Nothing was sent to the scheduler, because the policy only observes" in first.out
    assert cli("node", "quarantine", "gpu-041", *target).err == ""
    for slip in ("gpu041", "GPU-041.cluster.example"):
        assert "did you mean gpu-041?" in cli("node", "quarantine", slip, "--dry-run", *target).err
        for refused in (cli("node", "release", slip, *target), cli("nodes", slip, *target)):
            assert refused.status == 2 and "did you mean gpu-041?" in refused.err
    assert (
        "nodes --all" in cli("node", "adopt", "login", "--reason", "x", "--json", *target).json["warnings"][0]
    )


def test_changes_need_the_token_even_where_reading_does_not(cli, tmp_path, monkeypatch):
    monkeypatch.delenv("LAGGARD_TOKEN", raising=False)
    (tmp_path / "sweep.json").write_text(
        json.dumps({"format": 1, "measurements": [asdict(measurements(["a"])[0])]})
    )
    with serving(tmp_path, None) as url:
        for change in (["node", "quarantine", "n5", "--reason", "x"], ["sweep", tmp_path / "sweep.json"]):
            assert "token" in cli(*change, "--url", url).err
        assert cli("nodes", "--json", "--url", url).json["history"] == []


def test_metrics_count_nodes_by_state(cli, served):
    cli("node", "quarantine", "n5", "--reason", "x", "--url", served)
    with urlopen(Request(f"{served}/metrics", headers={"Authorization": "Bearer sesame"})) as answer:
        assert 'laggard_nodes{state="quarantined"} 1.0' in answer.read().decode()


def test_the_server_quarantines_the_node_that_the_detectors_blame(tmp_path):
    fault = {"kind": "heat", "node": 2, "factor": 1.6, "start": 20}
    scenario = load_scenario({"steps": 50, "cluster": {"nodes": 4}, "faults": [fault]})
    emulation, pipeline = Emulation(scenario, time.time_ns() - 200 * 10**9), Pipeline()
    with Store.open(tmp_path / "laggard.duckdb") as store:
        for batch in emulation.advance(45 * emulation.jobs["train"].step_s):
            pipeline.feed(batch)
        store.write(pipeline.flush())
        service, stop = Service(store, Config(policy={"settle_s": 0, "confirm_s": 0})), threading.Event()
        service.status.caught_up = True
        stop.set()
        run.health_task(service)(stop)
        assert [node.name for node in health.overview(store).nodes if node.out] == ["node2"]
        assert health.load_fleet(store).memory.strikes[0].gpu_uuids
