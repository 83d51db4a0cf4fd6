"""The CUDA and NCCL logic, against the stand-ins of stand_in_gpu.py."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.recorder.jobs import read_rows, torch_environment

MS = 1_000_000


def test_a_forked_child_frees_no_event_even_as_its_interpreter_exits(torch_python, tmp_path):
    command = [torch_python, Path(__file__).with_name("stand_in_gpu.py"), "forks"]
    env = torch_environment() | {"INIT_METHOD": f"file://{tmp_path}/store", "LAGGARD_DIR": str(tmp_path)}
    ranks = [subprocess.Popen(command, env=env | {"RANK": rank}, stderr=subprocess.PIPE) for rank in "01"]
    errors = [rank.communicate()[1].decode() for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0], errors
    assert "could not" not in errors[0]
    assert len(read_rows(tmp_path, "steps")) == 24
    assert [row["event"] for row in read_rows(tmp_path, "events")] == ["started", "finished"] * 2


def test_waits_in_synchronize_and_event_wait_are_not_compute(scenario):
    job = scenario("other_waits", script="stand_in_gpu.py").wait()
    assert "could not" not in job.log(0)
    timed = [(step["duration_ns"], step["compute_ns"]) for step in job.rows("steps", rank=0)[2:]]
    assert timed == [(135 * MS, 100 * MS)] * 4


def batch(number, state):
    """A coalesced send and receive. NCCL completes only the entry that ends them."""
    operations = [[f"nccl:{op}", True, 2, number, "scheduled"] for op in ("send 0->1", "recv 0<-1")]
    return [*operations, ["nccl:coalesced", False, 2, number, state]]


def all_reduce(number, p2p_number, state):
    return ["nccl:all_reduce", False, number, p2p_number, state]


CASES = {
    "finished batches of sends, and a collective that is not": (
        {
            "status": [3, -1, 2],
            "entered": 3,
            "p2p_entered": 4,
            "entries": [*batch(1, "completed"), *batch(2, "completed"), all_reduce(3, 2, "scheduled")],
        },
        [[False, 3, 2, "all_reduce"], [True, 4, 4, None]],
    ),
    "an unfinished batch": (
        {
            "status": [2, -1, 1],
            "entered": 2,
            "p2p_entered": 4,
            "entries": [*batch(1, "completed"), *batch(2, "scheduled")],
        },
        [[False, 2, 2, None], [True, 4, 3, "send"]],
    ),
    "a GPU stuck in a kernel has not started what its host enqueued": (
        {"status": [12, 10, 10], "entered": 12, "entries": [all_reduce(n, 0, "scheduled") for n in (11, 12)]},
        [[False, 10, 10, "all_reduce"]],
    ),
    "its peer has": (
        {"status": [12, 11, 10], "entered": 12, "entries": [all_reduce(n, 0, "started") for n in (11, 12)]},
        [[False, 11, 10, "all_reduce"]],
    ),
    "blocking wait, in a collective": (
        {"status": [-1, -1, -1], "entered": 12, "blocked": True},
        [[False, 12, 11, None]],
    ),
    "blocking wait, in the script": ({"status": [-1, -1, -1], "entered": 11}, [[False, 11, 11, None]]),
    "a host blocked inside the call, behind one that is unfinished": (
        {"status": [11, -1, 10], "entered": 12, "blocked": True, "entries": [all_reduce(11, 0, "scheduled")]},
        [[False, 12, 10, None]],
    ),
    "torch 2.4 has only entries": (
        {
            "torch_2_4": True,
            "status": [0, 0, 0],
            "entered": 12,
            "entries": [all_reduce(11, 0, "completed"), all_reduce(12, 0, "scheduled")],
        },
        [[False, 12, 11, "all_reduce"]],
    ),
}


@pytest.mark.parametrize(("state", "counters"), CASES.values(), ids=CASES)
def test_nccl_heartbeats(scenario, state, counters):
    job = scenario("nccl_case", json.dumps(state), script="stand_in_gpu.py", ranks=1).wait()
    assert json.loads(job.log(0)) == counters
