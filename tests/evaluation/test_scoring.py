import json
import shutil
import sys

import polars as pl
import pytest

import laggard
from laggard.evaluation import suites


def says(node, from_step):
    class Scripted:
        def update(self, window):
            return [laggard.Alarm(node, from_step)] if window.last_step >= from_step else []

    return Scripted


def score(folder, detector):
    return laggard.evaluate(folder, detectors=detector).summary["detectors"][0]


def test_a_timely_alarm_counts_from_the_last_step_that_its_window_held(labelled):
    scored = score(labelled, says("node3", 41))
    assert (scored["fpr"], scored["fnr"], scored["median_delay_steps"]) == (0, 0, 3)
    assert scored["precision_at_1_percent"] == 1
    assert scored["fpr_interval"] == [0, pytest.approx(3 / 11)]


def test_an_alarm_before_the_fault_is_a_false_positive(labelled):
    assert score(labelled, says("node3", 20))["false_positives"] == 1


def test_the_wrong_node_is_a_false_positive_and_a_miss(labelled):
    scored = score(labelled, says("node4", 50))
    assert (scored["fpr"], scored["fnr"]) == (pytest.approx(1 / 11), 1)


def test_false_alarms_are_counted_per_node_day_of_fault_free_runs(labelled, tmp_path):
    folder = shutil.copytree(labelled, tmp_path / "run")
    (folder / "truth.jsonl").write_text("")
    steps = pl.read_parquet(folder / "steps*.parquet")
    node_days = 12 * (steps["end_ns"] - steps["start_ns"]).sum() / 96 / 86_400e9
    scored = score(folder, says("node4", 50))
    assert scored["false_alarms_per_1000_node_days"] == pytest.approx(1000 / node_days, rel=0.01)


def test_a_users_module_is_scored_stored_and_exported(labelled, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "silent_one.py").write_text(
        "class Silent:\n    def update(self, window):\n        return []\n"
    )
    names = ("--detector", "silent_one:Silent", "--detector", "default")
    ran = cli("evaluate", labelled, *names, "--scores", "scores.csv", "--json")
    assert [(each["name"], each["fpr"], each["fnr"]) for each in ran.json["detectors"]] == [
        ("silent_one:Silent", 0, 1),
        ("default", 0, 0),
    ]
    assert ran.json["detectors"][1]["cause_accuracy"] == 1
    assert pl.read_csv("scores.csv").filter("unhealthy")["node"].to_list() == ["node3", "node3"]
    assert cli("report").status == 0
    assert "silent_one:Silent" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_detectors_own_error_is_told_with_its_place(labelled):
    class Broken:
        def update(self, window):
            return window.steps["no_such_column"]

    with pytest.raises(laggard.LaggardError, match=r"Broken failed on job llm, steps 0-3.*test_scoring.py"):
        score(labelled, Broken)
    with pytest.raises(laggard.LaggardError, match="named 'elsewhere', which is no node"):
        score(labelled, says("elsewhere", 0))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--detector", "nvidia"], "nvidia-style"),
        (["--detector", "no_module:Thing"], "No module named"),
        (["--part", "validation"], "its parts are"),
        (["."], "holds no truth.jsonl"),
    ],
)
def test_bad_usage_is_one_plain_message(arguments, message, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ran = cli("evaluate", *arguments)
    assert (ran.status, message in ran.err) == (2, True)


def test_the_written_suite_scores_as_the_suite_does(cli, tmp_path):
    assert cli("evaluate", "--jobs", 2, "--write-suite", tmp_path / "suite").status == 0
    manifest = json.loads((tmp_path / "suite" / "manifest.json").read_text())
    assert [run["seed"] for run in manifest["runs"]] == list(suites.seeds(2, "test", 2))
    columns = ("job", "node", "unhealthy", "false_alarm", "alarm_step", "cause")
    written = laggard.evaluate(tmp_path / "suite", detectors="default").nodes.select(columns)
    assert written.equals(laggard.evaluate(jobs=2, detectors="default").nodes.select(columns))
    assert written["alarm_step"].count() > 0


def test_no_two_parts_of_the_suites_share_a_seed():
    seeds = [seed for suite in (1, 2) for part in suites.PARTS[suite] for seed in suites.seeds(suite, part)]
    assert len(set(seeds)) == len(seeds)


def test_the_test_part_of_suite_2_is_large_enough_and_has_default_telemetry():
    jobs = [suites.scenario(2, "test", seed) for seed in suites.seeds(2, "test")]
    sizes = [job["cluster"]["nodes"] for job in jobs]
    faulty = sum("node" in fault and fault["kind"] != "hot_gpu" for job in jobs for fault in job["faults"])
    assert (min(sizes), max(sizes), sum(sizes) - faulty, faulty) == (2, 64, 5156, 1065)
    assert not any("transfers" in job["telemetry"]["tables"] for job in jobs)
    assert sum(job["telemetry"]["timed_every"] > 1 for job in jobs) > len(jobs) / 2
