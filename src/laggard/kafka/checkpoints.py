"""The state topic: each telemetry partition's detector state, with the offset that it stands for.

A checkpoint is chunks, then a manifest that lists them. No key is ever written twice, and the keys of older
checkpoints are deleted only once the new one is confirmed. So whenever a worker dies, and even while one that
has lost the partition writes on, compaction leaves at least one whole checkpoint. Any whole one is right.

Each checkpoint has flushes: the later offsets at which its owner ran the detectors, and for which job.
A stall is seen only if they run while it lasts, so the next owner repeats them to get the same findings.
"""

import logging
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, field
from itertools import chain, repeat
from typing import NamedTuple, TypeVar

from laggard.kafka.broker import Broker, Topics, read_to_end
from laggard.kafka.results import pack, unpack
from laggard.kafka.sender import Sender, room
from laggard.kafka.telemetry import Record
from laggard.schema.records import from_plain

log = logging.getLogger(__name__)

FORMAT = 1
_MANIFEST, _FLUSH_OFFSETS = "manifest", "cuts"


class Flush(NamedTuple):
    offset: int
    job: str | None
    """None stands for every job."""


@dataclass
class Checkpoint:
    next_offset: int = 0
    parts: dict[str, bytes] = field(default_factory=dict)
    name: str = ""
    flushes: list[Flush] = field(default_factory=list)


@dataclass
class _Manifest:
    format: int
    topic_id: str
    next_offset: int
    parts: dict[str, list[str]]


@dataclass
class _FlushOffsets:
    topic_id: str
    after: str
    cuts: list[int]
    jobs: list[str | None] = field(default_factory=list)
    """For each cut. Release 1 ran every job, and names none."""


T = TypeVar("T", _Manifest, _FlushOffsets)


class CheckpointWriter:
    def __init__(self, topics: Topics, partition: int, found: Collection[str], latest: str) -> None:
        self._topics, self._partition = topics, partition
        self._live, self._latest = set(found), latest
        self._chunks: dict[str, list[str]] = {}

    def write(
        self, sender: Sender, next_offset: int, changed: Mapping[str, bytes], kept: Collection[str]
    ) -> None:
        """The first call must give every part: the last owner may still delete its chunks."""
        size = room(self._topics.state)
        self._chunks = {name: keys for name, keys in self._chunks.items() if name in kept}
        for name, data in changed.items():
            chunks = (data[at : at + size] for at in range(0, len(data), size))
            self._chunks[name] = [self._put(sender, "chunk", chunk) for chunk in chunks]
        manifest = _Manifest(FORMAT, self._topics.telemetry.id, next_offset, self._chunks)
        self._latest = self._put(sender, _MANIFEST, pack(asdict(manifest)))
        current = {self._latest}.union(*self._chunks.values())
        sender.flush()
        for key in self._live - current:
            self._send(sender, key, None)
        self._live = current

    def write_flushes(self, sender: Sender, flushes: list[Flush]) -> None:
        """All since the latest checkpoint. Returns when they are safe."""
        offsets, jobs = [one.offset for one in flushes], [one.job for one in flushes]
        record = _FlushOffsets(self._topics.telemetry.id, self._latest, offsets, jobs)
        self._live.add(self._put(sender, _FLUSH_OFFSETS, pack(asdict(record))))
        sender.flush()

    def _put(self, sender: Sender, kind: str, value: bytes) -> str:
        key = f"{self._partition}/{uuid.uuid4().hex}/{kind}"
        self._send(sender, key, value)
        return key

    def _send(self, sender: Sender, key: str, value: bytes | None) -> None:
        state = self._topics.state
        sender.send(state, self._partition % state.partitions, key.encode(), value, {})


def load_checkpoints(
    broker: Broker, topics: Topics, partitions: Collection[int]
) -> dict[int, tuple[Checkpoint, CheckpointWriter]]:
    assigned = {topics.state.partition(number % topics.state.partitions) for number in partitions}
    with closing(broker.consumer(fetch_max_wait_ms=50)) as consumer:
        consumer.assign(list(assigned))
        return parse_checkpoints(read_to_end(broker, consumer), topics, partitions)


def parse_checkpoints(
    records: Iterable[Record], topics: Topics, partitions: Collection[int]
) -> dict[int, tuple[Checkpoint, CheckpointWriter]]:
    live: dict[str, bytes] = {}
    for record in records:
        key = (record.key or b"").decode(errors="replace")
        if record.value is None:
            live.pop(key, None)
        else:
            live[key] = record.value
    loaded = {}
    for number in partitions:
        own = {key: value for key, value in live.items() if key.startswith(f"{number}/")}
        latest = _latest(own, topics)
        for _, offsets in _readable(own, _FLUSH_OFFSETS, _FlushOffsets, topics):
            if offsets.after == latest.name:
                latest.flushes = list(map(Flush, offsets.cuts, chain(offsets.jobs, repeat(None))))
        loaded[number] = latest, CheckpointWriter(topics, number, own, latest.name)
    return loaded


def _latest(live: Mapping[str, bytes], topics: Topics) -> Checkpoint:
    """The latest whole checkpoint, or else the whole parts of the latest. With none, reading starts at 0."""
    latest, best = Checkpoint(), (False, 0)
    for name, manifest in _readable(live, _MANIFEST, _Manifest, topics):
        whole = {part: keys for part, keys in manifest.parts.items() if all(key in live for key in keys)}
        if whole and (merit := (whole == manifest.parts, manifest.next_offset)) >= best:
            joined = {part: b"".join(live[key] for key in keys) for part, keys in whole.items()}
            latest, best = Checkpoint(manifest.next_offset, joined, name), merit
    return latest


def _readable(live: Mapping[str, bytes], kind: str, cls: type[T], topics: Topics) -> Iterator[tuple[str, T]]:
    for key in (key for key in live if key.endswith(kind)):
        try:
            record: T = from_plain(cls, unpack(live[key]))
            if isinstance(record, _Manifest) and record.format > FORMAT:
                raise ValueError(f"it has format {record.format}; upgrade this worker")
        except ValueError as error:
            log.warning("skipped %s of %s: %s", key, topics.state.name, error)
        else:
            if record.topic_id == topics.telemetry.id:
                yield key, record
