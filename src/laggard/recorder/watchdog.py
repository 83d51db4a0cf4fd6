"""Starts the watchdog process, which writes what this process cannot: its stack while the interpreter lock is
held, and the signal that kills it.

Both go through faulthandler's handlers, which are written in C. A Python handler would run only when the
training thread returns to the interpreter, so a hung rank would no longer die of SIGTERM.
`faulthandler.dump_traceback_later` is not used: it would cancel the script's own timer, and after SIGSTOP it
fires while Python runs, when reading the frames can crash the process.
"""

import faulthandler
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

from laggard.recorder.errors import guarded
from laggard.recorder.patches import Function, Patch
from laggard.recorder.watchdog_process import handled_signals

_ENDING_SIGNALS = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_START_TIMEOUT_S = 10
_MAIN = "import sys; sys.path.append(sys.argv[1]); import laggard.recorder.watchdog_process as w; w.main()"


class Watchdog:
    """It lasts as long as the process. Removing a handler would undo whatever the script installed since."""

    def __init__(self) -> None:
        # The process that starts a container is not killed by signals that it does not handle.
        taken = handled_signals(os.getpid())
        endings = [
            name for name in _ENDING_SIGNALS if getattr(signal, name) not in taken and os.getpid() != 1
        ]
        dump_signal = next(n for n in range(signal.SIGRTMAX - 2, signal.SIGRTMIN, -1) if n not in taken)
        # The reading ends stay open here too, so that a write never raises SIGPIPE.
        pipes = {name: os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC) for name in ("alive", "dump", *endings)}
        self._writing = {name: pipe[1] for name, pipe in pipes.items()}
        reading = {name: pipe[0] for name, pipe in pipes.items()}
        os.register_at_fork(after_in_child=self._disconnect)

        plan = json.dumps({"pid": os.getpid(), "pipes": reading, "dump_signal": dump_signal})
        subprocess.run(
            [sys.executable, "-I", "-S", "-c", _MAIN, str(Path(__file__).parents[2]), plan],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=list(reading.values()),
            start_new_session=True,
            timeout=_START_TIMEOUT_S,
            check=True,
        )
        faulthandler.register(dump_signal, self._writing["dump"], all_threads=True)
        for name in endings:
            # With `chain`, the signal then does what it would have done.
            faulthandler.register(getattr(signal, name), self._writing[name], all_threads=False, chain=True)
        self._registered = {dump_signal, *(getattr(signal, name) for name in endings)}
        self._unregister = faulthandler.unregister
        for target in ("faulthandler:register", "faulthandler:unregister"):
            Patch(target, self._hand_over, "leave faulthandler to the script", hidden=False).apply(
                ExitStack()
            )

    def _hand_over(self, original: Function, /, signum: int, *args: Any, **kwargs: Any) -> Any:
        """faulthandler has one slot for each signal, and installs no handler for a slot that is in use."""
        # Only the main thread may put a handler back.
        if signum in self._registered and threading.current_thread() is threading.main_thread():
            self._registered.remove(signum)
            handler = signal.getsignal(signum)
            self._unregister(signum)
            # That also took away any handler that the script has installed over ours.
            if handler not in (None, signal.SIG_DFL):
                signal.signal(signum, handler)
        return original(signum, *args, **kwargs)

    def tell(self, rank: dict[str, Any] | None) -> None:
        """Says that Python still runs, and where to write. None asks the watchdog to write nothing."""
        with suppress(OSError):
            os.write(self._writing["alive"], json.dumps(rank).encode() + b"\n")

    def _disconnect(self) -> None:
        """A forked child inherits the handlers, and its death is not the rank's."""
        nowhere = os.open(os.devnull, os.O_WRONLY)
        for descriptor in self._writing.values():
            os.dup2(nowhere, descriptor, inheritable=False)
        os.close(nowhere)
        self._writing = {"alive": self._writing["alive"]}


@cache
@guarded("start the watchdog, so a signal or a held interpreter lock leaves no trace")
def watchdog_of(pid: int) -> Watchdog | None:
    """One for each process. It needs Linux's /proc, and an interpreter that can be started again."""
    return Watchdog() if sys.platform == "linux" and not hasattr(sys, "frozen") else None
