"""The background thread: the only one that touches the disk."""

import os
import threading
from collections import defaultdict, deque

from laggard.recorder.clocks import now_ns
from laggard.recorder.errors import failed, guarded
from laggard.recorder.files import Files, Row
from laggard.recorder.groups import Groups
from laggard.recorder.heartbeat import Heartbeat
from laggard.recorder.identity import Identity
from laggard.recorder.layout import member_rows, role_of
from laggard.recorder.options import Options
from laggard.recorder.steps import Steps

BEAT_S = 1.0
# A rank's role and GPU are known after its first step. One that hangs before then must still be placed.
LAYOUT_DEADLINE_S = 20.0
# Memory stays bounded while a network file system hangs.
MAX_QUEUED = 20_000
# A hung file system must not keep the process from exiting.
CLOSE_TIMEOUT_S = 5.0


class Writer:
    def __init__(self, options: Options, who: Identity, groups: Groups, steps: Steps) -> None:
        self.who = who
        self.gpu: Row = {}
        self._node, self._groups, self._steps = options.node, groups, steps
        stamp = {"job": who.job, "attempt": who.attempt, "rank": who.rank}
        folder, name = who.folder(options.directory), f"{who.rank}-{os.getpid()}"
        self.destination = {"folder": str(folder), "name": name, "stamp": stamp}
        self._files = Files(folder, name, stamp, options.max_bytes)
        self._heartbeat = Heartbeat(steps.thread_id)
        self._queue: deque[tuple[str, list[Row]]] = deque()
        self._written_rank: Row | None = None
        self._written_kinds: dict[str, str | None] = {}
        self._layout_due_ns = now_ns() + int(LAYOUT_DEADLINE_S * 1e9)
        self._closing = threading.Event()
        self.beats = True
        self.send_event("started")
        self._thread = threading.Thread(target=self._run, name="laggard-recorder", daemon=True)
        self._thread.start()

    def send(self, table: str, rows: list[Row]) -> None:
        if len(self._queue) < MAX_QUEUED:
            self._queue.append((table, rows))
        else:
            failed("keep rows", "the disk has stopped taking them")

    def send_event(
        self, event: str, message: str | None = None, time_ns: int | None = None, reason: str | None = None
    ) -> None:
        row = {"time_ns": time_ns or now_ns(), "event": event, "world_size": self.who.world_size}
        self.send("events", [row | {"message": message, "reason": reason}])

    def close(self, *, crashed: bool, timed_out: bool) -> None:
        """After a crash the counters are not read again: gloo counts a failed operation as finished."""
        if timed_out:
            self.send("progress", self._heartbeat.timed_out())
        self.beats &= not crashed
        self._layout_due_ns = 0
        self._closing.set()
        self._thread.join(CLOSE_TIMEOUT_S)

    def _run(self) -> None:
        self._flush()
        while not self._closing.wait(BEAT_S):
            self._beat()
            self._flush()
        self._beat()
        self._flush()

    @guarded("take a heartbeat")
    def _beat(self) -> None:
        if not self.beats:
            return
        steps, groups = self._steps, self._groups.live() or []
        rows = self._heartbeat.beat(groups, steps.number, steps.phases.current, steps.overdue_ns > 0)
        self.send("progress", rows)

    @guarded("write rows")
    def _flush(self) -> None:
        tables: defaultdict[str, list[Row]] = defaultdict(list)
        for _ in range(len(self._queue)):
            table, rows = self._queue.popleft()
            tables[table] += rows
        if tables["steps"] or self._written_rank or now_ns() >= self._layout_due_ns:
            self._write_layout()
        # A reader takes a step's row to mean that the step is whole, and an end to mean that the job is.
        for table in ("settings", "collectives", "stacks", "steps", "progress"):
            self._files.append(table, tables[table])
        if not self._files.append("events", tables["events"]):
            self.send("events", tables["events"])

    @guarded("describe the job's layout")
    def _write_layout(self) -> None:
        """Whatever is new, has changed, or could not be written before."""
        rank, groups = self.who.rank, self._groups.known()
        row = {"node": self._node, **self.gpu, "role": role_of(groups, rank)}
        if row != self._written_rank and self._files.append("ranks", [row]):
            self._written_rank = row
        for group in groups:
            is_new = self._written_kinds.get(group.name, "") != (kind := group.kind)
            if is_new and self._files.append("groups", member_rows(group, rank)):
                self._written_kinds[group.name] = kind
