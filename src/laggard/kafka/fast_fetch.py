"""Unpacks the records of a fetch several times quicker than kafka-python does.

Each agent's message comes in a record batch of its own, and the client's objects for a batch and a record
took half of a worker's time. This reads plain batches directly, and leaves any other kind to the client.
The client also reads its socket 4 kB at a time, and gives up the interpreter's lock for each read.
"""

import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

import kafka
from kafka.consumer.fetcher import ConsumerRecord, Fetcher
from kafka.net.transport import KafkaTCPTransport
from kafka.record import MemoryRecords
from kafka.record.util import calc_crc32c, decode_varint

# The hooks are not public, so they are used only with the series that they were written for.
_CLIENT_SERIES = "3.0."
_BATCH = struct.Struct(">qiibIh4xqq14xi")
_LENGTH_FROM, _CHECKED_FROM = 12, 21
_MAGIC = 2
_APPEND_TIME = 0x08
_READ_BYTES = 120_000
"""A larger buffer would be mapped afresh for each read."""
_clients_read = KafkaTCPTransport._sock_recv


def use_fast_fetch(consumer: kafka.KafkaConsumer) -> None:
    if kafka.__version__.startswith(_CLIENT_SERIES):
        consumer._fetcher.PartitionRecords = _PartitionRecords
        KafkaTCPTransport._sock_recv = _read_in_bulk


def _read_in_bulk(transport: Any) -> tuple[bytes, Exception | None]:
    """The client's own loop reads last, and so deals with a connection that has ended."""
    parts = []
    with suppress(OSError):
        while part := transport._sock.recv(_READ_BYTES):
            parts.append(part)
    rest, error = _clients_read(transport)
    return b"".join(filter(None, [*parts, rest])), error


class _PartitionRecords(Fetcher.PartitionRecords):  # type: ignore[misc]
    def _unpack_records(self, part: Any, records: Any, *deserializers: Any) -> Iterator[ConsumerRecord]:
        data, start, (topic, partition) = bytes(records._buffer), 0, part
        view = memoryview(data)
        while start + _BATCH.size <= len(data):
            base, length, epoch, magic, crc, flags, first_ms, last_ms, count = _BATCH.unpack_from(data, start)
            end = start + _LENGTH_FROM + length
            is_plain = magic == _MAGIC and not flags & ~_APPEND_TIME and count > 0 and end <= len(data)
            if not is_plain or calc_crc32c(view[start + _CHECKED_FROM : end]) != crc:
                break
            self.leader_epoch, at = epoch, start + _BATCH.size
            for _ in range(count):
                size, at = decode_varint(data, at)
                record_end = at + size
                if data[at + 1] or data[at + 2]:
                    delta_ms, at = decode_varint(data, at + 1)
                    delta, at = decode_varint(data, at)
                else:  # The first record of a batch, and mostly its only one.
                    delta_ms, delta, at = 0, 0, at + 3
                key_size, at = decode_varint(data, at)
                key = None if key_size < 0 else data[at : (at := at + key_size)]
                size, at = decode_varint(data, at)
                value = None if size < 0 else data[at : (at := at + size)]
                headers, at = _headers(data[at:record_end]), record_end
                self.next_fetch_offset = base + delta + 1
                stamp = (last_ms, 1) if flags else (first_ms + delta_ms, 0)
                yield ConsumerRecord(
                    topic,
                    partition,
                    epoch,
                    base + delta,
                    *stamp,
                    key,
                    value,
                    headers,
                    None,
                    key_size,
                    size,
                    -1,
                )
            start = end
        yield from super()._unpack_records(part, MemoryRecords(data[start:]), *deserializers)


@lru_cache(maxsize=256)
def _headers(data: bytes) -> list[tuple[str, bytes | None]]:
    count, at = decode_varint(data, 0)
    headers = []
    for _ in range(count):
        size, at = decode_varint(data, at)
        name = data[at : (at := at + size)].decode(errors="replace")
        size, at = decode_varint(data, at)
        headers.append((name, None if size < 0 else data[at : (at := at + size)]))
    return headers
