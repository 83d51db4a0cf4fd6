import json
import os
import subprocess
import sys
from itertools import combinations

import polars as pl
import pytest

from laggard.health.sweep.judge import judge
from laggard.health.sweep.parse import parse_measurements, read_files
from laggard.health.sweep.probe import rounds
from laggard.schema.config.policy import Sweeps
from laggard.schema.node_health import Measurement, SweepReadings


def verdicts(rows, reference=(), fleet=()):
    return {one.node: one.verdict for one in judge(SweepReadings(rows, list(reference)), Sweeps(), fleet)}


def gpus(node, *tflops, test="matmul"):
    return [Measurement(test, "H100", (node,), f"gpu{index}", value) for index, value in enumerate(tflops)]


def pairs(**gbps):
    return [Measurement("collective", "H100", tuple(names), "gpu0", value) for names, value in gbps.items()]


def nccl_log(hosts, busbw, wrong=0, end="# Out of bounds values : 0 OK"):
    ranks = [
        f"#  Rank {i} Group 0 Pid 1 on {host} device 0 [0x0f] NVIDIA H100" for i, host in enumerate(hosts)
    ]
    header = "# size count type redop root time algbw busbw #wrong time algbw busbw #wrong"
    rows = [
        f"{size} 1 float sum -1 9.5 {bw} {bw} {wrong} 9.5 {bw} {bw} N/A"
        for size, bw in ((0, 0), (1 << 30, busbw))
    ]
    return "".join(f" 0: {line}\n" for line in [*ranks, header, "a:1:1 [0] NCCL INFO done", *rows, end])


@pytest.mark.alone
def test_a_real_sweep_of_four_processes_fails_the_throttled_one_alone(torch_python, tmp_path):
    # On one core the kernel shares time by priority, however busy the rest of the machine is.
    core, place = str(max(os.sched_getaffinity(0))), {"INIT_METHOD": f"file://{tmp_path}/store"}
    ranks = [
        subprocess.Popen(
            [
                *("taskset", "-c", core, "nice", "-n", "6" if rank == 2 else "0"),
                *(
                    sys.executable,
                    "-m",
                    "laggard",
                    "sweep",
                    "--seconds",
                    "7",
                    "--python",
                    torch_python,
                    "--json",
                ),
            ],
            env=os.environ
            | place
            | {"RANK": str(rank), "WORLD_SIZE": "4", "LAGGARD_NODE": f"n{rank}", "GLOO_SOCKET_IFNAME": "lo"},
            stdout=subprocess.PIPE,
        )
        for rank in range(4)
    ]
    outputs = [rank.communicate(timeout=240)[0] for rank in ranks]
    result = json.loads(outputs[0])
    assert [one["verdict"] == "fail" for one in result["nodes"]] == [False, False, True, False], result
    assert all({"matmul", "matmul_end", "host", "collective"} <= set(one["tests"]) for one in result["nodes"])
    assert [rank.returncode for rank in ranks] == [1, 0, 0, 0] and not any(outputs[1:])


def test_a_gpu_that_fades_only_at_the_end_of_the_run_fails():
    rows = [row for node in "abc" for row in gpus(node, 500, 485)]
    rows += [row for node in "abc" for row in gpus(node, 500, 430 if node == "c" else 485, test="matmul_end")]
    assert verdicts(rows) == {"a": "pass", "b": "pass", "c": "fail"}


def test_healthy_real_gpus_pass_and_the_hot_one_fails(real_data):
    runs = pl.read_csv(next((real_data / "gpu-spread").glob("*.csv")), infer_schema_length=None).filter(
        pl.col("perf") > 0
    )
    times = dict(runs.group_by("uuid").agg(pl.col("perf").median()).iter_rows())
    judged = verdicts([row for uuid, ms in times.items() for row in gpus(uuid, 1 / ms)])
    failed = [uuid for uuid, verdict in judged.items() if verdict != "pass"]
    assert max(times, key=times.get) in failed and len(failed) <= 0.01 * len(times)


@pytest.mark.parametrize(
    ("gbps", "expected"),
    [
        ({"ab": 100, "ac": 100, "bc": 390}, "fail pass pass"),
        ({"ab": 100, "ac": 390, "bc": 390}, "inconclusive inconclusive pass"),
        ({"ab": 100, "bc": 390, "cd": 390}, "inconclusive inconclusive pass pass"),
        ({"ab": 100, "ac": 100, "ad": 100, "bc": 100, "bd": 100, "cd": 390}, "fail fail pass pass"),
        ({"ab": 100}, "inconclusive inconclusive"),
    ],
)
def test_re_pairing_tells_which_node_is_at_fault(gbps, expected):
    fleet = pairs(wx=390, xy=390, yz=390) if len(gbps) != 3 else []
    assert list(verdicts(pairs(**gbps), fleet=fleet).values()) == expected.split()


def test_nodes_that_are_all_slow_fail_against_the_fleet_or_a_reference():
    rows = [row for node in "abc" for row in gpus(node, 400)]
    good = [row for node in "xyz" for row in gpus(node, 500)]
    assert set(verdicts(rows).values()) == {"pass"}
    assert set(verdicts(rows, fleet=good).values()) == set(verdicts(rows, good[:1]).values()) == {"fail"}


def test_a_node_alone_can_fail_against_its_own_gpus_but_never_pass():
    assert verdicts(gpus("a", 500, 500, 500, 500)) == {"a": "inconclusive"}
    assert verdicts(gpus("a", 500, 500, 500, 300)) == {"a": "fail"}
    assert verdicts([Measurement("matmul", "cuda", ("a",), "gpu0", 0, "CUDA error")]) == {"a": "fail"}


@pytest.mark.parametrize("count", range(3, 10))
def test_three_rounds_give_every_node_two_partners(count):
    schedule = rounds(range(count))
    assert sorted(tuple(sorted(pair)) for turn in schedule for pair in turn) == list(
        combinations(range(count), 2)
    )
    assert all(len({node for pair in turn for node in pair}) == 2 * len(turn) for turn in schedule)
    assert all(sum(node in pair for turn in schedule[:3] for pair in turn) >= 2 for node in range(count))


def test_the_ten_real_64_gpu_runs_blame_no_node(cli, real_data):
    ran = cli("sweep", *sorted((real_data / "nccl-tests/mlperf").glob("google*")), "--json")
    assert len(ran.json["measurements"]) == 10 and len(ran.json["nodes"]) == 16
    assert {one["verdict"] for one in ran.json["nodes"]} == {"inconclusive"} and ran.status == 3


def test_old_and_new_real_layouts_give_the_bandwidth_of_the_largest_size(real_data):
    folder = real_data / "nccl-tests"
    found = read_files([folder / "aws", folder / "superbench", folder / "mlperf/oracle_8xh100_nccl.log"])
    gb_per_s = [round(one.value / 8) for one in found.measurements]
    assert gb_per_s == [438, 227, 235, 225, 327] and len({one.setup for one in found.measurements}) == 5


def test_pairwise_nccl_logs_name_the_slow_node_and_a_run_cut_short_never_passes(cli, tmp_path):
    runs = {"ab": 20, "ac": 21, "bc": 48, "cd": 47, "bd": 48}
    text = "".join(nccl_log(hosts, busbw) for hosts, busbw in runs.items()) + nccl_log("de", 48, end="")
    (tmp_path / "pairs.log").write_text(text)
    ran = cli("sweep", tmp_path, "--json")
    assert [one["verdict"] for one in ran.json["nodes"]] == ["fail", "pass", "pass", *["inconclusive"] * 2]
    assert ran.status == 1 and "did not finish" in ran.err
    assert parse_measurements(nccl_log("aa", 48, wrong=3), "x").measurements[0].error == "6 wrong values"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("hello", "no sweep results"),
        ('{"format": 2, "measurements": []}', "format 2"),
        ('{"format": 1, "measurements": [{"test": "matmul"}]}', "a measurement needs"),
        (None, "No such file"),
    ],
)
def test_bad_sweep_input_is_a_plain_error(cli, tmp_path, text, cause):
    if text:
        (tmp_path / "x.log").write_text(text)
    ran = cli("sweep", tmp_path / "x.log")
    assert ran.status == 2 and cause in ran.err and "x.log" in ran.err


@pytest.mark.parametrize(
    ("dead", "verdicts"),
    [
        (["ac", "bc", "cd"], ["pass", "pass", "fail", "pass"]),
        (["ac"], ["inconclusive", "pass", "inconclusive", "pass"]),
        (["ab", "ac", "ad", "bc", "bd", "cd"], ["inconclusive"] * 4),
    ],
)
def test_the_node_with_which_every_nccl_tests_run_dies_fails(cli, tmp_path, dead, verdicts):
    death = "a: Test NCCL failure common.cu:303 'remote process exited or there was a network error / '"
    for pair in ("ab", "ac", "ad", "bc", "bd", "cd"):
        (tmp_path / f"{pair}.log").write_text(
            nccl_log(pair, 48, end=death) if pair in dead else nccl_log(pair, 48)
        )
    assert [one["verdict"] for one in cli("sweep", tmp_path, "--json").json["nodes"]] == verdicts
