import polars as pl
import pytest

from laggard.schema.errors import LaggardError
from tests.ingest.helper import read, write


def trace(names=("forward-compute", "backward-compute", "grads-reduce-scatter"), duration=0.5):
    rows = [
        (rank, rank % 2, rank // 2, step, name, float(index), duration)
        for rank in range(4)
        for step in (7, 90)
        for index, name in enumerate(names)
    ]
    return pl.DataFrame(
        rows, ["rank", "dp_rank", "stage", "step", "optype", "start_ts", "duration"], orient="row"
    )


def test_the_real_trace_is_summed_for_each_rank_and_step(real_data):
    path = real_data / "op-traces" / "trace-AR.parquet"
    tables, report = read(path, nodelist="n[0-7]")
    one = pl.read_parquet(path).filter(rank=20, step=404).cast({"optype": pl.String, "duration": pl.Float64})

    def seconds(pattern):
        return pytest.approx(one.filter(pl.col("optype").str.contains(pattern))["duration"].sum())

    assert tables["steps"].filter(rank=20, step=404)["compute_ns"].item() / 1e9 == seconds("compute")
    waits = dict(tables["collectives"].filter(rank=20, step=404).select("op", "duration_ns").rows())
    assert {op: ns / 1e9 for op, ns in waits.items()} == {
        "mixed": seconds("gather|scatter"),
        "send": seconds("send"),
        "recv": seconds("recv"),
    }
    assert tables["groups"].filter(group="dp1", kind="dp")["rank"].to_list() == [16, 20, 24, 28]
    assert tables["ranks"].filter(rank=20).select("role", "node", "gpu").row(0) == ("stage 1", "n2", 4)
    assert (tables["steps"].height, report.rejected_rows) == (16 * 44, 0)


def test_steps_that_each_start_at_zero_are_laid_end_to_end(tmp_path):
    steps = read(write(tmp_path / "t.csv", trace()))[0]["steps"].filter(rank=0)
    assert steps.select("start_ns", "end_ns").rows() == [(0, 2_500_000_000), (2_500_000_000, 5_000_000_000)]


def test_unknown_operations_are_counted_and_shown(tmp_path):
    _, report = read(write(tmp_path / "t.parquet", trace(("forward-compute", "moe-dispatch"))))
    assert report.rejected_rows == 8
    assert "moe-dispatch" in report.notes[0]


def test_a_trace_of_only_unknown_operations_is_an_error(tmp_path):
    with pytest.raises(LaggardError, match="only bwd, fwd"):
        read(write(tmp_path / "t.parquet", trace(("fwd", "bwd"))))


def test_a_missing_duration_does_not_pass_for_a_fast_rank(tmp_path):
    lost = pl.when(rank=1, optype="forward-compute").then(float("nan")).otherwise("duration")
    steps = read(write(tmp_path / "t.parquet", trace().with_columns(duration=lost)))[0]["steps"]
    assert steps.filter(step=7)["compute_ns"].to_list() == [10**9, None, 10**9, 10**9]


def test_parts_of_a_trace_are_one_job_and_whole_traces_are_two(tmp_path):
    for rank in range(4):
        write(tmp_path / "split" / f"{rank}.parquet", trace().filter(rank=rank))
    for name in "ab":
        write(tmp_path / "two" / f"{name}.parquet", trace())
    jobs = read(tmp_path / "split", tmp_path / "two")[0]["steps"]["job"]
    assert dict(jobs.value_counts().rows()) == {"split": 8, "two/a": 8, "two/b": 8}
