"""`/metrics`, for Prometheus. Every value is read when it is asked for."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import get_args

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from laggard.schema.findings import Kind, Verdict
from laggard.schema.kinds import KINDS
from laggard.schema.node_health import State
from laggard.schema.time_use import Breakdown, LostTime
from laggard.service.alerts.sending import destination_id
from laggard.service.context import Service
from laggard.service.http.access import ServiceDep
from laggard.store import alerts, health, stream

router = APIRouter()


def gauge(name: str, meaning: str, labels: list[str], samples: Iterable[tuple[list[str], float]]) -> Metric:
    family = GaugeMetricFamily(name, meaning, labels=labels)
    for label_values, value in samples:
        family.add_metric(label_values, value)
    return family


def _findings(service: Service) -> Iterator[Metric]:
    # Prometheus keeps `job` and `instance` for itself, so a training job's label is `job_name`.
    since_s = time.time() - service.config.service.alert_after_end_s
    findings = stream.alerting_findings(service.store, since_s, (k for k in KINDS if KINDS[k].stops_job))
    kinds = Counter(finding.kind for finding in findings)
    yield gauge(
        "laggard_open_findings",
        "Open findings of live jobs.",
        ["kind"],
        (([k], kinds[k]) for k in get_args(Kind)),
    )
    blamed = {(node, one.job, one.kind, one.cause, one.action) for one in findings for node in one.nodes}
    yield gauge(
        "laggard_node_blamed",
        "1 for each node that an open finding blames.",
        ["node", "job_name", "kind", "cause", "action"],
        ((list(labels), 1) for labels in sorted(blamed)),
    )
    slowdowns: dict[str, float] = {}
    for finding in findings:
        slowdowns[finding.job] = max(slowdowns.get(finding.job, 1.0), finding.job_slowdown or 1.0)
    yield gauge(
        "laggard_job_slowdown",
        "Step time over what it would be without the job's costliest open finding.",
        ["job_name"],
        (([job], slowdown) for job, slowdown in slowdowns.items()),
    )


def _jobs(service: Service) -> Iterator[Metric]:
    live = stream.live_jobs(service.store)
    verdicts = Counter(job.verdict for job in live)
    yield gauge(
        "laggard_jobs",
        "Jobs that have not ended, by verdict.",
        ["verdict"],
        (([verdict], verdicts[verdict]) for verdict in get_args(Verdict)),
    )
    yield gauge(
        "laggard_data_age_seconds",
        "Time since the last telemetry of a job that has not ended.",
        ["job_name"],
        (([job.job], max(0.0, time.time() - job.heard_s)) for job in live),
    )
    yield gauge(
        "laggard_job_behind",
        "1 while a job's results lag its telemetry, so that the policy does not act on its findings.",
        ["job_name"],
        (([job.job], not service.status.is_fresh(job.job)) for job in live),
    )


def _time_use(service: Service) -> Iterator[Metric]:
    live = {(job.job, job.attempt) for job in stream.live_jobs(service.store)}
    jobs = [
        job for job in service.store.jobs_named(name for name, _ in live) if (job.job, job.attempt) in live
    ]
    yield gauge(
        "laggard_step_part_seconds",
        "Mean time of a part of the step.",
        ["job_name", "part"],
        (sample for job in jobs for sample in _by_field(job.job, job.breakdown)),
    )
    yield gauge(
        "laggard_step_slowdown",
        "Step time over what it would be if every rank took the typical time.",
        ["job_name"],
        (([job.job], job.slowdown) for job in jobs if job.slowdown is not None),
    )
    yield gauge(
        "laggard_goodput",
        "Share of the wall time of all attempts that went on training at the healthy pace.",
        ["job_name"],
        (([job.job], job.goodput) for job in jobs if job.goodput is not None),
    )
    yield gauge(
        "laggard_lost_time_share",
        "Share of the wall time of all attempts that was lost.",
        ["job_name", "cause"],
        (sample for job in jobs for sample in _by_field(job.job, job.lost_time)),
    )


def _by_field(job: str, record: Breakdown | LostTime | None) -> list[tuple[list[str], float]]:
    values = asdict(record) if record else {}
    return [([job, name], value) for name, value in values.items() if value is not None]


def _feed(service: Service) -> Iterator[Metric]:
    read, status = service.store.input(), service.status
    yield GaugeMetricFamily("laggard_feed_up", "1 while the broker or the folder answers.", status.reachable)
    yield GaugeMetricFamily(
        "laggard_lag_messages", "Messages not yet processed and stored.", status.lag_messages
    )
    yield GaugeMetricFamily(
        "laggard_caught_up", "1 while verdicts keep up with the telemetry.", status.caught_up
    )
    yield CounterMetricFamily("laggard_rows", "Telemetry rows read.", read.rows)
    yield CounterMetricFamily("laggard_rejected_rows", "Rows that were not valid.", read.rejected_rows)
    yield CounterMetricFamily("laggard_late_rows", "Rows that came after their step closed.", read.late_rows)
    yield CounterMetricFamily("laggard_dead_letters", "Messages that could not be read.", status.dead_letters)


def _health(service: Service) -> Iterator[Metric]:
    fleet = health.load_fleet(service.store)
    states = Counter(node.state for node in fleet.nodes.values())
    states["healthy"] += health.node_count(service.store) - len(fleet.nodes)
    family = GaugeMetricFamily("laggard_nodes", "Nodes, by state.", labels=["state"])
    for state in get_args(State):
        family.add_metric([state], states[state])
    yield family
    yield GaugeMetricFamily(
        "laggard_nodes_held", "Nodes that wait for a person.", sum(n.held for n in fleet.nodes.values())
    )
    yield GaugeMetricFamily(
        "laggard_nodes_deferred",
        "Blamed nodes on which the policy has not decided, because of lag.",
        len(service.health.deferred_nodes),
    )
    yield GaugeMetricFamily("laggard_pending_actions", "Actions not yet done.", len(fleet.pending))
    yield GaugeMetricFamily(
        "laggard_breaker_tripped", "1 until a person resets it.", fleet.memory.breaker.tripped
    )
    yield GaugeMetricFamily(
        "laggard_scheduler_up", "0 if the last query of the scheduler failed.", service.health.scheduler_up
    )


def _alerts(service: Service) -> Iterator[Metric]:
    waiting = alerts.undelivered(service.store, map(destination_id, service.config.alerts))
    yield GaugeMetricFamily(
        "laggard_alerts_undelivered", "Messages that a destination has not accepted.", waiting
    )


SOURCES: list[Callable[[Service], Iterable[Metric]]] = [_findings, _jobs, _time_use, _feed, _health, _alerts]


@dataclass
class _Collector:
    service: Service

    def collect(self) -> Iterator[Metric]:
        for source in SOURCES:
            yield from source(self.service)


@router.get("/metrics")
def metrics(service: ServiceDep) -> Response:
    return Response(generate_latest(_Collector(service)), media_type=CONTENT_TYPE_PLAIN_0_0_4)
