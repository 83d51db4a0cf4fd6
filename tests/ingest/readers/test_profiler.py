import gzip
import json

import pytest

from laggard.schema.errors import LaggardError
from tests.ingest.helper import read


def span(category, name, start_us, length_us, **args):
    return {"ph": "X", "cat": category, "name": name, "ts": start_us, "dur": length_us, "args": args}


def save(path, events, **top):
    path.write_text(
        json.dumps({"distributedInfo": {"rank": 3, "world_size": 16}, "traceEvents": events, **top})
    )
    return path


def test_a_real_trace_keeps_nanoseconds_and_its_collectives(real_data):
    path = real_data / "kineto" / "nccl_data.json.gz"
    tables, _ = read(path)
    first = tables["steps"].row(0, named=True)
    assert (first["step"], first["start_ns"]) == (4, 1_711_964_646_000_000_000 + 4_458_676_416_788_066)
    assert first["end_ns"] - first["start_ns"] == 222_442_191
    kernels = [
        e for e in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"] if e.get("cat") == "kernel"
    ]
    nccl_us = [kernel["dur"] for kernel in kernels if kernel["name"].startswith("nccl")]
    assert tables["collectives"]["count"].sum() == len(nccl_us) == 21
    assert tables["collectives"]["duration_ns"].sum() / 1000 == pytest.approx(sum(nccl_us))
    other_us = sum(kernel["dur"] for kernel in kernels) - sum(nccl_us)
    assert tables["steps"]["compute_ns"].sum() / 1000 == pytest.approx(other_us, rel=0.01)
    assert tables["groups"].select("group", "rank").rows() == [("0", 0), ("0", 1)]


def test_two_real_profiled_steps_give_timings_and_blame_nobody(real_data, cli):
    paths = sorted((real_data / "kineto").glob("sampled_*"))
    steps = read(*paths)[0]["steps"]
    assert (steps["end_ns"] - steps["start_ns"]).to_list() == [
        607_312_000,
        622_928_000,
        607_904_000,
        630_639_000,
    ]
    ran = cli("replay", *paths, "--json")
    assert not any(finding["ranks"] or finding["nodes"] for finding in ran.json["findings"])
    assert "2 profiled steps" in ran.err


def test_traces_of_different_world_sizes_are_different_jobs(real_data):
    assert set(read(real_data / "kineto")[0]["steps"]["job"]) == {"kineto/128-ranks", "kineto/2-ranks"}


def test_streams_that_overlap_count_once_and_kernels_follow_their_launch(tmp_path):
    group = {"Process Group Name": "5", "Process Group Ranks": "[1, 3]", "Collective name": "_allgather_base"}
    events = [
        span("user_annotation", "ProfilerStep#1", 0, 100),
        span("gpu_user_annotation", "ProfilerStep#1", 20, 100),
        span("user_annotation", "ProfilerStep#2", 100, 100),
        span("user_annotation", "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__", 0, 15),
        span("kernel", "gemm", 10, 20, device=3),
        span("kernel", "gemm", 20, 20, device=3),
        span("cuda_runtime", "cudaLaunchKernel", 90, 1, correlation=7),
        span("kernel", "late", 110, 5, correlation=7, device=3),
        span(
            "kernel", "ncclDevKernel_AllGather", 35, 15, **group, **{"Process Group Description": "mesh_dp"}
        ),
    ]
    tables, _ = read(save(tmp_path / "gpu-07_4242.1716423322.pt.trace.json", events))
    assert tables["steps"].select("step", "compute_ns", "input_ns").rows() == [
        (1, 35_000, 10_000),
        (2, None, None),
    ]
    assert tables["collectives"].select("op", "duration_ns", "blocked_ns").rows() == [
        ("all_gather", 15_000, 10_000)
    ]
    assert tables["groups"].select("rank", "kind").rows() == [(1, "dp"), (3, "dp")]
    assert tables["ranks"].select("rank", "node", "gpu").rows() == [(3, "gpu-07", 3)]


def test_the_traces_world_size_places_its_rank(tmp_path):
    path = save(tmp_path / "t.json", [span("user_annotation", "ProfilerStep#1", 0, 1)])
    assert read(path, nodelist="a,b")[0]["ranks"]["node"].to_list() == ["a"]


def test_a_trace_without_steps_says_what_to_turn_on(tmp_path):
    with pytest.raises(LaggardError, match="give the profiler a schedule"):
        read(save(tmp_path / "t.json", [span("kernel", "gemm", 0, 1), None, {"ph": "X", "ts": []}]))
