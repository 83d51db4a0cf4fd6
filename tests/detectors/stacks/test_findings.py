"""Stacks in findings, in `explain` and on the incident's page, from emulated jobs."""

import polars as pl
import pytest

from laggard.schema.tables import Batch
from laggard.sim import Emulation, load_scenario
from tests.detectors.toy import diagnose


def emulated(fault=None, **job):
    scenario = {
        "steps": 120,
        "cluster": {"nodes": 4},
        "jobs": [{"name": "job", "tp": 1, "parameters_b": 7, **job}],
        "faults": [fault] if fault else [],
    }
    return list(Emulation(load_scenario(scenario)).batches())


def test_a_slow_gpu_is_in_its_peers_code_and_blames_its_node_even_as_rank_0():
    finding = diagnose(emulated({"kind": "gpu", "rank": 0, "factor": 1.4, "start": 30})).only("rank_slow")
    assert (finding.ranks, finding.nodes) == ([0], ["node0"])
    assert finding.summary.endswith("It spends the extra time in forward (model.py:96).")


def test_a_chore_on_a_middle_rank_names_its_function_and_no_node():
    habit = {"kind": "chore", "rank": 11, "size": 0.3, "start": 30}
    finding = diagnose(emulated(habits=[habit])).only("rank_slow")
    assert (finding.ranks, finding.nodes) == ([11], [])
    assert "log_metrics (train.py:131), where its peers do not" in finding.summary


@pytest.mark.parametrize(
    ("fault", "place", "nodes"),
    [
        ({"kind": "rank_hang"}, "forward (model.py:96)", ["node1"]),
        ({"kind": "pause", "seconds": 3000}, "wait_for_lock (data.py:88)", []),
    ],
)
def test_a_hang_blames_its_node_only_where_the_peers_spend_their_time_too(fault, place, nodes):
    finding = diagnose(emulated(fault | {"rank": 11, "start": 60}, timeout_s=900)).only("rank_hang")
    assert (finding.ranks, finding.nodes) == ([11], nodes)
    assert f"rank 11 is in {place}; 31 ranks wait in all_reduce (train.py:212)" in finding.summary


def test_explain_shows_the_stacks_from_where_they_differ_as_plain_text(cli, tmp_path):
    hostile = pl.col("stack").str.replace("wait_for_lock", "[bold]<script>\x1b[2J", literal=True)
    for index, batch in enumerate(emulated({"kind": "pause", "seconds": 3000, "rank": 11, "start": 60})):
        batch = Batch("stacks", batch.rows.with_columns(hostile)) if batch.table == "stacks" else batch
        batch.rows.write_parquet(tmp_path / f"{batch.table}-{index}.parquet")
    database = tmp_path / ".results.duckdb"
    findings = cli("replay", tmp_path, "--json", "--db", database).json["findings"]
    (hang,) = (finding for finding in findings if finding["ranks"] == [11])
    shown = cli("explain", hang["id"], "--db", database).out
    assert "train.py:main:205" in shown and "train.py:main:212" in shown and "<module>" not in shown
    assert "[bold]<script>" in shown and "\x1b" not in shown

    page = tmp_path / ".report.html"
    assert cli("report", "--db", database, "--out", page).status == 0
    html = page.read_text()
    assert "Where the ranks are" in html and "[bold]&lt;script&gt;" in html and "[bold]<script>" not in html
