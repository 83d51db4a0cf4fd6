"""Whatever dies, the stream must end with the findings of a replay: none lost, none doubled."""

import signal
from contextlib import closing

import polars as pl
import pytest

import laggard
from laggard.ingest.kafka.broker import BrokerError, held_offsets
from laggard.ingest.kafka.checkpoints import load_checkpoints
from laggard.ingest.kafka.publisher import Publisher
from laggard.ingest.kafka.results import Received
from laggard.schema.results import RESULT_TABLES
from laggard.service.client import Client
from laggard.sim import Emulation, load_scenario
from tests.service.live import comparable, report, until, until_read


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
    assert comparable(site.conclude().findings.to_dicts()) == run.findings


def test_a_killed_worker_is_replaced_even_after_the_layout_has_aged_out(site, run):
    first = site.start("worker", dies_at=("laggard.ingest.kafka.checkpoints:CheckpointWriter", "write", 3))
    site.publish(run.part(0, 0.2))
    until_saved(site)
    delete_all_telemetry(site)
    site.publish(run.part(0.2, 1))
    assert first.wait() == -signal.SIGKILL
    assert published(site).results.findings, "it must die between its results and their checkpoint"
    assert_as_replayed(site.conclude(), run)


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
    assert site.conclude().findings.filter(kind="stall")["status"].to_list() == ["withdrawn"]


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
    assert_as_replayed(site.conclude(), run)


def test_a_server_killed_in_the_middle_of_a_write_loses_nothing(site, run):
    # Each write calls it twice, after the results and before the commit.
    server = site.start("serve", dies_at=("laggard.store.stream", "write_positions", 4))
    site.publish(run.part(0, 0.1))
    server.says("reading partitions")
    until(lambda: server.popen.poll() or report(Client(server.url))["jobs"])
    site.publish(run.part(0.1, 1))
    assert server.wait() == -signal.SIGKILL
    assert_as_replayed(site.conclude(), run)


def test_a_killed_broker_loses_nothing_and_is_taken_for_no_hang_and_no_silence(site, run, kafka):
    site.configure(kafka={"retry_s": 3})
    impatient = Publisher(site.broker)
    site.configure(service={"job_silence_s": 6, "job_silence_steps": 1.01})
    with site.serving() as client, Publisher(site.broker) as patient:
        site.publish(run.part(0, 0.4))
        until_read(client, run.part(0, 0.4))
        kafka.kill()
        for batch in run.part(0.4, 1):
            patient.send(batch)
        with pytest.raises(BrokerError, match="did not (confirm|answer)"), impatient:
            impatient.send(run.batches[0])
        until(lambda: not client.get("/healthz")["feed_up"])
        site.service.store.execute("UPDATE heard SET heard_s = heard_s - 1000")  # As after a long outage.
        kafka.start()
        patient.flush()
        until_read(client, run.batches)
    assert_as_replayed(site.conclude(), run)


def test_offsets_that_are_gone_unread_are_a_gap(site, run):
    site.publish(run.part(0, 0.3))
    site.conclude()
    site.publish(run.part(0.3, 0.4))
    delete_all_telemetry(site)
    site.publish(run.part(0.4, 1))
    lost = site.conclude().findings.filter(pl.col("summary").str.contains("no longer has offsets"))
    assert sorted(lost.select("job", "kind").rows()) == [("slow", "data_gap"), ("stuck", "data_gap")]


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
    stored = site.conclude()
    assert comparable(stored.findings.to_dicts()) == run.findings
    assert stored.input.late_rows > 0
