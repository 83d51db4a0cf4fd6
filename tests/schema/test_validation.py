from datetime import UTC, datetime

import polars as pl
import pytest

from laggard.schema.errors import LaggardError
from laggard.schema.tables import MAX_RANKS, TABLES
from laggard.schema.validation import conform
from tests.ingest.helper import EPOCH_NS, job_tables


def step(**cells):
    return conform("steps", pl.DataFrame({"job": "llm", "rank": 0, "step": 1, **cells}))


@pytest.mark.parametrize("table", job_tables())
def test_valid_rows_pass_unchanged(table):
    rows = job_tables()[table]
    conformed = conform(table, rows)
    assert conformed.rows.equals(rows)
    assert conformed.problems == []


@pytest.mark.parametrize(
    "written",
    [
        str(EPOCH_NS),
        f" {EPOCH_NS} ",
        f"{EPOCH_NS}.0",
        f"{EPOCH_NS}.00",
        f"{EPOCH_NS:,}",
        "1.758610505885199777e18",
    ],
)
def test_nanoseconds_in_text_keep_their_last_digit(written):
    assert step(end_ns=written).rows["end_ns"].item() == EPOCH_NS


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        ({"end_ns": "1.75861E+18"}, "lost its last digits"),
        ({"end_ns": pl.Series([1.7e18], dtype=pl.Float32)}, "lost its last digits"),
        ({"tokens": "12.000"}, "thousands separator"),
        ({"tokens": 1.5}, "not a whole number"),
        ({"compute_ns": "fast"}, "not a number"),
        ({"compute_ns": float("inf")}, "64 bits"),
        ({"compute_ns": "1e999"}, "64 bits"),
        ({"compute_ns": -1}, "out of range"),
        ({"rank": MAX_RANKS}, "not between 0 and 1,048,575"),
        ({"step": None}, "`step` is empty"),
        ({"job": " "}, "`job` is empty"),
        ({"job": "x" * 5000}, "longer than"),
        ({"start_ns": 9, "end_ns": 1}, "before `start_ns`"),
    ],
)
def test_a_bad_value_rejects_its_row_and_says_why(cells, reason):
    conformed = step(**cells)
    assert (conformed.rows.height, conformed.rejected) == (0, 1)
    assert reason in str(conformed.problems[0])


def test_a_row_with_two_defects_counts_once_and_spares_its_neighbours():
    conformed = step(rank=["0", "x", "2"], step=["1", "y", "1"])
    assert (conformed.rows["rank"].to_list(), conformed.rejected) == ([0, 2], 1)
    assert conformed.problems[0].first_row == 1


def test_a_clock_set_back_within_a_step_keeps_the_compute_time():
    conformed = step(start_ns=9, end_ns=1, compute_ns=5)
    assert conformed.rows.select("start_ns", "compute_ns").rows() == [(None, 5)]


def test_a_datetime_column_counts_from_the_epoch():
    assert step(end_ns=datetime(1970, 1, 1, 0, 0, 2, tzinfo=UTC)).rows["end_ns"].item() == 2 * 10**9


def test_a_gauge_with_no_value_is_missing_and_the_rest_of_its_row_stays():
    raw = {"node": "a", "gpu": 0, "time_ns": 1, "power_w": 140737488355328.0, "xid": 0x7FFFFFF2}
    rows = conform("gpus", pl.DataFrame({**raw, "temperature_c": "81,5"})).rows
    assert rows.select("power_w", "xid", "temperature_c").rows() == [(None, None, 81.5)]


def test_an_unknown_phase_is_dropped_and_an_unknown_event_rejected():
    assert step(phase=["Eval", "nap"]).rows["phase"].to_list() == ["eval", None]
    assert conform("events", pl.DataFrame({"job": "a", "time_ns": 1, "event": "nap"})).rejected == 1


@pytest.mark.parametrize(
    ("table", "raw", "message"),
    [
        ("steps", {"job": "a", "rank": 0}, "needs the column `step`"),
        ("steps", {"job": "a", "step": 0, "Step": 1}, "two columns"),
        ("steps", {"job": "a", "step": [[1]]}, "not plain"),
        ("steps", {"job": "a", "step": 0, "format": 2}, "format 2"),
        ("stepz", {"job": "a"}, ", ".join(TABLES)),
    ],
)
def test_a_frame_that_cannot_be_valid_is_refused(table, raw, message):
    with pytest.raises(LaggardError, match=message):
        conform(table, pl.DataFrame(raw))
