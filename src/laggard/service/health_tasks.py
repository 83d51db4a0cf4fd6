"""The health loop's place in a server: its two tasks and its metrics."""

import threading
from collections import Counter
from collections.abc import Iterator
from typing import get_args

from prometheus_client.core import GaugeMetricFamily, Metric

from laggard.schema.actions import State
from laggard.service.context import Service
from laggard.service.health_webhooks import Notifier
from laggard.service.running import Task, every
from laggard.store import health

_NOTIFY_EVERY_S = 1


def deciding(service: Service) -> Task:
    loop = service.health

    def task(stop: threading.Event) -> None:
        every(service.config.policy.tick_s, lambda: loop.tick(service.status.caught_up))(stop)
        # A server that stops when idle may have stored its findings since the last tick.
        loop.tick(service.status.caught_up)

    return task


def notifying(service: Service) -> Task:
    return every(_NOTIFY_EVERY_S, Notifier(service.store, service.config.policy).tick)


def health_metrics(service: Service) -> Iterator[Metric]:
    fleet = health.overview(service.store)
    states = Counter(node.state for node in fleet.nodes)
    family = GaugeMetricFamily("laggard_nodes", "Nodes, by state.", labels=["state"])
    for state in get_args(State):
        family.add_metric([state], states[state])
    yield family
    yield GaugeMetricFamily(
        "laggard_nodes_held", "Nodes that wait for a person.", sum(n.held for n in fleet.nodes)
    )
    yield GaugeMetricFamily("laggard_pending_actions", "Actions not yet done.", len(fleet.pending))
    yield GaugeMetricFamily("laggard_breaker_tripped", "1 until a person resets it.", fleet.breaker.tripped)
    yield GaugeMetricFamily(
        "laggard_scheduler_up", "0 if the last query of the scheduler failed.", service.health.scheduler_up
    )
