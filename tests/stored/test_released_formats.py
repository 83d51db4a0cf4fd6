"""Files as a release wrote them, for one emulated job whose node2 overheats. They are never made again."""

import gzip
from pathlib import Path

import pytest

import laggard
from laggard.pipeline import Pipeline

pytestmark = pytest.mark.parametrize(
    "stored", sorted(one.parent for one in Path(__file__).parent.glob("*/recording")), ids=lambda p: p.name
)


def test_a_database_opens_whole(stored, cli, tmp_path):
    db = tmp_path / "results.duckdb"
    db.write_bytes(gzip.decompress((stored / "results.duckdb.gz").read_bytes()))
    results = laggard.open_results(db)
    assert results.findings.filter(kind="rank_slow").select("nodes", "cause").rows() == [
        (["node2"], "thermal")
    ]
    assert (results.placements.height, results.step_times.height) == (8, 40)
    assert "fan alarm" in cli("nodes", "node2", "--db", db).out


def test_a_recording_replays_with_a_model_of_its_time(stored):
    results = laggard.replay(stored / "recording", model=stored / "model.json")
    assert results.findings.filter(kind="rank_slow")["nodes"].to_list() == [["node2"]]
    assert (results.input.rejected_rows, results.input.skipped_files) == (0, [])


def test_a_worker_carries_on_from_a_jobs_saved_state(stored):
    pipeline = Pipeline()
    pipeline.restore("llm", (stored / "job-state.zip").read_bytes())
    (job,) = pipeline.finish().jobs
    assert (job.verdict, job.steps) == ("degraded", 40)
