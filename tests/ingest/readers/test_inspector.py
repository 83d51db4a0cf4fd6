import json

import numpy as np
import pytest

from laggard.ingest.readers.inspector import parse_operations
from tests.ingest.helper import kinds, read, write_lines

START_US = 1_748_030_377_748_202


def record(process, group, rank, size, seq=1, op="AllReduce", length_us=500, at_us=START_US):
    return {
        "header": {"id": group, "rank": rank, "n_ranks": size, "nnodes": 2},
        "metadata": {"dump_timestamp_us": at_us, "hostname": f"host{process // 2}", "pid": 90 - process % 2},
        "coll_perf": {
            "coll": op,
            "coll_sn": seq,
            "coll_msg_size_bytes": 4096,
            "coll_exec_time_us": length_us,
        },
    }


def test_lines_parse_alone_and_kinds_of_operation_never_share_a_number():
    lines = [json.dumps(record(0, "0xa", 1, 2, op=op)) for op in ("AllReduce", "ReduceScatter")]
    rows, unreadable = parse_operations([*lines, "", lines[0][:-9], '{"p2p_perf": {"p2p_sn": 1}}'])
    assert rows["op"].to_list() == ["all_reduce", "reduce_scatter"]
    assert rows["seq"].n_unique() == 2
    assert rows.select("end_ns", "duration_ns", "bytes").row(0) == (START_US * 1000, 500_000, 4096)
    assert unreadable == 1


def test_ranks_come_from_the_widest_communicator_not_the_line(tmp_path):
    for process in range(4):
        records = [record(process, f"0x{process % 2}", process // 2, 2), record(process, "0xall", process, 4)]
        write_lines(tmp_path / f"{process}.log", records)
    tables, _ = read(tmp_path)
    assert tables["groups"].filter(group="0x1")["rank"].to_list() == [1, 3]
    assert tables["ranks"]["node"].to_list() == ["host0", "host0", "host1", "host1"]


def test_without_a_communicator_of_the_whole_job_the_numbering_is_owned_up_to(tmp_path):
    records = [record(process, f"0x{process % 2}", process // 2, 2) for process in range(4)]
    tables, report = read(write_lines(tmp_path / "all.log", records))
    assert tables["ranks"]["rank"].to_list() == [0, 1, 2, 3]
    assert any("numbered by host" in note for note in report.notes)


def job(folder, slow_factor, print_every_us=1, operations=600):
    """Eight ranks compute and then all-reduce. Each log lacks one operation in twenty."""
    random, at_us, logs = np.random.default_rng(3), START_US, [[] for _ in range(8)]
    for seq in range(operations):
        own_us = random.normal(200_000, 4000, 8) * np.where(np.arange(8) == 5, slow_factor, 1)
        at_us += (length_us := int(own_us.max()) + 9000)
        for rank, log in enumerate(logs):
            if random.random() > 0.05:
                waited_us = length_us - int(own_us[rank])
                # Each process prints on a timer of its own, by a clock of its host's own.
                printed_us = at_us + (rank * 1_370_001 - at_us) % print_every_us + rank // 2 * 10**6
                log.append(record(rank, "0xa", rank, 8, seq, length_us=waited_us, at_us=printed_us))
    for rank, log in enumerate(logs):
        write_lines(folder / f"{rank}.log", log)
    return folder


def test_the_rank_that_waits_least_is_named_with_its_host(tmp_path, cli):
    ran = cli("replay", job(tmp_path, 1.5), "--json")
    blamed = [(f["kind"], f["ranks"], f["nodes"]) for f in ran.json["findings"] if f["ranks"]]
    assert blamed == [("rank_slow", [5], ["host2"])]


def test_dropped_operations_blame_nobody(tmp_path, cli):
    assert kinds(cli("replay", job(tmp_path, 1), "--json")) == []


@pytest.mark.parametrize("seconds", [1, 10])
@pytest.mark.parametrize("slow_factor", [1, 1.5])
def test_s8_lines_printed_in_batches_name_the_right_rank_or_none(tmp_path, cli, seconds, slow_factor):
    ran = cli("replay", job(tmp_path, slow_factor, seconds * 10**6, operations=1000), "--json")
    standing = [(f["kind"], f["ranks"]) for f in ran.json["findings"] if f["status"] != "withdrawn"]
    assert standing == [("rank_slow", [5])] * (slow_factor > 1)


def test_a_verbose_line_ends_when_its_last_kernel_did():
    line = record(0, "0xa", 1, 2)
    kernels = [{"kernel_stop_ts": START_US - early_us} for early_us in (9000, 7000)]
    line["coll_perf"]["event_trace_ts"] = {"kernel_events": kernels}
    rows, _ = parse_operations([json.dumps(line)])
    assert rows.select("end_ns", "blocked_ns").row(0) == ((START_US - 7000) * 1000, None)
