"""A database of release 1 with rows in every table, and one of format 2."""

import hashlib
import json
import shutil
from dataclasses import asdict

import duckdb
import pytest

import laggard
from laggard.store import Store, alerts, health, stream
from laggard.store.evaluations import latest_evaluation
from laggard.store.plans import read_plan
from tests.stored.released import (
    FORMAT_2,
    RELEASE_1,
    assert_holds,
    lasting,
    moved,
    read_json,
    stored_rows,
    unpacked_database,
)


@pytest.fixture
def store(tmp_path):
    with Store.open(unpacked_database(tmp_path)) as opened:
        yield opened


def as_json(record):
    return json.loads(json.dumps(asdict(record)))


def test_every_row_is_kept(store):
    """By the columns of format 1: a migration may add columns and tables."""
    dump = read_json(RELEASE_1 / "database" / "rows.json.gz")
    del dump["laggard_format"]
    assert len(dump) == 22
    for table, stored in dump.items():
        columns = ", ".join(f'"{name}"::VARCHAR AS "{name}"' for name in stored["columns"])
        rows = [list(row.values()) for row in store.rows(f"SELECT {columns} FROM {table}")]
        assert rows, table
        assert sorted(rows, key=str) == sorted(stored["rows"], key=str), table


def digests(store, table, columns):
    listed = ", ".join(f'"{name}"::VARCHAR AS "{name}"' for name in columns)
    rows = sorted(json.dumps(row) for row in store.rows(f"SELECT {listed} FROM {table}"))
    return {"rows": len(rows), "sha256": hashlib.sha256("".join(rows).encode()).hexdigest()}


def test_format_2_keeps_every_row_and_its_json_is_read_whole(tmp_path):
    with Store.open(unpacked_database(tmp_path, FORMAT_2)) as store:
        for table, stored in read_json(FORMAT_2 / "database" / "tables.json").items():
            columns = stored.pop("columns")
            assert digests(store, table, columns) == stored, table
        for row in store.rows("SELECT id, evidence FROM findings"):
            assert_holds(as_json(store.finding(row["id"]).evidence), json.loads(row["evidence"]))
        (row,) = store.rows("FROM alerts")
        assert_holds(as_json(alerts.read_ledger(store, row["destination"])), json.loads(row["ledger"]))


def test_findings_that_each_hold_their_incidents_whole_cost_get_shares_of_it(tmp_path):
    db = unpacked_database(tmp_path)
    with duckdb.connect(db) as connection:
        connection.execute(
            "INSERT INTO findings SELECT * REPLACE (id || 'b' AS id) FROM findings WHERE kind = 'rank_hang'"
        ).fetchall()
    hangs = laggard.open_results(db).findings.filter(kind="rank_hang")
    assert hangs["gpu_hours_lost"].to_list() == pytest.approx([0.214 / 2] * 2)


def test_the_json_in_its_rows_is_read_whole(store):
    for row in stored_rows("findings"):
        assert_holds(as_json(store.finding(row["id"]).evidence), json.loads(row["evidence"]))
    fleet = health.load_fleet(store)
    for row in stored_rows("nodes"):
        assert_holds(as_json(fleet.nodes[row["node"]]), json.loads(row["data"]))
    policy = {"pending": list(map(as_json, fleet.pending.values())), "memory": as_json(fleet.memory)}
    assert_holds(policy, {row["part"]: json.loads(row["data"]) for row in stored_rows("policy_state")})
    for row in stored_rows("plans"):
        plan = read_plan(store, row["id"])
        assert_holds(plan.head(), json.loads(row["head"]) | {"format": plan.head()["format"]})
        assert (plan.flows.height, plan.links.is_empty()) == (int(row["connections"]), False)
    assert_holds(latest_evaluation(store), json.loads(stored_rows("evaluations")[0]["summary"]))
    assert store.input().rows == sum(json.loads(row["report"])["rows"] for row in stored_rows("inputs"))
    assert len(health.read_measurements(store)) == len(stored_rows("sweep_measurements"))
    assert len(health.entries_after(store, 0)) == len(stored_rows("node_log"))


def test_a_followed_folder_resumes_where_it_stopped(offline):
    """The server had read five sevenths of each file, and found the slow rank."""
    folder = shutil.copytree(RELEASE_1 / "recorder", offline.folder / "followed").resolve()
    with Store.open(unpacked_database(offline.folder)) as store:
        parts = stream.checkpoint(store, "/var/tmp/laggard/followed")
        positions = json.loads(parts[" place"])
        parts[" place"] = json.dumps(positions | {"tailed": moved(positions["tailed"], folder)}).encode()
        stream.write_checkpoint(store, str(folder), parts, list(parts))
    before = laggard.open_results(offline.db)

    after = offline.end_of_input(follow=folder)
    assert lasting(after.findings.to_dicts()) == lasting(before.findings.to_dicts())
    assert after.jobs.filter(job="ddp").select("steps", "ended").rows() == [(70, True)]
    # The folder's 683 rows, and the one of a CSV file that was there then.
    assert (after.input.rows - before.input.rows, after.input.late_rows) == (684, 0)
