"""`laggard publish`, `worker` and `serve`."""

import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from laggard.cli.common import (
    DEFAULT_DB,
    ConfigOption,
    DbOption,
    DetectorOption,
    JsonFlag,
    ModelOption,
    plain,
    print_json,
    progress_bar,
    warn,
)
from laggard.cli.replay import FabricOption, HostsOption, JobOption, NodelistOption, PathsArgument
from laggard.schema.errors import LaggardError

if TYPE_CHECKING:
    from laggard.kafka.broker import Broker
    from laggard.kafka.publisher import Publisher
    from laggard.schema.tables import Batch

DEFAULT_TOPIC = "laggard"

_KAFKA = typer.Option("--kafka", metavar="BROKERS", help="HOST:PORT, or several joined by commas.")
KafkaOption = Annotated[str, _KAFKA]
MaybeKafkaOption = Annotated[str | None, _KAFKA]
TopicOption = Annotated[str, typer.Option("--topic", help="The telemetry topic; made if missing.")]


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return plain(super().format(record))


def start_logging() -> None:
    """Our own log, on standard error. The Kafka client's stays off: at some levels it holds credentials."""
    handler = logging.StreamHandler()
    handler.setFormatter(_PlainFormatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    for name, level in {"laggard": logging.INFO, "uvicorn": logging.WARNING}.items():
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(level)


def send_and_report(broker: "Broker", batches: "Iterable[Batch]", as_json: bool) -> None:
    with publishing(broker, as_json) as publisher:
        for batch in batches:
            publisher.send(batch)


@contextmanager
def publishing(broker: "Broker", as_json: bool) -> "Iterator[Publisher]":
    """Says at its end how much was sent."""
    from laggard.kafka.publisher import Publisher

    with Publisher(broker) as publisher:
        yield publisher
    if as_json:
        print_json({"topic": broker.topic, "rows": publisher.rows, "messages": publisher.messages})
    else:
        print(f"Sent {publisher.rows:,} rows to {broker.topic}, in {publisher.messages:,} messages.")


def publish(
    paths: PathsArgument,
    kafka: KafkaOption,
    topic: TopicOption = DEFAULT_TOPIC,
    job: JobOption = None,
    hosts: HostsOption = None,
    nodelist: NodelistOption = None,
    config: ConfigOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Send recordings and other tools' logs to Kafka, once.

    Example: laggard publish run/ --kafka 127.0.0.1:9092
    """
    from laggard.ingest import read_logs
    from laggard.ingest.live.rows import ends_last
    from laggard.kafka.broker import Broker
    from laggard.schema.config import load_config
    from laggard.schema.incidents import input_problems

    settings = load_config(config)
    broker = Broker(kafka, topic, settings.kafka)
    with (
        progress_bar() as on_progress,
        read_logs(paths, job, hosts, nodelist, on_progress, settings.log_rules) as logs,
    ):
        for line in input_problems(logs.report):
            warn(line)
        send_and_report(broker, ends_last(logs.batches()), as_json)


def worker(
    kafka: KafkaOption,
    topic: TopicOption = DEFAULT_TOPIC,
    config: ConfigOption = None,
    model: ModelOption = None,
    detector: DetectorOption = None,
) -> None:
    """Run one more detector process, on any machine. Workers share the jobs between them.

    Example: laggard worker --kafka kafka-1:9092
    """
    from laggard.detectors.users.loading import with_detectors
    from laggard.kafka.broker import Broker
    from laggard.pipeline import load_model
    from laggard.schema.config import load_config
    from laggard.service.reloading import hangups, reload_task
    from laggard.service.tasks import run_together, stop_on_signal
    from laggard.service.worker.consumer import worker_task

    settings = with_detectors(load_config(config), detector or ())
    broker = Broker(kafka, topic, settings.kafka)
    start_logging()
    with hangups() as hangup:
        task = worker_task(broker, broker.topics(), settings, load_model(model))
        with stop_on_signal() as stop:
            run_together([task, reload_task(hangup, config, detector or (), settings, None)], stop)


def serve(
    kafka: MaybeKafkaOption = None,
    follow: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Read the recordings in this folder as they grow.")
    ] = None,
    topic: TopicOption = DEFAULT_TOPIC,
    db: DbOption = DEFAULT_DB,
    host: Annotated[
        str,
        typer.Option(envvar="LAGGARD_HOST", help="The address to listen on. Any but loopback needs a token."),
    ] = "127.0.0.1",
    port: Annotated[
        int,
        typer.Option(
            min=0, max=65535, envvar="LAGGARD_PORT", help="The port to listen on; 0 takes a free one."
        ),
    ] = 8400,
    token_file: Annotated[
        Path | None, typer.Option(help="File with the token, made if missing. LAGGARD_TOKEN overrides it.")
    ] = None,
    until_idle: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS", min=0, help="After this long with no telemetry, process the rest and stop."
        ),
    ] = None,
    config: ConfigOption = None,
    model: ModelOption = None,
    detector: DetectorOption = None,
    fabric: FabricOption = None,
) -> None:
    """Watch running jobs, serve the dashboard, and send alerts.

    With neither --kafka nor --follow, it serves what is stored. SIGHUP reloads --config.

    Example: laggard serve --kafka 127.0.0.1:9092
    """
    from laggard.detectors.users.loading import with_detectors
    from laggard.fabric.clos import Clos
    from laggard.planner.topology import load_fabric
    from laggard.schema.config import load_config
    from laggard.service.address import own_token
    from laggard.service.context import Service
    from laggard.service.http.access import token_for
    from laggard.service.reloading import hangups, reload_task
    from laggard.service.server import run
    from laggard.service.server.feeds import folder_feed, kafka_feed
    from laggard.service.tasks import stop_on_signal
    from laggard.store import Store

    if kafka and follow:
        raise LaggardError("give --kafka or --follow, not both")
    if follow and not follow.is_dir():
        raise LaggardError(f"--follow {follow}: no such folder")
    if until_idle is not None and (math.isnan(until_idle) or not (kafka or follow)):
        raise LaggardError("--until-idle needs a number of seconds, and --kafka or --follow")
    settings = with_detectors(load_config(config), detector or ())
    token, token_file = token_for(host, token_file)
    network = load_fabric(fabric) if fabric else None
    switches = network if isinstance(network, Clos) else None
    start_logging()
    with hangups() as hangup, run.listen(host, port) as listener, Store.open(db) as store:
        access = (token, token_file) if token else own_token(db)
        service = Service(store, settings, *access, open_reads=not token, fabric=switches, network=network)
        feed = []
        if kafka:
            feed = kafka_feed(service, kafka, topic, model, until_idle)
        elif follow:
            feed = folder_feed(service, follow, model, until_idle)
        reloading = reload_task(hangup, config, detector or (), settings, service.use_config)
        with stop_on_signal() as stop:
            run.serve(service, listener, [*feed, reloading], stop)


def register(app: typer.Typer) -> None:
    for command in (publish, worker, serve):
        app.command()(command)
