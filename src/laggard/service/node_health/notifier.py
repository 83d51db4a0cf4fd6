"""Sends the log's alerts to each webhook, in order and at least once."""

import logging
import time
from collections.abc import Callable

from laggard.health import webhooks
from laggard.health.draft import stable_id
from laggard.schema.config.policy import PolicyConfig
from laggard.schema.errors import LaggardError
from laggard.store import Store, health

log = logging.getLogger(__name__)

_LONGEST_WAIT_S = 300


class Notifier:
    """The log is the queue, and a cursor in the store says how far each webhook has got."""

    def __init__(self, store: Store, policy: PolicyConfig, clock: Callable[[], float] = time.time) -> None:
        self._store, self._clock = store, clock
        self._backoff: dict[str, tuple[float, float]] = {}
        self.use_policy(policy)

    def use_policy(self, policy: PolicyConfig) -> None:
        urls = [url.get_secret_value() for url in policy.webhooks]
        for url in urls:
            health.webhook_cursor(self._store, stable_id(url))
        self._mode, self._urls = policy.mode, urls

    def tick(self) -> None:
        for position, url in enumerate(self._urls, 1):
            failed_s, wait_s = self._backoff.get(url, (0, 0.5))
            if self._clock() < failed_s + wait_s:
                continue
            try:
                self._deliver(position, url)
            except LaggardError as error:
                self._backoff[url] = self._clock(), min(2 * wait_s, _LONGEST_WAIT_S)
                log.warning("webhook %d: %s; trying again in %g s", position, error, self._backoff[url][1])
            else:
                self._backoff.pop(url, None)

    def _deliver(self, position: int, url: str) -> None:
        name = stable_id(url)
        entries = health.entries_after(self._store, health.webhook_cursor(self._store, name))
        last = max(entries, default=0)
        for number, entry in entries.items():
            if entry.alert:
                try:
                    webhooks.send(url, webhooks.message(number, entry, self._mode))
                except webhooks.RefusedError as error:
                    log.warning("webhook %d refused the message on %r: %s", position, entry.reason, error)
            if entry.alert or number == last:
                health.move_webhook_cursor(self._store, name, number)
