import subprocess
import sys

import pytest

import laggard
from laggard.pipeline import Pipeline
from laggard.schema.results import RESULT_TABLES


def emulate(folder, faults):
    scenario = {"steps": 40, "cluster": {"nodes": 2}, "jobs": [{"name": "llm"}], "faults": faults}
    return laggard.simulate(scenario, folder).path


@pytest.fixture(scope="module")
def slow(tmp_path_factory):
    return emulate(tmp_path_factory.mktemp("slow"), [{"kind": "gpu", "factor": 1.5}])


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    return emulate(tmp_path_factory.mktemp("healthy"), [])


def test_replaying_twice_stores_what_it_prints_once(slow, cli, tmp_path):
    db = tmp_path / "a.duckdb"
    printed = cli("replay", slow, "--db", db, "--json").json
    replayed, stored = laggard.replay(slow, db=db), laggard.open_results(db)
    assert cli("findings", "--db", db, "--json").json == printed
    for name in ("jobs", "findings", *RESULT_TABLES):
        assert getattr(stored, name).equals(getattr(replayed, name)), name
    for name in ("jobs", "findings", "placements", "step_times", "rank_windows", "node_scores", "traffic"):
        assert getattr(stored, name).height, name


def test_a_replay_replaces_the_attempts_that_it_covers_and_a_failed_one_nothing(
    slow, healthy, tmp_path, monkeypatch
):
    db = tmp_path / "a.duckdb"
    laggard.replay(slow, db=db)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Pipeline, "finish", lambda self: 1 / 0)
        laggard.replay(healthy, db=db)
    assert "rank_slow" in laggard.open_results(db).findings["kind"]
    laggard.replay(healthy, db=db)
    assert "rank_slow" not in laggard.open_results(db).findings["kind"]


def test_check_tells_wrong_from_unknown(slow, healthy, cli, tmp_path):
    (tmp_path / "ranks.csv").write_text("job,rank,node\nblind,0,a\n")
    statuses = [cli("replay", *paths, "--check").status for paths in ([healthy], [slow], [healthy, tmp_path])]
    assert statuses == [0, 1, 3]
    assert cli("replay", slow).status == 0


def test_what_was_not_read_is_shown_and_keeps_the_json_clean(cli, tmp_path):
    (tmp_path / "steps.csv").write_text("job,rank,step,duration_ns\nb,0,0,5\nb,0,oops,5\n")
    (tmp_path / "gpus.parquet").write_text("oops")
    as_text, as_json = cli("replay", tmp_path), cli("replay", tmp_path, "--json")
    for shown in (as_text.out, as_json.err):
        assert "Rejected 1 row." in shown and "gpus.parquet" in shown and "line 3" in shown
    assert as_json.json["input"]["rejected_rows"] == 1


def test_unusable_input_makes_no_database(cli, tmp_path):
    assert cli("replay", tmp_path, "--db", tmp_path / "a.duckdb").status == 2
    assert not list(tmp_path.iterdir())


def test_a_replay_that_stores_nothing_does_not_load_duckdb(slow):
    code = "import laggard, sys; laggard.replay(sys.argv[1]); sys.exit('duckdb' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, slow]).returncode == 0
