"""One partition of the telemetry topic, as its worker processes it."""

import time

from laggard.kafka.broker import Topics
from laggard.kafka.checkpoints import Checkpoint, CheckpointWriter
from laggard.kafka.results import Progress, send_results
from laggard.kafka.routing import correction_in, is_end_of_input, is_misrouted, reroute, send_dead_letter
from laggard.kafka.sender import Sender
from laggard.kafka.telemetry import Record, decode
from laggard.service.worker.jobs import JobPipelines


class Partition:
    def __init__(
        self,
        number: int,
        topics: Topics,
        sender: Sender,
        jobs: JobPipelines,
        saved: Checkpoint,
        writer: CheckpointWriter,
    ) -> None:
        self.part = topics.telemetry.partition(number)
        self.next_offset = saved.next_offset
        self._topics, self._sender, self._jobs, self._writer = topics, sender, jobs, writer
        self._flush_offsets = saved.flush_offsets
        self._flushes_to_repeat = list(saved.flush_offsets)
        self._lost: range | None = None
        """Offsets that are gone. They are reported with the next messages, which show whose they were."""
        if self.next_offset:
            self._publish()  # A server with a new database learns how far we are.
        self._unsaved, self._saved_at = False, time.monotonic()

    def process(self, records: list[Record]) -> None:
        pending: list[Record] = []
        for record in records:
            self.next_offset = record.offset + 1
            ends_input = is_end_of_input(record)
            if is_misrouted(self._topics, record):
                reroute(self._sender, self._topics, record)
            elif correction := correction_in(record):
                self._jobs.adopt(correction)
            elif not ends_input:
                pending.append(record)
            if ends_input or (self._flushes_to_repeat and self.next_offset >= self._flushes_to_repeat[0]):
                self._take(pending)
                self._flush(ends_input)
                pending = []
        self._take(pending)
        if not self._flushes_to_repeat and self._flush_offsets[-1:] != [self.next_offset]:
            self._flush()

    def skip_lost(self, held: range) -> bool:
        """Whether the messages that come next are gone. If so, goes on from the nearest that is left."""
        nearest = min(max(self.next_offset, held.start), held.stop)
        if nearest == self.next_offset:
            return False
        self._lost = range(min(self.next_offset, nearest), max(self.next_offset, nearest))
        self.next_offset, self._flush_offsets, self._flushes_to_repeat = nearest, [], []
        if nearest == held.stop:
            self._flush()
        return True

    def skip_markers(self, position: int) -> None:
        """The end of a transaction has an offset and is no message, so it would pass for lag."""
        if position > self.next_offset and not self._flushes_to_repeat:
            self.next_offset = position
            self._publish()

    def pass_time(self, seconds: float) -> None:
        self._jobs.pass_time(seconds)
        if self._jobs.has_results:
            self._publish()

    def save(self, every_s: float) -> bool:
        """Call it only when the brokers have confirmed all results. Returns whether it wrote a checkpoint."""
        if (
            not self._unsaved
            or self._flushes_to_repeat
            or self._lost
            or time.monotonic() - self._saved_at < every_s
        ):
            return False
        self._writer.write(self._sender, self.next_offset, *self._jobs.checkpoint())
        self._flush_offsets, self._unsaved, self._saved_at = [], False, time.monotonic()
        return True

    def _take(self, records: list[Record]) -> None:
        decoded = decode(records)
        for record, reason in decoded.dead:
            send_dead_letter(self._sender, self._topics, record, reason)
            self._jobs.note(
                f"Messages that could not be read are in {self._topics.dead.name}, with the reasons."
            )
        self._jobs.ingest.dead_letters += len(decoded.dead)
        self._jobs.take(decoded)

    def _flush(self, ends_input: bool = False) -> None:
        """Runs the detectors on all that was taken, and publishes the results."""
        self._jobs.detect()
        if ends_input:
            self._jobs.end_of_input()
        if lost := self._lost:
            self._lost = None
            self._jobs.report_loss(
                f"lost {self._topics.telemetry.id} {self.part.partition} {lost.start}",
                f"Kafka no longer has offsets {lost.start:,} to {lost.stop - 1:,} of partition "
                f"{self.part.partition} of {self.part.topic}, so some telemetry may never be analysed.",
                "Raise the topic's retention, or keep a worker running.",
            )
        if self._flushes_to_repeat:
            self._flushes_to_repeat = [at for at in self._flushes_to_repeat if at > self.next_offset]
        else:
            self._flush_offsets.append(self.next_offset)
            if self._jobs.has_findings:
                self._writer.write_flush_offsets(self._sender, self._flush_offsets)
        self._publish()

    def _publish(self) -> None:
        results, heard = self._jobs.take_results()
        ingest, topic_id = self._jobs.ingest, self._topics.telemetry.id
        progress = Progress(
            topic_id, self.part.partition, self.next_offset, ingest.input, ingest.dead_letters, heard
        )
        send_results(self._sender, self._topics.results, results, progress)
        self._unsaved = True
