import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from laggard.ingest import read_logs
from laggard.ingest.merge import order, sink, spool
from laggard.schema.tables import TABLES
from tests.ingest.helper import EPOCH_NS, job_tables, read, write

RANGE_ROWS = 200


@pytest.fixture(autouse=True)
def small_ranges_that_spill(monkeypatch):
    monkeypatch.setattr(order, "RANGE_ROWS", RANGE_ROWS)
    monkeypatch.setattr(sink, "RUN_ROWS", 50)
    monkeypatch.setattr(spool, "MEMORY_BYTES", 512)
    monkeypatch.setattr(spool, "_FENCE_ROWS", 8)


def batches_of(folder):
    with read_logs([folder]) as logs:
        return list(logs.batches())


@settings(max_examples=8)
@given(
    seed=st.integers(0, 99),
    files=st.integers(1, 5),
    order=st.sampled_from(["shuffled", "by rank", "by step"]),
    ext=st.sampled_from(["parquet", "csv", "jsonl"]),
)
def test_any_row_order_and_file_split_gives_every_row_in_step_order(
    tmp_path_factory, seed, files, order, ext
):
    folder, tables = tmp_path_factory.mktemp("recording"), job_tables(ranks=8, steps=40)
    for name, rows in tables.items():
        if order != "by step":
            rows = rows.sample(fraction=1, shuffle=True, seed=seed)
        if order == "by rank" and "rank" in rows.columns:
            rows = rows.sort("rank")
        for index, part in enumerate(rows.iter_slices(rows.height // files + 1)):
            write(folder / f"host{index}" / f"{name}-{index}.{ext}", part)

    batches = batches_of(folder)

    for name, rows in tables.items():
        sent = pl.concat(batch.rows for batch in batches if batch.table == name)
        assert_frame_equal(sent, rows, check_row_order=False)
    assert [batch.table for batch in batches[:3]] == ["ranks", "groups", "events"]
    closed_step, closed_ns = -1, 0
    for batch in batches[3:]:
        assert batch.rows.height < 2 * RANGE_ROWS
        if batch.table in ("progress", "gpus"):
            assert batch.rows["time_ns"].min() > closed_ns
            assert batch.rows["time_ns"].is_sorted()
        else:
            assert batch.rows["step"].min() > closed_step
        if batch.table == "steps":
            assert batch.rows["step"].is_sorted()
            closed_step, closed_ns = batch.rows["step"].max(), batch.rows["end_ns"].max()
    assert sum(batch.table == "steps" for batch in batches) >= 5


def test_many_collectives_without_a_step_are_not_all_sent_before_a_few_steps(tmp_path):
    tables = job_tables(ranks=2, steps=40)
    write(tmp_path / "steps.parquet", tables["steps"])
    write(tmp_path / "collectives.parquet", pl.concat([tables["collectives"].drop("step")] * 20))
    waiting = 0
    for batch in batches_of(tmp_path):
        waiting = 0 if batch.table == "steps" else waiting + batch.rows.height
        assert waiting < 2 * RANGE_ROWS


def test_heartbeats_after_the_last_step_come_last_in_bounded_batches(tmp_path):
    write(tmp_path / "steps.parquet", job_tables(steps=2)["steps"])
    write(tmp_path / "progress.parquet", job_tables(steps=300)["progress"])
    batches = batches_of(tmp_path)
    assert [batch.table for batch in batches[:3]] == ["progress", "steps", "progress"]
    assert batches[0].rows.height == 8
    assert max(batch.rows.height for batch in batches) < 2 * RANGE_ROWS
    assert sum(batch.rows.height for batch in batches) == 8 + 1200


def test_extreme_values_and_gaps_survive_the_spool(tmp_path):
    rows = TABLES["gpus"].frame(
        {
            "job": "llm",
            "node": ["a", "b", "a"],
            "gpu": [0, 300, 70_000],
            "time_ns": [-(2**63), 0, 2**63 - 1],
            "power_w": [0.0, None, 699.125],
            "xid": [None, None, 79],
        }
    )
    assert_frame_equal(read(write(tmp_path / "gpus.parquet", rows))[0]["gpus"], rows, check_row_order=False)


def test_attempts_come_one_after_another_and_repeated_rows_stay(tmp_path):
    parts = [job_tables(job=job, attempt=attempt)["steps"] for job, attempt in (("b", 0), ("a", 1), ("a", 0))]
    write(tmp_path / "steps.parquet", pl.concat([*parts, parts[0]]).sample(fraction=1, shuffle=True, seed=1))
    sent = [
        (*batch.rows.select("job", "attempt").unique().row(0), batch.rows.height)
        for batch in batches_of(tmp_path)
    ]
    assert sent == [("a", 0, 24), ("a", 1, 24), ("b", 0, 48)]


def test_samples_without_a_job_go_to_each_attempt_on_their_node(tmp_path):
    write(
        tmp_path / "ranks.csv",
        pl.DataFrame({"job": ["a", "b"], "attempt": [2, 0], "rank": 0, "node": "busy"}),
    )
    write(tmp_path / "gpus.csv", pl.DataFrame({"node": ["busy", "idle"], "gpu": 0, "time_ns": EPOCH_NS}))
    tables, report = read(tmp_path)
    assert tables["gpus"].select("job", "attempt", "node").rows() == [
        (None, 0, "idle"),
        ("a", 2, "busy"),
        ("b", 0, "busy"),
    ]
    assert report.rows == 4
