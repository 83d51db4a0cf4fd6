"""One late partition holds up the policy for its own jobs only, and that is said everywhere."""

import logging
import time
from urllib.request import urlopen

import pytest

from laggard.schema.config import Config
from laggard.schema.results import Results
from laggard.service.client import Client
from laggard.service.context import Service
from laggard.service.doctor.checks import DoctorReport
from laggard.service.node_health.loop import HealthLoop
from laggard.service.server import run as server
from laggard.service.server.health import health_task
from laggard.store import Store, health, stream
from tests.health.bench import finding, summary
from tests.service.live import in_threads, until

JOBS = {"hot": "n1", "stuck": "n2"}  # Of two partitions, each has its own.


@pytest.fixture
def service(tmp_path):
    """Its timer is too slow to matter."""
    with Store.open(tmp_path / "laggard.duckdb") as store:
        stream.write_heard(store, JOBS, time.time())
        yield Service(store, Config(policy={"tick_s": 3600}), examine=lambda nodelist: DoctorReport())


def hang(service, job):
    found = finding(time.time(), [JOBS[job]], id=job, job=job, kind="rank_hang", cause="gpu")
    service.write(Results([summary(job)], [found]))


def out(service):
    return [node.name for node in health.load_fleet(service.store).nodes.values() if node.out]


@pytest.mark.parametrize("late", ["partition", "turn"])
def test_the_policy_acts_for_the_fresh_job_and_says_why_not_for_the_late_one(
    service, late, caplog, monkeypatch
):
    monkeypatch.setattr("laggard.service.server.health.FRESH_S", 0)
    caplog.set_level(logging.INFO)
    if late == "turn":
        service.status.report_lag([0, 0], {"stuck": 90})
    else:
        service.status.report_lag([90, 0], {})
        if service.status.is_fresh("stuck"):
            service.status.report_lag([0, 90], {})
    with (
        server.listen("127.0.0.1", 0) as port,
        server.answering(service, port) as url,
        in_threads([health_task(service)]),
    ):
        hang(service, "stuck")
        until(lambda: service.health.deferred_nodes)
        hang(service, "hot")
        assert until(lambda: out(service)) == ["n1"]

        said = "behind by up to 90 s for 1 job (stuck)"
        assert said in Client(url).get("/web/view", address="overview")["notice"]
        [check] = Client(url).get("/v1/doctor")["checks"]
        assert (check["level"], said in check["text"], "n2" in check["text"]) == ("problem", True, True)
        with urlopen(f"{url}/metrics") as answer:
            assert {
                'laggard_job_behind{job_name="hot"} 0.0',
                'laggard_job_behind{job_name="stuck"} 1.0',
                "laggard_nodes_deferred 1.0",
            } <= set(answer.read().decode().splitlines())
        assert "the policy" in caplog.text.lower()

        service.status.report_lag([0, 0], {})
        until(lambda: sorted(out(service)) == ["n1", "n2"])
        until(lambda: "every job has caught up" in caplog.text)


def test_a_feed_that_stops_reporting_is_behind(service, monkeypatch):
    service.write(Results(list(map(summary, JOBS))))
    service.status.report_lag([0], {})
    monkeypatch.setattr("laggard.service.freshness.FRESH_S", 0)
    with in_threads([health_task(service)]):
        assert "2 jobs (hot, stuck)" in until(service.lag_text)


def test_a_deferred_finding_outlasts_a_restart_of_the_server(service):
    found = finding(time.time(), ["n1"], status="resolved")
    service.write(Results([summary()], [found]))
    service.store.execute("UPDATE findings SET stored_at = stored_at - INTERVAL 5 MINUTE")
    service.health.tick(lambda job: False)
    assert not health.log_entries(service.store)
    HealthLoop(service.store, service.config.policy).tick()
    assert [entry.event for entry in health.log_entries(service.store)] == ["past"]
