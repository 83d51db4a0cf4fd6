import shutil
import subprocess
import sys

import duckdb
import pytest

from laggard.schema.errors import LaggardError
from laggard.schema.findings import InputReport
from laggard.schema.queries import Selection
from laggard.schema.results import RESULT_TABLES, Results
from laggard.store import Store, migrations
from tests.store.samples import finding, job, results, step_times


@pytest.fixture
def db(tmp_path):
    with Store.open(tmp_path / "a.duckdb") as store:
        store.write(results())
    return store.path


@pytest.fixture
def store(db):
    with Store.open(db) as opened:
        yield opened


@pytest.fixture
def next_format(db, tmp_path, monkeypatch):
    """The folder of a format that comes after the one `db` has."""
    formats = shutil.copytree(migrations.FORMATS, tmp_path / "formats")
    folder = formats / str(migrations.newest_format() + 1)
    folder.mkdir()
    monkeypatch.setattr(migrations, "FORMATS", formats)
    return folder


def test_results_come_back_whole_and_once(store):
    store.write(results())
    assert store.jobs() == [job()]
    assert store.findings() == [finding()]
    assert store.frame("step_times").equals(step_times([1, 2])[1])


@pytest.mark.parametrize("name", RESULT_TABLES)
def test_every_column_of_a_summary_is_stored(store, name):
    table = RESULT_TABLES[name]
    row = table.frame({column: [7] for column in table.columns})
    store.write(Results(frames=[(name, row)]))
    assert store.frame(name).filter(job="7").equals(row)


def test_an_older_revision_never_replaces_a_newer_one(store):
    store.write(Results([job(steps=10, verdict="healthy")], [finding(revision=2, status="withdrawn")]))
    assert (store.jobs(), store.findings()) == ([job()], [finding()])
    store.write(Results(findings=[finding(factor=2.0)]))
    assert store.findings() == [finding(factor=2.0)]
    store.write(Results(findings=[finding(revision=5), finding(revision=4)]))
    assert store.findings() == [finding(revision=5)]


def test_a_later_row_replaces_one_with_its_key(store):
    store.write(Results(frames=[step_times([2, 3], 6), step_times([3], 7)]))
    assert store.frame("step_times")["duration_ns"].to_list() == [5, 6, 7]


def test_a_failed_transaction_leaves_nothing(store):
    with pytest.raises(duckdb.Error), store.transaction():
        store.forget("llm", 0)
        store.write(Results([job(job="other", verdict=None)]))
    assert store.jobs() == [job()]
    store.write(Results([job(job="other")]))
    assert len(store.jobs()) == 2


def test_old_summaries_expire_and_findings_stay(store):
    for table in ("step_times", "findings"):
        store.execute(f"UPDATE {table} SET stored_at = stored_at - INTERVAL 15 DAY")
    store.write(Results(frames=[step_times([3])]))
    store.expire(keep_days=14)
    assert store.frame("step_times")["step"].to_list() == [3]
    assert store.findings() == [finding()]


def test_input_counts_once_however_replays_overlap(store):
    store.write_replay_input([("a", 0)], InputReport(rows=1))
    store.write_replay_input([("b", 0)], InputReport(rows=10))
    store.write_stream_inputs({"topic/0": InputReport(rows=1000)})
    store.write_replay_input([("a", 0), ("c", 0)], InputReport(rows=100))
    assert store.input().rows == 1110


def test_text_from_logs_is_never_sql(store):
    name = "x'); DROP TABLE findings; --"
    store.write(Results([job(job=name)], [finding(id="1", job=name, nodes=[name])]))
    assert [one.id for one in store.findings(Selection(job=name, node=name))] == ["1"]
    with pytest.raises(LaggardError, match="no finding"):
        store.finding("%")


@pytest.mark.parametrize("read_only", [False, True])
def test_an_older_database_is_upgraded_with_its_contents(db, next_format, read_only):
    (next_format / "a.sql").write_text("ALTER TABLE jobs ADD COLUMN owner VARCHAR DEFAULT 'me';")
    for _ in range(2):
        with Store.open(db, read_only) as store:
            assert store.rows("SELECT job, owner FROM jobs") == [{"job": "llm", "owner": "me"}]


def test_a_failed_upgrade_loses_nothing(db, next_format):
    (next_format / "a.sql").write_text("DROP TABLE findings;")
    (next_format / "b.sql").write_text("SELECT missing;")
    with pytest.raises(LaggardError, match="nothing changed"):
        Store.open(db)
    shutil.rmtree(next_format)
    with Store.open(db) as store:
        assert store.findings() == [finding()]


def test_a_newer_database_is_refused(db, next_format):
    Store.open(db).close()
    shutil.rmtree(next_format)
    with pytest.raises(LaggardError, match="newer Laggard"):
        Store.open(db)


def test_other_peoples_files_are_refused_and_untouched(tmp_path):
    with duckdb.connect(tmp_path / "theirs.duckdb") as theirs:
        theirs.execute("CREATE TABLE findings AS SELECT 1 AS x").complete()
    (tmp_path / "steps.csv").write_text("a,b\n1,2\n")
    (tmp_path / "text.duckdb").write_text("not a database" * 1000)
    for path in sorted(tmp_path.iterdir()):
        before = path.read_bytes()
        with pytest.raises(LaggardError, match=path.name):
            Store.open(path)
        assert path.read_bytes() == before


def test_a_locked_database_says_to_use_url(store):
    command = [sys.executable, "-m", "laggard", "findings", "--db", store.path]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == 2
    assert "--url" in ran.stderr
