"""Carries out one action, idempotently."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from laggard.health.commands import Commands, Finished, fill
from laggard.health.schedulers.base import Scheduler, SchedulerError
from laggard.health.schedulers.slurm import Slurm
from laggard.health.sweep.parse import parse_measurements
from laggard.schema.config.policy import PolicyConfig
from laggard.schema.errors import LaggardError
from laggard.schema.node_health import Action, Outcome, SweepReadings, SweepVerdict


@dataclass(frozen=True)
class Actuator:
    policy: PolicyConfig
    scheduler: Scheduler | None
    commands: Commands
    judge: Callable[[SweepReadings], Sequence[SweepVerdict]]

    def carry_out(self, action: Action) -> Outcome | None:
        """None while a command is still running."""
        try:
            if action.kind in ("drain", "resume"):
                return self._set_service(action)
            command = self._command_for(action)
            if not command and action.kind == "restart" and isinstance(self.scheduler, Slurm):
                return self.scheduler.requeue(action.job, action.others, action.evidence_s)
            if not command:
                return Outcome("failed", "its command is no longer in the configuration")
            finished = self.commands.run(action.id, fill(command, _placeholders(action)))
            return None if finished is None else self._outcome_of(action, finished)
        except (SchedulerError, OSError) as error:
            return Outcome("retry", str(error))
        except LaggardError as error:
            return Outcome("failed", str(error))

    def _set_service(self, action: Action) -> Outcome:
        if self.scheduler is None:
            return Outcome("done", "no scheduler is set, so only the exclude list and webhooks show it")
        if action.kind == "drain":
            return self.scheduler.drain(action.node, action.reason, action.overrule)
        return self.scheduler.resume(action.node)

    def _command_for(self, action: Action) -> Sequence[str]:
        if action.kind == "repair":
            return next((one.command for one in self.policy.repairs if one.name == action.repair), ())
        return self.policy.sweep.command if action.kind == "sweep" else self.policy.restart.command

    def _outcome_of(self, action: Action, finished: Finished) -> Outcome:
        if action.kind != "sweep":
            return Outcome("done" if finished.status == 0 else "failed", finished.summary)
        # A sweep passes on its measurements, not on an exit status of 0.
        readings = parse_measurements(finished.output, "its output")
        if readings.measurements:
            return Outcome("done", verdicts=tuple(self.judge(readings)))
        return Outcome("failed", f"it printed no measurements ({finished.summary})")


def _placeholders(action: Action) -> dict[str, str]:
    return {
        "id": action.id,
        "node": action.node,
        "job": action.job,
        "nodes": ",".join(filter(None, [action.node, *action.others])),
        "seconds": f"{action.seconds:.0f}",
    }
