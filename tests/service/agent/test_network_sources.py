import json
import socketserver
import threading
from contextlib import contextmanager

import polars as pl
import pytest

from laggard.pipeline import Pipeline
from laggard.schema.config.service import ServiceConfig
from laggard.schema.errors import LaggardError
from laggard.schema.tables import Batch
from laggard.service.agent.ras import RasWatch, loopback_address
from laggard.service.agent.samplers import InfiniBand
from laggard.service.agent.shipping import Agent, Sources
from tests.detectors.toy import diagnose
from tests.ingest.helper import read
from tests.ingest.readers.test_connections import START_US, comma_line, write_comma


class Collector(list):
    """Takes the place of the Kafka publisher."""

    send = list.append

    def flush(self):
        pass


def ship(folder, node):
    sent, sources = Collector(), Sources(node, folder / node / "recordings", comma=[folder / node / "comma"])
    Agent(sources, folder / node / "state", ServiceConfig()).run_once(sent)
    return sent


def rings(folder, name):
    """Eight nodes of two ranks, with a ring on each rail. From step 30 the NIC of rank 7 is 3x slower."""
    for rank in range(16):
        node, rail = divmod(rank, 2)
        lines = []
        for step in range(60):
            wire_us = (30_000 if step >= 30 and rank in (5, 7) else 10_000) + (step * 7 + rank) % 11 * 10
            at_us = START_US + step * 10**6
            lines.append(
                comma_line(node, (node + 1) % 8, (100, 100 + wire_us), comm=rail + 10, at_us=at_us, seq=step)
            )
        write_comma(folder, f"n{node}/comma/run/{name.format(rank)}", lines)


@pytest.mark.parametrize(
    ("name", "job", "rank"), [("latency-rank{}-700.txt", "run", 7), ("latency-{}.txt", "run/0xb", 3)]
)
def test_each_nodes_agent_ships_comma_and_the_worker_finds_the_nic(tmp_path, name, job, rank):
    rings(tmp_path, name)
    finding = diagnose([batch for node in range(8) for batch in ship(tmp_path, f"n{node}")]).only(
        "network_slow"
    )
    assert (finding.job, finding.nodes, finding.ranks) == (job, ["n3"], [rank])
    assert ship(tmp_path, "n0") == []


def test_commas_transfers_join_the_job_that_the_recorder_names(tmp_path):
    write_comma(tmp_path, "n0/comma/latency-rank5-700.txt", [comma_line(2, 3, (100, 200))])
    write_comma(
        tmp_path, "n0/recordings/ranks-5.jsonl", [{"job": "llm", "attempt": 2, "rank": 5, "node": "n0"}]
    )
    tables = {batch.table: batch.rows for batch in ship(tmp_path, "n0")}
    assert sorted(tables) == ["groups", "ranks", "transfers"]
    assert tables["transfers"]["job", "attempt", "src_rank", "group", "dst_rank"].rows() == [
        ("llm", 2, 5, "0x12ab", 3)
    ]


def test_roce_and_efa_are_read_from_hw_counters(tmp_path):
    files = {
        "mlx5_0": {"link_layer": "Ethernet", "counters/port_xmit_data": 10, "counters/link_downed": 1,
                   "hw_counters/local_ack_timeout_err": 20, "hw_counters/np_cnp_sent": 9000},
        "mlx5_1": {"link_layer": "InfiniBand", "counters/symbol_error": 2,
                   "hw_counters/local_ack_timeout_err": 20},
        "rdmap16s27": {"hw_counters/tx_bytes": 77, "hw_counters/retrans_timeout_events": 3,
                       "hw_counters/retrans_pkts": 9000},
    }  # fmt: skip
    for device, values in files.items():
        for name, value in (values | {"state": "4: ACTIVE"}).items():
            (path := tmp_path / device / "ports/1" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{value}\n")
    rows = InfiniBand(tmp_path, []).sample()["nic", "tx_bytes", "errors"].rows()
    assert rows == [("mlx5_0", 40, 21), ("mlx5_1", None, 2), ("rdmap16s27", 77, 3)]


def report(*counts):
    ranks = [
        {
            "rank": rank,
            "host": f"192.0.2.{rank}",
            "pid": 7,
            "nvml_dev": 0,
            "collective_counts": {"AllReduce": count},
        }
        for rank, count in enumerate(counts)
    ]
    communicator = {"hash": "0x12ab", "size": len(counts), "ranks": ranks}
    return "OK\n" + json.dumps({"nccl_version": "2.30.7", "communicators": [communicator]}, indent=1)


@contextmanager
def stand_in(answer):
    """Plays NCCL's RAS on a free port, and keeps the requests."""
    requests = []

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            requests.append(self.rfile.readline() + self.rfile.readline())
            self.wfile.write(answer.encode())

    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server.server_address, requests
        finally:
            server.shutdown()


def moved(rank=0, table="collectives"):
    return [Batch.of(table, {"job": "run/0x12ab", "rank": [rank]})]


def test_ras_is_asked_only_in_a_stall_and_its_counts_trace_the_hang(tmp_path):
    saved = tmp_path / "ras-n0.txt"
    with stand_in(report(101, 101, 100, 101)) as (address, requests):
        patient, watch = RasWatch(address, saved), RasWatch(address, saved, stall_s=0)
        patient.notice(moved())
        assert patient.ask() == watch.ask() == requests == []
        watch.notice(moved())
        first, second = watch.ask(), watch.ask()
    assert requests == [b"SET FORMAT json\nVERBOSE STATUS\n"] * 2
    pipeline = Pipeline()
    later = [second[1].rows.with_columns(pl.col("time_ns") + n * 10**10) for n in range(1, 70)]
    for batch in (*first, Batch("progress", pl.concat(later))):
        pipeline.feed(batch)
    assert [(one.kind, one.ranks) for one in pipeline.flush().findings] == [("rank_hang", [2])]
    assert read(saved)[0]["progress"]["entered_seq"].to_list() == [101, 101, 100, 101]
    watch.notice(moved())
    assert not saved.exists()
    assert watch.ask() == []  # The stand-in is gone, as RAS is when the job has ended.


def test_few_nodes_ask_and_a_job_with_heartbeats_keeps_its_own(tmp_path):
    with stand_in(report(5, 4)) as (address, requests):
        for node in range(8):
            watch = RasWatch(address, tmp_path / f"ras-{node}.txt", stall_s=0)
            watch.notice(moved(node, "progress"))
            assert watch.ask() == []
    assert sorted(path.stem[-1] for path in tmp_path.iterdir()) == ["0", "1", "2", "4"] and len(requests) == 4


@pytest.mark.parametrize("text", ["192.0.2.1:28028", "gpu07:28028", "localhost", "127.0.0.1:0"])
def test_only_a_loopback_address_is_taken(text):
    assert loopback_address("[::1]:9") == ("::1", 9)
    with pytest.raises(LaggardError, match="give a loopback address"):
        loopback_address(text)
