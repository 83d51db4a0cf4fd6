"""A managed emulator on Kafka: it sends telemetry, and carries out a server's orders.

A round's report is on the topic before anything that its orders changed. An emulation is deterministic, so
after a crash the reported rounds are run again, in silence, and the cluster is as it was.
"""

import hashlib
import logging
import math
import time
import uuid
from contextlib import closing
from typing import Any

from laggard.kafka.broker import Broker
from laggard.kafka.orders import EmulatorOrder, EmulatorReport, EmulatorStart, OrdersTopic, Round
from laggard.kafka.publisher import Publisher
from laggard.schema.errors import LaggardError
from laggard.schema.node_health import Outcome
from laggard.schema.plans import Plan
from laggard.service.emulator_feed import batch_seconds, unique_suffix
from laggard.service.managed.cluster import ManagedCluster, with_default_spares
from laggard.sim import Emulation, Scenario

log = logging.getLogger(__name__)

# With no speed given, the emulator goes as fast as the server follows.
_UNPACED_ROUND_S, _MOST_AHEAD_S = 20.0, 60.0
_POLL_S = 0.05
_PATIENCE_S = 15


def obey_server(
    broker: Broker, publisher: Publisher, scenario: Scenario, speed: float | None, unique_jobs: bool
) -> None:
    with closing(OrdersTopic(broker)) as topic:
        _Emulator(topic, with_default_spares(scenario), unique_jobs).run(publisher, speed)


class _Emulator:
    def __init__(self, topic: OrdersTopic, scenario: Scenario, unique_jobs: bool) -> None:
        self._topic, self._start = topic, _next_start(topic, scenario, unique_jobs)
        self.cluster = ManagedCluster(Emulation(scenario, self._start.epoch_ns), self._start.suffix)
        topic.send(self._start)
        self._taken: set[str] = set()
        self._under_way: list[str] = []
        self._warned = False

    def run(self, publisher: Publisher, speed: float | None) -> None:
        cluster, emulation = self.cluster, self.cluster.emulation
        seconds = self._run_again()
        began_s, began_at_s = time.monotonic(), emulation.now_s
        while seconds is not None:
            quiet = emulation.quiet
            if speed and not quiet:
                time.sleep(
                    max(began_s + (emulation.now_s + seconds - began_at_s) / speed - time.monotonic(), 0)
                )
            reported_s = self._topic.book.report.now_s if self._topic.book.report else -math.inf
            for batch in cluster.advance(seconds):
                publisher.send(batch)
            publisher.flush()
            if quiet:
                began_s, began_at_s = time.monotonic(), emulation.now_s
            # Time jumps once no job runs, so the server must have had its say on the last report.
            if emulation.quiet or not speed:
                self._wait_for_server(reported_s - (0 if emulation.quiet else _MOST_AHEAD_S))
            elif time.monotonic() - began_s > _PATIENCE_S and not self._topic.book.diagnosed_s:
                self._warn()
            seconds = self._report(batch_seconds(speed) if speed else _UNPACED_ROUND_S)

    def _run_again(self) -> float | None:
        """Returns the length of the last round, whose telemetry may not all have been sent."""
        seconds: float | None = 0.0
        for past in self._topic.book.rounds:
            for _ in self.cluster.advance(seconds or 0):
                pass
            self._carry_out(past.taken)
            seconds = past.seconds
        if self._topic.book.rounds:
            log.info("resumes the unfinished run on this topic, %.0f s in", self.cluster.emulation.now_s)
        return seconds

    def _report(self, usual_s: float) -> float | None:
        self._read()
        cluster, book = self.cluster, self._topic.book
        taken = [key for key in book.orders if key not in self._taken]
        answers = self._carry_out(taken)
        for key, outcome in answers.items():
            log.info("%s", _describe(book.orders[key], outcome))
        seconds = cluster.next_round_s(usual_s, bool(taken or answers))
        self._topic.send(
            EmulatorReport(
                self._start.process,
                Round(taken, seconds),
                cluster.clock_s(),
                answers,
                cluster.scheduler.machines(),
                dict(cluster.scheduler.checkpoints_s()),
                self._fabric(),
            )
        )
        return seconds

    def _carry_out(self, taken: list[str]) -> dict[str, Outcome]:
        """Begins these orders, and returns the answers to all that have now ended."""
        scheduler, orders, answers = self.cluster.scheduler, self._topic.book.orders, {}
        self._taken.update(taken)
        for key in [*self._under_way, *taken]:
            order, outcome = orders[key], None
            if order.action:
                outcome = scheduler.carry_out(order.action)
            elif order.plan:
                outcome = scheduler.apply_plan(Plan.from_document(order.plan, f"order {key}"))
            else:
                if order.cancels in self._under_way:
                    self._under_way.remove(order.cancels)
                scheduler.cancel_all_but(self._under_way)
                outcome = Outcome("done", f"order {order.cancels} is cancelled")
            self._under_way = [other for other in self._under_way if other != key] + [key] * (not outcome)
            if outcome:
                answers[key] = outcome
        return answers

    def _wait_for_server(self, until_s: float) -> None:
        since_s, until_s = time.monotonic(), until_s if until_s >= self._start.epoch_ns / 1e9 else 0
        while self._topic.book.diagnosed_s < until_s:
            if time.monotonic() - since_s > _PATIENCE_S:
                self._warn()
            time.sleep(_POLL_S)
            self._read()

    def _read(self) -> None:
        self._topic.catch_up()
        if self._topic.book.start != self._start:
            raise LaggardError("another emulator has taken over this topic; give each its own --topic")

    def _warn(self) -> None:
        if not self._warned:
            log.warning('no server answers. It needs scheduler = "emulator" under [policy] in its --config')
        self._warned = True

    def _fabric(self) -> dict[str, Any] | None:
        settings = self.cluster.fabric_settings
        return None if settings.kind == "file" else settings.model_dump()


def _next_start(topic: OrdersTopic, scenario: Scenario, unique_jobs: bool) -> EmulatorStart:
    """Resumes an unfinished run of this scenario. A new run's clock starts after the last one's end."""
    book, process = topic.book, uuid.uuid4().hex
    digest = hashlib.sha256(
        f"{scenario.model_dump_json()} {scenario.plan and scenario.plan.id}".encode()
    ).hexdigest()
    if book.start and book.start.scenario == digest and book.report and book.report.round.seconds is not None:
        return EmulatorStart(process, digest, book.start.epoch_ns, book.start.suffix)
    epoch_ns = max(time.time_ns(), round((book.report.now_s + _MOST_AHEAD_S) * 1e9) if book.report else 0)
    return EmulatorStart(process, digest, epoch_ns, unique_suffix() if unique_jobs else "")


def _describe(order: EmulatorOrder, outcome: Outcome) -> str:
    what = f"{order.action.kind} {order.action.node or order.action.job}" if order.action else "plan"
    return outcome.detail if order.cancels else f"{what}: {outcome.detail or outcome.status}"
