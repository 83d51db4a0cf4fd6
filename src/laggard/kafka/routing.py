"""Control messages, misrouted messages and dead letters."""

import json
from dataclasses import asdict

from laggard.detectors.model.online import Correction
from laggard.kafka.broker import Topics
from laggard.kafka.sender import Sender, home_partition, room
from laggard.kafka.telemetry import Record
from laggard.schema.records import from_plain

_END_OF_INPUT = ("control", b"conclude")
_CORRECTION = ("control", b"correction")
_PASSED_ON = ("control", b"passed on")
_LABELS = ("table", "encoding", "format")
_LABEL_BYTES = 256


def send_end_of_input(sender: Sender, topics: Topics) -> None:
    """Asks the owner of each partition to run the detectors as if the input ended here."""
    for partition in range(topics.telemetry.partitions):
        sender.send(topics.telemetry, partition, None, b"", dict([_END_OF_INPUT]))


def is_end_of_input(record: Record) -> bool:
    return record.key is None and _END_OF_INPUT in record.headers


def send_correction(sender: Sender, topics: Topics, correction: Correction) -> None:
    """It travels with the telemetry, so a job that is read again gets the same model."""
    for partition in range(topics.telemetry.partitions):
        value = json.dumps(asdict(correction)).encode()
        sender.send(topics.telemetry, partition, None, value, dict([_CORRECTION]))


def correction_in(record: Record) -> Correction | None:
    """One that cannot be read is taken for telemetry, and so ends as a dead letter."""
    if record.key is not None or _CORRECTION not in record.headers:
        return None
    try:
        correction: Correction = from_plain(Correction, json.loads(record.value or b""))
    except (ValueError, RecursionError):
        return None
    return correction


def is_misrouted(topics: Topics, record: Record) -> bool:
    """A message is passed on only once, so workers that disagree on its partition cannot loop it."""
    elsewhere = record.key and home_partition(record.key, topics.telemetry.partitions) != record.partition
    return bool(elsewhere) and _PASSED_ON not in record.headers


def reroute(sender: Sender, topics: Topics, record: Record) -> None:
    """Passes on a message that a client with another hash, such as librdkafka's, put in another partition."""
    topic = topics.telemetry
    sender.send(
        topic,
        home_partition(record.key, topic.partitions),
        record.key,
        record.value,
        _labels(record) | dict([_PASSED_ON]),
    )


def send_dead_letter(sender: Sender, topics: Topics, record: Record, reason: str) -> None:
    """The value is cut to fit; `origin` says where the whole message is."""
    key = record.key and record.key[:_LABEL_BYTES]
    origin = f"{record.topic}/{record.partition}/{record.offset}"
    headers = _labels(record) | {"reason": reason.encode(errors="replace"), "origin": origin.encode()}
    size = room(topics.dead, b"".join([key or b"", *headers.values()]))
    sender.send(topics.dead, 0, key, (record.value or b"")[:size], headers)


def _labels(record: Record) -> dict[str, bytes]:
    return {name: (value or b"")[:_LABEL_BYTES] for name, value in record.headers if name in _LABELS}
