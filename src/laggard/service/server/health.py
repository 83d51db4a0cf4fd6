"""When the health policy runs: on its timer, and at once for a finding that cannot wait."""

import logging
import threading
import time

from laggard.service.context import Service
from laggard.service.freshness import FRESH_S
from laggard.service.tasks import Task, every

log = logging.getLogger(__name__)

_LOOK_EVERY_S = 0.2
_WARN_EVERY_S = 60.0


def health_task(service: Service) -> Task:
    loop, status, warnings = service.health, service.status, _LagWarnings(service)
    tick_s, due_s = service.config.policy.tick_s, 0.0

    def tick_if_due() -> None:
        nonlocal due_s
        status.expire()
        if time.monotonic() >= due_s or service.alarm.is_set() or loop.can_resume(status.is_fresh):
            service.alarm.clear()
            due_s = time.monotonic() + tick_s
            loop.tick(status.is_fresh)
            warnings.update()

    def task(stop: threading.Event) -> None:
        every(min(tick_s, _LOOK_EVERY_S), tick_if_due)(stop)
        # A server that stops when idle may have stored its findings since the last tick.
        loop.tick(status.is_fresh)

    return task


class _LagWarnings:
    def __init__(self, service: Service) -> None:
        self._service, self._warned = service, False
        self._next_s = time.monotonic() + FRESH_S  # Every server starts behind.

    def update(self) -> None:
        text = self._service.lag_text()
        if text and time.monotonic() >= self._next_s:
            log.warning("%s", text)
            self._warned, self._next_s = True, time.monotonic() + _WARN_EVERY_S
        elif self._warned and not text:
            log.info("every job has caught up")
            self._warned, self._next_s = False, 0.0
