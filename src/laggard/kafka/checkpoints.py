"""The state topic: each telemetry partition's detector state, with the offset that it stands for.

A checkpoint is chunks, then a manifest that lists them. No key is ever written twice, and the keys of older
checkpoints are deleted only once the new one is confirmed. So whenever a worker dies, and even while one that
has lost the partition writes on, compaction leaves at least one whole checkpoint. Any whole one is right.

Beside a checkpoint stand its cuts: the offsets after it at which its owner stopped to judge. A stall is seen
only by a look that falls within it, so the next owner must look at the same places to say the same things.
"""

import uuid
from collections.abc import Collection, Mapping
from contextlib import closing
from dataclasses import dataclass, field

from laggard.kafka.broker import Broker, Topics, read_to_end
from laggard.kafka.results import NewerFormatError, pack, unpack
from laggard.kafka.sender import Sender, room

FORMAT = 1
_MANIFEST, _CUTS = "manifest", "cuts"


@dataclass
class Checkpoint:
    next_offset: int = 0
    parts: dict[str, bytes] = field(default_factory=dict)
    name: str = ""
    cuts: list[int] = field(default_factory=list)


class CheckpointWriter:
    def __init__(self, topics: Topics, partition: int, found: Collection[str], latest: str) -> None:
        self._topics, self._partition = topics, partition
        self._live, self._latest = set(found), latest
        self._chunks: dict[str, list[str]] = {}

    def write(
        self, sender: Sender, next_offset: int, changed: Mapping[str, bytes], kept: Collection[str]
    ) -> None:
        """The first call must give every part: those of the last owner are not ours to rely on."""
        size = room(self._topics.state)
        self._chunks = {name: keys for name, keys in self._chunks.items() if name in kept}
        for name, data in changed.items():
            chunks = (data[at : at + size] for at in range(0, len(data), size))
            self._chunks[name] = [self._put(sender, "chunk", chunk) for chunk in chunks]
        manifest = {
            "format": FORMAT,
            "topic_id": self._topics.telemetry.id,
            "next_offset": next_offset,
            "parts": self._chunks,
        }
        self._latest = self._put(sender, _MANIFEST, pack(manifest))
        current = {self._latest}.union(*self._chunks.values())
        sender.flush()
        for key in self._live - current:
            self._send(sender, key, None)
        self._live = current

    def write_cuts(self, sender: Sender, cuts: list[int]) -> None:
        """All since the latest checkpoint. Returns when they are safe."""
        record = {"topic_id": self._topics.telemetry.id, "after": self._latest, "cuts": cuts}
        self._live.add(self._put(sender, _CUTS, pack(record)))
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
    live: dict[str, bytes] = {}
    homes = {topics.state.partition(number % topics.state.partitions) for number in partitions}
    with closing(broker.consumer(fetch_max_wait_ms=50)) as consumer:
        consumer.assign(list(homes))
        for record in read_to_end(broker, consumer):
            key = (record.key or b"").decode(errors="replace")
            if record.value is None:
                live.pop(key, None)
            else:
                live[key] = record.value
    loaded = {}
    for number in partitions:
        own = {key: value for key, value in live.items() if key.startswith(f"{number}/")}
        latest = _latest_whole(own, topics)
        for record in (unpack(value) for key, value in own.items() if key.endswith(_CUTS)):
            if (record["topic_id"], record["after"]) == (topics.telemetry.id, latest.name):
                latest.cuts = record["cuts"]
        loaded[number] = latest, CheckpointWriter(topics, number, own, latest.name)
    return loaded


def _latest_whole(live: Mapping[str, bytes], topics: Topics) -> Checkpoint:
    latest = Checkpoint()
    for name, manifest in ((key, unpack(value)) for key, value in live.items() if key.endswith(_MANIFEST)):
        if manifest["format"] > FORMAT:
            raise NewerFormatError(
                f"{topics.state.name} holds state in format {manifest['format']}: upgrade this worker"
            )
        parts = manifest["parts"]
        whole = all(key in live for keys in parts.values() for key in keys)
        if (
            whole
            and manifest["topic_id"] == topics.telemetry.id
            and manifest["next_offset"] >= latest.next_offset
        ):
            joined = {part: b"".join(live[key] for key in keys) for part, keys in parts.items()}
            latest = Checkpoint(manifest["next_offset"], joined, name)
    return latest
