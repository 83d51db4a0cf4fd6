import pytest

from laggard.api.demo import run_demo
from laggard.evaluation.matching import compare
from laggard.schema.findings import Finding
from laggard.schema.truth import Truth

FAULT = Truth(job="a", kind="rank_slow", node="n1", ranks=(9,), first_step=50, factor=1.2)
LOOK_ALIKE = Truth(job="a", kind="pauses")


def finding(**fields):
    usual = {"job": "a", "kind": "rank_slow", "nodes": ["n1"], "detected_step": 55, "summary": ""}
    return Finding(**usual | fields)


@pytest.mark.parametrize(
    ("fields", "outcome", "wrong"),
    [
        ({}, "found", False),
        ({"nodes": [], "ranks": [9]}, "found", False),
        ({"nodes": ["n1", "n2"]}, "found", True),
        ({"kind": "network_slow"}, "partly", False),
        ({"nodes": [], "suspects": ["n1"]}, "partly", False),
        ({"detected_step": 49}, "missed", True),
        ({"attempt": 1}, "missed", True),
        ({"status": "withdrawn"}, "missed", False),
        ({"status": "withdrawn", "nodes": ["n2"]}, "missed", True),
        ({"nodes": [], "links": ["a>b"]}, "missed", True),
    ],
)
def test_only_the_right_culprit_at_the_right_time_counts(fields, outcome, wrong):
    comparison = compare([FAULT], [finding(**fields)])
    assert (comparison.matches[0].outcome, bool(comparison.wrongly_blamed)) == (outcome, wrong)


def test_a_look_alike_is_recognised_only_if_nobody_is_blamed():
    stall = finding(kind="stall", nodes=[])
    comparison = compare([LOOK_ALIKE], [finding(kind="pauses", nodes=[]), stall])
    assert comparison.matches[0].outcome == "found" and comparison.unexpected == [stall]
    assert compare([LOOK_ALIKE], [finding(kind="pauses")]).matches[0].outcome == "missed"


def test_a_warning_about_something_else_is_not_the_hot_gpu():
    hot = Truth(job="a", kind="hardware_warning", cause="thermal")
    other = finding(kind="hardware_warning", cause="nic", nodes=[])
    comparison = compare([hot], [other])
    assert (comparison.matches[0].outcome, comparison.unexpected) == ("missed", [other])


def test_the_demo_finds_its_faults_and_mends_them(cli, tmp_path, monkeypatch):
    # Both outputs come from one real run, which takes seconds.
    result = run_demo(tmp_path)
    monkeypatch.setattr("laggard.api.demo.run_demo", lambda out, on_progress: result)
    said = cli("demo", "--out", tmp_path, "--json").json
    assert sum(job["ranks"] for job in said["jobs"]) >= 512
    assert [entry["outcome"] for entry in said["injected"] if "node" in entry or "links" in entry] == [
        "found"
    ] * 4
    assert said["wrongly_blamed"] == []
    (switch,) = (one for one in said["findings"] if one["kind"] == "network_slow")
    assert (switch["status"], switch["factor"]) == ("resolved", pytest.approx(6, rel=0.05))
    assert {"quarantined", "restarted", "replanned"} <= {entry["event"] for entry in said["log"]}
    for pace in said["paces"]:
        assert pace["last_seconds"] == pytest.approx(pace["first_seconds"], rel=0.05), pace
    assert max(pace["slowest_seconds"] / pace["first_seconds"] for pace in said["paces"]) > 1.2
    assert all(mark in result.page.read_text() for mark in ("node13 quarantined", "new traffic plan"))
    assert said["plan_seconds"]["planned"] < said["plan_seconds"]["ecmp"]
    assert "Found 4 of 4 faults" in cli("demo", "--out", tmp_path).out
    assert cli("findings", "--db", tmp_path / "demo.duckdb", "--json").json["findings"] == said["findings"]
