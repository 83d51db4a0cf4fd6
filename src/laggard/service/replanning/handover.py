"""Gives a plan to the user's command, the webhook and the scheduler. Each takes one plan once."""

import json
from collections.abc import Callable
from pathlib import Path

from laggard.health import webhooks
from laggard.health.commands import Commands, fill
from laggard.health.schedulers.base import Scheduler, SchedulerError
from laggard.schema.config.policy import Replans
from laggard.schema.errors import LaggardError
from laggard.schema.node_health import Outcome
from laggard.schema.plans import Plan

Receiver = Callable[[Plan, str], Outcome | None]
"""Takes a plan and its reason. None means that it has not answered yet."""


class Handover:
    def __init__(self, config: Replans, scheduler: Scheduler | None, folder: Path) -> None:
        self._config, self._scheduler, self._folder = config, scheduler, folder.absolute()
        self._commands = Commands(folder)
        self.receivers: dict[str, Receiver] = {}
        if scheduler and scheduler.applies_plans:
            self.receivers["scheduler"] = self._to_scheduler
        if config.command:
            self.receivers["command"] = self._to_command
        if config.webhook:
            self.receivers["webhook"] = self._to_webhook

    def tidy(self) -> None:
        """Stops a command that was given up on, and removes the files of those that are over."""
        self._commands.stop_all_but(())

    def _to_scheduler(self, plan: Plan, reason: str) -> Outcome | None:
        try:
            return self._scheduler.apply_plan(plan) if self._scheduler else None
        except SchedulerError as error:
            return Outcome("retry", str(error))

    def _to_command(self, plan: Plan, reason: str) -> Outcome | None:
        file = self._folder / plan.id / "plan.json"
        try:
            if not file.exists():
                file.parent.mkdir(parents=True, exist_ok=True)
                file.with_suffix(".part").write_text(json.dumps(_document(plan, reason)))
                file.with_suffix(".part").replace(file)
            arguments = fill(self._config.command, {"plan": str(file), "id": plan.id})
            finished = self._commands.run(plan.id, arguments)
        except OSError as error:
            return Outcome("retry", str(error))
        except LaggardError as error:
            return Outcome("failed", str(error))
        return (
            None
            if finished is None
            else Outcome("done" if finished.status == 0 else "failed", finished.summary)
        )

    def _to_webhook(self, plan: Plan, reason: str) -> Outcome:
        url = self._config.webhook.get_secret_value() if self._config.webhook else ""
        try:
            webhooks.send(url, _document(plan, reason))
        except LaggardError as error:
            return Outcome("failed" if isinstance(error, webhooks.RefusedError) else "retry", str(error))
        return Outcome("done")


def _document(plan: Plan, reason: str) -> dict[str, object]:
    return plan.document() | {"reason": reason}
