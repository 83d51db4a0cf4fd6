"""One member of the consumer group: reads telemetry, and publishes results.

The order of writing is always: flushes, results, checkpoint, offset. After a crash between any two, the
next owner reads some telemetry again and publishes the same results, whose storing is idempotent.
The offset in the checkpoint is the one that counts; the group's is for Kafka's own tools.
"""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Collection
from contextlib import closing, suppress
from typing import Any

from kafka import ConsumerRebalanceListener, OffsetAndMetadata, TopicPartition
from kafka.coordinator.assignors.sticky.sticky_assignor import StickyPartitionAssignor
from kafka.errors import KafkaError

from laggard.kafka.broker import Broker, BrokerError, Topics, held_offsets
from laggard.kafka.checkpoints import load_checkpoints
from laggard.kafka.sender import Sender
from laggard.kafka.telemetry import Record
from laggard.pipeline import Model
from laggard.schema.config import Config
from laggard.service.reconnect import PROBE_TIMEOUT_MS, reconnecting
from laggard.service.tasks import Task
from laggard.service.worker.decoding import decode_together
from laggard.service.worker.jobs import JobPipelines
from laggard.service.worker.partition import Partition
from laggard.service.worker.turns import Turns

log = logging.getLogger(__name__)

# Decoding has a fixed cost, so a round lasts at least this long.
_ROUND_S = 0.25
_GATHER_BYTES = 64 << 20
# A fetch this large has probably left messages behind.
_FULL_FETCH_BYTES = 4 << 20
_FETCH_WAIT_MS = 100
_POLL_ENDS_EVERY_S = 1.0
_JOIN_POLL_MS = 500


def worker_task(broker: Broker, topics: Topics, config: Config, model: Model | None) -> Task:
    def session(topics: Topics, stop: threading.Event) -> None:
        timeout_ms = round(broker.config.session_timeout_s * 1000)
        consumer = broker.consumer(
            group_id=broker.group,
            session_timeout_ms=timeout_ms,
            heartbeat_interval_ms=min(1000, timeout_ms // 3),
            partition_assignment_strategy=[StickyPartitionAssignor],
            fetch_max_wait_ms=_FETCH_WAIT_MS,
            fetch_min_bytes=1 << 20,
        )
        try:
            with closing(Sender(broker)) as sender:
                Worker(broker, topics, consumer, sender, config, model).run(stop)
        finally:
            with suppress(KafkaError):
                consumer.close(autocommit=False, timeout_ms=PROBE_TIMEOUT_MS)

    return reconnecting(broker, topics, session)


class _Rebalances(ConsumerRebalanceListener):  # type: ignore[misc]
    """Runs on the client's own thread, so it only takes notes."""

    def __init__(self) -> None:
        self.assignments: list[set[int]] = []
        self.joining = True

    def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:
        """They often come straight back, and then the state in memory is still good."""
        self.joining = True

    def on_partitions_lost(self, lost: Collection[TopicPartition]) -> None:
        self.assignments.append(set())
        self.joining = True

    def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        self.assignments.append({part.partition for part in assigned})
        self.joining = False


class Worker:
    def __init__(
        self,
        broker: Broker,
        topics: Topics,
        consumer: Any,
        sender: Sender,
        config: Config,
        model: Model | None,
    ) -> None:
        self._broker, self._topics, self._consumer, self._sender = broker, topics, consumer, sender
        self._config, self._model = config, model
        self._owned: dict[int, Partition] = {}
        self._turns = Turns(config.detection)
        self._next_round_s = 0.0
        self._rebalances = _Rebalances()
        self._polled_at = time.monotonic()
        self._last_ends: dict[TopicPartition, int] = {}

    def run(self, stop: threading.Event) -> None:
        self._consumer.subscribe([self._topics.telemetry.name], listener=self._rebalances)
        # Without the topic's metadata, a group's first leader assigns nothing and must start again.
        held_offsets(self._consumer, self._topics.telemetry.all_partitions(), self._broker.retry_ms)
        while not stop.is_set():
            if self._rebalances.joining or self._rebalances.assignments:
                self._join(stop)
                continue
            self._process(self._gather())
            if self._rebalances.joining:
                continue
            self._give_turns()
            if time.monotonic() - self._polled_at >= _POLL_ENDS_EVERY_S:
                self._poll_end_offsets()
            self._save(self._broker.config.snapshot_every_s)
        self._save(0)

    def _process(self, gathered: dict[int, list[Record]]) -> None:
        owned = self._owned
        gathered = {n: records for n, records in gathered.items() if self._is_next(owned[n], records)}
        decoded = decode_together(
            {n: records for n, records in gathered.items() if owned[n].is_routine(records)}
        )
        for number, records in gathered.items():
            owned[number].process(records, decoded.get(number))

    def _give_turns(self) -> None:
        owners = {job: owned for owned in self._owned.values() for job in owned.inboxes}
        self._next_round_s = time.monotonic() + max(_ROUND_S, self._turns.round_s(len(owners)))
        for job in self._turns.due({job: owned.inboxes[job] for job, owned in owners.items()}):
            owners[job].run(job)
        for owned in self._owned.values():
            owned.report_overdue(self._turns.overdue_s(owned.inboxes))

    def _join(self, stop: threading.Event) -> None:
        """Polls without a pause, because the client drops an assignment that comes between two polls."""
        deadline = time.monotonic() + self._broker.config.retry_s
        while self._rebalances.joining:
            if stop.is_set():
                return
            if time.monotonic() > deadline:
                raise BrokerError(f"{self._broker} has not let this worker join its group")
            self._consumer.poll(_JOIN_POLL_MS, max_records=1)
        topic = self._topics.telemetry
        if len(self._consumer.partitions_for_topic(topic.name)) != topic.partitions:
            raise BrokerError(f"the partitions of {topic.name} have changed")
        self._take_assignment()

    def _gather(self) -> dict[int, list[Record]]:
        """Until the next round is due. The first fetch was made before the last round, so there are two."""
        gathered: dict[int, list[Record]] = defaultdict(list)
        sizes: list[int] = []
        while sum(sizes) < _GATHER_BYTES:
            left_s = self._next_round_s - time.monotonic()
            if left_s <= 0 and len(sizes) > 1 and sizes[-1] < _FULL_FETCH_BYTES:
                break
            polled = self._consumer.poll(max(left_s * 1000, 2 * _FETCH_WAIT_MS))
            if self._rebalances.joining or self._rebalances.assignments:
                return {}  # What was gathered is read again, by whoever then has the partition.
            for part, records in polled.items():
                if part.partition in self._owned:
                    gathered[part.partition] += records
            sizes.append(sum(one.serialized_value_size for records in polled.values() for one in records))
        return gathered

    def _take_assignment(self) -> None:
        """Keeps the state of partitions that never left, loads that of the others, and seeks to match."""
        while self._rebalances.assignments:
            assigned = self._rebalances.assignments.pop(0)
            self._owned = {number: owned for number, owned in self._owned.items() if number in assigned}
        if new := assigned - self._owned.keys():
            for number, (saved, writer) in load_checkpoints(self._broker, self._topics, new).items():
                jobs = JobPipelines(self._config, self._model, saved.parts)
                self._owned[number] = Partition(number, self._topics, self._sender, jobs, saved, writer)
        for owned in self._owned.values():
            self._seek(owned)
        log.info("reading partitions %s of %s", sorted(self._owned), self._topics.telemetry.name)

    def _seek(self, owned: Partition) -> None:
        with suppress(ValueError):  # It has moved again, and the next assignment says so.
            self._consumer.seek(owned.part, owned.next_offset)

    def _is_next(self, owned: Partition, records: list[Record]) -> bool:
        """Whether these are the messages that come next. If not, asks for those that do."""
        first, last = records[0].offset, records[-1].offset
        if first == owned.next_offset and last - first + 1 == len(records):
            return True
        # Offsets also skip where a producer uses transactions, and then nothing is lost.
        held = held_offsets(self._consumer, [owned.part], self._broker.retry_ms)[owned.part]
        if owned.skip_lost(held) or first < owned.next_offset:
            self._seek(owned)
            return False
        return True

    def _poll_end_offsets(self) -> None:
        """Lets time pass for the partitions that have kept up. Under lag or in an outage, none passes."""
        try:
            ranges = held_offsets(
                self._consumer, [owned.part for owned in self._owned.values()], PROBE_TIMEOUT_MS
            )
        except KafkaError:
            ranges = {}
        elapsed_s, self._polled_at = time.monotonic() - self._polled_at, time.monotonic()
        ends_before, self._last_ends = self._last_ends, {part: held.stop for part, held in ranges.items()}
        for part, held in ranges.items():
            owned = self._owned[part.partition]
            if self._rebalances.assignments:
                return
            if owned.skip_lost(held):
                self._seek(owned)
            elif owned.next_offset < held.stop:
                owned.skip_markers(self._consumer.position(part, PROBE_TIMEOUT_MS) or 0)
            if part in ends_before and owned.next_offset >= ends_before[part]:
                owned.pass_time(min(elapsed_s, 2 * _POLL_ENDS_EVERY_S))

    def _save(self, every_s: float) -> None:
        for owned in self._owned.values():
            owned.publish()
        self._sender.flush()
        saved = [owned for owned in self._owned.values() if owned.save(every_s)]
        if saved:
            self._sender.flush()
            offsets = {owned.part: OffsetAndMetadata(owned.next_offset, "", -1) for owned in saved}
            with suppress(KafkaError):  # The group is rebalancing.
                self._consumer.commit(offsets, PROBE_TIMEOUT_MS)
