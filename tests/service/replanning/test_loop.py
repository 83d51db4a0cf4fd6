"""The server's re-plans: stored, handed over once, measured and shown."""

import json
import time
from contextlib import contextmanager
from dataclasses import replace
from urllib.request import ProxyHandler, build_opener

import polars as pl
import pytest

import laggard
from laggard.planner.topology import load_fabric
from laggard.schema.config.policy import PolicyConfig
from laggard.schema.findings import Finding, InputReport, JobSummary, timestamp
from laggard.schema.results import RESULT_TABLES, Results
from laggard.service.context import Service
from laggard.service.replanning import Replanner
from laggard.service.server import run
from laggard.service.web.view_data import ViewData
from laggard.service.web.views import draw
from laggard.store import Store, health, replans
from tests.health.test_webhooks import receiver  # noqa: F401
from tests.replan_trials import Replanned

FABRIC = {"leaves": 2, "spines": 3, "nodes_per_leaf": 2}
LINK, JOB = "leaf0>spine1", "<llm>"


class Desk:
    """A job with two connections, of which one crosses a slow link. Every tick is a new server's."""

    def __init__(self, store):
        self.store, self.now_s = store, 1.8e9
        ends = {"src": ["node0", "node1"], "dst": ["node2", "node3"], "src_rank": [0, 1], "dst_rank": [2, 3]}
        paths = {"path": [f"{LINK}>leaf1", "leaf0>spine0>leaf1"], "connection": "dp", "bytes": 10**9}
        traffic = RESULT_TABLES["traffic"].frame(pl.DataFrame(ends | paths | {"job": JOB, "attempt": 0}))
        store.write(Results(frames=[("traffic", traffic)]))
        self.finding = Finding(id="f", job=JOB, kind="network_slow", links=[LINK], factor=4, summary="")

    def tick(self, after_s=30, mode="act", fresh=True, fabric=FABRIC, **config):
        self.now_s += after_s
        now = timestamp(round(self.now_s * 1e9))
        job = JobSummary(job=JOB, attempt=0, verdict="degraded", ranks=4, nodes=4, steps=9, updated_at=now)
        self.store.write(Results([job], [replace(self.finding, updated_at=now)]))
        policy = PolicyConfig(mode=mode, replan={"settle_s": 0} | config)
        Replanner(self.store, policy, load_fabric(fabric), clock=lambda: self.now_s).tick(lambda _: fresh)
        return [one.status for one in replans.replans(self.store, 10)][::-1]

    def until_handed(self, **config):
        deadline = time.monotonic() + 20
        while (statuses := self.tick(0, **config))[-1] == "pending" and time.monotonic() < deadline:
            pass
        return statuses

    @property
    def events(self):
        return [entry.event for entry in health.log_entries(self.store)]


@pytest.fixture
def store(tmp_path):
    with Store.open(tmp_path / "results.duckdb") as store:
        yield store


@pytest.fixture
def desk(store):
    return Desk(store)


def test_it_observes_until_told_to_act_and_then_runs_the_command_once_for_each_plan(desk, tmp_path):
    taken = tmp_path / "taken.jsonl"
    command = ["sh", "-c", 'cat "$0" >> "$1"; echo >> "$1"', "{plan}", str(taken)]
    assert desk.tick(mode="observe", command=command, fresh=False) == []
    assert desk.tick(mode="observe", command=command) == desk.tick(mode="observe") == ["observed"]
    assert not taken.exists()
    assert desk.until_handed(command=command) == desk.tick(command=command) == ["observed", "applied"]
    desk.finding.status = "resolved"
    assert desk.tick(command=command) == desk.tick(1700, command=command) == ["observed", "applied"]
    desk.now_s += 100
    assert desk.until_handed(command=command) == ["observed", "applied", "applied"]

    around, back = map(json.loads, taken.read_text().splitlines())
    assert [flow["path"][2] for flow in around["flows"]] == ["spine2", "spine0"] and around["moved"] == 1
    assert (around["reason"], back["reason"], back["moved"]) == (f"Slow: {LINK}.", f"Back in use: {LINK}.", 0)
    assert desk.events == ["would_replan", "replanned", "replanned"]
    assert [entry.resolved for entry in health.log_entries(desk.store)] == [False, False, True]
    desk.tick(command=command)
    assert not list(tmp_path.glob("*.plans/*"))


def test_a_webhook_gets_the_same_plan_until_it_answers_and_a_refusal_is_tried_again_later(desk, receiver):  # noqa: F811
    receiver.statuses = [503, 400]
    assert desk.tick(webhook=receiver.url) == ["pending"]
    assert desk.tick(webhook=receiver.url) == desk.tick(200, webhook=receiver.url) == ["failed"]
    assert desk.tick(100, webhook=receiver.url) == desk.tick(webhook=receiver.url) == ["failed", "applied"]
    first, again, later = receiver.messages
    assert first == again and later["id"] != first["id"] and later["flows"] == first["flows"]
    assert desk.events == ["replan_failed", "replanned"]


@pytest.mark.parametrize(
    ("config", "status", "said"),
    [
        ({"command": ["sh", "-c", "echo no such route; exit 3"]}, "failed", "exit status 3: no such route"),
        ({"command": ["/no/such/program"]}, "failed", "exit status 127"),
        ({}, "observed", "no command or webhook"),
    ],
)
def test_a_plan_that_nothing_took_says_why(desk, config, status, said):
    assert desk.until_handed(**config) == [status]
    assert said in replans.replans(desk.store, 1)[0].detail and not replans.read_state(desk.store).in_force


def test_no_plan_is_made_for_a_replay_or_for_another_clusters_fabric(desk, caplog):
    assert desk.tick(fabric=FABRIC | {"hosts": "other[1-4]"}) == [] and "not in the fabric" in caplog.text
    desk.store.write_replay_input([(JOB, 0)], InputReport())
    assert desk.tick(1000) == []


@contextmanager
def served(store):
    with run.listen("127.0.0.1", 0) as listener, run.answering(Service(store), listener) as url:
        yield lambda path: json.load(build_opener(ProxyHandler({})).open(url + path))


SCENARIO = {
    "steps": 110,
    "cluster": {"nodes": 8, "gpus_per_node": 2},
    "fabric": {"leaves": 2, "spines": 4, "nodes_per_leaf": 4, "nics_per_node": 2},
    "jobs": [{"tp": 2, "parameters_b": 7, "microbatches": 8}],
}


# The first plan leaves the slow ring on the one, and moves another ring onto the other.
@pytest.mark.parametrize("cable", ["leaf0>spine2", "leaf0>spine3"])
def test_trials_find_the_way_round_a_cable_that_default_telemetry_cannot_name(store, cable):
    fault = {"kind": "link", "link": cable, "factor": 4, "start": 30}
    trial = Replanned(store, SCENARIO | {"faults": [fault]}).run(30)
    healthy_s, (first, second) = trial.pace_s(10, 30), trial.replans
    assert not any(finding.links for finding in store.findings())
    assert first.jobs[0].measured_s > 1.15 * healthy_s and cable in second.avoided
    assert trial.network.applied == [first.plan, second.plan] and trial.pace_s(100, 110) < 1.05 * healthy_s
    assert second.jobs[0].predicted_s == pytest.approx(second.jobs[0].measured_s, rel=0.05)

    with served(store) as get:
        assert get("/v1/replans?limit=1")["replans"][0]["jobs"][0]["measured_s"] == second.jobs[0].measured_s
        assert get(f"/v1/replans/{first.plan}")["id"] == first.plan != get("/v1/plans/latest")["id"]
    assert f"{second.jobs[0].measured_s:.3g}" in draw(ViewData(store), "fabric")


def test_trials_that_leave_a_job_slower_are_withdrawn_and_not_begun_again(desk, receiver):  # noqa: F811
    def write(table, **columns):
        rows = pl.DataFrame(columns).with_columns(job=pl.lit(JOB), attempt=0)
        desk.store.write(Results(frames=[(table, RESULT_TABLES[table].frame(rows))]))

    def tick(after_s):
        return desk.tick(after_s, webhook=receiver.url, trials=1)

    ends = {
        "src_rank": [0],
        "dst_rank": [2],
        "src": "node0",
        "dst": "node2",
        "exchange": "dp",
        "weight": 12.0,
    }
    desk.finding = replace(desk.finding, links=[], first_step=10)
    write("exchanges", finding="f", **ends)
    write("step_times", step=range(20), duration_ns=[10**9] * 10 + [2 * 10**9] * 10)
    assert tick(0) == ["applied"]
    write("step_times", step=range(20, 40), duration_ns=[3 * 10**9] * 20)
    assert tick(100) == ["applied"] and tick(200) == tick(400) == tick(400) == ["applied"] * 2
    assert [len(plan["flows"]) for plan in receiver.messages] == [2, 0]
    assert replans.read_state(desk.store).in_force is None
    assert "left the jobs slower" in draw(ViewData(desk.store), "fabric")


def test_names_stay_text_in_the_table_of_replans(desk):
    desk.tick(mode="observe")
    view = draw(ViewData(desk.store), "fabric")
    assert "&lt;llm&gt;" in view and JOB not in view and "proposed only" in view


def test_simulate_follows_a_plan_that_was_made_from_default_telemetry(cli, tmp_path):
    """The connections that are inferred from collectives must be those that the emulator has."""
    jobs = [{"tp": 2, "ep": 2, "pp": 2, "parameters_b": 7, "microbatches": 4}]
    scenario, stock = SCENARIO | {"steps": 12, "jobs": jobs}, ["ranks", "groups", "steps", "collectives"]
    before = laggard.simulate(scenario | {"telemetry": {"tables": stock}}, tmp_path / "before")
    laggard.replay(before, db=tmp_path / "db")
    plan = laggard.plan(SCENARIO["fabric"], db=tmp_path / "db", avoid=["leaf0>spine0"])
    laggard.replay(laggard.simulate(scenario, tmp_path / "after", plan=plan), db=tmp_path / "after.db")
    with Store.open(tmp_path / "after.db") as after:
        seen = after.frame("traffic").select("src", pl.col("src_nic").cast(int), "dst", "bytes", "path")
    planned = plan.flows.with_columns(
        pl.col("path").list.slice(1, pl.col("path").list.len() - 2).list.join(">")
    )
    pair = "src", "src_nic", "dst"
    assert set(seen.drop("bytes").rows()) == set(planned.select(*pair, "path").rows())
    assert seen["bytes"].sort().to_list() == pytest.approx(planned["bytes"].sort().to_list(), rel=1e-6)

    file = tmp_path / "plan.json"
    for change, said in (
        ({"flows": []}, "none of the jobs' connections"),
        ({"flows": [plan.document()["flows"][0] | {"src_nic": 9}]}, "needs NICs from 0 to 7"),
        ({"flows": [plan.document()["flows"][0] | {"path": ["a", "b", "c"]}]}, "has no path"),
        ({"format": None}, "not a plan"),
    ):
        file.write_text(json.dumps(plan.document() | change))
        ran = cli("simulate", "healthy", "--plan", file, "--out", tmp_path / "never")
        assert ran.status == 2 and said in ran.err and not (tmp_path / "never").exists()
