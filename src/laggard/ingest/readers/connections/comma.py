"""CoMMA's JSON Lines: a line for each operation of one process, with its proxy operations and their steps."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from laggard.ingest.readers.common.communicators import union_length
from laggard.ingest.readers.common.json_fields import integer, mapping, sequence, text
from laggard.ingest.readers.common.op_names import operation_name
from laggard.ingest.readers.connections.timings import (
    Timings,
    Transfer,
    json_object,
    nanoseconds,
    number,
    rank_in,
)
from laggard.schema.errors import LaggardError

_ADVICE = "CoMMA timed no connection; set NCCL_PROFILER_TRACK_PROXYOP=1 and NCCL_PROFILER_TRACK_STEPS=1."
_HASH = re.compile(r'"comm_hash"\s*:\s*"0x')


def recognises(head: str) -> bool:
    # One line can be longer than the head, and its keys are sorted, so only the early ones are sure to show.
    return bool(re.search(r'"cat"\s*:\s*"(COLL|P2P|PROXY)"', head) and _HASH.search(head))


def parse(lines: Iterable[str]) -> Timings:
    timings = Timings(_ADVICE)
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = json_object(line)
            if record.get("cat") in ("COLL", "P2P"):
                _take_operation(record, timings)
            elif record.get("cat") == "PROXY" and "comm_hash" in record and "ts" in record:
                # Older versions do not say whose a line of its own is.
                timings.transfers += _transfers(record, record)
        except LaggardError as error:
            timings.reject(line_number, str(error))
    return timings


def _group(record: Mapping[str, Any]) -> str:
    if not re.fullmatch("0x[0-9a-fA-F]{1,16}", written := text(record.get("comm_hash"))):
        raise LaggardError("'comm_hash' is not 0x and up to 16 digits")
    return hex(int(written, 16))


def _take_operation(record: Mapping[str, Any], timings: Timings) -> None:
    group, rank, start_ns = _group(record), rank_in(record, "rank"), nanoseconds(number(record, "ts"))
    is_p2p, proxies = record["cat"] == "P2P", [*map(mapping, sequence(record.get("proxyops")))]
    peer, seq = (rank_in(record, "peer"), None) if is_p2p else (None, int(number(record, "seq_num")))
    duration_ns = nanoseconds(number(record, "dur"))
    transfers = [row for proxy in proxies for row in _transfers(proxy, record)]
    timings.members.add((group, rank))
    timings.transfers += transfers
    timings.pid = timings.pid or next((integer(proxy.get("pid")) for proxy in proxies), None)
    # Without a proxy operation or a kernel, `dur` is only the time that the host took to enqueue it.
    if not record.get("reclaimed") and (proxies or {"child_start_ts", "kernel_chs"} & record.keys()):
        op, size = operation_name(text(record.get("name"))), integer(mapping(record.get("args")).get("size"))
        timings.operations.append((group, rank, peer, op, seq, start_ns, duration_ns, size))


def _transfers(proxy: Mapping[str, Any], operation: Mapping[str, Any]) -> list[Transfer]:
    """One row for a finished send, and none for anything else."""
    steps = [*map(mapping, sequence(proxy.get("steps")))]
    if not proxy.get("is_send") or proxy.get("reclaimed") or not steps:
        return []
    spans = [
        (
            number(step, "fifo_ready_time" if "fifo_ready_time" in step else "start_time"),
            number(step, "end_time"),
        )
        for step in steps
    ]
    if any(end < start for start, end in spans):
        raise LaggardError("a step ends before it starts")
    size = int(sum(number(step, "size", 1 << 40) for step in steps))
    # The steps' own times need not count from the Unix epoch.
    time_ns = nanoseconds(number(proxy if "ts" in proxy else operation, "ts"))
    channel = str(rank_in(proxy, "channel_id")) if "channel_id" in proxy else ""
    ends = rank_in(operation, "rank"), rank_in(proxy, "peer")
    return [
        (
            _group(operation),
            *ends,
            channel,
            time_ns,
            size,
            nanoseconds(union_length(spans)),
        )
    ]
