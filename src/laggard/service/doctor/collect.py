"""Collects the input of `doctor`, from Kafka or from files."""

import time
from collections.abc import Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path

from kafka import KafkaConsumer, TopicPartition
from kafka.errors import CoordinatorNotAvailableError

from laggard.ingest import read_logs
from laggard.ingest.live.rows import LiveRows
from laggard.kafka.broker import Broker, held_offsets, read_to_end
from laggard.kafka.telemetry import decode
from laggard.schema.errors import LaggardError
from laggard.schema.tables import Batch
from laggard.schema.wording import counted
from laggard.service.doctor.checks import Check, DoctorReport, RollCall
from laggard.store import Store

WINDOW_S = 120
_MOST_MESSAGES = 50_000
"""Of each partition. The largest jobs send this many in ten seconds."""
_DECODED_AT_ONCE = 20_000
_LAG_S = 30

Offsets = dict[TopicPartition, int]


def examine_files(paths: Sequence[Path], nodelist: str | None) -> DoctorReport:
    roll = RollCall()
    with read_logs(paths) as logs:
        for batch in logs.batches():
            roll.add(batch)
    report = logs.report
    checks = [
        Check("problem", "input", f"Skipped {file.path}: {file.reason}") for file in report.skipped_files
    ]
    return DoctorReport(roll.checks(nodelist) + checks + _rejected(report.rejected_rows, report.notes))


def examine_followed(folder: Path, nodelist: str | None) -> DoctorReport:
    """A server's folder may hold nothing yet. That is a finding about the rollout, and no bad input."""
    silence = RollCall().checks(nodelist)
    try:
        return examine_files([folder], nodelist)
    except LaggardError as error:
        return DoctorReport([*silence, Check("unknown", "input", " ".join(str(error).split()))])


def examine_topic(broker: Broker, nodelist: str | None, store: Store | None = None) -> DoctorReport:
    """Reads the last two minutes. A job's layout was sent before that, so it comes from `store`."""
    topic, roll, totals, unreadable = broker.telemetry_topic(), RollCall(), LiveRows(), []
    parts = topic.all_partitions()
    with broker.explained(), closing(broker.consumer(fetch_max_wait_ms=50)) as consumer:
        consumer.assign(parts)
        held = held_offsets(consumer, parts, broker.retry_ms)
        firsts, ends = {part: held[part].start for part in parts}, {part: held[part].stop for part in parts}
        starts = _offsets_since(consumer, parts, WINDOW_S, ends)
        overdue = _offsets_since(consumer, parts, _LAG_S + broker.config.snapshot_every_s, ends)
        for part in parts:
            consumer.seek(part, max(starts[part], ends[part] - _MOST_MESSAGES))
        records = read_to_end(broker, consumer)
        while some := list(islice(records, _DECODED_AT_ONCE)):
            decoded = decode(some)
            for batch in decoded.batches():
                roll.add(batch)
            totals.rejected_rows += decoded.rejected_rows
            totals.notes += decoded.notes
            unreadable += [reason for _, reason in decoded.dead]
    if store:
        for job, attempt in roll.attempts:
            placed = store.query("SELECT * FROM placements WHERE job = ? AND attempt = ?", [job, attempt])
            roll.add(Batch.of("ranks", placed))
    checks = roll.checks(nodelist) + _rejected(totals.rejected_rows, totals.notes)
    if unreadable:
        text = f"{counted(len(unreadable), 'message')} cannot be read. The first: {unreadable[0]}."
        checks.append(Check("problem", "input", text))
    return DoctorReport([*checks, _workers(broker, firsts, overdue, ends)])


def _offsets_since(
    consumer: KafkaConsumer, parts: list[TopicPartition], seconds: float, ends: Offsets
) -> Offsets:
    since_ms = max(0, round((time.time() - seconds) * 1000))
    found = consumer.offsets_for_times(dict.fromkeys(parts, since_ms))
    return {part: found[part].offset if found.get(part) else ends[part] for part in parts}


def _rejected(rows: int, notes: list[str]) -> list[Check]:
    if not rows:
        return []
    return [
        Check(
            "problem",
            "input",
            " ".join([f"{counted(rows, 'row')} rejected.", *list(dict.fromkeys(notes))[:5]]),
        )
    ]


def _workers(broker: Broker, firsts: Offsets, overdue: Offsets, ends: Offsets) -> Check:
    """The workers should have passed the offsets `overdue`."""
    with broker.explained(), closing(broker.admin()) as admin:
        try:
            members = admin.describe_groups([broker.group])[broker.group]["members"]
            committed = admin.list_group_offsets(broker.group)[broker.group]
        except CoordinatorNotAvailableError:  # No group has ever used this cluster.
            members, committed = [], {}
    reached = {
        part: max(first, committed[part].offset if part in committed else 0) for part, first in firsts.items()
    }
    lag = counted(sum(max(0, ends[part] - reached[part]) for part in ends), "message")
    if not members:
        return Check(
            "problem", "workers", f"No worker reads {broker.topic}; {lag} wait. Start `laggard serve`."
        )
    running = f"{counted(len(members), 'worker')}, {lag} past the last checkpoint."
    if any(reached[part] < overdue[part] for part in ends):
        return Check(
            "problem", "workers", f"{running} Some have waited over {_LAG_S} s: add a `laggard worker`."
        )
    return Check("ok", "workers", running)
