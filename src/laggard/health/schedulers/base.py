"""The scheduler interface. A node that someone else has drained is left alone."""

import os
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence

from laggard.schema.errors import LaggardError
from laggard.schema.node_health import Action, Machine, Outcome
from laggard.schema.plans import Plan

OWNER = "laggard"
NO_COMMAND = Outcome("failed", "its command is no longer in the configuration")
_TIMEOUT_S = 30
_REASON_CHARS = 200


class SchedulerError(LaggardError):
    """The scheduler refused, or did not answer. Nothing is known to have changed."""


class Scheduler(ABC):
    """What is asked twice is done once. An answer of None means: not yet, ask again."""

    applies_plans = False

    def __str__(self) -> str:
        return type(self).__name__

    @abstractmethod
    def machines(self) -> dict[str, Machine]: ...

    @abstractmethod
    def carry_out(self, action: Action) -> Outcome | None:
        """For the actions for which the user has given no command."""

    def apply_plan(self, plan: Plan) -> Outcome | None:
        return Outcome("failed", f"{self} applies no plans")

    def cancel_all_but(self, action_ids: Collection[str]) -> None:
        """Ends the work that it does for any other action."""
        return

    def now_s(self) -> float:
        """The clock of its nodes."""
        return time.time()

    def checkpoints_s(self) -> Mapping[str, float]:
        """When each job last saved, where it knows."""
        return {}


class DirectScheduler(Scheduler):
    """One that answers at once. `drain` and `resume` read the node's state before they write."""

    @abstractmethod
    def _drain(self, name: str, reason: str) -> None: ...

    @abstractmethod
    def _resume(self, name: str, machine: Machine) -> None: ...

    def carry_out(self, action: Action) -> Outcome | None:
        if action.kind == "drain":
            return self.drain(action.node, action.reason, action.overrule)
        return self.resume(action.node) if action.kind == "resume" else NO_COMMAND

    def drain(self, name: str, reason: str, overrule: bool = False) -> Outcome:
        # Only a name that the scheduler lists is sent to it, because `ALL` or `gpu[1-99]` would match many.
        machine = self.machines().get(name)
        if machine is None:
            return Outcome("failed", f"the scheduler has no node named {name!r}")
        if machine.drain == "ours":
            return Outcome("done", "it was drained already")
        if machine.drain == "theirs":
            if not overrule:
                return Outcome("theirs", machine.reason)
            reason = f"{reason} (adopted; it was: {machine.reason})"
        line = " ".join("".join(c if c.isprintable() else " " for c in reason).split())
        self._drain(name, line[:_REASON_CHARS])
        return Outcome("done", f"drained in {self}")

    def resume(self, name: str) -> Outcome:
        machine = self.machines().get(name)
        if machine is None:
            return Outcome("failed", f"the scheduler has no node named {name!r}")
        if machine.drain == "theirs":
            return Outcome("theirs", machine.reason)
        self._resume(name, machine)
        return Outcome("done", f"in service in {self}")


class CommandLineScheduler(DirectScheduler):
    def __init__(self, command: Sequence[str]) -> None:
        self._command = list(command)

    def _run(self, *arguments: str, environment: Mapping[str, str] | None = None) -> str:
        program = " ".join([*self._command, arguments[0]])
        try:
            done = subprocess.run(
                [*self._command, *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_TIMEOUT_S,
                env={**os.environ, **(environment or {})},
            )
        except subprocess.TimeoutExpired:
            raise SchedulerError(f"{program}: no answer within {_TIMEOUT_S} s") from None
        except OSError as error:
            raise SchedulerError(f"{program}: {error.strerror}") from None
        if done.returncode:
            last_line = (done.stderr.strip() or done.stdout.strip()).rpartition("\n")[2]
            raise SchedulerError(f"{program}: {last_line or f'exit status {done.returncode}'}")
        return done.stdout
