"""One rank's Flight Recorder dump, reduced to where it stands in each group."""

import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from laggard.files.input_file import InputFile
from laggard.ingest.readers.common import json_fields
from laggard.ingest.readers.common.op_names import operation_name
from laggard.ingest.readers.common.safe_pickle import load_plain
from laggard.schema.errors import LaggardError

DEFAULT_GROUP = "0"
_KNOWN_MAJOR_VERSION = 2
_OPERATIONS_KEPT = 64
# gloo's counters may later be set back by a few operations that timed out.
_STACKS_KEPT = 4
_FRAMES_KEPT = 100


@dataclass
class GroupCounters:
    """A rank's place among one group's collectives, or among its sends and receives."""

    entered: int = 0
    finished: int = 0
    operations: dict[int, str] = field(default_factory=dict)
    """By sequence number, near `finished`."""
    stacks: dict[int, tuple[int, str]] = field(default_factory=dict)
    """By sequence number: the entry's place in the dump, and the folded stack that issued it."""


@dataclass
class Dump:
    rank: int
    members: dict[str, tuple[int, ...]]
    counters: dict[tuple[str, bool], GroupCounters] = field(default_factory=dict)
    """By group and p2p flag, from the entries."""
    status: dict[str, GroupCounters] = field(default_factory=dict)
    """For groups with no entries. These do not say whether they count collectives, or sends and receives."""
    unpaired: int = 0
    """How many counters could not be tied to a group."""
    last_group: str | None = None
    time_ns: int = 0
    on_host: bool = False
    """gloo has no device events: an entry is only ever retired, and a timeout retires it too."""

    def waiting_stack(self) -> str:
        """Of the oldest unfinished operation. A finished one's does not say where the rank is."""
        unfinished = (
            at.stacks.get(at.finished + 1) for at in self.counters.values() if at.entered > at.finished
        )
        return min(filter(None, unfinished), default=(0, ""))[1]


def is_pickle(source: InputFile) -> bool:
    """Checkpoints in `torch.save`'s old format are pickles too. They start with its magic number."""
    return re.match(rb"\x80[\x02-\x05](?!\x8a\nl\xfc\x9c)", source.head) is not None


def name_parts(source: InputFile) -> tuple[int, list[str]]:
    """The rank in a dump's name, and the other words, of which one may be the host."""
    stem = re.sub(
        r"(\.(json|pkl|pickle|gz|xz|zst|bz2|bin|dump|txt))+$", "", source.path.name, flags=re.IGNORECASE
    )
    for pattern in (r"rank[_\-]?(\d+)", r"(?:^|_)(\d+)(?=_|$)", r"(\d+)$"):
        if found := list(re.finditer(pattern, stem, re.IGNORECASE)):
            rest = stem[: found[-1].start()] + stem[found[-1].end() :]
            return json_fields.checked_rank(int(found[-1][1])), rest.strip("_-.").split("_")
    raise LaggardError("a dump's name must end in its rank, as in trace_12")


def read_dump(source: InputFile) -> Dump:
    data = json_fields.mapping(load_plain(source.whole()) if is_pickle(source) else source.json())
    if not data.keys() & {"entries", "pg_config", "pg_status"}:
        raise LaggardError("it is not a Flight Recorder dump")
    version = json_fields.text(data.get("version"))
    if (json_fields.integer(version.partition(".")[0]) or 0) > _KNOWN_MAJOR_VERSION:
        raise LaggardError(
            f"it is a dump of version {version[:20]}, and Laggard reads {_KNOWN_MAJOR_VERSION}.x"
        )
    listed = {
        json_fields.text(name): _members(json_fields.mapping(config).get("ranks"))
        for name, config in json_fields.mapping(data.get("pg_config")).items()
    }
    dump = Dump(name_parts(source)[0], {name: ranks for name, ranks in listed.items() if name and ranks})
    if dump.members and not any(dump.rank in ranks for ranks in dump.members.values()):
        raise LaggardError(f"its name says rank {dump.rank}, which is in none of its groups")
    names = _read_entries(json_fields.sequence(data.get("entries")), dump)
    _read_status(data.get("pg_status"), names, dump)
    return dump


def _members(listed: Any) -> tuple[int, ...]:
    return _parsed_members(listed) if isinstance(listed, str) else tuple(json_fields.rank_list(listed))


@lru_cache(maxsize=256)
def _parsed_members(listed: str) -> tuple[int, ...]:
    """Every dump lists the whole job again; they share one copy."""
    return tuple(json_fields.rank_list(listed))


def _read_entries(entries: list[Any], dump: Dump) -> dict[int, str]:
    """Fills in the counters, and returns the names of the groups by their local ids."""
    names: dict[int, str] = {}
    seen: dict[tuple[str, bool], dict[int, str]] = {}
    done: dict[tuple[str, bool], set[int]] = {}
    issued: dict[tuple[str, bool], dict[int, tuple[int, Any]]] = {}
    listed = list(map(json_fields.mapping, entries))
    # Coalesced operations share their numbers, and only the entry that ends them is ever completed.
    completed = {_numbers(entry) for entry in listed if entry.get("state") == "completed"}
    batches = {_numbers(entry) for entry in listed if entry.get("is_p2p") is True}
    for index, entry in enumerate(listed):
        group, collective_seq, p2p_seq = _numbers(entry)
        written = json_fields.text(entry.get("profiling_name"))
        p2p = entry.get("is_p2p") is True
        # The entry that ends a batch of sends and receives is not always marked as one of them.
        p2p |= written == "nccl:coalesced" and (group, collective_seq, p2p_seq) in batches
        seq = p2p_seq if p2p else collective_seq
        if not group or seq is None:
            continue
        if (local_id := json_fields.integer(entry.get("pg_id"))) is not None:
            names[local_id] = group
        on_host = written.startswith("gloo")
        issued.setdefault((group, p2p), {}).setdefault(seq, (index, entry.get("frames")))
        seen.setdefault((group, p2p), {}).setdefault(seq, written)
        if entry.get("retired") is True if on_host else _numbers(entry) in completed:
            done.setdefault((group, p2p), set()).add(seq)
        if p2p and collective_seq:
            dump.counters[group, False] = GroupCounters(collective_seq, collective_seq)
        dump.on_host, dump.last_group = on_host, group
        dump.time_ns = max(dump.time_ns, json_fields.integer(entry.get("time_created_ns")) or 0)
    for key, operations in seen.items():
        finished = done.get(key, set())
        # A device runs a group's collectives in order; sends and receives overtake each other.
        floor = -1 if key[1] or dump.on_host else max(finished, default=-1)
        waiting = [seq for seq in operations if seq > floor and seq not in finished]
        last = min(waiting) - 1 if waiting else max(operations)
        near = {
            seq: operation_name(name)
            for seq, name in operations.items()
            if abs(seq - last) < _OPERATIONS_KEPT
        }
        stacks = {
            seq: (index, _folded(frames))
            for seq, (index, frames) in issued[key].items()
            if last - _STACKS_KEPT < seq <= last + 1
        }
        dump.counters[key] = GroupCounters(max(operations), last, near, stacks)
    return names


def _numbers(entry: Mapping[str, Any]) -> tuple[str, int | None, int | None]:
    group = json_fields.text(next(iter(json_fields.sequence(entry.get("process_group"))), None))
    collective_seq = json_fields.integer(entry.get("collective_seq_id", entry.get("seq_id")))
    return group, collective_seq, json_fields.integer(entry.get("p2p_seq_id"))


def _folded(frames: Any) -> str:
    """A dump lists the innermost frame first, and may list C++ frames too."""
    texts = []
    for frame in map(json_fields.mapping, json_fields.sequence(frames)):
        file, line = json_fields.text(frame.get("filename")), json_fields.integer(frame.get("line")) or 0
        if file.endswith(".py"):
            texts.append(f"{file}:{json_fields.text(frame.get('name'))}:{line}".replace(";", ","))
    return sys.intern(";".join(reversed(texts[:_FRAMES_KEPT])))


def _read_status(status: Any, names: dict[int, str], dump: Dump) -> None:
    by_id = {
        json_fields.integer(key): json_fields.mapping(value)
        for key, value in json_fields.mapping(status).items()
    }
    ids = sorted(key for key in by_id if key is not None)
    names = {**_paired(ids, list(dump.members), names), **names}
    for local_id in ids:
        if (group := names.get(local_id)) is None:
            dump.unpaired += 1
        elif (group, False) not in dump.counters and (group, True) not in dump.counters:
            entered, finished = (
                max(0, json_fields.integer(by_id[local_id].get(f"last_{which}_collective")) or 0)
                for which in ("enqueued", "completed")
            )
            dump.status[group] = GroupCounters(entered, finished)
        elif (group, True) not in dump.counters:
            _count_only_started(dump.counters[group, False], by_id[local_id])


def _count_only_started(at: GroupCounters, status: Mapping[str, Any]) -> None:
    """A GPU that is stuck in a kernel has not entered the collectives that its host enqueued after it.

    NCCL knows which have started only with TORCH_NCCL_ENABLE_TIMING, and otherwise gives -1.
    """
    started = json_fields.integer(status.get("last_started_collective"))
    if started is not None and started > 0:
        at.entered = max(at.finished, min(at.entered, started))


def _paired(ids: list[int], groups: list[str], known: dict[int, str]) -> dict[int, str]:
    """Ids and numbered names both rise in the order that groups were made, so equal lists pair up."""
    if len(ids) == len(groups) and all(json_fields.integer(name) is not None for name in groups):
        pairs = dict(zip(ids, sorted(groups, key=int), strict=True))
        if all(pairs.get(local_id, name) == name for local_id, name in known.items()):
            return pairs
    return {} if DEFAULT_GROUP in known.values() else {0: DEFAULT_GROUP}
