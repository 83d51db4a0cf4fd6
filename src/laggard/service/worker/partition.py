"""One partition of the telemetry topic, as its worker processes it."""

import time
from collections import deque

from laggard.kafka.broker import Topics
from laggard.kafka.checkpoints import Checkpoint, CheckpointWriter, Flush
from laggard.kafka.results import Progress, send_results
from laggard.kafka.routing import correction_in, is_end_of_input, is_misrouted, reroute, send_dead_letter
from laggard.kafka.sender import Sender
from laggard.kafka.telemetry import Decoded, Record, decode
from laggard.service.worker.inbox import Inbox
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
        self._flushes, self._to_repeat = saved.flushes, deque(saved.flushes)
        self._lost: range | None = None
        """Offsets that are gone. They are reported with the next messages, which show whose they were."""
        self._waiting_from = dict.fromkeys(jobs.inboxes, 0)
        """For each job whose rows wait, an offset before them."""
        self._overdue_s: dict[str, float] = {}
        self._had_defects = False
        self._unsaved, self._saved_at = False, time.monotonic()
        self._unpublished = self.next_offset > 0  # A server with a new database learns how far we are.
        self._repeat_flushes()

    @property
    def inboxes(self) -> dict[str, Inbox]:
        """Of the jobs that may be given a turn. None may, until the last owner's have been repeated."""
        return {} if self._to_repeat else self._jobs.inboxes

    def is_routine(self, records: list[Record]) -> bool:
        """Whether they are all telemetry, and can be decoded together with that of other partitions."""
        return not (self._to_repeat or self._had_defects) and all(
            record.key and not is_misrouted(self._topics, record) for record in records
        )

    def process(self, records: list[Record], decoded: Decoded | None = None) -> None:
        """Puts the rows in their jobs' inboxes. Routine records may have been `decoded` already."""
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
            if ends_input or (self._to_repeat and self.next_offset >= self._to_repeat[0].offset):
                self._take(pending)
                pending = []
                if ends_input:
                    self._jobs.end_of_input()
                self._repeat_flushes()
        self._take(pending, decoded)
        self._report_loss()

    def run(self, job: str | None) -> None:
        """Gives the job its turn, or else all. A finding is published at once."""
        self._jobs.detect(None if job is None else [job])
        self._flushes.append(Flush(self.next_offset, job))
        self._unsaved = self._unpublished = True
        if self._jobs.has_findings:
            self.publish()

    def report_overdue(self, overdue_s: dict[str, float]) -> None:
        self._unpublished |= overdue_s != self._overdue_s
        self._overdue_s = overdue_s

    def publish(self) -> None:
        """The results so far and how far they reach, if there is anything new."""
        if not (self._unpublished or self._jobs.has_results):
            return
        if self._jobs.has_findings and not self._to_repeat:
            self._writer.write_flushes(self._sender, self._flushes)
        inboxes = self._jobs.inboxes
        self._waiting_from = {
            job: offset for job, offset in self._waiting_from.items() if job in inboxes and inboxes[job].rows
        }
        results, heard = self._jobs.take_results()
        progress = Progress(
            self._topics.telemetry.id,
            self.part.partition,
            min(self._waiting_from.values(), default=self.next_offset),
            self._jobs.input,
            self._jobs.ingest.dead_letters,
            heard,
            self.next_offset,
            self._overdue_s,
        )
        send_results(self._sender, self._topics.results, results, progress)
        self._unsaved, self._unpublished = self._unsaved or bool(results), False

    def skip_lost(self, held: range) -> bool:
        """Whether the messages that come next are gone. If so, goes on from the nearest that is left."""
        nearest = min(max(self.next_offset, held.start), held.stop)
        if nearest == self.next_offset:
            return False
        self._lost = range(min(self.next_offset, nearest), max(self.next_offset, nearest))
        self.next_offset, self._flushes, self._to_repeat = nearest, [], deque()
        if nearest == held.stop:
            self._report_loss()
        return True

    def skip_markers(self, position: int) -> None:
        """The end of a transaction has an offset and is no message, so it would pass for lag."""
        if position > self.next_offset:
            self.next_offset, self._unsaved, self._unpublished = position, True, True
            self._repeat_flushes()

    def pass_time(self, seconds: float) -> None:
        if not self._to_repeat:
            self._jobs.pass_time(seconds)

    def save(self, every_s: float) -> bool:
        """Call it only when the brokers have confirmed all results. Returns whether it wrote a checkpoint."""
        if not self._unsaved or self._to_repeat or self._lost or time.monotonic() - self._saved_at < every_s:
            return False
        self._writer.write(self._sender, self.next_offset, *self._jobs.checkpoint())
        self._flushes, self._unsaved, self._saved_at = [], False, time.monotonic()
        return True

    def _repeat_flushes(self) -> None:
        while self._to_repeat and self._to_repeat[0].offset <= self.next_offset:
            job = self._to_repeat.popleft().job
            self._jobs.detect(None if job is None else [job])
            self._unsaved = self._unpublished = True
            self.publish()

    def _take(self, records: list[Record], decoded: Decoded | None = None) -> None:
        decoded = decoded or decode(records)
        self._had_defects = bool(decoded.dead or decoded.notes)
        for record, reason in decoded.dead:
            send_dead_letter(self._sender, self._topics, record, reason)
            self._jobs.note(
                f"Messages that could not be read are in {self._topics.dead.name}, with the reasons."
            )
        self._jobs.ingest.dead_letters += len(decoded.dead)
        idle = {job for job, inbox in self._jobs.inboxes.items() if not inbox.rows}
        self._jobs.take(decoded)
        for job in self._jobs.inboxes if records else ():
            if job in idle or job not in self._waiting_from:
                self._waiting_from[job] = records[0].offset
        self._unsaved = self._unpublished = True

    def _report_loss(self) -> None:
        if lost := self._lost:
            self._lost = None
            self._jobs.report_loss(
                f"lost {self._topics.telemetry.id} {self.part.partition} {lost.start}",
                f"Kafka no longer has offsets {lost.start:,} to {lost.stop - 1:,} of partition "
                f"{self.part.partition} of {self.part.topic}, so some telemetry may never be analysed.",
                "Raise the topic's retention, or keep a worker running.",
            )
