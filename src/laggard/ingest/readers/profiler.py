"""torch.profiler (Kineto) traces: Chrome-trace JSON, one file for each rank."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import polars as pl

from laggard.files.input_file import InputFile
from laggard.ingest.merge.sink import Owner, RowSink
from laggard.ingest.readers import Reader
from laggard.ingest.readers.common import json_fields
from laggard.ingest.readers.common.op_names import operation_name
from laggard.recorder.kinds import kind_of
from laggard.schema.errors import LaggardError

_KEYS = re.compile(r'"(traceEvents|schemaVersion|distributedInfo|deviceProperties)"\s*:')
_STEP = re.compile(r"ProfilerStep#(\d{1,12})")
_HANDLER_NAME = re.compile(r"(?P<host>[A-Za-z][\w.\-]*)_\d+\.\d+\.pt\.trace\.json(\.gz)?")
_FEW_STEPS = 10

Span = tuple[int, int]


@dataclass
class _Step:
    number: int
    span: Span
    compute: list[Span] = field(default_factory=list)
    loading: list[Span] = field(default_factory=list)
    collectives: dict[str, list[tuple[Span, str]]] = field(default_factory=lambda: defaultdict(list))
    """By group; the name is empty where the trace gives none."""


@dataclass
class _Trace:
    rank: int
    world_size: int | None
    node: str | None
    groups: dict[str, tuple[list[int], str | None]]
    gpu: int | None = None
    steps: list[dict[str, Any]] = field(default_factory=list)
    collectives: list[dict[str, Any]] = field(default_factory=list)
    unnamed_groups: bool = False


def _parse(source: InputFile) -> _Trace:
    # Microseconds with a fraction are kept as text, because a float cannot hold them to the nanosecond.
    data = json_fields.mapping(source.json(parse_float=str))
    info = json_fields.mapping(data.get("distributedInfo"))
    in_name = re.search(r"rank[_\-]?(\d{1,9})", source.path.name)
    if (rank := json_fields.integer(info.get("rank", in_name and in_name[1]))) is None:
        raise LaggardError("the trace names no rank; start the profiler after init_process_group")
    named = _HANDLER_NAME.fullmatch(source.path.name)
    host = named["host"] if named and not named["host"].startswith(("rank", "worker")) else None
    trace = _Trace(
        json_fields.checked_rank(rank),
        json_fields.integer(info.get("world_size")),
        json_fields.text(data.get("host_name")) or host,
        {},
    )
    for config in map(json_fields.mapping, json_fields.sequence(info.get("pg_config"))):
        _add_group(trace, config.get("pg_name"), config.get("ranks"), config.get("pg_desc"))
    base_ns = json_fields.integer(data.get("baseTimeNanoseconds")) or 0
    events = [
        (event, span)
        for event in map(json_fields.mapping, json_fields.sequence(data.get("traceEvents")))
        if event.get("ph") == "X" and (span := _span(event, base_ns))
    ]
    for step in _sorted_into_steps(events, trace):
        _summarise(step, trace)
    return trace


def _add_group(trace: _Trace, name: object, ranks: object, description: object) -> None:
    if (group := json_fields.text(name)) and group not in trace.groups:
        trace.groups[group] = (
            json_fields.rank_list(ranks) or [trace.rank],
            kind_of(json_fields.text(description)),
        )


def _span(event: Mapping[str, Any], base_ns: int) -> Span | None:
    start_us, length_us = json_fields.text(event.get("ts")), json_fields.text(event.get("dur"))
    try:
        start_ns, length_ns = Decimal(start_us) * 1000, Decimal(length_us) * 1000
        if not (abs(start_ns) < 1 << 61 and 0 <= length_ns < 1 << 60):
            return None
    except ArithmeticError:
        return None
    return base_ns + int(start_ns), base_ns + int(start_ns) + int(length_ns)


def _sorted_into_steps(events: list[tuple[Mapping[str, Any], Span]], trace: _Trace) -> list[_Step]:
    """A kernel belongs to the step that launched it, because the GPU runs behind the host."""
    steps, launched_ns = [], {}
    for event, span in events:
        category = json_fields.text(event.get("cat")).lower()
        if category in ("cuda_runtime", "cuda_driver", "runtime"):
            launched_ns[json_fields.integer(json_fields.mapping(event.get("args")).get("correlation"))] = (
                span[0]
            )
        elif not category.startswith("gpu") and (
            named := _STEP.fullmatch(json_fields.text(event.get("name")))
        ):
            steps.append(_Step(int(named[1]), span))
    if not steps:
        raise LaggardError("the trace has no ProfilerStep; give the profiler a schedule, and call its step()")
    launched_ns.pop(None, None)
    steps.sort(key=lambda step: step.span)
    starts = [step.span[0] for step in steps]
    for event, span in events:
        name, args = json_fields.text(event.get("name")), json_fields.mapping(event.get("args"))
        on_gpu = json_fields.text(event.get("cat")).lower() == "kernel"
        at_ns = launched_ns.get(json_fields.integer(args.get("correlation")), span[0]) if on_gpu else span[0]
        if not starts[0] <= at_ns <= steps[-1].span[1]:
            continue
        step = steps[bisect_right(starts, at_ns) - 1]
        if on_gpu and name.startswith(("ncclKernel", "ncclDevKernel")):
            group = args.get("Process Group Name")
            _add_group(trace, group, args.get("Process Group Ranks"), args.get("Process Group Description"))
            operation = operation_name(
                json_fields.text(args.get("Collective name")) or name.partition("(")[0]
            )
            step.collectives[json_fields.text(group)].append((span, operation))
        elif on_gpu:
            step.compute.append(span)
            trace.gpu = json_fields.integer(args.get("device"))
        elif name.startswith("gloo:"):
            only_group = next(iter(trace.groups)) if len(trace.groups) == 1 else ""
            step.collectives[only_group].append((span, operation_name(name)))
        elif name.startswith("enumerate(DataLoader)"):
            step.loading.append(span)
    return steps


def _covered_ns(spans: Iterable[Span]) -> int:
    """Streams overlap, so time is the length of the union."""
    total, reached = 0, None
    for start, end in sorted(spans):
        begin = start if reached is None else max(start, reached)
        total, reached = total + max(0, end - begin), max(begin, end)
    return total


def _summarise(step: _Step, trace: _Trace) -> None:
    compute_ns = _covered_ns(step.compute)
    here = {"rank": trace.rank, "step": step.number}
    timings = {"start_ns": step.span[0], "end_ns": step.span[1], "compute_ns": compute_ns or None}
    input_ns = _covered_ns(step.compute + step.loading) - compute_ns if step.loading else None
    trace.steps.append(here | timings | {"input_ns": input_ns})
    trace.unnamed_groups |= bool(step.collectives.pop("", None))
    for group, calls in step.collectives.items():
        spans, operations = [span for span, _ in calls], {operation for _, operation in calls}
        summed = {
            "group": group,
            "seq": step.number,
            "op": operations.pop() if len(operations) == 1 else "mixed",
            "count": len(calls),
            "start_ns": min(start for start, _ in spans),
            "end_ns": max(end for _, end in spans),
            "duration_ns": sum(end - start for start, end in spans),
            "blocked_ns": _covered_ns(step.compute + spans) - compute_ns if compute_ns else None,
        }
        trace.collectives.append(here | summed)


def _read(sources: list[InputFile], out: RowSink) -> None:
    runs: dict[tuple[Owner, int | None], list[_Trace]] = defaultdict(list)
    for source, trace in out.each(sources, _parse):
        runs[out.owner(source), trace.world_size].append(trace)
    for ((job, attempt), size), traces in runs.items():
        # Traces that disagree on the number of ranks are of different jobs.
        alone = sum(other == (job, attempt) for other, _ in runs) == 1
        _emit(sources[0], traces, (job if alone else f"{job}/{size}-ranks", attempt), out)


def _emit(source: InputFile, traces: list[_Trace], owner: Owner, out: RowSink) -> None:
    groups = {name: group for trace in traces for name, group in trace.groups.items()}
    tables = {
        "ranks": [{"rank": trace.rank, "node": trace.node, "gpu": trace.gpu} for trace in traces],
        "groups": [
            {"group": name, "rank": rank, "kind": kind}
            for name, (ranks, kind) in groups.items()
            for rank in ranks
        ],
        "steps": [row for trace in traces for row in trace.steps],
        "collectives": [row for trace in traces for row in trace.collectives],
    }
    for table, rows in tables.items():
        out.emit(source, table, pl.DataFrame(rows, infer_schema_length=None), owner)
    traced, size = len({trace.rank for trace in traces}), traces[0].world_size
    if size:
        out.world_sizes[owner] = size
    if size and traced < size:
        out.note(
            f"The profiler traced {traced} of the {size} ranks of {owner[0]}; only those can be compared."
        )
    if (steps := len({row["step"] for trace in traces for row in trace.steps})) < _FEW_STEPS:
        out.note(
            f"{steps} profiled steps give timings, but are too few to blame a rank; "
            "profile more, or use `laggard.recorder`."
        )
    if any(trace.unnamed_groups for trace in traces):
        out.note(
            "The profiler's collectives name no group, so waits cannot be followed; newer PyTorch names it."
        )
    if not any(row["compute_ns"] for trace in traces for row in trace.steps):
        out.note(
            "The profiler traced no GPU kernel, so compute time is not known; add ProfilerActivity.CUDA."
        )


READER = Reader(
    lambda source: source.head_text.lstrip()[:1] == "{" and bool(_KEYS.search(source.head_text)), _read
)
