"""Sends telemetry."""

from typing import Self

from laggard.kafka.broker import Broker
from laggard.kafka.sender import Sender, home_partition, room
from laggard.kafka.telemetry import arrow_parts, headers_for
from laggard.schema.tables import Batch


class Publisher:
    """Leaving its block without an error means that the brokers have every row."""

    def __init__(self, broker: Broker) -> None:
        self.rows = self.messages = self.bytes = 0
        self._topic = broker.telemetry_topic()
        self._sender = Sender(broker)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if failure is None:
                self.flush()
        finally:
            self._sender.close()

    def send(self, batch: Batch) -> None:
        rows = batch.rows
        # The detectors may run between two parts of a batch, so the parts must be in time order.
        order = "step" if batch.table == "steps" else "time_ns"
        if order in rows.columns and not rows[order].is_sorted():
            rows = rows.sort(order, maintain_order=True)
        keys = rows["job"].fill_null(rows["node"]) if "node" in rows.columns else rows["job"]
        for name in keys.unique(maintain_order=True):
            key = name.encode()
            partition = home_partition(key, self._topic.partitions)
            for value in arrow_parts(rows.filter(keys == name), room(self._topic, key)):
                self._sender.send(self._topic, partition, key, value, headers_for(batch.table))
                self.messages += 1
                self.bytes += len(value)
        self.rows += rows.height

    def flush(self) -> None:
        self._sender.flush()
