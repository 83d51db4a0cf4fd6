"""Many jobs share a worker by turns. None of this needs a broker."""

import itertools
import time
from dataclasses import asdict
from types import SimpleNamespace

import pytest

from laggard.kafka.checkpoints import parse_checkpoints
from laggard.kafka.telemetry import arrow_parts, decode, headers_for
from laggard.schema.config import Config
from laggard.schema.records import latest_revisions
from laggard.schema.tables import Batch
from laggard.service.worker import inbox, turns
from laggard.service.worker.decoding import decode_together
from laggard.service.worker.inbox import Inbox
from laggard.service.worker.jobs import JobPipelines
from laggard.service.worker.partition import Partition
from laggard.service.worker.turns import Turns
from tests.detectors.failures.story import Story
from tests.stored.test_kafka_messages import TOPICS, Outbox, received

STEP = Batch.of("steps", {"job": "a", "step": [1]})
BEAT = Batch.of("progress", {"job": "a", "rank": [1]})


@pytest.fixture
def clock(monkeypatch):
    now = SimpleNamespace(s=time.monotonic())
    for module in (inbox, turns):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now.s))
    return now


def one_second(clock, schedule, inboxes, sent):
    clock.s += 1
    for job, waiting in inboxes.items():
        waiting.add(sent.get(job, STEP))
    ran = []
    for job in schedule.due(inboxes):
        ran.append(job)
        inboxes[job].take()
    return ran


def test_200_jobs_all_get_turns_and_one_that_may_have_failed_goes_first(clock):
    schedule, inboxes = Turns(Config().detection), {f"j{n}": Inbox() for n in range(200)}
    rounds = [one_second(clock, schedule, inboxes, {"j199": BEAT}) for _ in range(50)]
    assert set(itertools.chain(*rounds)) == set(inboxes)
    assert max(map(len, rounds[1:])) <= 5
    assert all(ran[0] == "j199" for ran in rounds[10:20])
    assert 5 <= sum("j199" in ran for ran in rounds[25:]) <= 12
    assert not schedule.overdue_s(inboxes)

    sent = {
        "j100": Batch.of("events", {"job": "j100", "event": ["crashed"]}),
        "j101": Batch.of("gpus", {"job": "j101", "xid": [79]}),
        "j199": STEP,
    }
    assert set(one_second(clock, schedule, inboxes, sent)[:3]) == set(sent)


def test_a_job_that_stands_still_and_gets_no_turn_is_overdue_long_before_one_that_steps(clock):
    schedule, inboxes = Turns(Config().detection), {"stands": Inbox(), "steps": Inbox()}
    for _ in range(30):
        clock.s += 1
        inboxes["stands"].add(BEAT)
        inboxes["steps"].add(STEP)
    assert schedule.overdue_s(inboxes) == {"stands": 29}
    clock.s += 100
    assert schedule.overdue_s(inboxes).keys() == inboxes.keys()


def test_partitions_are_decoded_together_unless_a_defect_must_be_counted():
    def message(key, table, **columns):
        [value] = arrow_parts(Batch.of(table, columns).rows, 1 << 20)
        return SimpleNamespace(key=key, value=value, headers=list(headers_for(table).items()))

    gathered = {
        0: [message(b"a", "steps", step=[1, 2]), message(b"n1", "gpus", node=["n1"], gpu=0, time_ns=1)],
        5: [message(b"b", "steps", step=[3]), message(b"b", "gpus", job="b", node=["n1"], gpu=0, time_ns=2)],
    }

    def rows(decoded):
        return [(batch.table, batch.rows.rows()) for batch in decoded.batches()]

    together = {number: rows(decoded) for number, decoded in decode_together(gathered).items()}
    assert together == {number: rows(decode(records)) for number, records in gathered.items()}
    assert decode_together(gathered | {7: [message(b"c", "steps", step=[1, -1])]}) == {}


def test_a_job_is_not_silent_while_its_rows_wait():
    jobs = JobPipelines(Config(), None, {})
    for chapter in Story("a").begin().finish().chapters:
        for batch in chapter:
            jobs.feed(batch)
    assert jobs.take_results()[1] == jobs.take_results()[1] == ["a"]
    jobs.detect()
    assert jobs.take_results()[1] == []


def owner(outbox):
    [(saved, writer)] = parse_checkpoints(outbox.on(TOPICS.state), TOPICS, [0]).values()
    return Partition(0, TOPICS, outbox, JobPipelines(Config(), None, saved.parts), saved, writer)


def test_the_next_owner_has_the_rows_that_waited_and_repeats_each_turn(monkeypatch):
    monkeypatch.setattr("laggard.service.worker.partition.is_misrouted", lambda *_: False)
    stories = [Story(job).begin() for job in "ab"]
    for story, _ in itertools.product(stories, range(4)):
        story.stand(6, held_by=[2, 3], silent=[2, 3])
    records, ends = [], []
    for chapters in zip(*(story.chapters for story in stories), strict=True):
        for batch in itertools.chain(*chapters):
            [value], key = arrow_parts(batch.rows, 1 << 20), batch.rows["job"][0].encode()
            headers = list(headers_for(batch.table).items())
            records.append(SimpleNamespace(offset=len(records), key=key, value=value, headers=headers))
        ends.append(len(records))

    outbox = Outbox()
    first = owner(outbox)
    for round_, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        first.process(records[start:end])
        first.run("ab"[round_ % 2])
        first.publish()
        if round_ == 1:
            assert first.inboxes["a"].rows and first.save(0)
            outbox.sent = outbox.on(TOPICS.state)
    published = received(outbox.on(TOPICS.results))
    assert {one.kind for one in latest_revisions(published.results.findings)} == {"rank_hang"}
    assert published.progress[-1].next_offset <= ends[-2] < published.progress[-1].read_offset

    outbox.sent = outbox.on(TOPICS.state)
    second = owner(outbox)
    second.process(records[second.next_offset :])
    again = received(outbox.on(TOPICS.results)).results.findings
    assert list(map(asdict, again)) == list(map(asdict, published.results.findings))
