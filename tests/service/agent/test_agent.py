import json
import os
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import polars as pl
import pytest

from laggard.kafka.telemetry import decode
from laggard.schema.tables import Batch
from laggard.service.agent.samplers import Dcgm, InfiniBand
from tests.service.live import comparable, report, until, until_read


@pytest.fixture
def ship(site, cli, monkeypatch):
    """Runs the agent once on the node `here`, whose only counters are those that the test makes."""
    monkeypatch.setenv("LAGGARD_NODE", "here")
    monkeypatch.setenv("PATH", str(site.folder))

    def once(*flags):
        places = ["--dir", site.folder / "recordings", "--infiniband", site.folder / "sys"]
        return cli("agent", *site.flags, *places, "--once", *flags)

    return once


def append(site, name, text):
    path = site.folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(text)
    return path


def step(job, number):
    return json.dumps({"job": job, "attempt": 2, "rank": 0, "step": number, "duration_ns": 5}) + "\n"


def shipped(site, table):
    return pl.concat(batch.rows for batch in decode(site.read("telemetry")).batches() if batch.table == table)


def nic(site, device, state, **counters):
    port = site.folder / "sys" / device / "ports/1"
    (port / "counters").mkdir(parents=True, exist_ok=True)
    (port / "state").write_text(f"{state}\n")
    for name, value in counters.items():
        (port / "counters" / name).write_text(f"{value}\n")


def test_it_resumes_where_it_stopped(site, ship):
    append(site, "recordings/a.2/steps-0.jsonl", step("a", 0) + "nonsense\n" + step("a", 1)[:20])
    assert "rejected 1 rows" in ship().err
    append(site, "recordings/a.2/steps-0.jsonl", step("a", 1)[20:])
    append(site, "recordings/a.2/steps-1.jsonl", step("a", 2))
    assert ship().status == ship().status == 0
    assert sorted(shipped(site, "steps")["step"]) == [0, 1, 2]


def test_a_newer_state_file_is_refused(site, ship):
    ran = ship("--state", append(site, "state", '{"format": 2}'))
    assert (ran.status, "newer" in ran.err) == (2, True)


def test_samples_are_copied_to_each_job_on_the_node(site, ship):
    answer = "index, temperature.gpu, clocks.current.sm [MHz]\n0, 61, 1980 MHz\n1, [N/A], 1410 MHz"
    append(site, "nvidia-smi", f"#!/bin/sh\necho '{answer}'\n").chmod(0o755)
    nic(site, "mlx5_0", "4: ACTIVE", port_xmit_data=10, symbol_error=1, link_downed=2)
    ship()
    append(site, "recordings/steps.jsonl", step("a", 0) + step("b", 0))
    ship("--nics", "mlx5_0,mlx5_0")
    assert {record.key for record in site.read("telemetry")} == {b"here", b"a", b"b"}
    gpus = (
        shipped(site, "gpus").filter(gpu=1).select("job", "attempt", "node", "temperature_c", "sm_clock_mhz")
    )
    assert set(gpus.rows()) == {(*owner, "here", None, 1410) for owner in [(None, 0), ("a", 2), ("b", 2)]}
    nics = shipped(site, "nics").filter(job="a").select("nic", "tx_bytes", "errors", "link_up")
    assert nics.rows() == [("0", 40, 3, True), ("1", 40, 3, True)]


def test_a_link_that_drops_is_down_and_one_without_a_cable_is_not_there(offline):
    nic(offline, "mlx5_0", "4: ACTIVE")
    nic(offline, "mlx5_1", "1: DOWN")
    sampler = InfiniBand(offline.folder / "sys", [])
    sampler.sample()
    nic(offline, "mlx5_0", "1: DOWN")
    assert sampler.sample().select("nic", "link_up").rows() == [("mlx5_0", False)]


def test_an_xid_that_dcgm_keeps_showing_is_one_event(tmp_path, real_data):
    scrape = (real_data / "dcgm/aicr/exporter_h100_excerpt.prom").read_text()
    scrape = "\n".join(line for line in scrape.splitlines() if "XID" not in line)
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as exporter:
        threading.Thread(target=exporter.serve_forever, args=(0.01,)).start()
        sampler, seen = Dcgm(f"http://127.0.0.1:{exporter.server_port}/metrics"), []
        try:
            for xid in (31, 31, 79, 79):
                (tmp_path / "metrics").write_text(f'{scrape}\nDCGM_FI_DEV_XID_ERRORS{{gpu="0"}} {xid}\n')
                seen.append(sampler.sample().filter(gpu=0).row(0, named=True))
        finally:
            exporter.shutdown()
    assert [row["xid"] for row in seen] == [None, None, 79, None]
    assert all(row["temperature_c"] > 0 for row in seen)


def test_inspector_processes_are_numbered_by_their_widest_communicator(site, ship):
    def line(group, size, rank, seq):
        header = {"id": group, "rank": rank, "n_ranks": size}
        metadata = {"hostname": "here.example", "pid": 7, "dump_timestamp_us": 10**15 + seq}
        timing = {"coll": "AllReduce", "coll_sn": seq, "coll_msg_size_bytes": 8, "coll_exec_time_us": 3}
        return json.dumps({"header": header, "metadata": metadata, "coll_perf": timing}) + "\n"

    for text in (line("0xtp", 2, 1, 0) + line("0xall", 16, 9, 0), line("0xtp", 2, 1, 1)):
        append(site, "logs/run-5/here-pid7.log", text)
        ship("--inspector", site.folder / "logs")
    assert shipped(site, "ranks").select("job", "rank", "node").rows() == [("run-5/0xall", 9, "here")]
    assert shipped(site, "collectives")["rank"].to_list() == [9, 9, 9]
    assert sorted(shipped(site, "groups")["group"]) == ["0xall", "0xtp"]


def without_node(run, node, after):
    """The job `hot`, with one node's agent gone."""
    ranks = pl.concat(b.rows for b in run.batches if b.table == "ranks").filter(node=node)["rank"].to_list()
    for number, batch in enumerate(run.batches):
        rows = batch.rows.filter(job="hot")
        if number > after * len(run.batches):
            sender = next(name for name in ("rank", "src_rank", "node") if name in rows.columns)
            rows = rows.filter(~pl.col(sender).is_in([node] if sender == "node" else ranks))
        if rows.height and not (batch.table == "events" and (rows["event"] != "started").any()):
            yield Batch(batch.table, rows)


def test_a_silent_agent_is_a_gap_and_no_hang_and_doctor_names_it(site, run, cli):
    [culprit] = next(one["nodes"] for one in run.findings.values() if one["kind"] == "rank_slow")
    silent = next(node for node in ("node0", "node1") if node != culprit)
    batches = list(without_node(run, silent, after=0.5))
    site.publish(batches)
    unserved = cli("doctor", *site.flags)
    assert (unserved.status, "No worker reads" in unserved.out) == (1, True)
    with site.serving() as client:
        until_read(client, batches)
        kinds = {one["kind"] for one in comparable(report(client)["findings"]).values()}
        ran = cli("doctor", "--url", client.url, "--nodelist", "node[0-2],spare", "--json")
    assert "data_gap" in kinds
    assert not kinds & {"rank_hang", "network_hang", "stall"}
    problems = {one["subject"]: one["text"] for one in ran.json["checks"] if one["level"] == "problem"}
    assert ran.status == 1
    assert f"on {silent}" in problems["hot"]
    assert "spare" in problems["nodes"]


def test_doctor_passes_a_sound_rollout_and_says_what_to_turn_on(tmp_path, cli):
    steps = pl.DataFrame({"rank": range(4)}).join(pl.DataFrame({"step": range(5)}), how="cross")
    end_ns = (pl.col("step") + 7 * (pl.col("rank") == 3)) * 10**9
    steps.with_columns(job=pl.lit("a"), start_ns=end_ns - 10**9, end_ns=end_ns).write_csv(
        tmp_path / "steps.csv"
    )
    ran = cli("doctor", tmp_path)
    assert ran.status == 0
    assert "rank 3 +7.0 s" in ran.out and "Without heartbeats" in ran.out


def test_doctor_cannot_tell_from_an_empty_topic(site, cli):
    with site.serving() as client:
        until(lambda: cli("doctor", "--url", client.url).status == 3)


@pytest.mark.alone
def test_a_slow_rank_of_a_real_job_is_named_through_recorder_agent_kafka_and_server(launcher, site):
    job_folder = site.folder / "job"
    places = ["--dir", job_folder / "recording", "--infiniband", site.folder / "sys"]
    with site.serving() as client:
        site.start("agent", *places, env=os.environ | {"PATH": str(site.folder)}).says("shipping")
        args = ["--work-ms", 80, "--steps", 40, "--from-step", 16, "--fault", "compute", "--rank", 2]
        launcher.train(job_folder, *args).wait()
        until(lambda: any(job["ended"] for job in report(client)["jobs"]))
        blamed = until(lambda: [one for one in report(client)["findings"] if one["ranks"]])
    assert [(one["kind"], one["ranks"], one["nodes"]) for one in blamed] == [("rank_slow", [2], ["node2"])]
