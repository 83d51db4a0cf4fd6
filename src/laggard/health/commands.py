"""Runs the user's commands once each, even across a crash of the process that started them.

A command has a folder named for its action. It runs detached, under a small shell that holds the folder's
lock, notes that it has started, and leaves the exit status. Any later process can pick it up from there.
"""

import fcntl
import os
import re
import shutil
import signal
import subprocess
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from laggard.schema.errors import LaggardError

# The command reaches this script only as "$@", so the shell never reads it as code.
_SUPERVISOR = """
folder=$1; shift; trap : TERM
echo $$ >"$folder/started" || exit
(exec "$@") </dev/null >"$folder/output" 2>&1
echo $? >"$folder/ending" && mv "$folder/ending" "$folder/exit"
"""
_KILL_AFTER_S = 30
_OUTPUT_BYTES = 1 << 24


@dataclass(frozen=True)
class Finished:
    status: int | None
    """None if it started and then vanished, as when the machine goes down."""
    output: str = ""

    @property
    def summary(self) -> str:
        if self.status is None:
            return "the command was interrupted, and is not run twice"
        last_line = self.output.strip().rpartition("\n")[2][:300]
        return f"exit status {self.status}" + (f": {last_line}" if last_line else "")


def fill(template: Sequence[str], values: Mapping[str, str]) -> list[str]:
    """Replaces `{name}` in each argument. Other braces, and braces inside a value, stay as they are."""
    pattern = re.compile(r"\{(" + "|".join(values) + r")\}")
    filled = [pattern.sub(lambda found: values[found[1]], argument) for argument in template]
    for before, after in zip(template, filled, strict=True):
        if "\0" in after or (after.startswith("-") and not before.startswith("-")):
            raise LaggardError(f"{after!r} cannot be passed as a plain argument")
    return filled


class Commands:
    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._children: list[subprocess.Popen[bytes]] = []

    def run(self, action_id: str, arguments: Sequence[str]) -> Finished | None:
        """Starts the command if it has never started. None while it runs."""
        folder = self._folder / action_id
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "lock").open("wb") as lock:
            free = _try_lock(lock)
            if (folder / "exit").exists():
                return Finished(int((folder / "exit").read_text()), _tail(folder / "output"))
            if free and (folder / "started").exists():
                return Finished(None)
            if free:
                supervisor = ["/bin/sh", "-c", _SUPERVISOR, "laggard", str(folder), *arguments]
                quiet = subprocess.DEVNULL
                child = subprocess.Popen(
                    supervisor, stdin=lock, stdout=quiet, stderr=quiet, start_new_session=True
                )
                self._children.append(child)
        return None

    def stop_all_but(self, action_ids: Collection[str]) -> None:
        """Ends the commands of cancelled actions, and removes the folders of those that are over."""
        self._children = [child for child in self._children if child.poll() is None]
        for lock_file in list(self._folder.glob("*/lock")):
            folder = lock_file.parent
            if folder.name not in action_ids:
                with lock_file.open("wb") as lock:
                    over = _try_lock(lock) or (folder / "exit").exists()
                if over:
                    shutil.rmtree(folder, ignore_errors=True)
                else:
                    _stop(folder)


def _try_lock(lock: BinaryIO) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _stop(folder: Path) -> None:
    """The lock is held, so the process id is still our shell's. One just starting is stopped next time."""
    asked = folder / "stopping"
    with suppress(FileNotFoundError, ValueError, ProcessLookupError):
        group = int((folder / "started").read_text())
        if not asked.exists():
            os.killpg(group, signal.SIGTERM)
            asked.touch()
        elif time.time() - asked.stat().st_mtime > _KILL_AFTER_S:
            os.killpg(group, signal.SIGKILL)


def _tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _OUTPUT_BYTES, 0))
        return file.read().decode(errors="replace")
