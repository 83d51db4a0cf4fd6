import polars as pl
import pytest

import laggard
from tests.service.managed.scenarios import DEAD_NODE, HOT_GPU, SLOW_LINK, one_job, over_healthy, railx

MENDED = ["quarantined", "sweep_failed", "repair", "sweep_passed", "probation"]


@pytest.fixture
def managed(tmp_path):
    """Gives the run, and the results that were read from its telemetry."""

    def run(scenario, policy=""):
        (tmp_path / "config.toml").write_text(f"[policy]\ntick_s = 60\n{policy}")
        recording = laggard.simulate(
            scenario, tmp_path / "run", managed=True, config=tmp_path / "config.toml"
        )
        return recording, laggard.open_results(recording.db)

    return run


def happened(recording, node, events):
    """Whether these events are in the node's log, in this order."""
    logged = iter(entry.event for entry in recording.log if entry.node == node)
    return all(event in logged for event in events)


def test_a_hot_gpu_is_swapped_for_a_spare_and_returns_after_its_repair(managed, tmp_path):
    real_cluster = f'scheduler = "slurm"\nrestart.command = ["touch", "{tmp_path}/ran"]'
    recording, results = managed(one_job(HOT_GPU), real_cluster)
    slowest, last = over_healthy(results.step_times)
    assert slowest > 1.3 and last == pytest.approx(1, abs=0.05)
    assert happened(recording, "node1", MENDED) and not (tmp_path / "ran").exists()
    assert results.jobs["end_reason"].to_list() == ["cancelled", "finished"] and not recording.notes
    before, after = (results.step_times.filter(attempt=number)["step"] for number in (0, 1))
    assert after.min() == (before.max() + 1) // 10 * 10 and after.max() == 49
    assert set(results.placements.filter(attempt=1)["node"]) == {"node0", "node4", "node2", "node3"}
    again = laggard.replay(recording)
    assert not again.input.skipped_files and again.step_times["duration_ns"].equals(
        results.step_times["duration_ns"]
    )


def test_a_run_that_leaves_no_room_to_mend_a_slow_node_says_why(managed):
    scenario = one_job(HOT_GPU | {"factor": 1.18}, job={"checkpoint_every": 0})
    (too_short,) = managed(scenario)[0].notes
    assert "node1" in too_short and "waits 15 min" in too_short and "saves none" in too_short
    recording, _ = managed(scenario, "confirm_s = 0\nsettle_s = 0")
    assert happened(recording, "node1", ["quarantined", "advice"])
    (no_checkpoint,) = recording.notes
    assert "saves none" in no_checkpoint and "--steps" not in no_checkpoint


def test_with_no_spare_a_job_waits_for_its_dead_node_to_be_repaired(managed):
    recording, results = managed(one_job(DEAD_NODE, spares=0, steps=40))
    assert over_healthy(results.step_times)[1] == pytest.approx(1, abs=0.05)
    assert happened(recording, "node2", MENDED)
    resumed_s = results.step_times.filter(attempt=1)["end_ns"].min() / 1e9
    assert resumed_s > next(entry.time_s for entry in recording.log if entry.event == "probation")


def test_a_slow_link_is_planned_around_with_no_restart(managed):
    recording, results = managed(one_job(SLOW_LINK, steps=70))
    slowest, last = over_healthy(results.step_times)
    assert slowest > 1.1 and last == pytest.approx(1, abs=0.05) and results.jobs.height == 1
    assert [entry.event for entry in recording.log if entry.event.startswith("replan")] == ["replanned"]


def test_a_failed_railx_node_is_bypassed(managed):
    recording, results = managed(railx())
    assert over_healthy(results.step_times)[1] == pytest.approx(1, abs=0.05)
    assert happened(recording, "node6", MENDED) and results.jobs["end_reason"][-1] == "finished"
    before, after = (set(results.placements.filter(attempt=number)["node"]) for number in (0, 1))
    assert "node6" in before - after and len(before - after) > 1, "its row or column moves with it"


def test_a_bug_that_repeats_on_a_spare_is_left_to_a_person(managed):
    recording, results = managed(
        one_job({"kind": "rank_hang", "rank": 5, "start": 12, "repeats": True}, job={"timeout_s": 400})
    )
    events = [entry.event for entry in recording.log]
    assert events.count("restarted") == 1 and "software" in events and "quarantined" not in events
    hung_on = results.placements.filter(pl.col("rank") == 5)["node"]
    assert hung_on.to_list() == ["node1", "node4"] and results.jobs["verdict"][-1] != "healthy"


def test_the_command_reports_the_run_and_replaces_an_earlier_one(cli, tmp_path):
    (tmp_path / "dead.toml").write_text(
        'steps = 12\ncluster.nodes = 3\n[[faults]]\nkind = "node_down"\nstart = 9\n[[jobs]]\ntimeout_s = 100'
    )
    (tmp_path / "observe.toml").write_text('policy = { mode = "observe", tick_s = 90 }')
    command = "simulate", tmp_path / "dead.toml", "--managed", "--out", tmp_path / "run"
    said = cli(*command, "--config", tmp_path / "observe.toml").out
    assert "would drain" in said and "restarted" not in said
    (job,) = cli(*command, "--json").json["paces"]
    assert (job["attempts"], job["end_reason"]) == (2, "finished")
    assert cli("report", "--db", tmp_path / "run/managed.duckdb", "--out", tmp_path / "r.html").status == 0
    assert "quarantined" in (page := (tmp_path / "r.html").read_text()) and "Findings and actions" in page
