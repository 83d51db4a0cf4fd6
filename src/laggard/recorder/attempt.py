"""One rank's part in one attempt of a job."""

import os
import re
import sys
import threading
import traceback
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import torch.distributed as dist

from laggard.recorder import comparison, errors
from laggard.recorder.clocks import EPOCH_NS, now_ns
from laggard.recorder.errors import guarded
from laggard.recorder.files import Row
from laggard.recorder.groups import Groups
from laggard.recorder.identity import Identity
from laggard.recorder.layout import gpu_columns
from laggard.recorder.options import Options
from laggard.recorder.probes import Probes
from laggard.recorder.sampling import StepSampler
from laggard.recorder.settings import setting_rows
from laggard.recorder.stacks.reports import StackReports
from laggard.recorder.stacks.sampler import StackSampler
from laggard.recorder.steps import Steps
from laggard.recorder.watchdog import watchdog_of
from laggard.recorder.writer import Writer

MAX_MESSAGE_CHARS = 2000
# A GPU's timings of the first timed step are read up to three steps later, and hosts are up to a step apart.
OFFER_AT_STEPS, COMPARE_AT_STEPS = 6, 8
# The messages of gloo and of NCCL's blocking wait. A data loader's or socket's timeout is the rank's own.
_COLLECTIVE_TIMEOUT = re.compile(r"Timed out waiting \d+ms for|collective operation timeout")


class RecordedAttempt:
    """From one `init_process_group` until the next, or until the process ends."""

    def __init__(self, options: Options, framework_settings: Mapping[str, object]) -> None:
        self._options, self._framework_settings = options, framework_settings
        self.undo = ExitStack()
        self._groups = Groups()
        self._groups.watch(self.undo)
        self._sampler = StepSampler(options.sample_every)
        self.steps = Steps(Probes(self._groups), self._sampler, self._send)
        self.undo.callback(self.steps.abandon)
        self.writer: Writer | None = None
        self._stacks: StackSampler | None = None
        self._is_terminated = False

    def join(self, who: Identity) -> Writer:
        self.writer = Writer(self._options, who, self._groups, self.steps)
        self._sample_stacks(self.writer)
        return self.writer

    @guarded("sample stacks")
    def _sample_stacks(self, writer: Writer) -> None:
        watchdog, script_folder = watchdog_of(os.getpid()), str(Path(sys.argv[0]).absolute().parent)
        rank = writer.destination | {
            "world_size": writer.who.world_size,
            "epoch_ns": EPOCH_NS,
            "script_folder": script_folder,
            "training_thread": self.steps.thread_id,
        }

        def alive() -> None:
            if watchdog:
                watchdog.tell(rank | {"sampling_thread": threading.get_native_id()})

        reports = StackReports(now_ns(), self._options.max_bytes)
        self._stacks = StackSampler(self.steps, reports, script_folder, writer.send, alive)

    def _joined(self) -> Writer:
        return self.writer or self.join(Identity.from_environment())

    def _send(self, table: str, rows: list[Row]) -> None:
        self._joined().send(table, rows)

    def end_step(self, tokens: int | None) -> None:
        writer = self._joined()
        if self.steps.count == 0:
            writer.gpu = gpu_columns() or {}
            self._send_settings(writer)
        self.steps.end(tokens, writer.who.world_size > 1, self._end_stacks)
        if self.steps.count in (OFFER_AT_STEPS, COMPARE_AT_STEPS):
            self._compare_with_peers(writer.who)

    def _end_stacks(self, step: int, end_ns: int, is_training: bool) -> None:
        if self._stacks:
            self._stacks.end_step(step, end_ns, is_training)

    def _send_settings(self, writer: Writer) -> None:
        """Once the script has imported its libraries and chosen its GPU."""
        backend = str(dist.get_backend()) if dist.is_initialized() else None
        writer.send("settings", setting_rows(writer.who, backend, self._framework_settings) or [])

    def _compare_with_peers(self, who: Identity) -> None:
        first = self.steps.first_timed
        if not (self._sampler.adapts and self._sampler.every > 1 and dist.is_initialized()):
            return
        if self.steps.count == OFFER_AT_STEPS and first:
            comparison.offer(who, first["compute_ns"] + first["input_ns"], first["duration_ns"])
        elif self.steps.count == COMPARE_AT_STEPS and comparison.some_differ(who):
            self._sampler.alert()

    def terminated(self, message: str) -> None:
        """Says at once that the rank was told to end, which it may not live to say later."""
        if self.writer and not self._is_terminated:
            self._is_terminated = True
            self.writer.send_event("crashed", message, reason="terminated")
            # What its signal handler does next would hide where the rank had been.
            self.writer.beats = False
            self._stop_sampling()

    def _stop_sampling(self) -> None:
        if self._stacks:
            self._stacks.close()
        if watchdog := watchdog_of(os.getpid()):
            watchdog.tell(None)

    def end(self, error: BaseException | None, error_ns: int | None = None) -> None:
        with self.undo:
            writer = self._joined()
            self._stop_sampling()
            if self.steps.count == 0:
                self._send_settings(writer)
            self.steps.finish()
            message = None if error is None else _describe(error)
            if isinstance(error, KeyboardInterrupt):
                self.terminated("Signal: SIGINT")
            if not self._is_terminated:
                writer.send_event("crashed" if message else "finished", message or errors.summary(), error_ns)
            writer.close(crashed=error is not None, timed_out=bool(_COLLECTIVE_TIMEOUT.search(message or "")))
            errors.log_summary()


def _describe(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"SystemExit: {error.code}"
    text = f"{type(error).__name__}: {error}"[:MAX_MESSAGE_CHARS]
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not re.search(r"[/\\](torch|laggard)[/\\]", frame.filename)]
    return f"{text} (at {theirs[-1].filename}:{theirs[-1].lineno})" if theirs else text
