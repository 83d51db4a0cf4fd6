"""The four topics as release 1 left them. These tests need no broker."""

import json
from dataclasses import asdict
from types import SimpleNamespace

import polars as pl
import pytest

from laggard.kafka.broker import Topic, Topics
from laggard.kafka.checkpoints import parse_checkpoints
from laggard.kafka.results import Received, unpack
from laggard.kafka.telemetry import decode, read_arrow
from laggard.schema.config import Config
from laggard.schema.tables import TABLES
from laggard.service.worker.jobs import FORMAT, JobPipelines
from laggard.service.worker.partition import Partition
from tests.stored.released import RELEASE_1, assert_holds, kafka_records, lasting, latest, read_json

EXPECTED = read_json(RELEASE_1 / "kafka" / "expected.json")
TOPICS = Topics(**{name: Topic(**topic) for name, topic in EXPECTED["topics"].items()})


class Outbox:
    """Stands in for a `Sender`."""

    def __init__(self):
        self.sent = []

    def send(self, topic, partition, key, value, headers):
        record = SimpleNamespace(topic=topic.name, partition=partition, key=key, value=value)
        record.headers = list(headers.items())
        self.sent.append(record)

    def flush(self):
        pass

    def on(self, topic):
        return [record for record in self.sent if record.topic == topic.name]


def received(records):
    taken = Received()
    for record in records:
        taken.add(record)
    return taken


def worked(state):
    """What a worker sends when it takes over both partitions, with these records in the state topic."""
    outbox = Outbox()
    for number, (saved, writer) in parse_checkpoints(state, TOPICS, [0, 1]).items():
        jobs = JobPipelines(Config(), None, saved.parts)
        unread = [one for one in kafka_records("telemetry") if one.partition == number][saved.next_offset :]
        partition = Partition(number, TOPICS, outbox, jobs, saved, writer)
        partition.process(unread)
        partition.run(None)
        partition.publish()
    return outbox


@pytest.fixture(scope="module")
def from_the_start():
    return worked([])


def test_telemetry_in_each_encoding_gives_the_rows_that_it_gave():
    decoded = decode(kafka_records("telemetry"))
    paths = list((RELEASE_1 / "kafka").glob("*.parquet"))
    assert len(paths) == 9
    for path in paths:
        stored = TABLES[path.stem].frame(pl.read_parquet(path))
        rows = pl.concat(batch.rows for batch in decoded.batches() if batch.table == path.stem)
        assert rows.sort(pl.all()).equals(stored.sort(pl.all())), path.stem
    assert decoded.rejected_rows == 0


def test_results_are_read_whole():
    for record in kafka_records("results"):
        one, kind = received([record]), dict(record.headers)["kind"].decode()
        if kind in ("finding", "job", "progress"):
            [read] = one.results.findings + one.results.jobs + one.progress
            assert_holds(asdict(read), unpack(record.value))
        else:
            [(table, rows)], stored = one.results.frames, read_arrow(record.value)
            assert table == kind
            assert_holds(rows.to_dicts(), stored.to_pylist())


def test_dead_letters_keep_their_form(from_the_start):
    def form(record):
        headers = dict(record.headers)  # The reason is prose, and may be reworded.
        return headers | {"reason": bool(headers["reason"]), "key": record.key, "value": record.value}

    def by_origin(records):
        return {one["origin"]: one for one in map(form, records)}

    assert_holds(by_origin(from_the_start.on(TOPICS.dead)), by_origin(kafka_records("dead")))
    assert len(from_the_start.on(TOPICS.dead)) == 3


def test_a_misrouted_message_is_passed_on_as_release_1_expects_it(from_the_start):
    [sent] = from_the_start.on(TOPICS.telemetry)
    [stored] = [one for one in kafka_records("telemetry") if ("control", b"passed on") in one.headers]
    assert vars(sent) | {"offset": stored.offset} == vars(stored)


def test_checkpoints_load_whole():
    for number, (saved, _) in parse_checkpoints(kafka_records("state"), TOPICS, [0, 1]).items():
        stored = EXPECTED["checkpoints"][str(number)]
        assert saved.next_offset == stored["next_offset"]
        assert saved.flushes == [(offset, None) for offset in stored["cuts"]]
        jobs = JobPipelines(Config(), None, saved.parts)
        parts, names = jobs.checkpoint()
        assert sorted(names) == stored["parts"]
        assert_holds(json.loads(parts[" books"]), json.loads(saved.parts[" books"]) | {"format": FORMAT})


def test_a_worker_carries_on_from_the_checkpoints():
    def flushed_at(progress):
        return {(one.partition, one.next_offset) for one in progress}

    now = received(worked(kafka_records("state")).on(TOPICS.results))
    assert lasting(latest(now.results.findings)) == lasting(EXPECTED["findings"])
    final = {one.partition: one for one in now.progress}.values()
    assert sum(one.input.rows for one in final) == EXPECTED["input"]["rows"]
    assert sum(one.dead_letters for one in final) == 3
    cuts = {(int(number), cut) for number, one in EXPECTED["checkpoints"].items() for cut in one["cuts"]}
    assert cuts <= flushed_at(now.progress)
