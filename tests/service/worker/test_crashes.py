"""Whatever dies, the stream must end with the findings of a replay: none lost, none doubled."""

import signal
import threading
import time
from contextlib import closing
from types import SimpleNamespace

import polars as pl
import pytest

import laggard
from laggard.kafka.broker import BrokerError, held_offsets
from laggard.kafka.checkpoints import load_checkpoints
from laggard.kafka.publisher import Publisher
from laggard.kafka.results import Received
from laggard.schema.results import RESULT_TABLES
from laggard.service.worker.jobs import JobPipelines
from laggard.sim import Emulation, load_scenario
from tests.service.live import PATIENCE_S, comparable, report, until, until_read


def assert_as_replayed(stored, run):
    assert comparable(stored.findings.to_dicts()) == run.findings
    assert stored.findings["id"].is_unique().all()
    assert (stored.input.rows, stored.input.late_rows) == (sum(b.rows.height for b in run.batches), 0)


def ends(site):
    with closing(site.broker.consumer()) as consumer:
        held = held_offsets(consumer, site.broker.telemetry_topic().all_partitions(), site.broker.retry_ms)
    return {part: offsets.stop for part, offsets in held.items()}


def until_saved(site):
    topics, wanted = site.broker.topics(), {part.partition: end for part, end in ends(site).items()}

    def saved():
        return {
            n: point.next_offset for n, (point, _) in load_checkpoints(site.broker, topics, wanted).items()
        }

    until(lambda: saved() == wanted)


def delete_all_telemetry(site):
    with closing(site.broker.admin()) as admin:
        admin.delete_records(ends(site))


def skip_time(monkeypatch, seconds):
    """Sets the server's clock ahead."""
    ahead = SimpleNamespace(time=lambda: time.time() + seconds, monotonic=time.monotonic)
    monkeypatch.setattr("laggard.service.server.kafka_feed.time", ahead)


def published(site):
    received = Received()
    for record in site.read("results"):
        received.add(record)
    return received


def test_publishing_and_serving_give_what_a_replay_gives(site, run, cli):
    site.configure(kafka={"max_message_bytes": 20_000})
    assert cli("publish", run.folder, *site.flags, "--json").json["messages"] > 30
    assert site.start("serve", "--until-idle", 0).wait() == 0
    stored, replay = laggard.open_results(site.db), laggard.replay(run.folder)
    assert_as_replayed(stored, run)
    for name in ("jobs", *RESULT_TABLES):
        assert getattr(stored, name).equals(getattr(replay, name)), name

    assert cli("publish", run.folder, *site.flags).status == 0
    assert comparable(site.end_of_input().findings.to_dicts()) == run.findings


def test_a_killed_worker_is_replaced_even_after_the_layout_has_aged_out(site, run):
    site.publish(run.part(0, 0.1))
    with site.serving():
        until_saved(site)
    delete_all_telemetry(site)
    site.publish(run.part(0.1, 1))
    before = len(published(site).results.findings)
    worker = site.start("worker", dies_at=("laggard.kafka.checkpoints:CheckpointWriter", "write", 1))
    assert worker.wait() == -signal.SIGKILL
    assert len(published(site).results.findings) > before, "it must die between results and checkpoint"
    assert_as_replayed(site.end_of_input(), run)


def test_a_stall_that_a_killed_worker_raised_is_withdrawn_by_the_next(site):
    job = {"tp": 2, "checkpoint_every": 20, "checkpoint_s": 300}
    scenario = {"steps": 30, "cluster": {"nodes": 1}, "telemetry": {"phases": False}, "jobs": [job]}
    emulation = Emulation(load_scenario(scenario))
    timed = [(emulation.now_s, batch) for batch in emulation.batches(every_s=30)]
    site.configure(kafka={"snapshot_every_s": 3600})
    worker = site.start("worker")
    site.publish(batch for at_s, batch in timed if at_s <= emulation.now_s * 0.6)
    until(lambda: "stall" in {finding.kind for finding in published(site).results.findings})
    worker.kill()
    site.publish(batch for at_s, batch in timed if at_s > emulation.now_s * 0.6)
    assert site.end_of_input().findings.filter(kind="stall")["status"].to_list() == ["withdrawn"]


def test_workers_may_join_and_leave(site, run):
    joiner = site.start("worker")
    joiner.says(r"reading partitions \[0, 1\]")
    site.publish(run.part(0, 0.3))
    with site.serving() as client:
        joiner.says(r"reading partitions \[\d\] ")
        site.publish(run.part(0.3, 0.6))
        until_read(client, run.part(0, 0.6))
        site.publish(run.part(0.6, 0.8))
        joiner.stop()
        site.publish(run.part(0.8, 1))
        until_read(client, run.batches)
    assert_as_replayed(site.end_of_input(), run)


def test_a_server_killed_in_the_middle_of_a_write_loses_nothing(site, run):
    site.publish(run.batches)
    with site.working():
        until_saved(site)
    # A write calls it twice, after the results and before the commit.
    server = site.start("serve", dies_at=("laggard.store.stream", "write_positions", 2))
    assert server.wait() == -signal.SIGKILL
    assert laggard.open_results(site.db).findings.is_empty()
    assert_as_replayed(site.end_of_input(), run)


def test_a_killed_broker_loses_nothing_and_is_taken_for_no_hang_and_no_silence(site, run, kafka, monkeypatch):
    site.configure(kafka={"retry_s": 4})
    impatient = Publisher(site.broker)
    site.configure(service={"job_silence_s": 600})
    # GPU samples are no sign of a job's life, so they can cross the outage without ending its silence.
    at = next(n for n, batch in enumerate(run.batches) if n > len(run.batches) / 3 and batch.table == "gpus")
    with site.serving() as client, Publisher(site.broker) as patient:
        for batch in run.batches[:at]:
            patient.send(batch)
        patient.flush()
        until_read(client, run.batches[:at])
        kafka.kill()
        patient.send(run.batches[at])
        with pytest.raises(BrokerError, match="Kafka at"), impatient:
            impatient.send(run.batches[0])
        until(lambda: not client.get("/healthz")["feed_up"])
        skip_time(monkeypatch, 1000)
        kafka.start()
        patient.flush()
        until_read(client, run.batches[: at + 1])
        until(lambda: client.get("/healthz")["caught_up"])
        assert not {"data_gap", "stall", "rank_hang"} & {one["kind"] for one in report(client)["findings"]}
        site.publish(run.batches[at + 1 :])
    assert_as_replayed(site.end_of_input(), run)


def test_a_job_that_falls_silent_is_a_gap_until_it_speaks_again(site, run, monkeypatch):
    def gaps():
        return {one["job"]: one["status"] for one in report(client)["findings"] if one["kind"] == "data_gap"}

    site.publish(run.part(0, 0.15))
    with site.serving() as client:
        until_read(client, run.part(0, 0.15))
        assert not gaps()
        skip_time(monkeypatch, 4000)
        until(lambda: gaps() == {"hot": "open", "stuck": "open"})
        assert "healthy" not in {job["verdict"] for job in report(client)["jobs"]}
        site.publish(run.part(0.15, 0.2))
        until(lambda: gaps() == {"hot": "resolved", "stuck": "resolved"})


def test_lag_is_not_silence(site, run, monkeypatch):
    release, take = threading.Event(), JobPipelines.take
    site.publish(run.part(0, 0.15))
    with site.serving() as client:
        until_read(client, run.part(0, 0.15))
        monkeypatch.setattr(JobPipelines, "take", lambda *args: release.wait(PATIENCE_S) and take(*args))
        site.publish(run.part(0.15, 0.2))
        status = site.service.status
        until(lambda: status.lag_messages)
        skip_time(monkeypatch, 4000)
        for _ in range(2):  # The second look began after the skip.
            status.lag_messages = 0
            until(lambda: status.lag_messages)
        assert not status.caught_up
        release.set()
        until_read(client, run.part(0, 0.2))
        assert "data_gap" not in {one["kind"] for one in report(client)["findings"]}


def test_offsets_that_are_gone_unread_are_a_gap(site, run):
    site.publish(run.part(0, 0.3))
    site.end_of_input()
    site.publish(run.part(0.3, 0.4))
    delete_all_telemetry(site)
    site.publish(run.part(0.4, 1))
    lost = site.end_of_input().findings.filter(pl.col("summary").str.contains("no longer has offsets"))
    assert sorted(lost.select("job", "kind").rows()) == [("hot", "data_gap"), ("stuck", "data_gap")]


def test_a_job_that_has_ended_frees_its_state_and_stays_ended(site, run):
    site.configure(service={"ended_grace_s": 0})
    site.publish(run.batches)
    topics = site.broker.topics()

    def saved_parts():
        points = [point for point, _ in load_checkpoints(site.broker, topics, [0, 1]).values()]
        return all(point.next_offset for point in points) and {name for p in points for name in p.parts}

    with site.serving():
        until(lambda: saved_parts() == {" books"})
    live = {record.key: record.value for record in site.read("state")}
    assert sum(len(value or b"") for value in live.values()) < 2000
    site.publish(run.part(0.5, 0.6))
    stored = site.end_of_input()
    assert comparable(stored.findings.to_dicts()) == run.findings
    assert stored.input.late_rows > 0
