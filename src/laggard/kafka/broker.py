"""Connections to the brokers, and the topics."""

import logging
import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from ssl import SSLCertVerificationError, SSLError
from typing import Any

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition, errors
from kafka.admin import ConfigResource

from laggard.kafka.fast_fetch import use_fast_fetch
from laggard.schema.config.kafka import KafkaConfig
from laggard.schema.errors import LaggardError
from laggard.schema.settings import parse_settings

_ENVIRONMENT_PREFIX = "LAGGARD_KAFKA_"
_ADDRESS = re.compile(r"([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?")
_TOPIC = re.compile(r"[A-Za-z0-9._-]{1,200}")
_HOUR_MS = 3_600_000


class BrokerError(LaggardError):
    """The brokers did not answer, or refused."""


class _Refusals(logging.Handler):
    last = ""

    def emit(self, record: logging.LogRecord) -> None:
        for error in record.args or ():
            if isinstance(error, errors.SaslAuthenticationFailedError):
                self.last = "the SASL user name or password was refused"
            elif isinstance(error, SSLCertVerificationError):
                self.last = f"its certificate is not trusted ({error.verify_message}); see kafka.ssl_cafile"


@dataclass(frozen=True)
class Topic:
    name: str
    id: str
    partitions: int
    max_message_bytes: int

    def partition(self, number: int) -> TopicPartition:
        return TopicPartition(self.name, number)

    def all_partitions(self) -> list[TopicPartition]:
        return [self.partition(number) for number in range(self.partitions)]


@dataclass(frozen=True)
class Topics:
    telemetry: Topic
    results: Topic
    state: Topic
    dead: Topic


class Broker:
    def __init__(self, addresses: str, topic: str, config: KafkaConfig) -> None:
        self.addresses = [address.strip() for address in addresses.split(",")]
        if not all(map(_ADDRESS.fullmatch, self.addresses)):
            # The value is not repeated, because a URL may hold a password.
            raise LaggardError("--kafka: give HOST:PORT, or several joined by commas")
        if not _TOPIC.fullmatch(topic):
            raise LaggardError(
                f"--topic {topic!r}: use up to 200 letters, digits, dots, dashes and underscores"
            )
        self.topic, self.group = topic, f"{topic}.workers"
        self.config = _with_environment(config)
        self._common = {
            "bootstrap_servers": self.addresses,
            "client_id": "laggard",
            "bootstrap_timeout_ms": self.retry_ms,
            # Agents that come back at different times after an outage look like silent nodes.
            "reconnect_backoff_max_ms": 1000,
            **_security(self.config),
        }

    @property
    def retry_ms(self) -> int:
        return round(self.config.retry_s * 1000)

    def __str__(self) -> str:
        return f"Kafka at {','.join(self.addresses)}"

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turns the client's errors into ours."""
        try:
            yield
        except (errors.KafkaTimeoutError, errors.KafkaConnectionError) as error:
            raise BrokerError(
                f"{self} does not answer ({error}). "
                f"Is it running, and does it speak {self.config.security_protocol}?"
            ) from None
        except (errors.KafkaError, SSLError) as error:
            raise BrokerError(f"{self}: {error}") from None

    @contextmanager
    def _connecting(self) -> Iterator[None]:
        """The client answers a wrong password or certificate with a timeout. Only its log has the cause."""
        logger, refusals = logging.getLogger("kafka.net"), _Refusals()
        logger.addHandler(refusals)
        try:
            with self.explained():
                yield
        except BrokerError:
            if refusals.last:
                raise BrokerError(f"{self}: {refusals.last}") from None
            raise
        finally:
            logger.removeHandler(refusals)

    def consumer(self, **settings: Any) -> KafkaConsumer:
        defaults = {
            "enable_auto_commit": False,
            "auto_offset_reset": "earliest",
            "allow_auto_create_topics": False,
            "metrics_enabled": False,
            "max_poll_records": 100_000,
            "max_partition_fetch_bytes": 8 << 20,
        }
        with self._connecting():
            consumer = KafkaConsumer(**self._common | defaults | settings)
        use_fast_fetch(consumer)
        return consumer

    def admin(self) -> KafkaAdminClient:
        with self._connecting():
            return KafkaAdminClient(**self._common)

    def producer(self) -> KafkaProducer:
        with self._connecting():
            return KafkaProducer(
                **self._common,
                allow_auto_create_topics=False,
                metrics_enabled=False,
                max_request_size=self.config.max_message_bytes + (1 << 16),
                max_block_ms=self.retry_ms,
                delivery_timeout_ms=self.retry_ms,
                request_timeout_ms=min(30_000, self.retry_ms // 2),
            )

    def telemetry_topic(self) -> Topic:
        """Producers need no right to any other topic."""
        return self._ensure([self.topic])[0]

    def topics(self) -> Topics:
        return Topics(*self._ensure(self.topic + end for end in ("", ".results", ".state", ".dead")))

    def orders_topic(self) -> Topic:
        """Only a managed emulator and its server make it."""
        return self._ensure([f"{self.topic}.orders"])[0]

    def _wanted(self) -> dict[str, tuple[int, dict[str, object]]]:
        """Each topic's partitions and settings."""
        config = self.config
        results: dict[str, object] = {"retention.ms": round(config.results_retention_hours * _HOUR_MS)}
        telemetry = {
            "retention.ms": round(config.retention_hours * _HOUR_MS),
            "message.timestamp.type": "LogAppendTime",
            # The broker then decompresses whatever a producer compressed, so no codec can stop a worker.
            "compression.type": "uncompressed",
        }
        # Only closed segments are compacted, and a new owner reads all that is left.
        state = {"cleanup.policy": "compact", "segment.bytes": 64 << 20, "segment.ms": _HOUR_MS}
        return {
            self.topic: (config.partitions, telemetry),
            f"{self.topic}.results": (1, results),
            f"{self.topic}.state": (config.partitions, state),
            f"{self.topic}.dead": (1, results),
            f"{self.topic}.orders": (1, results),
        }

    def _ensure(self, names: Iterable[str]) -> list[Topic]:
        """Makes those that are missing, and leaves the settings of the others alone."""
        names = list(names)
        deadline = time.monotonic() + self.config.retry_s
        with self.explained(), closing(self.admin()) as admin:
            while True:
                try:
                    found = {topic["name"]: topic for topic in admin.describe_topics(names)}
                    absent = [name for name in names if not _is_ready(found[name])]
                    if not absent:
                        return [self._describe(admin, found[name]) for name in names]
                    self._create(admin, absent)
                except errors.KafkaError as error:
                    # A broker that has just started refuses replicas until it has registered.
                    passing = errors.RetriableError | errors.InvalidReplicationFactorError
                    if not isinstance(error, passing) or time.monotonic() > deadline:
                        raise
                if time.monotonic() > deadline:
                    raise errors.KafkaTimeoutError(f"no leader for {', '.join(names)}")
                time.sleep(0.1)

    def _create(self, admin: KafkaAdminClient, names: list[str]) -> None:
        wanted = {
            name: {
                "num_partitions": partitions,
                "replication_factor": self.config.replication_factor,
                "configs": {key: str(value) for key, value in settings.items()},
            }
            for name, (partitions, settings) in self._wanted().items()
            if name in names
        }
        for answer in admin.create_topics(wanted, raise_errors=False)["topics"]:
            error = errors.for_code(answer["error_code"])
            if error not in (errors.NoError, errors.TopicAlreadyExistsError):
                raise error(f"cannot create the topic {answer['name']}: {answer['error_message']}")

    def _describe(self, admin: KafkaAdminClient, found: dict[str, Any]) -> Topic:
        name, key = found["name"], "max.message.bytes"
        answer = admin.describe_configs([ConfigResource("TOPIC", name, {key: None})], config_filter="all")
        limit = self.config.max_message_bytes
        if setting := answer["topic"].get(name, {}).get(key):  # Reading it needs a right of its own.
            limit = min(limit, int(setting["value"]))
        return Topic(name, f"{name}:{found['topic_id']}", len(found["partitions"]), limit)


def held_offsets(
    consumer: KafkaConsumer, parts: list[TopicPartition], timeout_ms: int
) -> dict[TopicPartition, range]:
    """The offsets that each partition holds now."""
    deadline = time.monotonic() + timeout_ms / 1000
    while True:
        try:
            firsts, ends = (
                consumer.beginning_offsets(parts, timeout_ms),
                consumer.end_offsets(parts, timeout_ms),
            )
            return {part: range(firsts[part], ends[part]) for part in parts}
        except KeyError as part:  # The client's way of saying that it knows only some of the leaders.
            if time.monotonic() > deadline:
                raise errors.KafkaTimeoutError(f"no leader for {part}") from None
            time.sleep(0.05)


def _is_ready(topic: dict[str, Any]) -> bool:
    return not topic["error_code"] and all(part["leader_id"] >= 0 for part in topic["partitions"])


def _with_environment(config: KafkaConfig) -> KafkaConfig:
    given = {key: os.environ.get(_ENVIRONMENT_PREFIX + key.upper()) for key in KafkaConfig.model_fields}
    merged = dict(config) | {key: value for key, value in given.items() if value}
    return parse_settings(KafkaConfig, merged, f"{_ENVIRONMENT_PREFIX}* in the environment")


def _security(config: KafkaConfig) -> dict[str, Any]:
    settings: dict[str, Any] = {"security_protocol": config.security_protocol}
    for key in ("ssl_cafile", "ssl_certfile", "ssl_keyfile"):
        if path := getattr(config, key):
            if not path.is_file():
                raise LaggardError(f"kafka.{key}: {path} is not a file")
            settings[key] = str(path)
    if config.ssl_password:
        settings["ssl_password"] = config.ssl_password.get_secret_value()
    if config.security_protocol.startswith("SASL"):
        if not (config.sasl_username and config.sasl_password):
            raise LaggardError(
                f"{config.security_protocol} needs kafka.sasl_username and kafka.sasl_password"
            )
        settings["sasl_mechanism"] = config.sasl_mechanism
        settings["sasl_plain_username"] = config.sasl_username
        settings["sasl_plain_password"] = config.sasl_password.get_secret_value()
    return settings


def read_to_end(broker: Broker, consumer: Any) -> Iterator[Any]:
    """What the consumer's partitions hold now, from its positions on."""
    with broker.explained():
        held = held_offsets(consumer, list(consumer.assignment()), broker.retry_ms)
        last_read = time.monotonic()
        while any((consumer.position(part, broker.retry_ms) or 0) < held[part].stop for part in held):
            for records in consumer.poll(200).values():
                yield from records
                last_read = time.monotonic()
            if time.monotonic() - last_read > broker.config.retry_s:
                raise BrokerError(f"{broker} sent nothing for {broker.config.retry_s:g} s")
