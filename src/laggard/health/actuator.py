"""Carries out one action, idempotently."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from laggard.health.commands import Commands, Finished, fill
from laggard.health.schedulers.base import NO_COMMAND, Scheduler, SchedulerError
from laggard.health.sweep.parse import parse_measurements
from laggard.schema.config.policy import PolicyConfig
from laggard.schema.errors import LaggardError
from laggard.schema.node_health import Action, Outcome, SweepReadings, SweepVerdict


@dataclass(frozen=True)
class Actuator:
    policy: PolicyConfig
    scheduler: Scheduler | None
    commands: Commands | None
    judge: Callable[[SweepReadings], Sequence[SweepVerdict]]

    def carry_out(self, action: Action) -> Outcome | None:
        """None while it is under way."""
        try:
            if not (self.commands and (command := self._command_for(action))):
                return self._ask_scheduler(action)
            finished = self.commands.run(action.id, fill(command, _placeholders(action)))
            return None if finished is None else self._outcome_of(action, finished)
        except (SchedulerError, OSError) as error:
            return Outcome("retry", str(error))
        except LaggardError as error:
            return Outcome("failed", str(error))

    def cancel_all_but(self, action_ids: Collection[str]) -> None:
        if self.commands:
            self.commands.stop_all_but(action_ids)
        if self.scheduler:
            self.scheduler.cancel_all_but(action_ids)

    def _ask_scheduler(self, action: Action) -> Outcome | None:
        if self.scheduler is None:
            unsent = Outcome("done", "no scheduler is set, so only the exclude list and webhooks show it")
            return unsent if action.kind in ("drain", "resume") else NO_COMMAND
        outcome = self.scheduler.carry_out(action)
        if outcome and outcome.readings:
            return replace(outcome, verdicts=tuple(self.judge(outcome.readings)))
        return outcome

    def _command_for(self, action: Action) -> Sequence[str]:
        if action.kind == "repair":
            return next((one.command for one in self.policy.repairs if one.name == action.repair), ())
        return {"sweep": self.policy.sweep.command, "restart": self.policy.restart.command}.get(
            action.kind, ()
        )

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
