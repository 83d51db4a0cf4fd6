"""This rank's process groups, and what it has issued in each."""

import weakref
from collections import Counter, deque
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch.distributed as dist

from laggard.recorder.errors import guarded
from laggard.recorder.kinds import kind_of
from laggard.recorder.patches import Function, Patch

# Each method's operation, and where its peer stands among the arguments after the group.
_P2P_METHODS = {
    "send": ("send", 1),
    "recv": ("recv", 1),
    "recv_anysource": ("recv", None),
    # Gloo makes this barrier of sends and receives, and rank 0 issues more of them.
    "monitored_barrier": ("barrier", None),
}
_MAX_OPEN_P2P = 1024


class Group:
    """Holds its process group weakly, so that destroying one still frees its communicator."""

    def __init__(self, process_group: Any) -> None:
        self.process_group = weakref.ref(process_group)
        self.torch_name: str = process_group.group_name
        self.members: list[int] = dist.get_process_group_ranks(process_group)
        self.backend: str = process_group._get_backend_name()
        description = process_group.group_desc
        self.kind = kind_of(description)
        # Some versions of torch give one name to all the groups of a split.
        label = "group" if description in ("", "undefined") else description
        self.name = label if label == "default_pg" else f"{label}-{self.torch_name[:8]}-{self.members[0]}"

        self.p2p_entered = 0
        self.p2p_seqs: Counter[tuple[str, int | None]] = Counter()
        self.entered_at_last_p2p: int | None = None
        self._open_p2p: deque[tuple[str, weakref.ref[Any]]] = deque(maxlen=_MAX_OPEN_P2P)
        self._issuing: str | None = None
        self._p2p_in_counter = 0
        self._before_batch: tuple[int | None, int] | None = None

    @guarded("count collectives, so there are no heartbeats and no `collectives` rows")
    def entered(self) -> int | None:
        """Collectives issued since the group was made. The backend counts them anyway."""
        process_group = self.process_group()
        if before_batch := self._before_batch:
            return before_batch[0]
        if self._issuing or process_group is None:
            return self.entered_at_last_p2p
        return int(process_group._get_sequence_number_for_group()) - self._p2p_in_counter

    def seq_of(self, op: str, peer: int | None) -> int | None:
        """Of the operation being issued. Sends and receives count for each directed pair."""
        if peer is not None:
            return self.p2p_seqs[op, peer]
        entered = self.entered()
        return None if entered is None else entered + 1

    def begin_p2p(self, op: str, peer: int | None) -> None:
        self.entered_at_last_p2p = self.entered()
        self._issuing = op
        self.p2p_entered += 1
        self.p2p_seqs[op, peer] += 1

    @guarded("count sends and receives")
    def end_p2p(self, work: Any) -> None:
        op, self._issuing = self._issuing, None
        # Gloo's counter takes in sends and receives, in which healthy ranks differ.
        self._p2p_in_counter += (self.entered() or 0) - (self.entered_at_last_p2p or 0)
        if op and work is not None and self.backend == "gloo":
            self._open_p2p.append((op, weakref.ref(work)))

    def begin_batch(self) -> None:
        self._before_batch = self.entered(), self.p2p_entered

    @guarded("count sends and receives")
    def end_batch(self) -> None:
        """Some versions of torch count a coalesced batch of sends and receives as a collective."""
        before, self._before_batch = self._before_batch, None
        if before and self.p2p_entered > before[1]:
            self._p2p_in_counter += (self.entered() or 0) - (before[0] or 0)

    def open_p2p(self) -> list[str]:
        """The unfinished sends and receives that the Flight Recorder does not list, oldest first."""
        works = ((op, reference()) for op, reference in list(self._open_p2p))
        waiting = [op for op, work in works if work is not None and not work.is_completed()]
        return [*waiting, issuing] if (issuing := self._issuing) else waiting


class Groups:
    def __init__(self) -> None:
        self._by_name: dict[str, Group] = {}

    def watch(self, undo: ExitStack) -> None:
        for method, (op, peer_at) in _P2P_METHODS.items():
            around = partial(self._around_p2p, op, peer_at)
            Patch(f"torch.distributed:ProcessGroup.{method}", around, "count sends and receives").apply(undo)
        for method, mark in (("_start_coalescing", Group.begin_batch), ("_end_coalescing", Group.end_batch)):
            Patch(f"torch.distributed:ProcessGroup.{method}", partial(self._around_batch, mark), None).apply(
                undo
            )
        for target, note in (
            ("torch.nn.parallel:DistributedDataParallel.__init__", self._note_ddp),
            ("torch.distributed.device_mesh:DeviceMesh.__init__", self._note_mesh),
        ):
            Patch(target, partial(_then, note), "learn the kinds of groups").apply(undo)

    @guarded("describe a process group")
    def of(self, process_group: Any) -> Group | None:
        """None for a group of one rank, which never waits."""
        group = self._by_name.get(process_group.group_name)
        if group is None or group.process_group() is None:
            group = self._by_name[process_group.group_name] = Group(process_group)
        return group if len(group.members) > 1 else None

    @guarded("list the process groups")
    def live(self) -> list[Group]:
        made = list(dist.distributed_c10d._world.pg_group_ranks)
        return [group for each in made if isinstance(each, dist.ProcessGroup) and (group := self.of(each))]

    def known(self) -> list[Group]:
        """Destroyed groups too."""
        self.live()
        return [group for group in list(self._by_name.values()) if len(group.members) > 1]

    def _around_p2p(
        self, op: str, peer_at: int | None, original: Function, process_group: Any, *args: Any, **kwargs: Any
    ) -> Any:
        group = self.of(process_group)
        if group is None:
            return original(process_group, *args, **kwargs)
        group.begin_p2p(op, args[peer_at] if peer_at is not None and peer_at < len(args) else None)
        work = None
        try:
            work = original(process_group, *args, **kwargs)
            return work
        finally:
            group.end_p2p(work)

    def _around_batch(
        self, mark: Function, original: Function, process_group: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if group := self.of(process_group):
            mark(group)
        return original(process_group, *args, **kwargs)

    @guarded("learn the kinds of groups")
    def _note_ddp(self, model: Any) -> None:
        if group := self.of(model.process_group):
            group.kind = group.kind or "dp"

    @guarded("learn the kinds of groups")
    def _note_mesh(self, mesh: Any) -> None:
        # A dimension that spans the job takes the default group, whose description says nothing.
        for name, group_name in zip(
            mesh.mesh_dim_names or (), getattr(mesh, "_dim_group_names", ()), strict=False
        ):
            for group in self.live() or ():
                if group.torch_name == group_name:
                    group.kind = group.kind or kind_of(name)


def _then(note: Function, original: Function, instance: Any, *args: Any, **kwargs: Any) -> None:
    original(instance, *args, **kwargs)
    note(instance)
