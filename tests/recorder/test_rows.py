"""What real processes write."""

import json

import pytest

from laggard.recorder.sampling import is_timed

pytestmark = pytest.mark.alone

MS = 1_000_000
# The late rank of a scenario is 100 ms late.
MOST_OF_THE_DELAY = 60 * MS


def quiet(job):
    assert "could not" not in job.log(0) + job.log(1)
    return job


def last_beats(job, rank):
    return {(row["group"], row["p2p"]): row for row in job.rows("progress", rank=rank)}


def test_no_kind_of_wait_for_a_peer_counts_as_compute(scenario):
    job = quiet(scenario("every_operation").wait())
    rows = job.rows("collectives", rank=0)
    assert [(row["op"], row["bytes"]) for row in rows] == [
        *[("all_reduce", 16)] * 4,
        *[("all_gather", 32)] * 2,
        ("reduce_scatter", 32),
        ("all_to_all", 32),
        ("broadcast", 16),
        ("reduce", 16),
        ("gather", 16),
        ("scatter", 16),
        ("barrier", 0),
        ("recv", 16),
        ("barrier", 0),
    ]
    assert [row["seq"] for row in rows[:13]] == list(range(3, 16))
    assert (rows[13]["peer"], rows[13]["seq"]) == (1, 1)
    for row, step in zip(rows, job.rows("steps", rank=0)[2:], strict=True):
        assert row["blocked_ns"] > MOST_OF_THE_DELAY, row
        assert step["compute_ns"] + step["gc_ns"] <= step["duration_ns"] - MOST_OF_THE_DELAY, row
    assert all(step["compute_ns"] > 100 * MS for step in job.rows("steps", rank=1)[2:])


def test_ddp_waiting_for_buffers_is_not_compute_and_two_optimizers_make_one_step(scenario):
    job = quiet(scenario("ddp_with_buffers").wait())
    steps = job.rows("steps", rank=0)
    assert [step["step"] for step in steps] == list(range(6))
    assert all(step["compute_ns"] < step["duration_ns"] - MOST_OF_THE_DELAY for step in steps[2:])


def test_dtensor_waits_are_seen_and_a_mesh_names_even_the_default_group(scenario):
    job = quiet(scenario("tensor_parallel").wait())
    assert {(row["group"], row["kind"]) for row in job.rows("groups")} == {("default_pg", "tp")}
    assert [row["blocked_ns"] > MOST_OF_THE_DELAY for row in job.rows("collectives", rank=0)] == [True] * 3


def test_time_in_a_loader_is_split_into_input_collection_and_waiting(scenario):
    job = quiet(scenario("busy_loader").wait())
    steps = job.rows("steps", rank=0)
    for step in steps[2:5]:
        assert step["input_ns"] >= 50 * MS and step["gc_ns"] > MS
        [waits] = job.rows("collectives", rank=0, step=step["step"])
        parts_ns = step["compute_ns"] + step["input_ns"] + step["gc_ns"] + waits["blocked_ns"]
        assert waits["count"] == 2 and parts_ns == pytest.approx(step["duration_ns"], abs=20 * MS)
    assert sum(step["input_ns"] for step in steps[5:]) > 100 * MS
    assert [row["event"] for row in job.rows("events", rank=0)] == ["started", "finished"]


def test_torch_compile_neither_breaks_nor_recompiles_and_tracing_counts_nothing(scenario):
    job = quiet(scenario("compiled").wait())
    assert [row["count"] for row in job.rows("collectives", rank=0)] == [1, 3, 3, 3, 3]
    assert "laggard" not in job.log(0)


def test_steps_marked_by_hand_replace_the_optimizers_and_carry_tokens_and_phases(scenario):
    job = scenario("by_hand").wait()
    steps = job.rows("steps", rank=0)
    assert [step.get("tokens") for step in steps] == [None, 101, 102, 103, 104, 105]
    assert [step.get("phase") for step in steps] == ["warmup", "warmup", None, "checkpoint", "train", "train"]
    phases = [row.get("phase") for row in job.rows("progress", rank=0)]
    assert "checkpoint" in phases and phases[-1] == "train"
    assert "'lunch' is not one of train, warmup, checkpoint, eval" in job.log(0)


def test_megatron_names_give_kinds_and_stages_and_heartbeats_show_who_waits(scenario):
    job = scenario("megatron_pipeline", ranks=4)
    job.until(
        lambda: job.rows("progress", rank=0, op="all_reduce") and job.rows("progress", op="recv")
    ).kill()
    assert {row["rank"]: row["role"] for row in job.rows("ranks")} == {r: f"stage{r // 2}" for r in range(4)}
    members = {}
    for row in job.rows("groups"):
        members.setdefault((row["group"], row.get("kind")), set()).add(row["rank"])
    assert sorted((kind or "", sorted(ranks)) for (_, kind), ranks in members.items()) == [
        ("", [0, 1, 2, 3]),
        ("", [0, 2]),
        ("", [1, 3]),
        ("dp", [0, 1]),
        ("dp", [2, 3]),
        ("pp", [0, 2]),
        ("pp", [1, 3]),
    ]
    kinds = dict(members.keys())

    def waits(rank):
        rows = last_beats(job, rank).values()
        stuck = (row for row in rows if row["finished_seq"] < row["entered_seq"])
        return [(kinds[row["group"]], row["p2p"], row["entered_seq"]) for row in stuck]

    assert [waits(rank) for rank in range(4)] == [
        [("dp", False, 5)],
        [],
        [("dp", False, 5)],
        [("pp", True, 9)],
    ]
    sent = job.rows("collectives", rank=0, peer=2)
    assert [(row["seq"], row["count"], row["op"]) for row in sent] == [(3, 2, "mixed"), (4, 2, "mixed")]


def test_sends_stay_out_of_the_counters_that_ranks_compare_and_leave_the_role_open(scenario):
    job = quiet(scenario("hand_made_pipeline").wait())
    for rank in (0, 1):
        assert last_beats(job, rank)["default_pg", False]["entered_seq"] == 4
    assert [row.get("role") for row in job.rows("ranks")] == [None, None]


def test_a_job_with_many_collectives_is_timed_on_few_steps_and_stop_leaves_torch_as_it_was(scenario):
    job = quiet(scenario("many_collectives").wait())
    for rank in (0, 1):
        steps = job.rows("steps", rank=rank)
        timed = [step["step"] for step in steps if "compute_ns" in step]
        assert len(steps) == 16 and timed == [2]
        rows = job.rows("collectives", rank=rank)
        assert [(row["seq"], row["count"]) for row in rows] == [(40 * step + 1, 40) for step in timed]
        assert last_beats(job, rank)["default_pg", False]["entered_seq"] == 16 * 40


def test_another_threads_collectives_survive_sampling_and_are_not_the_steps_waits(scenario):
    job = quiet(scenario("collectives_from_another_thread", LAGGARD_SAMPLE_EVERY=2).wait())
    for rank in (0, 1):
        rows = job.rows("collectives", rank=rank)
        assert {row["group"] for row in rows} == {"default_pg"}
        assert [row["step"] for row in rows] == [step for step in range(2, 300) if is_timed(step, 2)]


def test_gpu_time_comes_from_events_that_are_read_later_and_never_during_a_capture(scenario):
    job = quiet(scenario("steps", script="stand_in_gpu.py", CUDA_VISIBLE_DEVICES="4,6").wait())
    steps = job.rows("steps", rank=0)
    assert [step["step"] for step in steps] == list(range(9))
    # Steps 4 and 5 meet in the capture, and the GPU never gets to the end of 7 or 8.
    timed = [step for step in steps if "compute_ns" in step]
    assert [step["step"] for step in timed] == [2, 3, 6]
    assert {(s["duration_ns"], s["compute_ns"], s["input_ns"]) for s in timed} == {
        (147 * MS, 100 * MS, 7 * MS)
    }
    rows = job.rows("collectives", rank=0, step=3)
    assert [(row["op"], row["duration_ns"], row["blocked_ns"]) for row in rows] == [
        ("all_reduce", 30 * MS, 30 * MS),
        ("all_gather", 30 * MS, 10 * MS),
    ]
    assert [(row["gpu"], row["gpu_uuid"]) for row in job.rows("ranks", rank=0)] == [(6, "GPU-0a1b")]


def test_nccl_entries_are_listed_only_once_and_only_when_the_rank_is_stuck(scenario):
    job = scenario("nccl_heartbeats", script="stand_in_gpu.py", ranks=1).wait()
    beats = [json.loads(line) for line in job.log(0).splitlines()]
    assert [beat["listed"] for beat in beats] == [False, False, True, False]
    for beat in beats:
        counters = [
            (row["group"], row["p2p"], row["entered_seq"], row["finished_seq"]) for row in beat["rows"]
        ]
        assert counters == [("dp", False, 12, 10), ("pp", False, 2, 2), ("pp", True, 40, 39)]
    assert [row["op"] for row in beats[-1]["rows"]] == ["reduce_scatter", None, "recv"]
