"""The server's end of the orders topic: a managed emulator as its scheduler."""

import logging
import threading
import time
from collections import deque
from collections.abc import Collection, Mapping
from contextlib import closing

from laggard.health.schedulers.base import Scheduler, SchedulerError
from laggard.kafka.broker import Broker, BrokerError
from laggard.kafka.orders import EmulatorOrder, EmulatorReport, OrdersTopic, ServerProgress
from laggard.planner.topology import load_fabric
from laggard.schema.errors import LaggardError
from laggard.schema.node_health import Action, Machine, Outcome
from laggard.schema.plans import Plan
from laggard.service.context import Service
from laggard.service.tasks import Task, every

log = logging.getLogger(__name__)

_POLL_S = 0.1


def emulator_task(service: Service, broker: Broker) -> Task:
    """Makes the emulator the server's scheduler. The task ticks when a report's telemetry is stored."""
    emulator = service.scheduler = RemoteEmulator(broker)
    status, fabric_is_given = service.status, service.network is not None
    arrivals: deque[tuple[float, EmulatorReport]] = deque()
    latest: EmulatorReport | None = None

    def follow() -> None:
        nonlocal latest
        if (report := emulator.read()) and report is not latest:
            if report.fabric and not fabric_is_given and report.fabric != (latest and latest.fabric):
                service.use_fabric(load_fabric(report.fabric))
            latest = report
            arrivals.append((time.time(), report))
        if status.caught_up and (done := [one for at_s, one in arrivals if at_s <= status.processed_until_s]):
            service.tick()
            emulator.acknowledge(done[-1])
            for _ in done:
                arrivals.popleft()

    def follow_while_reachable() -> None:
        try:
            if status.reachable:
                follow()
        except BrokerError as error:
            log.warning("%s; trying again", error)

    def task(stop: threading.Event) -> None:
        with closing(emulator):
            every(_POLL_S, follow_while_reachable)(stop)

    return task


class RemoteEmulator(Scheduler):
    """An order is sent unless the topic has it already, and its answer is looked up there."""

    applies_plans = True

    def __init__(self, broker: Broker) -> None:
        self._topic, self._lock = OrdersTopic(broker), threading.RLock()

    def read(self) -> EmulatorReport | None:
        """Returns the latest report."""
        with self._lock:
            self._topic.catch_up()
            return self._topic.book.report

    def acknowledge(self, report: EmulatorReport) -> None:
        with self._lock:
            self._topic.send(ServerProgress(report.now_s))

    def close(self) -> None:
        with self._lock:
            self._topic.close()

    def now_s(self) -> float:
        book = self._topic.book
        return book.report.now_s if book.report else book.start.epoch_ns / 1e9 if book.start else time.time()

    def checkpoints_s(self) -> Mapping[str, float]:
        report = self._topic.book.report
        return report.checkpoints_s if report else {}

    def machines(self) -> dict[str, Machine]:
        if (report := self._topic.book.report) is None:
            raise SchedulerError("no emulator has reported on this topic")
        return report.machines

    def carry_out(self, action: Action) -> Outcome | None:
        return self._answer_to(EmulatorOrder(action.id, action))

    def apply_plan(self, plan: Plan) -> Outcome | None:
        """A plan that was in force before is a new order, once another has replaced it."""
        with self._lock:
            plans = [order for order in self._topic.book.orders.values() if order.plan]
            if plans and plans[-1].id.startswith(f"{plan.id}/"):
                return self._answer_to(plans[-1])
            return self._answer_to(EmulatorOrder(f"{plan.id}/{len(plans)}", plan=plan.document()))

    def cancel_all_but(self, action_ids: Collection[str]) -> None:
        with self._lock:
            book = self._topic.book
            for key, order in list(book.orders.items()):
                if order.action and key not in action_ids and key not in book.answers:
                    self._answer_to(EmulatorOrder(f"{key}/cancel", cancels=key))

    def _answer_to(self, order: EmulatorOrder) -> Outcome | None:
        with self._lock:
            try:
                if order.id not in self._topic.book.orders:
                    self._topic.send(order)
            except BrokerError as error:
                raise SchedulerError(str(error)) from None
            except LaggardError as error:
                return Outcome("failed", str(error))
            return self._topic.book.answers.get(order.id)
