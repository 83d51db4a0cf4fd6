"""Which operations are unfinished, from the Flight Recorder that torch keeps anyway."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

import torch

from laggard.recorder.errors import count, failed, guarded
from laggard.recorder.groups import Group

# Listing the entries holds the GIL for about 0.1 s, so it is not done while a rank makes progress.
STUCK_BEATS = 2
_TASK = "see unfinished collectives, so a hang may show only as a stall"
_OPS = {
    "all_?reduce": "all_reduce",
    "all_?gather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "all_?to_?all": "all_to_all",
}


@dataclass
class Backlog:
    """Unfinished operations, oldest first. Their names are None unless the entries were listed."""

    collectives: list[str | None] = field(default_factory=list)
    p2p: list[str | None] = field(default_factory=list)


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
        self._counters: dict[str, tuple[int, int]] = {}
        self._still_beats = 0
        self._listed: dict[str, Backlog] | None = None

    @guarded(_TASK)
    def backlogs(self, groups: list[Group]) -> dict[str, Backlog]:
        """By torch's name for the group."""
        self._read_counters()
        if self._is_nccl:
            self._learn_nccl_ids(groups)
        behind = {id_: sent - done for id_, (sent, done) in self._counters.items() if sent != done}
        is_stuck = bool(behind) and self._still_beats >= STUCK_BEATS
        # Only entries link gloo's ids to names. Groups are new early on, while there are few to list.
        has_new_id = not self._is_nccl and not self._counters.keys() <= self._names.keys()
        if (is_stuck or has_new_id) and self._listed is None:
            self._names = dict.fromkeys(self._counters, "") | self._names
            self._listed = self._list_entries()
        if self._listed is not None:
            return self._listed
        counts = {self._names.get(id_): unfinished for id_, unfinished in behind.items()}
        return {
            g.torch_name: self._estimate(g, counts[g.torch_name]) for g in groups if g.torch_name in counts
        }

    def _dump(self, *, entries: bool) -> Any:
        c10d = torch._C._distributed_c10d
        dump = c10d._dump_nccl_trace_json if self._is_nccl else c10d._dump_fr_trace_json
        return json.loads(dump(includeCollectives=entries, onlyActive=True))

    def _read_counters(self) -> None:
        counters = {
            id_: (max(0, int(s["last_enqueued_collective"])), max(0, int(s["last_completed_collective"])))
            for id_, s in (self._dump(entries=False).get("pg_status") or {}).items()
        }
        if counters == self._counters:
            self._still_beats += 1
        else:
            self._counters, self._still_beats, self._listed = counters, 0, None

    def check_enabled(self, has_worked: bool) -> None:
        if has_worked and not self._counters and not count(_TASK):
            failed(_TASK, "the Flight Recorder is off; set TORCH_FR_BUFFER_SIZE=2000")

    def _learn_nccl_ids(self, groups: list[Group]) -> None:
        # Listing entries queries CUDA events, which would break a healthy rank's CUDA graph capture.
        for group in groups:
            if (process_group := group.process_group()) is not None:
                backend = process_group._get_backend(torch.device("cuda"))
                self._names[str(backend.uid)] = group.torch_name

    def _list_entries(self) -> dict[str, Backlog]:
        backlogs: dict[str, Backlog] = {}
        for entry in self._dump(entries=True).get("entries", ()):
            name = self._names[str(entry["pg_id"])] = entry["process_group"][0]
            # Gloo only ever retires an entry. NCCL also retires one that has timed out.
            if entry["state"] != "completed" if self._is_nccl else not entry["retired"]:
                backlog = backlogs.setdefault(name, Backlog())
                (backlog.p2p if entry["is_p2p"] else backlog.collectives).append(
                    op_name(entry["profiling_name"])
                )
        return backlogs

    def _estimate(self, group: Group, unfinished: int) -> Backlog:
        if not (self._is_nccl and group.p2p_entered):
            return Backlog(collectives=[None] * max(1, unfinished))
        # NCCL's counters here mix two sequences. They show only that the last operation is unfinished.
        return Backlog(p2p=[None]) if group.entered() == group.entered_at_last_p2p else Backlog([None])
