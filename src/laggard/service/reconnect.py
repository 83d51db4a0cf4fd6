"""Keeps workers and servers running through a broker outage of any length."""

import logging
import threading
from collections.abc import Callable

from laggard.kafka.broker import Broker, BrokerError, Topics
from laggard.service.tasks import Task

log = logging.getLogger(__name__)

PROBE_TIMEOUT_MS = 3000
_PAUSE_S = 1.0


def reconnecting(broker: Broker, topics: Topics, session: Callable[[Topics, threading.Event], None]) -> Task:
    """After a failure, starts `session` again from what was last written, as after a crash."""

    def task(stop: threading.Event) -> None:
        current: Topics | None = topics
        while not stop.is_set():
            try:
                with broker.explained():
                    session(current or broker.topics(), stop)
            except BrokerError as error:
                log.warning("%s; trying again", error)
                current = None
                stop.wait(_PAUSE_S)

    return task
