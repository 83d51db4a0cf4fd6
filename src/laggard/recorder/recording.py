"""Connects the recorder's parts to the lifecycle of the training process."""

import atexit
import os
import re
import sys
import traceback
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from laggard.recorder import errors
from laggard.recorder.clocks import now_ns
from laggard.recorder.errors import guarded
from laggard.recorder.files import Row
from laggard.recorder.groups import Groups
from laggard.recorder.identity import Identity
from laggard.recorder.layout import gpu_columns
from laggard.recorder.options import Options
from laggard.recorder.patches import Function, Patch, untraced
from laggard.recorder.probes import Probes
from laggard.recorder.sampling import StepSampler
from laggard.recorder.steps import LeadOptimizer, Steps
from laggard.recorder.writer import Writer

MAX_MESSAGE_CHARS = 2000
# The messages of gloo and of NCCL's blocking wait. A data loader's or socket's timeout is the rank's own.
_COLLECTIVE_TIMEOUT = re.compile(r"Timed out waiting \d+ms for|collective operation timeout")
_NOTHING_SEEN = "no process group and no step in this process; if it spawns the ranks, call start() in each"


class RecordedAttempt:
    """From one `init_process_group` until the next, or until the process ends."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self.undo = ExitStack()
        self._groups = Groups()
        self._groups.watch(self.undo)
        self.steps = Steps(Probes(self._groups), StepSampler(options.sample_every), self._send)
        self.undo.callback(self.steps.abandon)
        self.writer: Writer | None = None

    def join(self, who: Identity) -> Writer:
        self.writer = Writer(self._options, who, self._groups, lambda: (self.steps.number, self.steps.phase))
        return self.writer

    def _joined(self) -> Writer:
        return self.writer or self.join(Identity.from_environment())

    def _send(self, table: str, rows: list[Row]) -> None:
        self._joined().send(table, rows)

    def end_step(self, tokens: int | None) -> None:
        writer = self._joined()
        if self.steps.number == 0:
            writer.gpu = gpu_columns() or {}
        self.steps.end(tokens, has_peers=writer.who.world_size > 1)

    def end(self, error: BaseException | None, error_ns: int | None = None) -> None:
        with self.undo:
            if self.writer is None and error is None:
                errors.failed("record anything", _NOTHING_SEEN)
                return
            writer = self._joined()
            self.steps.finish()
            message = None if error is None else _describe(error)
            if message is None:
                writer.send_event("finished", errors.summary())
            elif not isinstance(error, KeyboardInterrupt):
                # An interrupt is not a crash, and "finished" would hide the hang that led someone to send it.
                writer.send_event("crashed", message, error_ns)
            writer.close(crashed=error is not None, timed_out=bool(_COLLECTIVE_TIMEOUT.search(message or "")))
            errors.log_summary()


class Recorder:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._lead = LeadOptimizer()
        self._marked_by_hand = False
        self._error_seen: tuple[int, int] | None = None
        with ExitStack() as undo:
            self._attempt = RecordedAttempt(options)
            undo.callback(lambda: self._attempt.undo.close())
            undo.enter_context(register_optimizer_step_post_hook(untraced(self._after_optimizer_step)))
            for target, around, task in (
                ("sys:excepthook", self._around_excepthook, "record crashes"),
                ("torch.distributed:destroy_process_group", self._around_destroy, "time a crash"),
                ("torch.distributed.distributed_c10d:_update_default_pg", self._around_new_world, "see init"),
            ):
                Patch(target, around, task).apply(undo)
            atexit.register(self.stop)
            undo.callback(atexit.unregister, self.stop)
            self._undo = undo.pop_all()
        self.running = True
        os.register_at_fork(after_in_child=self._disown)
        if dist.is_initialized():
            self._join(dist.group.WORLD)

    def step(self, tokens: Any) -> None:
        first_call, self._marked_by_hand = not self._marked_by_hand, True
        # The optimizer has ended this step already, before we knew that the script would.
        if not (first_call and self._attempt.steps.number):
            self._attempt.end_step(None if tokens is None else _token_count(tokens))

    def phase(self, name: str) -> AbstractContextManager[None]:
        return self._attempt.steps.labelled(name)

    def stop(self) -> None:
        """Called from `finally` or `except`, it records the exception in flight."""
        self._end(sys.exception())

    @guarded("stop cleanly")
    def _end(self, error: BaseException | None) -> None:
        if not self.running:
            return
        self.running = False
        if isinstance(error, StopIteration) or (isinstance(error, SystemExit) and not error.code):
            error = None
        seen_id, seen_ns = self._error_seen or (None, None)
        with self._undo:
            self._attempt.end(error, seen_ns if seen_id == id(error) else None)

    @guarded("leave a forked process")
    def _disown(self) -> None:
        """A forked data loader worker is not a rank. A process forked before the job began may become one."""
        if self.running and self._attempt.writer:
            self.running = False
            self._undo.close()

    @guarded("join the job")
    def _join(self, world: Any) -> None:
        if self._attempt.writer:
            self._attempt.end(None)
            self._attempt = RecordedAttempt(self._options)
        self._attempt.join(Identity.agreed(world, self._options.directory))

    @guarded("record a step")
    def _after_optimizer_step(self, optimizer: Any, *_: Any) -> None:
        if not self._marked_by_hand and self._lead.leads(optimizer):
            self._attempt.end_step(None)

    def _around_new_world(self, original: Function, world: Any) -> None:
        original(world)
        if world is not None:
            self._join(world)

    def _around_destroy(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        # Called from `finally`, this makes the peers fail before our own exception gets to the top.
        if error := sys.exception():
            self._error_seen = id(error), now_ns()
        return original(*args, **kwargs)

    def _around_excepthook(self, original: Function, kind: Any, error: BaseException, trace: Any) -> None:
        self._end(error)
        original(kind, error, trace)


@guarded("count tokens")
def _token_count(tokens: Any) -> int:
    if getattr(tokens, "is_cuda", False):
        raise TypeError("reading a tensor on the GPU would synchronise; pass an int")
    return int(tokens)


def _describe(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"SystemExit: {error.code}"
    text = f"{type(error).__name__}: {error}"[:MAX_MESSAGE_CHARS]
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not re.search(r"[/\\](torch|laggard)[/\\]", frame.filename)]
    return f"{text} (at {theirs[-1].filename}:{theirs[-1].lineno})" if theirs else text
