"""The watchdog's own process. It imports no torch, and ends when its rank does."""

import json
import os
import re
import select
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from laggard.recorder.files import Files
from laggard.recorder.stacks.folding import Location, fold

# Counted in seconds during which both processes ran, so that a suspended job is not taken for a stuck one.
HELD_S = 3
MAX_BYTES = 1_000_000
_QUIET_MS = 300
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


def _status(pid: int) -> dict[str, str]:
    lines = Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines()
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def handled_signals(pid: int) -> set[int]:
    """Caught or ignored, also by a handler that Python does not know of."""
    status = _status(pid)
    mask = int(status["SigCgt"], 16) | int(status["SigIgn"], 16)
    return {bit + 1 for bit in range(mask.bit_length()) if mask >> bit & 1}


def thread_in_dump(dump: str, thread_id: int) -> list[Location]:
    """One thread's frames in faulthandler's text, innermost first."""
    block = next((text for text in dump.split("\n\n") if f"hread 0x{thread_id:016x} " in text), "")
    return [(_unescaped(file), _unescaped(name), int(line)) for file, line, name in _FRAME.findall(block)]


def _unescaped(text: str) -> str:
    return text.encode().decode("unicode_escape", errors="replace")


class RankWatcher:
    def __init__(self, pid: int, pipes: dict[str, int], dump_signal: int) -> None:
        self._pid, self._dump_signal = pid, dump_signal
        self._alive, self._dump = pipes.pop("alive"), pipes.pop("dump")
        self._signals = {descriptor: name for name, descriptor in pipes.items()}
        self._rank: dict[str, Any] | None = None
        self._files: Files | None = None

    def run(self) -> None:
        silent_s = 0
        while True:
            ready = _readable([self._alive, *self._signals], 1000)
            said = _read(self._alive)
            if said:
                self._follow(json.loads(said.splitlines()[-1]))
            for descriptor, name in self._signals.items():
                if _read(descriptor):
                    self._write_ending(name)
                    return
            if ready and not said:
                return
            is_stopped = not said and _status(self._pid)["State"][0] in "Tt"
            silent_s = 0 if said or is_stopped else silent_s + 1
            if silent_s == HELD_S:
                self._write_stack()

    def _follow(self, rank: dict[str, Any] | None) -> None:
        if rank != self._rank:
            self._rank, self._files = rank, None
            if rank:
                self._files = Files(
                    Path(rank["folder"]), f"{rank['name']}-watchdog", rank["stamp"], MAX_BYTES
                )

    def _write_ending(self, name: str) -> None:
        if self._rank and self._files:
            event = {"event": "crashed", "reason": "terminated", "message": f"Signal: {name}"}
            time_ns = self._rank["epoch_ns"] + time.monotonic_ns()
            self._files.append(
                "events", [event | {"time_ns": time_ns, "world_size": self._rank["world_size"]}]
            )

    def _write_stack(self) -> None:
        # Without its handler, which the script may have reset, the signal would kill the rank.
        if not (self._rank and self._files) or self._dump_signal not in handled_signals(self._pid):
            return
        # Linux hands it to the thread whose id is given, so no system call of the script's is interrupted.
        os.kill(self._rank["sampling_thread"], self._dump_signal)
        dump = b""
        while _readable([self._dump], _QUIET_MS if dump else 10 * _QUIET_MS) and (more := _read(self._dump)):
            dump += more
        frames = thread_in_dump(dump.decode(errors="replace"), self._rank["training_thread"])
        if stack := fold(frames, self._rank["script_folder"]):
            time_ns = self._rank["epoch_ns"] + time.monotonic_ns()
            self._files.append("stacks", [{"time_ns": time_ns, "stack": stack, "samples": 1}])


def _readable(descriptors: list[int], timeout_ms: int) -> bool:
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(timeout_ms))


def _read(descriptor: int) -> bytes:
    with suppress(BlockingIOError):
        return os.read(descriptor, 1 << 20)
    return b""


def main() -> None:
    # Slurm signals every process of a job, and the watchdog must outlast the rank.
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    # The rank is left with no child that it does not know of.
    if os.fork():
        os._exit(0)
    RankWatcher(**json.loads(sys.argv[2])).run()
