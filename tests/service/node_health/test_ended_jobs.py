"""What a server makes of a node on which no job runs any more."""

import time

import polars as pl
import pytest

from laggard.schema.config import Config
from laggard.schema.queries import Selection
from laggard.schema.results import Results
from laggard.schema.tables import Batch
from laggard.service.context import Service
from laggard.service.server.silence import check_silence
from laggard.service.worker.jobs import JobPipelines
from laggard.store import Store
from tests.detectors.failures.story import Story
from tests.detectors.toy import SECOND


def gauge(job, time_ns, xid):
    row = {"job": job, "node": "n3", "gpu": 1, "time_ns": time_ns, "temperature_c": 50.0, "xid": xid}
    return Batch.of("gpus", pl.DataFrame([row]))


def findings_of(*batches):
    jobs = JobPipelines(Config(), None, {})
    for batch in batches:
        jobs.feed(batch)
    return jobs.take_results()[0].findings


@pytest.mark.parametrize(("during_the_job", "nodes"), [(79, []), (0, ["n3"])])
def test_a_gauge_that_showed_its_xid_during_a_job_is_no_news_after_it(during_the_job, nodes):
    now_ns = Story().zero_ns
    found = findings_of(gauge("job", now_ns, during_the_job), gauge(None, now_ns + 5 * SECOND, 79))
    assert [node for finding in found for node in finding.nodes] == nodes


def test_an_idle_nodes_xid_is_open_for_an_hour(tmp_path):
    with Store.open(tmp_path / "results.duckdb") as store:
        service, now_s = Service(store, Config()), time.time()
        store.write(Results(findings=findings_of(gauge(None, time.time_ns(), 79))))
        for later_s, still_open in ((3000, 1), (4000, 0)):
            check_silence(service, now_s, now_s + later_s)
            assert len(store.findings(Selection(open=True))) == still_open


def test_an_ended_jobs_finding_keeps_its_node_from_placements_until_it_is_released(cli, tmp_path):
    db, fabric = tmp_path / "results.duckdb", tmp_path / "topology.conf"
    fabric.write_text("SwitchName=leaf Nodes=n[1-4]\n")
    (tmp_path / "run").mkdir()
    story = Story().begin().xids(5, 79).end({5: "RuntimeError: CUDA error: unknown error"})
    cli("replay", story.write(tmp_path / "run"), "--db", db)
    place = ("place", fabric, "--nodes", 2, "--db", db, "--json")
    assert cli(*place).json["skipped"] == ["n3"]
    for order in ("quarantine", "release"):
        assert cli("node", order, "n3", "--reason", "new GPU", "--db", db).status == 0
    assert cli(*place).json["skipped"] == []
