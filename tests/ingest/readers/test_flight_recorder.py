import json
import os
import pickle
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.ingest.helper import EPOCH_NS, kinds, read, reasons


def entry(seq, state="scheduled", name="nccl:all_reduce", p2p_seq=0):
    return {
        "pg_id": 0,
        "process_group": ("0", ""),
        "collective_seq_id": seq,
        "p2p_seq_id": p2p_seq,
        "is_p2p": bool(p2p_seq),
        "profiling_name": name,
        "state": state,
        "retired": state == "completed",
        "time_created_ns": EPOCH_NS,
    }


def dump(entries, entered, finished):
    status = {"last_enqueued_collective": entered, "last_completed_collective": finished}
    return {
        "version": "2.10",
        "pg_config": {"0": {"ranks": "[0, 1, 2, 3]"}},
        "pg_status": {"0": status},
        "entries": entries,
    }


WAITING = dump([entry(8, "completed"), entry(9), entry(10, name="nccl:_all_gather_base")], 10, 8)


def save(folder, dumps):
    for name, data in dumps.items():
        (folder / name).write_bytes(
            json.dumps(data).encode() if name.endswith(".json") else pickle.dumps(data)
        )
    return folder


def counters(tables, **where):
    return tables["progress"].filter(**where).select("p2p", "entered_seq", "finished_seq", "op").rows()


def test_real_dumps_give_the_oldest_unfinished_operation_and_flag_sends(real_data):
    tables, _ = read(real_data / "flight-recorder" / "gpu_error_1st")
    assert counters(tables, rank=0, group="35") == [(False, 39416, 39406, "all_gather")]
    assert counters(tables, rank=0, group="43") == [(False, 26, 26, None), (True, 11986, 11980, "send")]
    assert tables["groups"].filter(group="43")["rank"].to_list() == [0, 4, 8, 12]
    assert tables["groups"]["kind"].is_null().all()
    assert tables["progress"]["timed_out"].all()


def test_a_real_rank_with_no_entries_is_placed_by_its_status(real_data):
    tables, _ = read(real_data / "flight-recorder" / "lock_gil_1st")
    assert counters(tables, rank=9, group="37") == [(False, 88683, 88683, None)]
    assert counters(tables, rank=9, group="0") == [(True, 14145, 14145, None)]


def test_json_dumps_have_counters_as_text_and_may_lack_entries(tmp_path):
    idle = dump([], "8", "8")
    del idle["entries"]
    tables, _ = read(save(tmp_path, {"trace_0.json": WAITING, "trace_1.json": idle}))
    assert counters(tables, group="0") == [(False, 10, 8, "all_reduce"), (False, 8, 8, None)]


def test_an_operation_that_was_retired_without_completing_timed_out(tmp_path):
    tables, _ = read(save(tmp_path, {"trace_0": dump([entry(9) | {"retired": True}], 9, 9)}))
    assert counters(tables, rank=0) == [(False, 9, 8, "all_reduce")]


def test_coalesced_sends_finish_with_the_entry_that_ends_them(tmp_path):
    batch = [entry(3, name="nccl:send 0->1", p2p_seq=5), entry(3, "completed", "nccl:coalesced", 5)]
    tables, _ = read(save(tmp_path, {"trace_0": dump(batch, 5, 5)}))
    assert counters(tables, p2p=True) == [(True, 5, 5, "send")]


def test_host_names_in_dump_names_and_a_file_cut_short(tmp_path, cli):
    late = dump([], 8, 8)
    save(
        tmp_path, {f"trace_gpu-0{7 + rank // 2}_{rank}": late if rank == 2 else WAITING for rank in range(4)}
    )
    cut = tmp_path / "trace_gpu-07_1"
    cut.write_bytes(cut.read_bytes()[:200])
    ran = cli("replay", tmp_path, "--json")
    assert kinds(ran) == [("rank_hang", [2])]
    assert ran.json["findings"][0]["nodes"] == ["gpu-08"]
    assert ran.json["input"]["skipped_files"] == [
        {"path": str(cut), "reason": "its pickle is cut short or damaged"}
    ]


def test_dumps_that_cannot_be_placed_are_listed(tmp_path):
    dumps = {
        "trace_0": WAITING,
        "trace": WAITING,
        "trace_1": WAITING | {"version": "3.0"},
        "trace_4471": WAITING,
    }
    why = reasons(read(save(tmp_path, dumps))[1])
    assert all(cause in why for cause in ("must end in its rank", "version 3.0", "in none of its groups"))


def test_a_folder_for_each_host_is_one_job_and_repeated_ranks_are_two(tmp_path):
    for folder, rank in (("job/a", 0), ("job/b", 1), ("hangs/a", 0), ("hangs/b", 0)):
        (tmp_path / folder).mkdir(parents=True)
        later = entry(9) | {"time_created_ns": EPOCH_NS + folder.endswith("b")}
        save(tmp_path / folder, {f"trace_{rank}": dump([later], 9, 8)})
    assert set(read(tmp_path / "job", tmp_path / "hangs")[0]["progress"]["job"]) == {
        "job",
        "hangs/a",
        "hangs/b",
    }


@pytest.fixture(scope="module")
def gloo_dumps(torch_python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gloo")
    for form in ("json", "pickle"):
        (folder / form).mkdir()
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "TORCH_FR_BUFFER_SIZE": "100"}
    subprocess.run(
        [torch_python, Path(__file__).with_name("gloo_job.py"), folder], env=env, check=True, timeout=120
    )
    return folder


@pytest.mark.alone
@pytest.mark.parametrize("form", ["json", "pickle"])
def test_a_gloo_rank_that_timed_out_has_entered_and_not_finished(gloo_dumps, cli, form):
    progress = read(gloo_dumps / form)[0]["progress"]
    waiting = progress.filter(progress["finished_seq"] < progress["entered_seq"])
    assert sorted(waiting.select("rank", "group").rows()) == [(0, "3"), (1, "4"), (3, "2")]
    assert kinds(cli("replay", gloo_dumps / form, "--json")) == [("rank_hang", [2])]


def test_a_missing_dump_of_the_last_gloo_rank_never_blames_one_that_waits_for_it(tmp_path, cli):
    def retired(*calls):
        entries = [
            entry(seq, name="gloo:all_reduce") | {"process_group": (group, ""), "retired": True}
            for group, seq in calls
        ]
        return {"entries": entries}

    dumps = {
        "trace_0": retired(("1", 3), ("3", 3)),
        "trace_1": retired(("1", 3), ("4", 3)),
        "trace_2": retired(("3", 2), ("2", 3)),
    }
    assert kinds(cli("replay", save(tmp_path, dumps), "--json")) == [("rank_hang", [3])]


@pytest.mark.alone
def test_a_gloo_rank_that_left_no_dump_is_inferred(gloo_dumps, tmp_path, cli):
    shutil.copytree(gloo_dumps / "json", tmp_path / "dumps", ignore=shutil.ignore_patterns("trace_2.json"))
    ran = cli("replay", tmp_path / "dumps", "--json")
    assert kinds(ran) == [("rank_hang", [2])]
    assert ran.json["findings"][0]["inferred"]


def hang_of(cli, folder):
    (finding,) = cli("replay", folder, "--json").json["findings"]
    return finding


def test_the_frames_of_the_oldest_unfinished_operation_say_where_ranks_wait(cli, tmp_path):
    def issued_at(line):
        c10d = "/env/lib/python3.11/site-packages/torch/distributed/distributed_c10d.py"
        frames = [
            ("c10d::ProcessGroup::allreduce", "??", 0),
            ("all_reduce", c10d, 3007),
            ("main", "/u/train.py", line),
        ]
        return {"frames": [dict(zip(("name", "filename", "line"), frame, strict=True)) for frame in frames]}

    done = entry(8, "completed") | issued_at(100)
    waiting = dump([done, entry(9) | issued_at(212), entry(10) | issued_at(300)], 10, 8)
    save(tmp_path, {f"trace_{rank}": dump([done], 8, 8) if rank == 2 else waiting for rank in range(4)})
    finding = hang_of(cli, tmp_path)
    assert finding["ranks"] == [2]
    assert finding["summary"].endswith("By the stacks, 3 ranks wait in all_reduce (train.py:212).")


def test_a_gpu_that_never_started_what_its_host_enqueued_is_named(cli, tmp_path):
    for rank in range(4):
        data = dump(WAITING["entries"], 10, 8)
        data["pg_status"]["0"]["last_started_collective"] = 8 if rank == 2 else 9
        save(tmp_path, {f"trace_{rank}": data})
    finding = hang_of(cli, tmp_path)
    assert (finding["kind"], finding["ranks"]) == ("rank_hang", [2])


def test_coalesced_sends_finish_with_the_entry_that_ends_their_batch(tmp_path):
    ending = entry(8, "completed", "nccl:coalesced", p2p_seq=1) | {"is_p2p": False}
    entries = [entry(8, "completed"), entry(8, name="nccl:send 0->1", p2p_seq=1), ending]
    progress = read(save(tmp_path, {"trace_0": dump(entries, 1, 1)}))[0]["progress"]
    assert progress.sort("p2p").select("entered_seq", "finished_seq").rows() == [(8, 8), (1, 1)]
