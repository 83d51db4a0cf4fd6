"""Which operations are unfinished, from the Flight Recorder that torch keeps anyway."""

import json
import os
import pickle
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from laggard.recorder.errors import count, failed, guarded
from laggard.recorder.groups import Group

# Listing the entries holds the GIL for about 0.1 s, so it is not done while a rank makes progress.
STUCK_BEATS = 2
ENTRIES = 2000
_TASK = "see unfinished collectives, so a hang may show only as a stall"
_OPS = {
    "all_?reduce": "all_reduce",
    "all_?gather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "all_?to_?all": "all_to_all",
}
# The release that gave gloo a Flight Recorder. Some earlier ones have NCCL's off by default.
_IS_OLD = torch.__version__ < "2.8"
_SIZE_VARIABLE = "TORCH_NCCL_TRACE_BUFFER_SIZE" if _IS_OLD else "TORCH_FR_BUFFER_SIZE"


def turn_on_flight_recorder() -> None:
    """Torch reads this when it makes its first NCCL group."""
    if _IS_OLD:
        os.environ.setdefault(_SIZE_VARIABLE, str(ENTRIES))


@dataclass
class Backlog:
    """Unfinished operations, oldest first. Their names are None unless the entries were listed."""

    collectives: list[str | None] = field(default_factory=list)
    p2p: list[str | None] = field(default_factory=list)


class Status(NamedTuple):
    """One group's last operations. `started` is -1 unless TORCH_NCCL_ENABLE_TIMING is set."""

    enqueued: int
    started: int
    completed: int


def op_name(title: str) -> str:
    """Ours for a title such as `nccl:_all_gather_base` or `nccl:send 0->3`."""
    name = title.partition(":")[2].partition(" ")[0].strip("_").lower()
    if name.endswith("barrier"):
        return "barrier"
    return next((op for pattern, op in _OPS.items() if re.match(pattern, name)), name)


class FlightRecorder:
    """One backend's. Its counters are cheap to read, and are kept by an id that only this process knows."""

    def __init__(self, backend: str) -> None:
        self._is_nccl = backend == "nccl"
        self._names: dict[str, str] = {}
        self._statuses: dict[str, Status] = {}
        self._still_beats = 0
        self._listed: dict[str, Backlog] | None = None

    @guarded(_TASK)
    def backlogs(self, groups: list[Group], is_overdue: bool) -> dict[str, Backlog]:
        """By torch's name for the group."""
        if _IS_OLD and not self._is_nccl:
            return {}
        if self._is_nccl and not hasattr(torch._C._distributed_c10d, "_dump_nccl_trace_json"):
            return self._without_counters(groups, is_overdue)
        self._note(self._read_statuses())
        self._check_enabled(groups)
        if self._is_nccl:
            self._learn_nccl_ids(groups)
        behind = {
            id_: s.enqueued - s.completed for id_, s in self._statuses.items() if s.enqueued != s.completed
        }
        is_stuck = bool(behind) and self._still_beats >= STUCK_BEATS
        # Only entries link gloo's ids to names. Groups are new early on, while there are few to list.
        has_new_id = not self._is_nccl and not self._statuses.keys() <= self._names.keys()
        if (is_stuck or has_new_id) and self._listed is None:
            self._names = dict.fromkeys(self._statuses, "") | self._names
            self._listed = self._backlogs_of(self._dump(entries=True))
        if self._listed is not None:
            return self._listed
        counts = {self._names.get(id_): unfinished for id_, unfinished in behind.items()}
        return {
            g.torch_name: self._estimate(g, counts[g.torch_name]) for g in groups if g.torch_name in counts
        }

    def last_started(self, group: Group, entered: int) -> int | None:
        """The last collective that the GPU has begun, if NCCL times them. The host may be far ahead of it."""
        status = self._status_of(group)
        if status is None or status.started < 0 or status.enqueued < entered or group.p2p_entered:
            return None
        return max(status.started, status.completed)

    def has_counted(self, group: Group, entered: int) -> bool:
        """Whether it knows of the group's latest collective."""
        if not self._is_nccl:
            return bool(self._statuses)
        status = self._status_of(group)
        return status is not None and (status.enqueued >= entered or entered == group.entered_at_last_p2p)

    def unfinished(self, group: Group) -> int:
        """How many collectives it has counted and not seen finish."""
        status = self._status_of(group)
        return 0 if status is None or group.p2p_entered else status.enqueued - status.completed

    def _status_of(self, group: Group) -> Status | None:
        ids = (id_ for id_, name in self._names.items() if name == group.torch_name)
        return next(filter(None, map(self._statuses.get, ids)), None)

    def _dump(self, *, entries: bool) -> Any:
        c10d = torch._C._distributed_c10d
        dump = c10d._dump_nccl_trace_json if self._is_nccl else c10d._dump_fr_trace_json
        # NCCL's completed entries are needed too, to tell which coalesced operations have finished.
        return json.loads(dump(includeCollectives=entries, onlyActive=not self._is_nccl))

    def _read_statuses(self) -> dict[str, Status]:
        return {
            id_: Status(
                enqueued=max(0, int(status["last_enqueued_collective"])),
                started=int(status.get("last_started_collective", -1)) if self._is_nccl else -1,
                completed=max(0, int(status["last_completed_collective"])),
            )
            for id_, status in (self._dump(entries=False).get("pg_status") or {}).items()
        }

    def _note(self, statuses: dict[str, Status]) -> None:
        if statuses == self._statuses:
            self._still_beats += 1
        else:
            self._statuses, self._still_beats, self._listed = statuses, 0, None

    def _check_enabled(self, groups: list[Group]) -> None:
        # A first operation is counted before it is recorded, while NCCL connects.
        has_worked = not self._statuses and any((group.entered() or 0) > 1 for group in groups)
        if has_worked and not count(_TASK):
            failed(_TASK, f"the Flight Recorder is off; set {_SIZE_VARIABLE}={ENTRIES}")

    def _without_counters(self, groups: list[Group], is_overdue: bool) -> dict[str, Backlog]:
        """Torch 2.4 can only list every entry, so that is done once, when the rank stands still."""
        issued = {group.torch_name: (group.entered() or 0) + group.p2p_entered for group in groups}
        self._names |= {name: name for name in issued}
        self._note({name: Status(count, -1, count) for name, count in issued.items()})
        if is_overdue and self._still_beats >= STUCK_BEATS and self._listed is None:
            self._listed = self._backlogs_of(pickle.loads(torch._C._distributed_c10d._dump_nccl_trace()))
        if self._listed is not None:
            return self._listed
        # Until then any of the latest may be unfinished. A heartbeat cannot take back that one has finished.
        return {
            g.torch_name: Backlog(
                [None] * min(g.entered() or 0, ENTRIES), [None] * min(g.p2p_entered, ENTRIES)
            )
            for g in groups
        }

    def _learn_nccl_ids(self, groups: list[Group]) -> None:
        # Listing entries queries CUDA events, which would break a healthy rank's CUDA graph capture.
        for group in groups:
            if (process_group := group.process_group()) is not None:
                backend = process_group._get_backend(torch.device("cuda"))
                self._names[str(backend.uid)] = group.torch_name

    def _backlogs_of(self, dump: Any) -> dict[str, Backlog]:
        # Coalesced operations share their numbers, and only the entry that ends them is ever completed.
        batches = defaultdict(list)
        for index, entry in enumerate(dump.get("entries", ())):
            name = self._names[str(entry["pg_id"])] = entry["process_group"][0]
            numbers = entry.get("collective_seq_id", index), entry.get("p2p_seq_id")
            batches[name, numbers if self._is_nccl else index].append(entry)
        backlogs: dict[str, Backlog] = {}
        for (name, _), entries in batches.items():
            # Gloo only ever retires an entry. NCCL also retires one that has timed out.
            if any(entry["state"] == "completed" if self._is_nccl else entry["retired"] for entry in entries):
                continue
            backlog = backlogs.setdefault(name, Backlog())
            operations = [
                entry for entry in entries if entry["profiling_name"] != "nccl:coalesced"
            ] or entries
            if operations[0]["is_p2p"]:
                backlog.p2p += [op_name(entry["profiling_name"]) for entry in operations]
            else:
                backlog.collectives.append(op_name(operations[0]["profiling_name"]))
        return backlogs

    def _estimate(self, group: Group, unfinished: int) -> Backlog:
        if not (self._is_nccl and group.p2p_entered):
            return Backlog(collectives=[None] * max(1, unfinished))
        # NCCL's counters here mix two sequences. They show only that the last operation is unfinished.
        return Backlog(p2p=[None]) if group.entered() == group.entered_at_last_p2p else Backlog([None])
