"""Connects the recorder's parts to the lifecycle of the training process."""

import atexit
import ctypes
import multiprocessing
import os
import sys
import time
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any

import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from laggard.recorder import children, errors, frameworks
from laggard.recorder.attempt import RecordedAttempt
from laggard.recorder.backlog import turn_on_flight_recorder
from laggard.recorder.clocks import now_ns
from laggard.recorder.errors import guarded
from laggard.recorder.frameworks.hooks import Hooks
from laggard.recorder.identity import Identity
from laggard.recorder.marks import StepMarks
from laggard.recorder.options import Options
from laggard.recorder.patches import Function, Patch, untraced

_NOTHING_SEEN = "no process group and no step in this process or its children"


class Recorder:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._pid, self._started_s = os.getpid(), time.time()
        self._error_seen: tuple[int, int] | None = None
        self._settings: dict[str, object] = {}
        self._marks = StepMarks(lambda: self._attempt, self._restart)
        self.running = False
        turn_on_flight_recorder()
        with ExitStack() as undo:
            self._attempt = RecordedAttempt(options, self._settings)
            undo.callback(lambda: self._attempt.undo.close())
            undo.enter_context(register_optimizer_step_post_hook(untraced(self._after_optimizer_step)))
            for target, around, task in (
                ("sys:excepthook", self._around_excepthook, "record crashes"),
                ("torch.distributed:destroy_process_group", self._around_destroy, "time a crash"),
                (children.NEW_WORLD, self._around_new_world, "see init"),
            ):
                Patch(target, around, task).apply(undo)
            frameworks.watch(Hooks(self._marks, self._settings, lambda: self.running, undo), undo)
            children.stop_when_process_ends(undo)
            children.include(options.directory)
            undo.callback(children.exclude)
            atexit.register(self.stop)
            undo.callback(atexit.unregister, self.stop)
            self._undo = undo.pop_all()
        self.running = True
        os.register_at_fork(after_in_child=self._disown)
        if dist.is_initialized():
            self._join(dist.group.WORLD)

    def step(self, tokens: Any) -> None:
        self._marks.script_stepped(tokens)

    def phase(self, name: str) -> AbstractContextManager[None]:
        return self._attempt.steps.phases.labelled_by_script(name)

    def stop(self) -> None:
        """Called from `finally` or `except`, it records the exception in flight."""
        self._end(sys.exc_info()[1])

    @guarded("stop cleanly")
    def _end(self, error: BaseException | None) -> None:
        if not self.running:
            return
        self.running = False
        if isinstance(error, SystemExit):
            # torch.multiprocessing catches a child's exception, and exits with status 1.
            error = (error.__context__ or error) if error.code else None
        if isinstance(error, StopIteration):
            error = None
        seen_id, seen_ns = self._error_seen or (None, None)
        with self._undo:
            if not self._attempt.writer and self._is_worker_or_launcher():
                return
            if self._attempt.writer or error:
                self._attempt.end(error, seen_ns if seen_id == id(error) else None)
            else:
                errors.failed("record anything", _NOTHING_SEEN)

    def _is_worker_or_launcher(self) -> bool:
        """For a process that never trained. If so, its end is no rank's."""
        if os.getpid() != self._pid or multiprocessing.parent_process():
            return True
        with suppress(OSError):
            children_wrote = self._options.directory.stat().st_mtime >= self._started_s
            return children_wrote and "RANK" not in os.environ
        return False

    def _disown(self) -> None:
        """A forked data loader worker is not a rank. A process forked before the job began may become one."""
        if self.running and self._attempt.writer:
            self.running = False
            # Freeing a CUDA event or a c10d object aborts a child. The hooks therefore stay and do nothing,
            # and this extra reference keeps all that the recorder holds, even as the interpreter exits.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    @guarded("join the job")
    def _join(self, world: Any) -> None:
        children.exclude()
        self._next_attempt()
        self._attempt.join(Identity.agreed(world, self._options.directory))

    def _restart(self) -> None:
        if dist.is_initialized():
            self._join(dist.group.WORLD)
        else:
            self._next_attempt()
            self._attempt.join(Identity.from_environment().unused(self._options.directory))

    def _next_attempt(self) -> None:
        if self._attempt.writer:
            self._attempt.end(None)
            self._attempt = RecordedAttempt(self._options, self._settings)

    @guarded("record a step")
    def _after_optimizer_step(self, optimizer: Any, *_: Any) -> None:
        if self.running:
            self._marks.optimizer_stepped(optimizer)

    def _around_new_world(self, original: Function, world: Any) -> None:
        original(world)
        if self.running and world is not None:
            self._join(world)

    def _around_destroy(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        # Called from `finally`, this makes the peers fail before our own exception gets to the top.
        if error := sys.exc_info()[1]:
            self._error_seen = id(error), now_ns()
        return original(*args, **kwargs)

    def _around_excepthook(self, original: Function, kind: Any, error: BaseException, trace: Any) -> None:
        self._end(error)
        original(kind, error, trace)
