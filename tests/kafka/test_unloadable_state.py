"""Saved state that cannot be loaded costs one job its history, and stops nothing."""

import io
import json
import zipfile
from contextlib import closing
from operator import itemgetter
from types import SimpleNamespace

import polars as pl
import pytest

from laggard.kafka.checkpoints import load_checkpoints, parse_checkpoints
from laggard.kafka.results import pack, unpack
from laggard.kafka.sender import Sender
from laggard.pipeline import Pipeline
from laggard.schema.config import Config
from laggard.service.worker.jobs import JobPipelines
from laggard.store import Store, stream
from tests.service.live import comparable
from tests.stored.released import kafka_records, lasting, latest
from tests.stored.test_kafka_messages import EXPECTED, TOPICS, received, worked


def snapshot_of(document):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr("state.json", json.dumps(document))
    return data.getvalue()


def without(parts, name):
    return {part: data for part, data in parts.items() if part != name}


DAMAGE = {
    "damaged": lambda parts: parts | {"stuck": parts["stuck"][:-100]},
    "format 999": lambda parts: parts | {"stuck": snapshot_of({"format": 999, "state": []})},
    "missing": lambda parts: without(parts, "stuck"),
    "": lambda parts: parts | {"stuck": snapshot_of({"format": 1, "state": [7]})},
}


@pytest.fixture(scope="module")
def checkpoint(run):
    jobs = JobPipelines(Config(), None, {})
    for batch in run.part(0, 0.15):
        jobs.feed(batch)
    jobs.detect()
    return jobs.checkpoint()[0]


def of_job(findings, job):
    return {name: one for name, one in findings.items() if one["job"] == job}


def gaps(findings):
    return [one["job"] for one in findings if "could not be loaded" in one["summary"]]


@pytest.mark.parametrize("cause", DAMAGE, ids=lambda cause: cause or "no job's state")
def test_the_finding_names_the_job_and_the_cause_and_every_owner_raises_the_same(checkpoint, cause):
    first, second = (JobPipelines(Config(), None, DAMAGE[cause](checkpoint)) for _ in range(2))
    [gap] = first.take_results()[0].findings
    assert (gap.job, gap.kind, cause in gap.summary) == ("stuck", "data_gap", True)
    assert second.take_results()[0].findings == [gap]
    parts, names = first.checkpoint()
    assert names == [" books", "hot"]
    assert not JobPipelines(Config(), None, parts).has_results


def test_a_panic_in_polars_is_caught_too(checkpoint, monkeypatch):
    def panic(*_):
        raise pl.exceptions.PanicException("out of bounds")

    monkeypatch.setattr(Pipeline, "restore", panic)
    findings = JobPipelines(Config(), None, checkpoint).take_results()[0].findings
    assert sorted(one.job for one in findings) == ["hot", "stuck"]


@pytest.mark.parametrize("counts", [None, b"\xff", b"[]", b'{"format": 999}'])
def test_unreadable_row_counts_cost_no_job_its_state(checkpoint, counts):
    parts = without(checkpoint, " books") | ({" books": counts} if counts else {})
    jobs = JobPipelines(Config(), None, parts)
    assert not jobs.has_results
    assert sorted(jobs.checkpoint()[1]) == [" books", "hot", "stuck"]


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        (b"manifest", lambda value: value[:-5]),
        (b"manifest", lambda value: pack(unpack(value) | {"format": 999})),
        (b"cuts", lambda value: pack([])),
    ],
    ids=["damaged manifest", "newer manifest", "damaged flush offsets"],
)
def test_an_unreadable_record_of_the_state_topic_is_made_up_for_from_the_telemetry(kind, change, caplog):
    state = kafka_records("state")
    for record in state:
        if record.value and record.key.endswith(kind):
            record.value = change(record.value)
    findings = received(worked(state).on(TOPICS.results)).results.findings
    # A finding's id depends on the step at which it was raised, which differs between releases.
    found, expected = (lasting(each).values() for each in (latest(findings), EXPECTED["findings"]))
    assert sorted(found, key=itemgetter("job")) == sorted(expected, key=itemgetter("job"))
    assert "skipped" in caplog.text


def test_a_whole_checkpoint_goes_before_a_later_one_that_lacks_a_chunk():
    state = kafka_records("state")
    whole, _ = parse_checkpoints(state, TOPICS, [0])[0]
    manifest = unpack(next(one.value for one in state if one.key.decode() == whole.name))
    manifest["next_offset"] += 5
    manifest["parts"]["hot"] = ["0/gone/chunk"]
    state.append(SimpleNamespace(key=b"0/later/manifest", value=pack(manifest)))
    assert parse_checkpoints(state, TOPICS, [0])[0][0] == whole


def assert_only_stuck_began_afresh(stored, run):
    findings = stored.findings.to_dicts()
    assert gaps(findings) == ["stuck"]
    assert of_job(comparable(findings), "hot") == of_job(run.findings, "hot")
    assert stored.jobs.filter(job="stuck")["ended"].to_list() == [True], "its later rows must be read"
    assert stored.input.rows == sum(batch.rows.height for batch in run.batches)


@pytest.mark.parametrize("chunk", [b"damaged", None], ids=["damaged", "missing"])
def test_a_worker_goes_on_with_the_other_jobs_of_the_partition(site, run, chunk):
    site.configure(kafka={"partitions": 1})
    site.publish(run.part(0, 0.15))
    site.end_of_input()
    topics = site.broker.topics()
    saved, _ = load_checkpoints(site.broker, topics, [0])[0]
    manifest = unpack(next(one.value for one in site.read("state") if one.key.decode() == saved.name))
    with closing(Sender(site.broker)) as sender:
        sender.send(topics.state, 0, manifest["parts"]["stuck"][0].encode(), chunk, {})
        sender.flush()
    site.publish(run.part(0.15, 1))
    assert_only_stuck_began_afresh(site.end_of_input(), run)


def follow_across(site, run, damage):
    folder = (site.folder / "followed").resolve()
    folder.mkdir()

    def follow(batches):
        for batch in batches:
            with (folder / f"{batch.table}.jsonl").open("ab") as file:
                batch.rows.write_ndjson(file)
        return site.end_of_input(follow=folder)

    follow(run.part(0, 0.15))
    with Store.open(site.db) as store:
        parts = damage(stream.checkpoint(store, str(folder)))
        stream.write_checkpoint(store, str(folder), parts, list(parts))
    return follow(run.part(0.15, 1))


@pytest.mark.parametrize("cause", ["damaged", "missing"])
def test_a_followed_folder_goes_on_with_its_other_jobs(offline, run, cause):
    assert_only_stuck_began_afresh(follow_across(offline, run, DAMAGE[cause]), run)


def test_a_followed_folder_is_read_again_if_its_positions_are_unreadable(offline, run):
    stored = follow_across(offline, run, lambda parts: parts | {" place": b"{"})
    assert comparable(stored.findings.to_dicts()) == run.findings
    assert stored.input.rows == sum(batch.rows.height for batch in run.batches)
