"""Marks every wait of a timed step on its timeline."""

import gc
import os
import threading
import weakref
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from laggard.recorder.clocks import Mark
from laggard.recorder.errors import count, guarded
from laggard.recorder.groups import Groups
from laggard.recorder.operators import Operator, Operators
from laggard.recorder.patches import Function, Patch, untraced
from laggard.recorder.timeline import Activity, Tally, Timeline

_PEERS = "time waits for peers, so steps have no `compute_ns`"
_INPUT = "time the data loader, so its waits count as compute"
_MARK = "time a wait"
_SYNCHRONIZING = (
    "torch.cuda:synchronize",
    "torch.cuda:Stream.synchronize",
    "torch.cuda:Event.synchronize",
    "torch.accelerator:synchronize",
)


class Probes:
    """Its hooks are in torch only while it follows a timeline."""

    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._thread = threading.get_ident()
        self._pid = os.getpid()
        self._followed: Timeline | None = None
        self._undo = ExitStack()
        self._installed = False
        self._failures_before = 0

        self._operators: Operators | None = None
        self._peer_patches = [
            Patch("torch.distributed:Work.wait", self._around_work_wait, _PEERS),
            Patch("torch:Future.wait", self._around_wait, _PEERS),
            # DDP sends buffers this way before each forward pass, and waits in C++.
            Patch("torch.distributed:_broadcast_coalesced", self._around_wait, _PEERS),
            Patch("torch.cuda:Stream.wait_event", self._around_stream_wait, _PEERS),
        ]
        self._gpu_patches = [
            Patch("torch.cuda:Event.wait", self._around_stream_wait, None),
            *(Patch(target, self._around_synchronize, None) for target in _SYNCHRONIZING),
        ]
        loading = partial(self._timed, "input")
        self._input_patches = [
            Patch("torch.utils.data.dataloader:DataLoader.__iter__", loading, _INPUT),
            Patch("torch.utils.data.dataloader:_BaseDataLoaderIter.__next__", loading, _INPUT),
        ]
        self._gc_callback = untraced(self._on_collection)
        self._gc_began: Mark | None = None
        self._forget_operations()

    def follow(self, timeline: Timeline | None) -> None:
        # A process that was forked before the job began may be a rank of its own.
        self._pid = os.getpid()
        if timeline is None:
            self._undo.close()
        elif self._followed is None:
            self._installed = bool(self._install(timeline.clock.on_gpu))
        self._followed, self._failures_before = timeline, count(_MARK)
        self._forget_operations()

    @property
    def _timeline(self) -> Timeline | None:
        """None in a forked child, which must neither make nor free a CUDA event."""
        return self._followed if os.getpid() == self._pid else None

    @property
    def saw_all_waits(self) -> bool:
        return self._installed and count(_MARK) == self._failures_before

    def _forget_operations(self) -> None:
        self._latest: Activity = "peers"
        self._latest_work: Any = None
        self._tallies_by_work: weakref.WeakKeyDictionary[Any, Tally] = weakref.WeakKeyDictionary()
        self._watched_backward = -1

    @guarded(_PEERS)
    def _install(self, on_gpu: bool) -> bool:
        gc.callbacks.append(self._gc_callback)
        self._undo.callback(gc.callbacks.remove, self._gc_callback)
        for patch in self._input_patches + self._gpu_patches * on_gpu:
            patch.apply(self._undo)
        self._operators = self._operators or Operators(self._around_collective, self._around_wait)
        self._operators.register(self._undo)
        return all(patch.apply(self._undo) for patch in self._peer_patches)

    def _is_training_thread(self) -> bool:
        # On a GPU the backward pass has its own thread. Others, such as a checkpoint writer, hold up nothing.
        return threading.get_ident() == self._thread or torch._C._current_graph_task_id() != -1

    @guarded(_MARK)
    def _begin(self) -> Mark | None:
        timeline = self._timeline
        return timeline.begin() if timeline and self._is_training_thread() else None

    @guarded(_MARK)
    def _end(self, activity: Activity, begin: Mark | None) -> None:
        if timeline := self._timeline:
            timeline.add(activity, begin)

    def _timed(self, activity: Activity, run: Function, /, *args: Any, **kwargs: Any) -> Any:
        begin = self._begin()
        try:
            return run(*args, **kwargs)
        finally:
            self._end(activity, begin)

    def _around_wait(self, run: Function, /, *args: Any, **kwargs: Any) -> Any:
        """A wait that does not name its operation is attributed to the latest one."""
        begin = self._begin()
        try:
            return run(*args, **kwargs)
        finally:
            self._end(self._latest, begin)

    def _around_work_wait(self, run: Function, work: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._timed(self._awaited(work) or "peers", run, work, *args, **kwargs)

    @guarded(_MARK)
    def _awaited(self, work: Any) -> Activity:
        if work is self._latest_work and self._timeline:
            self._latest_work = None
        return self._tallies_by_work.get(work, self._latest)

    def _around_stream_wait(self, run: Function, /, *args: Any, **kwargs: Any) -> Any:
        if self._may_wait_for_side_stream():
            return self._around_wait(run, *args, **kwargs)
        return run(*args, **kwargs)

    @guarded(_MARK)
    def _may_wait_for_side_stream(self) -> bool:
        """FSDP2 communicates on side streams, and then makes the compute stream wait for their events.

        If it is another stream that is told to wait, the two marks fall side by side and add nothing.
        """
        timeline = self._timeline
        if timeline is None or not timeline.has_overlap:
            return False
        return self._is_training_thread() and timeline.clock.on_compute_stream()

    def _around_synchronize(self, run: Function, /, *args: Any, **kwargs: Any) -> Any:
        """The first mark is stamped once the compute stream is empty, so only the wait for others counts."""
        timeline = self._timeline
        if timeline is not None and timeline.tallies:
            return self._around_wait(run, *args, **kwargs)
        return run(*args, **kwargs)

    def _around_collective(self, operator: Operator, run: Function, args: tuple[Any, ...]) -> Any:
        begin = self._begin()
        if begin is None:
            return run()
        tally = self._count(operator, args)
        result = run()
        if tally:
            self._expect_wait(tally, result)
            self._end(tally, begin)
        return result

    @guarded(_MARK)
    def _count(self, operator: Operator, args: tuple[Any, ...]) -> Tally | None:
        group = self._groups.of(dist.ProcessGroup.unbox(args[operator.group_at]))
        timeline = self._followed
        if group is None or timeline is None:
            return None
        local_peer = None if operator.peer_at is None else args[operator.peer_at]
        peer = None if local_peer is None else group.members[local_peer]
        tally = timeline.tallies.get((group.name, peer))
        if tally is None:
            seq = group.seq_of(operator.op, local_peer)
            tally = timeline.tallies[group.name, peer] = Tally(group.name, peer, seq, operator.op)
        tally.op = operator.op if tally.op == operator.op else "mixed"
        tally.count += 1
        tally.bytes += operator.bytes_in(args)
        return tally

    @guarded(_MARK)
    def _expect_wait(self, tally: Tally, result: Any) -> None:
        self._latest = tally
        boxed = result[-1] if isinstance(result, tuple) else result
        # While we hold this object, a Python caller gets the same one. Only one is held: it holds tensors.
        self._latest_work = None if boxed is None else dist.Work.unbox(boxed)
        if self._latest_work is not None:
            self._tallies_by_work[self._latest_work] = tally
        backward = torch._C._current_graph_task_id()
        if backward not in (-1, self._watched_backward):
            self._watched_backward = backward
            _after_backward(self._before_gradient_wait)

    @guarded(_MARK)
    def _before_gradient_wait(self) -> None:
        """DDP waits for gradients in C++, in a callback that it queues after its last all-reduce.

        That puts it after this callback, and before the one queued here.
        """
        _after_backward(partial(self._end, self._latest, self._begin()))

    @guarded("time garbage collection")
    def _on_collection(self, moment: str, details: dict[str, int]) -> None:
        timeline = self._timeline
        # The youngest generation is collected hundreds of times a step, in microseconds.
        if timeline is None or details["generation"] == 0:
            return
        if moment == "stop":
            timeline.add("gc", self._gc_began)
            self._gc_began = None
        elif timeline.clock.marks_any_thread or self._is_training_thread():
            self._gc_began = timeline.begin()


def _after_backward(callback: Function) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)
