"""Runs each destination in a thread of its own, so that a slow one holds up no other."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict

from laggard.health.draft import DAY_S
from laggard.schema.alerts import Ledger
from laggard.schema.errors import LaggardError
from laggard.service.alerts.sending import Destination, destinations, send
from laggard.service.alerts.tracker import AlertTracker
from laggard.service.context import Service
from laggard.service.tasks import Task, every
from laggard.store import alerts

log = logging.getLogger(__name__)

_EVERY_S = 0.5
_LONGEST_WAIT_S = 60.0
_AFTER_ERROR_S = 5
_MOST_DESTINATIONS = 256


class Channel:
    """A message is stored before it is sent, and removed once it is accepted.

    So a kill loses none, and repeats only one that was on its way at that moment.
    """

    def __init__(
        self, service: Service, destination: Destination, clock: Callable[[], float] = time.time
    ) -> None:
        self.destination, self._service, self._clock = destination, service, clock
        stored = alerts.read_ledger(service.store, destination.id)
        self._saved = asdict(stored) if stored else None
        self._ledger = stored or Ledger(clock())
        self._tracker = AlertTracker(service, self._ledger, clock())
        self._wait_s, self._retry_s = 0.0, 0.0

    def tick(self, is_last: bool = False) -> None:
        dashboard = self._service.config.service.public_url or self._service.url
        self._tracker.update(self.destination.routes, dashboard, self._clock(), is_last)
        self._save()
        while self._ledger.outbox and (is_last or self._clock() >= self._retry_s):
            was_sent = self._send_first()
            self._save()
            if not was_sent:
                break

    def _send_first(self) -> bool:
        outbox, name, database = self._ledger.outbox, self.destination.name, self._service.store.path
        letter = outbox[0]
        try:
            send(self.destination, letter, database.with_name(f"{database.name}.alerts"))
        except LaggardError as error:
            self._wait_s = min(max(2 * self._wait_s, 1), _LONGEST_WAIT_S)
            self._retry_s = self._clock() + self._wait_s
            if letter.queued_s < self._clock() - DAY_S:
                log.error("%s: %s; giving up on %r after a day", name, error, outbox.pop(0).title)
            else:
                log.warning("%s: %s; trying again in %g s", name, error, self._wait_s)
                # The service may refuse only this one. Each alert's own messages stay in order.
                outbox.sort(key=lambda other: other.key == letter.key)
            return False
        log.info("%s: sent %r", name, outbox.pop(0).title)
        self._wait_s = 0.0
        return True

    def _save(self) -> None:
        if (ledger := asdict(self._ledger)) != self._saved:
            alerts.write_ledger(self._service.store, self.destination.id, ledger)
            self._saved = ledger


def alerts_task(service: Service) -> Task:
    channels: dict[str, Channel] = {}
    running: dict[str, Future[None]] = {}
    routes, wanted = None, {}

    def start_ticks(threads: ThreadPoolExecutor, is_last: bool = False) -> None:
        nonlocal routes, wanted
        if routes != (latest := service.config.alerts):
            routes, wanted = latest, {one.id: one for one in destinations(latest)}
        for name in {*channels, *wanted}:
            if name in running and not running[name].done():
                continue
            if name not in wanted:
                alerts.drop_ledger(service.store, name)
                del channels[name]
                continue
            channel = channels[name] = channels.get(name) or Channel(service, wanted[name])
            channel.destination = wanted[name]
            running[name] = threads.submit(_tick, channel, is_last)

    def task(stop: threading.Event) -> None:
        with ThreadPoolExecutor(_MOST_DESTINATIONS, "alerts") as threads:
            every(_EVERY_S, lambda: start_ticks(threads))(stop)
        # A server that stops when idle may have stored its findings since the last tick.
        with ThreadPoolExecutor(_MOST_DESTINATIONS, "alerts") as threads:
            start_ticks(threads, is_last=True)

    return task


def _tick(channel: Channel, is_last: bool) -> None:
    try:
        channel.tick(is_last)
    except Exception:
        log.exception("%s: the alerts could not be brought up to date", channel.destination.name)
        time.sleep(0 if is_last else _AFTER_ERROR_S)
