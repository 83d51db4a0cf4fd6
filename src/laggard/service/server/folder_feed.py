"""`serve --follow`: runs the detectors on a folder's recordings as they grow, with no broker."""

import json
import logging
import math
import threading
import time
from collections import deque
from dataclasses import asdict, dataclass, field
from pathlib import Path

from laggard.ingest import read_logs
from laggard.ingest.live.recordings import FollowedFolder
from laggard.ingest.live.tail import FilePosition
from laggard.pipeline import Model
from laggard.schema.errors import LaggardError
from laggard.schema.records import from_plain
from laggard.service.context import Service
from laggard.service.server.silence import check_silence
from laggard.service.server.write_pace import WritePace
from laggard.service.worker.jobs import JobPipelines
from laggard.service.worker.turns import Turns
from laggard.store import stream

log = logging.getLogger(__name__)

_POLL_S = 0.5
# The files are still there after a crash, so this only bounds how much is read again.
_CHECKPOINT_EVERY_S = 60.0
_POSITIONS = " place"
"""The part of the checkpoint that says how far the files were read."""

Stamp = tuple[int, int]
"""A file's size and time of change."""


@dataclass
class _Positions:
    tailed: dict[str, FilePosition] = field(default_factory=dict)
    whole: dict[str, Stamp] = field(default_factory=dict)


class FolderFeed:
    def __init__(
        self, folder: Path, service: Service, model: Model | None, until_idle_s: float | None
    ) -> None:
        self._folder, self._service, self._until_idle_s = folder.resolve(), service, until_idle_s
        saved = stream.checkpoint(service.store, str(self._folder))
        try:
            self._positions = from_plain(_Positions, json.loads(saved[_POSITIONS] if saved else b"{}"))
        except (KeyError, ValueError) as error:
            log.warning("the saved file positions cannot be loaded, so the folder is read again: %r", error)
            self._positions, saved = _Positions(), {}
        self._jobs = JobPipelines(service.config, model, saved)
        self._files = FollowedFolder(self._folder, self._positions.tailed)
        self._unsettled: dict[str, Stamp] = {}
        self._turns, self._pace = Turns(service.config.detection), WritePace()
        self._reads: deque[tuple[float, float]] = deque()
        """The end of each round whose rows still wait, on the monotonic clock, and how far it had read."""
        self._unstored = self._unsaved = False

    def run(self, stop: threading.Event) -> None:
        status = self._service.status
        listening_since_s = busy_at_s = saved_at_s = polled_at_s = time.time()
        read_until_s = -math.inf
        while not stop.is_set():
            before_s, polled_at_s = polled_at_s, time.time()
            status.reachable = self._folder.is_dir()
            if not status.reachable:  # A shared file system has gone away, and will come back.
                listening_since_s = busy_at_s = polled_at_s
            elif self._read():
                busy_at_s = time.time()
            if is_read := status.reachable and not (self._files.behind or self._unsettled):
                read_until_s = polled_at_s
            self._give_turns(read_until_s)
            if is_read:
                self._jobs.pass_time(min(polled_at_s - before_s, 4 * _POLL_S))
                self._unstored |= self._jobs.has_results
                check_silence(self._service, listening_since_s, time.time())
                if self._until_idle_s is not None and polled_at_s - busy_at_s >= self._until_idle_s:
                    self._jobs.end_of_input()
                    self._store_results()
                    break
            if polled_at_s - saved_at_s >= _CHECKPOINT_EVERY_S:
                self._save()
                saved_at_s = polled_at_s
            round_s = max(_POLL_S, self._turns.round_s(len(self._jobs.inboxes)))
            stop.wait(0 if self._files.behind and status.reachable else polled_at_s + round_s - time.time())
        self._save()

    def _give_turns(self, read_until_s: float) -> None:
        inboxes = self._jobs.inboxes
        for job in self._turns.due(dict(inboxes)):
            is_pressing = inboxes[job].urgent or inboxes[job].stands
            self._jobs.detect([job])
            self._unstored = True
            if is_pressing and self._jobs.has_findings:
                self._store_results()
        if self._unstored and (self._pace.is_due or self._jobs.has_findings):
            self._store_results()
        self._report_lag(read_until_s)
        self._reads.append((time.monotonic(), read_until_s))
        waiting_since_s = min((inbox.since_s for inbox in inboxes.values() if inbox.rows), default=math.inf)
        while self._reads and self._reads[0][0] < waiting_since_s and not self._unstored:
            self._service.status.processed_until_s = max(self._reads.popleft()[1], 0.0)

    def _report_lag(self, read_until_s: float) -> None:
        self._service.status.report_lag(
            [time.time() - read_until_s], self._turns.overdue_s(self._jobs.inboxes)
        )

    def _read(self) -> bool:
        """Returns whether there was anything new."""
        if self._service.learned:
            self._jobs.adopt(self._service.learned)
        # A run that ends when the folder is quiet must not end over a row that was not looked for.
        live = self._files.read(thorough=self._until_idle_s is not None)
        self._jobs.take(live)
        whole = self._settled(self._files.untailed)
        if whole:
            self._read_whole(whole)
        found = bool(whole or live.batches() or live.notes)
        self._unstored |= found
        return found

    def _settled(self, files: list[Path]) -> list[Path]:
        """New or changed Parquet, CSV and gzipped files, once none has changed since the last poll."""
        stamps = {str(path): stamp for path in files if (stamp := _stamp(path))}
        changed = {name: stamp for name, stamp in stamps.items() if self._positions.whole.get(name) != stamp}
        if changed != self._unsettled:
            self._unsettled = changed
            return []
        self._positions.whole, self._unsettled = stamps, {}
        return list(map(Path, changed))

    def _read_whole(self, files: list[Path]) -> None:
        try:
            with read_logs(files, job=self._folder.name) as logs:
                self._jobs.ingest.input.rejected_rows += logs.report.rejected_rows
                for file in logs.report.skipped_files:
                    self._jobs.note(f"Skipped {file.path}: {file.reason}")
                for batch in logs.batches():
                    self._jobs.feed(batch)
                    if batch.table == "steps":
                        self._jobs.detect(batch.rows["job"].unique())
                        self._store_results()
        except LaggardError as error:
            self._jobs.note(str(error))

    def _store_results(self) -> None:
        store = self._service.store
        results, heard = self._jobs.take_results()
        with self._pace.writing(), store.transaction():
            self._service.write(results)
            store.write_stream_inputs({str(self._folder): self._jobs.input})
            stream.write_heard(store, heard, time.time())
        self._unstored, self._unsaved = False, True

    def _save(self) -> None:
        if self._unstored:
            self._store_results()
        if self._unsaved:
            changed, kept = self._jobs.checkpoint()
            changed[_POSITIONS] = json.dumps(asdict(self._positions)).encode()
            stream.write_checkpoint(self._service.store, str(self._folder), changed, [*kept, _POSITIONS])
            self._unsaved = False


def _stamp(path: Path) -> Stamp | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
