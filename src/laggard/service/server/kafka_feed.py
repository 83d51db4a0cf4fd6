"""The server's side of Kafka: stores what the workers publish, and measures how far behind they are."""

import logging
import math
import threading
import time
from collections import defaultdict, deque
from contextlib import closing, suppress
from typing import Any

from kafka import TopicPartition
from kafka.errors import KafkaError

from laggard.files.input_file import READ_ERRORS
from laggard.kafka.broker import Broker, Topics, held_offsets
from laggard.kafka.results import NewerFormatError, Progress, Received, is_finding
from laggard.kafka.routing import send_correction, send_end_of_input
from laggard.kafka.sender import Sender
from laggard.kafka.telemetry import Record
from laggard.schema.results import Results
from laggard.service.context import Service
from laggard.service.data_gaps import gap_finding
from laggard.service.reconnect import PROBE_TIMEOUT_MS, reconnecting
from laggard.service.server.silence import check_silence
from laggard.service.server.write_pace import WritePace
from laggard.service.tasks import Task
from laggard.store import stream

log = logging.getLogger(__name__)

_POLL_EVERY_S = 0.5
_POLLS_KEPT = 1000
_MOST_UNSTORED = 1000


def results_task(broker: Broker, topics: Topics, service: Service, until_idle_s: float | None) -> Task:
    def session(topics: Topics, stop: threading.Event) -> None:
        consumer = broker.consumer(fetch_max_wait_ms=100)
        try:
            ResultsConsumer(broker, topics, consumer, service).run(stop, until_idle_s)
        finally:
            service.status.reachable = service.status.caught_up = False
            with suppress(KafkaError):
                consumer.close(timeout_ms=PROBE_TIMEOUT_MS)

    return reconnecting(broker, topics, session)


class _Watermark:
    """The latest time at which a partition ended no later than a reader has now got."""

    def __init__(self) -> None:
        self.time_s = -math.inf
        self.ends: deque[tuple[float, int]] = deque(maxlen=_POLLS_KEPT)
        """When we asked where it ends, and the answer, until the reader has got that far."""

    def advance(self, asked_at_s: float, held: range, offset: int) -> float:
        self.ends.append((asked_at_s, held.stop))
        while self.ends and self.ends[0][1] <= max(offset, held.start):
            self.time_s, _ = self.ends.popleft()
        return self.time_s


class ResultsConsumer:
    def __init__(self, broker: Broker, topics: Topics, consumer: Any, service: Service) -> None:
        self._broker, self._topics, self._consumer, self._service = broker, topics, consumer, service
        self._stored = dict.fromkeys(topics.results.all_partitions() + topics.telemetry.all_partitions(), 0)
        """The offset before which everything is in the database: results, and telemetry's findings."""
        self._dead_letters: dict[int, int] = {}
        for topic in (topics.results, topics.telemetry):
            for number, position in stream.positions(service.store, topic.id).items():
                self._stored[topic.partition(number)] = position.next_offset
                if topic is topics.telemetry:
                    self._dead_letters[number] = position.dead_letters
        self._progress: dict[int, Progress] = {}
        self._read = {part: _Watermark() for part in topics.telemetry.all_partitions()}
        self._processed = {part: _Watermark() for part in self._stored}
        self._listening_since_s = self._busy_at_s = self._answered_at_s = time.time()

    def run(self, stop: threading.Event, until_idle_s: float | None) -> None:
        results = self._topics.results.all_partitions()
        self._consumer.assign(results)
        for part in results:
            self._consumer.seek(part, self._stored[part])
        polled_at, ending, sent = 0.0, False, None
        unstored: dict[TopicPartition, list[Record]] = defaultdict(list)
        pace = WritePace()
        while not stop.is_set():
            for part, records in self._consumer.poll(100).items():
                unstored[part] += records
            if unstored and (pace.is_due or _is_pressing(unstored)):
                with pace.writing():
                    self._store(unstored)
                unstored.clear()
            if time.monotonic() - polled_at < _POLL_EVERY_S:
                continue
            if (learned := self._service.learned) and learned != sent:
                with closing(Sender(self._broker)) as sender:
                    send_correction(sender, self._topics, learned)
                    sender.flush()
                sent = learned
            done = self._poll_offsets()
            polled_at = time.monotonic()
            if done and ending:
                stop.set()
            elif done and until_idle_s is not None and time.time() - self._busy_at_s >= until_idle_s:
                with closing(Sender(self._broker)) as sender:
                    send_end_of_input(sender, self._topics)
                    sender.flush()
                ending = True

    def _store(self, polled: dict[TopicPartition, list[Record]]) -> None:
        """Results and offsets go in one transaction, so a crash neither loses nor repeats any."""
        store, topics, received = self._service.store, self._topics, Received()
        for part, records in polled.items():
            if records[0].offset > self._stored[part] > 0:
                received.results.extend(self._lost(part, records[0].offset))
            for record in records:
                try:
                    received.add(record)
                except NewerFormatError:
                    raise
                except (*READ_ERRORS, ValueError) as error:
                    log.warning("%s, offset %d, is no result: %s", record.topic, record.offset, error)
        latest = {one.partition: one for one in received.progress if one.topic_id == topics.telemetry.id}
        read = [stream.Position(part.partition, records[-1].offset + 1) for part, records in polled.items()]
        processed = [
            # A worker that has just taken over does not know from which offset its jobs' rows wait.
            stream.Position(
                number, one.next_offset or self._stored[topics.telemetry.partition(number)], one.dead_letters
            )
            for number, one in latest.items()
        ]
        with store.transaction():
            self._service.write(received.results)
            store.write_stream_inputs(
                {f"{one.topic_id}/{number}": one.input for number, one in latest.items()}
            )
            stream.write_heard(store, {job for one in received.progress for job in one.heard}, time.time())
            stream.write_positions(store, topics.results.id, read)
            stream.write_positions(store, topics.telemetry.id, processed)
        self._stored |= {topics.results.partition(one.partition): one.next_offset for one in read}
        self._stored |= {topics.telemetry.partition(one.partition): one.next_offset for one in processed}
        self._dead_letters |= {one.partition: one.dead_letters for one in processed}
        self._progress |= latest
        self._busy_at_s = time.time()

    def _lost(self, part: TopicPartition, next_found: int) -> Results:
        start = self._stored[part]
        summary = f"Results are missing: {part.topic} no longer has offsets {start:,} to {next_found - 1:,}."
        log.warning("%s", summary)
        advice = "The server was down for longer than the topic's retention."
        finding = gap_finding("", 0, f"lost {self._topics.results.id} {start}", summary, advice)
        finding.status = "resolved"
        return Results(findings=[finding])

    def _poll_offsets(self) -> bool:
        """Polls the end offsets, updates the status and checks for silence. Returns whether lag is zero."""
        status, asked_at_s = self._service.status, time.time()
        try:
            held = held_offsets(self._consumer, list(self._stored), PROBE_TIMEOUT_MS)
        except KafkaError as error:
            if status.reachable:
                log.warning("%s does not answer (%s); waiting for it", self._broker, error)
            status.reachable = status.caught_up = False
            if time.time() - self._answered_at_s > self._broker.config.retry_s:
                raise  # The topics may be gone, and a new session makes them again.
            return False
        if not status.reachable:
            log.info("%s answers again", self._broker)
            self._listening_since_s = self._busy_at_s = time.time()
        self._answered_at_s = time.time()
        lags_s = []
        for part, mark in self._read.items():
            progress = self._progress.get(part.partition)
            offset = max(self._stored[part], progress.read_offset if progress else 0)
            lags_s.append(asked_at_s - mark.advance(asked_at_s, held[part], offset))
        processed_until_s = min(
            mark.advance(asked_at_s, held[part], self._stored[part]) for part, mark in self._processed.items()
        )
        overdue_s = {job: wait for one in self._progress.values() for job, wait in one.overdue_s.items()}
        status.reachable, status.processed_until_s = True, max(processed_until_s, 0.0)
        status.report_lag(lags_s, overdue_s)
        check_silence(self._service, self._listening_since_s, asked_at_s)
        status.dead_letters = sum(self._dead_letters.values())
        status.lag_messages = sum(
            max(0, offsets.stop - max(self._stored[part], offsets.start)) for part, offsets in held.items()
        )
        return not status.lag_messages


def _is_pressing(unstored: dict[TopicPartition, list[Record]]) -> bool:
    return any(
        len(records) > _MOST_UNSTORED or any(map(is_finding, records)) for records in unstored.values()
    )
