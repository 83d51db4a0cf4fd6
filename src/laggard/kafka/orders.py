"""The orders topic: what a server asks of a managed emulator, and the emulator's answers.

It has one partition, so both sides see one order of events. Neither keeps anything else of their exchange:
after a crash, each reads the topic again.
"""

import logging
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from kafka.errors import KafkaError

from laggard.kafka.broker import Broker, read_to_end
from laggard.kafka.results import NewerFormatError, pack, unpack
from laggard.kafka.sender import Sender, room
from laggard.schema.errors import LaggardError
from laggard.schema.node_health import Action, Machine, Outcome
from laggard.schema.records import from_plain, to_plain

log = logging.getLogger(__name__)

FORMAT = 1


@dataclass(frozen=True)
class EmulatorStart:
    """An emulator takes over the topic. With the epoch of the last one, it resumes that run."""

    process: str
    scenario: str
    """A hash."""
    epoch_ns: int
    suffix: str
    """Of the jobs' names."""


@dataclass(frozen=True)
class EmulatorOrder:
    """It has one of the three."""

    id: str
    action: Action | None = None
    plan: dict[str, Any] | None = None
    cancels: str = ""


@dataclass(frozen=True)
class Round:
    """What an emulator did between two reports, and so all that it needs to do the same again."""

    taken: list[str]
    """The orders that it began."""
    seconds: float | None
    """How far it then moves on. None ends the run."""


@dataclass(frozen=True)
class EmulatorReport:
    """Sent after all telemetry up to `now_s`, and before any that the orders of its round have changed."""

    process: str
    round: Round
    now_s: float
    answers: dict[str, Outcome]
    machines: dict[str, Machine]
    checkpoints_s: dict[str, float]
    fabric: dict[str, Any] | None
    """The keys of `[fabric]`, unless the cabling is listed in a file."""


@dataclass(frozen=True)
class ServerProgress:
    """The server has diagnosed the telemetry up to this time, and has sent its orders."""

    now_s: float


Message = EmulatorStart | EmulatorOrder | EmulatorReport | ServerProgress
_KINDS: dict[bytes, type[Message]] = {
    b"start": EmulatorStart,
    b"order": EmulatorOrder,
    b"report": EmulatorReport,
    b"progress": ServerProgress,
}


@dataclass
class OrderBook:
    """The latest run on the topic."""

    start: EmulatorStart | None = None
    report: EmulatorReport | None = None
    """The latest."""
    rounds: list[Round] = field(default_factory=list)
    orders: dict[str, EmulatorOrder] = field(default_factory=dict)
    answers: dict[str, Outcome] = field(default_factory=dict)
    diagnosed_s: float = 0

    def after(self, message: Message) -> "OrderBook":
        if isinstance(message, EmulatorStart):
            if self.start is None or self.start.epoch_ns != message.epoch_ns:
                return OrderBook(message)
            self.start = message
        elif isinstance(message, EmulatorOrder):
            self.orders.setdefault(message.id, message)
        elif isinstance(message, ServerProgress):
            self.diagnosed_s = message.now_s
        elif self.start and message.process == self.start.process:
            self.report = message
            self.rounds.append(message.round)
            self.answers |= message.answers
        return self


class OrdersTopic:
    """One thread at a time may use it."""

    def __init__(self, broker: Broker) -> None:
        self._broker, self._topic = broker, broker.orders_topic()
        self._consumer, self._sender = broker.consumer(fetch_max_wait_ms=20), Sender(broker)
        self._consumer.assign(self._topic.all_partitions())
        self.book = OrderBook()
        self.catch_up()

    def catch_up(self) -> None:
        for record in read_to_end(self._broker, self._consumer):
            headers = dict(record.headers)
            try:
                if (version := int(headers.get("format") or 0)) > FORMAT:
                    raise NewerFormatError(
                        f"{record.topic} holds orders in format {version}: upgrade Laggard"
                    )
                message = from_plain(_KINDS[headers["kind"]], unpack(record.value))
            except (KeyError, ValueError) as error:
                log.warning("%s, offset %d, is no order or answer: %r", record.topic, record.offset, error)
            else:
                self.book = self.book.after(message)

    def send(self, message: Message) -> None:
        """Returns when the brokers have it, and the book has it and all before it."""
        kind = next(name for name, kind in _KINDS.items() if isinstance(message, kind))
        if len(value := pack(to_plain(message))) > room(self._topic):
            raise LaggardError(f"the {kind.decode()} has {len(value):,} bytes, over kafka.max_message_bytes")
        self._sender.send(self._topic, 0, None, value, {"format": b"%d" % FORMAT, "kind": kind})
        self._sender.flush()
        self.catch_up()

    def close(self) -> None:
        self._sender.close()
        with suppress(KafkaError):
            self._consumer.close(timeout_ms=1000)
