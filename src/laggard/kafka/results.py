"""The results topic: what workers tell the server. Only Laggard reads and writes it."""

import json
import zlib
from dataclasses import asdict, dataclass, field
from typing import Any

import polars as pl

from laggard.kafka.broker import Topic
from laggard.kafka.sender import Sender, room
from laggard.kafka.telemetry import arrow_parts, read_arrow
from laggard.schema.errors import LaggardError
from laggard.schema.findings import Finding, InputReport, JobSummary
from laggard.schema.records import from_plain
from laggard.schema.results import RESULT_TABLES, Results

FORMAT = 1


class NewerFormatError(LaggardError):
    """Skipping it would lose what a newer worker wrote, so the reader stops."""


@dataclass
class Progress:
    """Sent after the results of every message of a partition before `next_offset`."""

    topic_id: str
    partition: int
    next_offset: int
    input: InputReport
    dead_letters: int
    heard: list[str]
    """The jobs that have sent telemetry since the last one."""
    read_offset: int = 0
    """Messages from `next_offset` up to here have been read, and some of them wait for their job's turn."""
    overdue_s: dict[str, float] = field(default_factory=dict)
    """The jobs whose turn is late, and how long their rows have waited."""


@dataclass
class Received:
    results: Results = field(default_factory=Results)
    progress: list[Progress] = field(default_factory=list)

    def add(self, record: Any) -> None:
        """Raises ValueError for a message that no worker wrote."""
        headers = dict(record.headers)
        version, kind = int(headers.get("format") or 0), (headers.get("kind") or b"").decode()
        if version > FORMAT:
            raise NewerFormatError(f"{record.topic} holds results in format {version}: upgrade this server")
        if kind in RESULT_TABLES:
            rows = pl.DataFrame(read_arrow(record.value or b""))
            self.results.frames.append((kind, RESULT_TABLES[kind].frame(rows)))
        elif kind == "finding":
            self.results.findings.append(from_plain(Finding, unpack(record.value)))
        elif kind == "job":
            self.results.jobs.append(from_plain(JobSummary, unpack(record.value)))
        else:
            self.progress.append(from_plain(Progress, unpack(record.value)))


def is_finding(record: Any) -> bool:
    return ("kind", b"finding") in record.headers


def send_results(sender: Sender, topic: Topic, results: Results, progress: Progress) -> None:
    messages = []
    for name in dict(results.frames):
        rows = pl.concat(frame for of, frame in results.frames if of == name)
        messages += [(name, part) for part in arrow_parts(rows, room(topic))]
    messages += [("finding", pack(asdict(finding))) for finding in results.findings]
    messages += [("job", pack(asdict(job))) for job in results.jobs]
    for kind, value in [*messages, ("progress", pack(asdict(progress)))]:
        sender.send(topic, 0, None, value, {"format": b"%d" % FORMAT, "kind": kind.encode()})


def pack(data: object) -> bytes:
    """Compressed, so that a finding that lists every rank of a large job fits one message."""
    return zlib.compress(json.dumps(data).encode(), 1)


def unpack(value: bytes | None) -> Any:
    try:
        return json.loads(zlib.decompress(value or b""))
    except zlib.error as error:
        raise ValueError(str(error)) from None
