"""The agent's loop. Its place in each file is saved only once the brokers have the rows before it."""

import json
import logging
import queue
import threading
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

import polars as pl

from laggard.ingest.live.listing import files_under
from laggard.ingest.live.recordings import FollowedFolder
from laggard.ingest.live.tail import FilePosition, Tailer, warn_once
from laggard.ingest.merge.sink import Owner
from laggard.kafka.publisher import Publisher
from laggard.schema.config.service import ServiceConfig
from laggard.schema.errors import LaggardError
from laggard.schema.records import from_plain
from laggard.schema.tables import Batch, split_by_attempt
from laggard.schema.validation import conform
from laggard.service.agent.comma import read_comma_lines
from laggard.service.agent.inspector import Process, read_inspector_lines
from laggard.service.agent.pacing import Shipment
from laggard.service.agent.ras import RasWatch
from laggard.service.agent.samplers import Sampler
from laggard.service.tasks import every

log = logging.getLogger(__name__)

FORMAT = 1
_SHIP_EVERY_S = 1.0
_COMMA_SUFFIXES = (".txt", ".json", ".jsonl")


@dataclass
class _State:
    format: int = FORMAT
    recordings: dict[str, FilePosition] = field(default_factory=dict)
    inspector: dict[str, FilePosition] = field(default_factory=dict)
    processes: dict[str, dict[int, Process]] = field(default_factory=dict)
    comma: dict[str, FilePosition] = field(default_factory=dict)
    communicators: dict[str, list[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Sources:
    node: str
    recordings: Path
    inspector: Sequence[Path] = ()
    samplers: Sequence[Sampler] = ()
    comma: Sequence[Path] = ()
    ras: RasWatch | None = None


class Agent:
    def __init__(self, sources: Sources, state_file: Path, config: ServiceConfig) -> None:
        self._sources, self._state_file, self._config = sources, state_file, config
        self._state = _load(state_file)
        self._saved = asdict(self._state)
        self._recordings = FollowedFolder(sources.recordings, self._state.recordings)
        self._inspector, self._comma = Tailer(self._state.inspector), Tailer(self._state.comma)
        self._recorded: Owner | None = None
        """The job whose recorder wrote last."""
        self._answers: queue.SimpleQueue[Batch] = queue.SimpleQueue()
        self._jobs: dict[str, tuple[int, float]] = {}
        """The jobs on this node: each one's attempt, and when it last wrote a row."""
        self._samples: queue.SimpleQueue[Batch] = queue.SimpleQueue()
        self._shipment = Shipment()

    def run(self, publisher: Publisher, stop: threading.Event) -> None:
        for sampler in self._sources.samplers:
            # `nvidia-smi` can hang on a dead GPU, just when the heartbeats matter most.
            task = every(self._config.sample_every_s, partial(self._sample, sampler))
            threading.Thread(target=task, args=(stop,), daemon=True).start()
        if ras := self._sources.ras:
            task = every(_SHIP_EVERY_S, partial(self._ask, ras))
            threading.Thread(target=task, args=(stop,), daemon=True).start()
        while not stop.is_set():
            started = time.monotonic()
            if not self._ship(publisher, may_hold=True):
                stop.wait(_SHIP_EVERY_S - (time.monotonic() - started))
        self._ship(publisher)

    def run_once(self, publisher: Publisher) -> None:
        for sampler in self._sources.samplers:
            self._sample(sampler)
        while self._ship(publisher):
            pass

    def _sample(self, sampler: Sampler) -> None:
        try:
            if (rows := sampler.sample()).height:
                rows = rows.with_columns(node=pl.lit(self._sources.node))
                self._samples.put(Batch(sampler.table, conform(sampler.table, rows).rows))
        except LaggardError as error:
            warn_once(str(error))

    def _ask(self, ras: RasWatch) -> None:
        try:
            for batch in ras.ask():
                self._answers.put(batch)
        except LaggardError as error:
            warn_once(str(error))

    def _ship(self, publisher: Publisher, may_hold: bool = False) -> bool:
        """Returns whether more is waiting."""
        sources, state = self._sources, self._state
        live = self._recordings.read(thorough=True)
        for batch in live.batches():
            if batch.table in ("ranks", "steps", "progress"):
                self._recorded = batch.rows.select("job", "attempt").row(-1)
        appended = self._comma.read(
            [path for path in files_under(sources.comma) if path.suffix in _COMMA_SUFFIXES]
        )
        read_comma_lines(appended, state.communicators, sources.node, self._recorded, live)
        state.communicators = {
            name: known for name, known in state.communicators.items() if name in state.comma
        }
        logs = [path for path in files_under(sources.inspector) if path.suffix == ".log"]
        read_inspector_lines(self._inspector.read(logs), state.processes, sources.node, live)
        state.processes = {name: known for name, known in state.processes.items() if name in state.inspector}
        if live.rejected_rows:
            log.warning("rejected %d rows. %s", live.rejected_rows, " ".join(dict.fromkeys(live.notes)))
        batches = live.batches()
        for batch in batches:
            for job, attempt in split_by_attempt(batch.rows):
                if job is not None and attempt >= self._jobs.get(job, (0, 0))[0]:
                    self._jobs[job] = attempt, time.monotonic()
        if sources.ras:
            sources.ras.notice(batches)
        now_s = time.monotonic()
        while not self._answers.empty():
            self._shipment.add([self._answers.get()], now_s)
        while not self._samples.empty():
            self._shipment.add([self._for_each_job(self._samples.get())], now_s)
        self._shipment.add(batches, now_s)
        behind = self._recordings.behind or self._inspector.behind or self._comma.behind
        if behind or not may_hold or self._shipment.is_due(now_s):
            for batch in self._shipment.take(now_s):
                publisher.send(batch)
            publisher.flush()
            self._save()
        return behind

    def _for_each_job(self, sample: Batch) -> Batch:
        """Silent jobs still get samples for a while, because those just after a crash show its cause."""
        oldest = time.monotonic() - self._config.job_silence_s
        self._jobs = {job: seen for job, seen in self._jobs.items() if seen[1] >= oldest}
        copies = [
            sample.rows.with_columns(job=pl.lit(job), attempt=pl.lit(attempt, pl.Int64))
            for job, (attempt, _) in self._jobs.items()
        ]
        return Batch(sample.table, pl.concat(copies)) if copies else sample

    def _save(self) -> None:
        if (state := asdict(self._state)) != self._saved:
            self._state_file.parent.mkdir(parents=True, exist_ok=True)
            draft = self._state_file.with_name(f"{self._state_file.name}.new")
            draft.write_text(json.dumps(state))
            draft.replace(self._state_file)
            self._saved = state


def _load(path: Path) -> _State:
    if not path.exists():
        return _State()
    try:
        stored = json.loads(path.read_text())
        if stored["format"] > FORMAT:
            raise LaggardError(
                f"{path}: written by a newer Laggard (format {stored['format']}); upgrade the agent"
            )
        return from_plain(_State, stored)
    except (ValueError, KeyError, TypeError):
        if not path.read_bytes().strip(b"\0"):  # The node lost power while it was being written.
            log.warning("%s is empty, so the files are shipped from their start", path)
            return _State()
        raise LaggardError(f"{path}: not an agent's state; delete it, or give another --state") from None
