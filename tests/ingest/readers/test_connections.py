import json

import polars as pl
import pytest

import laggard
from laggard.schema.errors import LaggardError
from tests.ingest.helper import read, reasons, write_lines

START_US = 1_772_421_160_000_000


def comma_line(rank, peer, *spans, comm=0x12AB, at_us=START_US, size=1000, channel=0, seq=9, pid=700):
    """One all-reduce with one sending proxy operation. A span is a step's time on the wire."""
    steps = [
        {"step": n, "size": size, "start_time": start - 50, "fifo_ready_time": start, "end_time": end}
        for n, (start, end) in enumerate(spans)
    ]
    proxy = {"cat": "PROXY", "rank": rank, "pid": pid, "peer": peer, "is_send": True, "channel_id": channel}
    return {
        "ph": "X", "cat": "COLL", "name": "all_reduce", "ts": at_us, "dur": 900, "rank": rank, "seq_num": seq,
        "comm_hash": f"0x{comm:016x}", "args": {"size": 4096},
        "proxyops": [proxy | {"steps": steps}, proxy | {"is_send": False, "steps": steps}],
    }  # fmt: skip


def write_comma(folder, name, records):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    return write_lines(folder / name, records)


@pytest.mark.parametrize("name", ["gpu{0}/latency-70{1}.txt", "latency-gpu{0}-70{1}.txt"])
def test_comma_gives_wire_times_and_ranks_in_the_job(tmp_path, name):
    for rank in range(4):
        world = comma_line(rank, (rank + 2) % 4, (100, 130), (110, 140), (200, 210))
        pair = comma_line(rank // 2, 1 - rank // 2, (100, 101), comm=rank % 2, channel=1)
        write_comma(tmp_path, name.format(rank // 2, 1 - rank % 2), [world, pair])
    tables, report = read(tmp_path)
    assert tables["ranks"]["node", "gpu"].rows() == [("gpu0", 0), ("gpu0", 1), ("gpu1", 0), ("gpu1", 1)]
    sent = tables["transfers"].filter(src_rank=3)["dst_rank", "connection", "bytes", "duration_ns"]
    assert sent.rows() == [(1, "0", 3000, 50_000), (1, "1", 1000, 1000)]
    assert tables["collectives"].filter(group="0x1")["rank", "duration_ns"].rows() == [
        (1, 900_000),
        (3, 900_000),
    ]
    assert report.notes == []


def test_a_folder_of_all_the_files_is_not_a_host(tmp_path):
    for rank in range(2):
        write_comma(tmp_path, f"comma/latency-{rank}.txt", [comma_line(rank, 1 - rank, (100, 101))])
    assert read(tmp_path)[0]["ranks"]["node"].to_list() == [None, None]
    assert read(tmp_path, nodelist="n[1-2]")[0]["ranks"]["node"].to_list() == ["n1", "n2"]


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda line: line[:-20], "not a whole JSON object"),
        (lambda line: line.replace('"rank": 0', '"rank": -1'), "'rank' is not a number from 0"),
        (lambda line: line.replace('"end_time": 101', '"end_time": 7'), "a step ends before it starts"),
        (lambda line: line.replace('"ts"', '"time"'), "'ts' is missing"),
    ],
)
def test_a_bad_comma_line_is_refused_with_its_file_line_and_cause(tmp_path, damage, said):
    line = json.dumps(comma_line(0, 1, (100, 101)))
    (tmp_path / "latency-1.txt").write_text(f"{line}\n\n{damage(line)}\n")
    report = read(tmp_path)[1]
    assert report.rejected_rows == 1
    assert said in report.notes[0] and report.notes[0].endswith("latency-1.txt, line 3")
    (tmp_path / "latency-1.txt").write_text(damage(line))
    with pytest.raises(LaggardError, match=f"latency-1.txt: line 1: .*{said}"):
        read(tmp_path)


def test_comma_without_steps_says_what_to_turn_on(tmp_path):
    write_comma(tmp_path, "a/latency-1.txt", [comma_line(0, 1)])
    assert "NCCL_PROFILER_TRACK_STEPS=1" in " ".join(read(tmp_path)[1].notes)


def as_comma(recording):
    """Replaces a recording's `transfers`. Each kind of traffic gets a channel."""
    files = list(recording.path.rglob("transfers*"))
    transfers = pl.read_parquet(files).with_columns(channel=pl.col("connection").rank("dense"))
    nodes = dict(pl.read_parquet(list(recording.path.rglob("ranks*")))["rank", "node"].iter_rows())
    for (rank,), rows in transfers.partition_by("src_rank", as_dict=True).items():
        lines = [
            comma_line(
                rank, peer, (100, 100 + round(wire_ns / 1000)), at_us=at_ns // 1000, size=size, channel=lane
            )
            for peer, at_ns, size, wire_ns, lane in rows[
                "dst_rank", "time_ns", "bytes", "duration_ns", "channel"
            ].iter_rows()
        ]
        write_comma(recording.path, f"{nodes[rank]}/latency-{9000 - rank}.txt", lines)
    for file in files:
        file.unlink()


@pytest.mark.parametrize(
    "fault",
    [{"kind": "nic", "direction": "tx", "counters": False}, {"kind": "switch", "switch": "leaf11"}],
    ids=["nic", "leaf"],
)
def test_transfers_give_the_same_findings_through_commas_format(tmp_path, fault):
    scenario = {"steps": 50, "jobs": [{"tp": 4, "pp": 2}], "telemetry": {"paths": False}, "faults": [fault]}
    recording = laggard.simulate(scenario, tmp_path / "run")
    columns = (
        "kind",
        "cause",
        "nodes",
        "ranks",
        "devices",
        "suspects",
        "first_step",
        "detected_step",
        "summary",
    )
    direct = laggard.replay(recording).findings[columns]
    as_comma(recording)
    assert laggard.replay(recording).findings[columns].rows() == direct.rows()
    assert direct["nodes"].to_list() == [[recording.truth[0].node] if fault["kind"] == "nic" else []]


def trace(rank, steps_kept=2):
    def span(name, cat, start, end, args, *children):
        event = {"name": name, "cat": cat, "id": 0, "pid": 700, "tid": 1}
        return [event | {"ph": "b", "ts": start, "args": args}, *children, event | {"ph": "e", "ts": end}]

    proxy = {"Channel": 3, "Peer": 1 - rank, "Steps": 4, "ChunkSize": 1000, "transSize": 4000}
    steps = [
        line
        for n in range(steps_kept)
        for name, start, end in (("SendPeerWait", 1020.0, 1400.0), ("SendWait", 1400.0 + n, 1410.5 + n))
        for line in span(name, "NET", start, end, {"Step": n})
    ]
    operation = {"SeqNum": 9, "CommHash": 2**64 - 1, "Rank": rank, "Count": 512, "Datatype": "ncclBfloat16"}
    sending = span("ScheduleSend", "PROXY", 1010.0, 1012.0, proxy) + span(
        "ProgressSend", "PROXY", 1012.0, 1416.0, proxy, *steps
    )
    return (
        "[\n"
        + "".join(
            f"{json.dumps(line)},\n"
            for line in span("AllReduce", "COLL", 1000.0, 1416.0, operation, *sending)
        )
        + "{}]\n"
    )


def test_the_example_plugins_kept_steps_stand_for_their_share_of_the_bytes(tmp_path):
    for rank in range(2):
        (tmp_path / f"trace-gpu{rank}_{2**64 - 1}_{rank}.json").write_text(trace(rank))
    tables, report = read(tmp_path)
    assert tables["ranks"]["node"].to_list() == ["gpu0", "gpu1"] and not report.skipped_files
    rows = tables["transfers"]["src_rank", "dst_rank", "connection", "bytes", "duration_ns"].rows()
    assert rows == [(0, 1, "3", 2000, 11_500), (1, 0, "3", 2000, 11_500)]
    assert tables["collectives"]["op", "bytes", "duration_ns"].row(0) == ("all_reduce", 1024, 416_000)


def test_a_bad_trace_is_refused_with_its_file_line_and_cause(tmp_path):
    (tmp_path / "p_1_0.json").write_text(trace(0).replace('"Peer": 1', '"Peer": "one"'))
    (tmp_path / "p_1_1.json").write_text("\n".join(trace(1).split("\n")[:5]))
    report = read(tmp_path)[1]
    assert "'Peer' is not a number" in report.notes[0] and report.notes[0].endswith("p_1_0.json, line 5")
    assert reasons(report) == "line 2: a span begins here and never ends, so the file is cut short"
