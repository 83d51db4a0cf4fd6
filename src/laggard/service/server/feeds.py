"""The two ways in which a server gets telemetry."""

from pathlib import Path

from laggard.kafka.broker import Broker
from laggard.pipeline import load_model
from laggard.service.context import Service
from laggard.service.doctor.collect import examine_followed, examine_topic
from laggard.service.managed.server_side import emulator_task
from laggard.service.server.folder_feed import FolderFeed
from laggard.service.server.kafka_feed import results_task
from laggard.service.server.learning import learning_task
from laggard.service.tasks import Task
from laggard.service.worker.consumer import worker_task


def kafka_feed(
    service: Service, addresses: str, topic: str, model: Path | None, until_idle_s: float | None
) -> list[Task]:
    broker, loaded = Broker(addresses, topic, service.config.kafka), load_model(model)
    topics = broker.topics()
    service.examine = lambda nodelist: examine_topic(broker, nodelist, service.store)
    return [
        worker_task(broker, topics, service.config, loaded),
        results_task(broker, topics, service, until_idle_s),
        learning_task(service, loaded),
        *([emulator_task(service, broker)] if service.config.policy.emulated else []),
    ]


def folder_feed(service: Service, folder: Path, model: Path | None, until_idle_s: float | None) -> list[Task]:
    service.examine = lambda nodelist: examine_followed(folder, nodelist)
    loaded = load_model(model)
    return [FolderFeed(folder, service, loaded, until_idle_s).run, learning_task(service, loaded)]
