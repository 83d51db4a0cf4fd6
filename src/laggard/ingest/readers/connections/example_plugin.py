"""The Chrome trace of NCCL's example profiler plugin: one file for each communicator and rank.

A span is two lines. No line names its parent: a child stands between its parent's two.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from laggard.ingest.readers.common.communicators import union_length
from laggard.ingest.readers.common.json_fields import integer, mapping, text
from laggard.ingest.readers.common.op_names import operation_name
from laggard.ingest.readers.connections.timings import Timings, json_object, nanoseconds, number, rank_in
from laggard.schema.errors import LaggardError

_ADVICE = "NCCL's example plugin timed no connection; add 8 and 16 to NCCL_PROFILE_EVENT_MASK."
_OPERATION = re.compile(r'"cat"\s*:\s*"(COLL|P2P)"')
_BRACKETS = re.compile(r"[\[\]{},\s]*")


@dataclass
class _Span:
    line: int
    start: Mapping[str, Any]
    wire: list[tuple[float, float]] = field(default_factory=list)

    @property
    def args(self) -> Mapping[str, Any]:
        return mapping(self.start.get("args"))


def recognises(head: str) -> bool:
    return bool(_OPERATION.search(head)) and '"CommHash"' in head


def parse(lines: Iterable[str]) -> Timings:
    timings = Timings(_ADVICE, shared_clock=False)
    open_spans: dict[str, _Span] = {}
    for line_number, line in enumerate(lines, 1):
        if _BRACKETS.fullmatch(line):
            continue
        at_fault = line_number
        try:
            event = json_object(line.strip().strip("[],"))
            level = _level(event)
            if level and event.get("ph") == "b":
                open_spans[level] = _Span(line_number, event)
            elif level and level not in open_spans:
                raise LaggardError("a span ends here that did not begin")
            elif level:
                span, end_us = open_spans.pop(level), number(event, "ts")
                at_fault = span.line  # It has the arguments.
                _close(level, span, end_us, open_spans, timings)
        except LaggardError as error:
            timings.reject(at_fault, str(error))
    for span in open_spans.values():
        timings.reject(span.line, "a span begins here and never ends, so the file is cut short")
    return timings


def _level(event: Mapping[str, Any]) -> str:
    if event.get("cat") in ("COLL", "P2P"):
        return "operation"
    return {"ProgressSend": "send", "SendWait": "step"}.get(text(event.get("name")), "")


def _close(level: str, span: _Span, end_us: float, outer: dict[str, _Span], timings: Timings) -> None:
    start_us = number(span.start, "ts")
    if end_us < start_us:
        return  # It had not ended when the trace was written.
    if level == "step" and "send" in outer:
        outer["send"].wire.append((start_us, end_us))
    elif level == "send" and span.wire and "operation" in outer:
        group, rank = _member(outer["operation"].args)
        # The plugin keeps only some steps of a long send, and gives the size of them all.
        kept = min(len(span.wire) / max(number(span.args, "Steps"), 1), 1)
        size, wire_ns = int(number(span.args, "transSize") * kept), nanoseconds(union_length(span.wire))
        peer, channel = rank_in(span.args, "Peer"), text(span.args.get("Channel"))
        timings.transfers.append((group, rank, peer, channel, nanoseconds(start_us), size, wire_ns))
    elif level == "operation":
        group, rank = _member(span.args)
        is_p2p = span.start["cat"] == "P2P"
        other, seq = (
            (rank_in(span.args, "Peer"), None) if is_p2p else (None, int(number(span.args, "SeqNum")))
        )
        op, times = (
            operation_name(text(span.start.get("name"))),
            (nanoseconds(start_us), nanoseconds(end_us - start_us)),
        )
        timings.operations.append((group, rank, other, op, seq, *times, _size(span.args)))
        timings.members.add((group, rank))
        timings.pid = integer(span.start.get("pid"))


def _member(args: Mapping[str, Any]) -> tuple[str, int]:
    return hex(int(number(args, "CommHash", 1 << 64))), rank_in(args, "Rank")


def _size(args: Mapping[str, Any]) -> int | None:
    """A type's name holds its bits, as in ncclBfloat16 and ncclFloat8e4m3."""
    bits = re.search("64|32|16|8", text(args.get("Datatype")))
    return int(number(args, "Count")) * int(bits[0]) // 8 if bits else None
