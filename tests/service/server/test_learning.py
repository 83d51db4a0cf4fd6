"""Labels move the model for the jobs that start later, with no command to run."""

import time

import polars as pl
import pytest

import laggard
from laggard.schema.node_health import Label
from laggard.sim import Emulation, load_scenario
from laggard.store.labels import labelled_candidates, write_labels
from tests.service.live import report, until


def scenario(name):
    """Rank 9 reads for the others, which the shipped model takes for a fault of node2."""
    job = {"name": name, "tp": 2, "parameters_b": 7, "habits": [{"kind": "chore", "rank": 9, "reads": True}]}
    telemetry = {"tables": ["ranks", "groups", "events", "steps"]}
    return {"steps": 40, "telemetry": telemetry, "cluster": {"nodes": 4, "gpus_per_node": 4}, "jobs": [job]}


def slow_rank(client, job):
    return until(lambda: [one for one in report(client)["findings"] if one["job"] == job and one["ranks"]])[0]


def acquit(site):
    store = site.service.store
    until(lambda: store.rows("FROM node_scores WHERE node = 'node2'"))
    write_labels(store, [Label("node2", True, "sweep", "passed", time.time() + 1)])
    return until(lambda: site.service.learned)


def test_a_folders_later_jobs_use_what_was_learned_also_after_the_scores_expire(offline):
    folder = offline.folder / "shared"
    laggard.simulate(scenario("first"), folder / "first")
    with offline.serving(follow=folder) as client:
        first = slow_rank(client, "first")
        learned = acquit(offline)
        offline.service.store.execute("DELETE FROM node_scores")
        assert len(labelled_candidates(offline.service.store)) == 1
    laggard.simulate(scenario("second"), folder / "second")
    findings = offline.end_of_input(follow=folder).findings.filter(kind="rank_slow")
    assert (first["model"], first["nodes"]) == ("default-2", ["node2"])
    assert dict(findings.select("job", "model").rows()) == {"first": "default-2", "second": learned.name}
    assert learned.alarm["moderate chronic input on a rank"] < learned.alarm["bias"] < 0


@pytest.mark.parametrize("learns", [True, False])
def test_workers_get_it_through_kafka_unless_it_is_turned_off(site, learns):
    site.configure(service={"learn_from_labels": learns})
    site.publish(Emulation(load_scenario(scenario("first"))).batches())
    with site.serving() as client:
        slow_rank(client, "first")
        if learns:
            name = acquit(site).name
            until(lambda: any(name.encode() in (one.value or b"") for one in site.read("telemetry")))
        else:
            name = "default-2"
            write_labels(site.service.store, [Label("node2", True, "sweep", "passed", time.time() + 1)])
    site.publish(Emulation(load_scenario(scenario("second"))).batches())
    stored = site.end_of_input()
    assert stored.findings.filter(pl.col("job") == "second", kind="rank_slow")["model"].to_list() == [name]
