"""Sending that either reaches the broker or says that it did not."""

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from kafka.errors import KafkaError
from kafka.partitioner import murmur2

from laggard.kafka.broker import Broker, BrokerError, Topic

# The client's queue has no limit of its own.
_MAX_UNCONFIRMED_BYTES = 16 << 20
_ENVELOPE_BYTES = 512


def room(topic: Topic, key: bytes = b"") -> int:
    """The largest value that fits a message, beside its key and headers."""
    return topic.max_message_bytes - _ENVELOPE_BYTES - len(key)


@lru_cache(maxsize=1 << 16)
def home_partition(key: bytes, partitions: int) -> int:
    """Where Kafka's Java client would put this key."""
    return int(murmur2(key) & 0x7FFFFFFF) % partitions


class Sender:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._producer = broker.producer()
        self._unconfirmed: list[Any] = []
        self._unconfirmed_bytes = 0

    def send(
        self,
        topic: Topic,
        partition: int,
        key: bytes | None,
        value: bytes | None,
        headers: Mapping[str, bytes],
    ) -> None:
        with self._broker.explained():
            self._unconfirmed.append(
                self._producer.send(topic.name, value, key, [*headers.items()], partition)
            )
        self._unconfirmed_bytes += len(value or b"")
        if self._unconfirmed_bytes > _MAX_UNCONFIRMED_BYTES:
            self.flush()

    def flush(self) -> None:
        """Returns when the brokers have every message. Retries for `retry_s`, then raises BrokerError."""
        if not self._unconfirmed:
            return
        with suppress(KafkaError):  # Each message's own outcome is checked below.
            self._producer.flush(self._broker.config.retry_s + 1)
        failed = [future for future in self._unconfirmed if not future.succeeded()]
        if failed:
            raise BrokerError(
                f"{self._broker} did not confirm {len(failed):,} of the last {len(self._unconfirmed):,} "
                f"messages within {self._broker.config.retry_s:g} s ({failed[0].exception or 'no answer'})"
            )
        self._unconfirmed, self._unconfirmed_bytes = [], 0

    def close(self) -> None:
        """Does not wait: whoever needs the messages delivered calls `flush` first."""
        with suppress(KafkaError):
            self._producer.close(timeout=1)
