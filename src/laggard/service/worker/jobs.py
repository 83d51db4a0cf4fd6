"""The detectors of all jobs that come through one partition, or from one folder."""

import json
import logging
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import TypeVar

import polars as pl

from laggard.detectors.contract import worsen
from laggard.detectors.model.online import Correction
from laggard.ingest.live.rows import LiveRows
from laggard.pipeline import Model, Pipeline, load_model
from laggard.pipeline.runs import time_of
from laggard.schema.config import Config
from laggard.schema.errors import LaggardError
from laggard.schema.findings import InputReport
from laggard.schema.records import from_plain
from laggard.schema.results import Results
from laggard.schema.tables import Batch, split_by_attempt
from laggard.service.data_gaps import gap_finding
from laggard.service.worker.idle_nodes import IdleNodes
from laggard.service.worker.inbox import SAMPLE_TABLES, Inbox, dump_inboxes, has_xid, load_inboxes

log = logging.getLogger(__name__)
T = TypeVar("T")

FORMAT = 1
_INGEST = " books"
"""The checkpoint part that holds the `IngestState`. No job's name starts with a space."""
_INBOXES = " inboxes"
_MAX_NOTES = 30
_MAX_ENDED = 10_000
_MAX_HELD_BATCHES = 10_000
# Hosts' clocks differ, so a repeat of a run's last rows can seem a little later than its end.
_AFTER_THE_END_NS = 2 * 10**9
_FAILURES = (Exception, pl.exceptions.PanicException)


@dataclass
class IngestState:
    """All that a checkpoint holds beside the detectors' own state."""

    format: int = FORMAT
    input: InputReport = field(default_factory=InputReport)
    dead_letters: int = 0
    attempts: dict[str, int] = field(default_factory=dict)
    """The latest attempt of each running job."""
    ended: dict[str, int] = field(default_factory=dict)
    """The last attempt of each job whose state was freed. Its rows count as late until it runs again."""
    last_runs: dict[str, tuple[int, int]] = field(default_factory=dict)
    """For those jobs, the attempt of their last results and the time at which that run last moved."""
    correction: Correction | None = None
    """The latest that the server has learned from labels."""


class JobPipelines:
    """Each job has a pipeline of its own, so data that breaks one cannot stop the others."""

    def __init__(self, config: Config, model: Model | None, checkpoint: Mapping[str, bytes]) -> None:
        self._config, self._base = config, model or load_model(None)
        self._pipelines: dict[str, Pipeline] = {}
        self._quiet_s: dict[str, float] = {}
        self._unsaved: set[str] = set()
        self.inboxes: dict[str, Inbox] = {}
        self._ended: dict[str, bool] = {}
        self._heard: set[str] = set()
        self._results = Results()
        self._idle_nodes = IdleNodes(config, model)
        self._held: deque[Batch] = deque(maxlen=_MAX_HELD_BATCHES)
        """Layout for jobs that are over, which is either a repeat or the first sign of a new run."""
        try:
            self.ingest = from_plain(IngestState, json.loads(checkpoint[_INGEST] if checkpoint else b"{}"))
            if self.ingest.format > FORMAT:
                raise ValueError(f"it has format {self.ingest.format}")
        except (KeyError, ValueError) as error:
            log.warning("the checkpoint's row counts cannot be loaded, and restart at 0: %r", error)
            self.ingest = IngestState(attempts={job: 0 for job in checkpoint if not job.startswith(" ")})
        for job in list(self.ingest.attempts):
            try:
                if job not in checkpoint:
                    raise LaggardError("its part of the checkpoint is missing")
                self._pipelines[job], self._quiet_s[job] = self._restored(job, checkpoint[job]), 0.0
                self._unsaved.add(job)
            except _FAILURES as error:
                episode = f"not loaded {self.ingest.input.rows}"
                self._start_afresh(job, episode, "This job's saved state could not be loaded", error)
        if _INBOXES in checkpoint:
            self._refill(checkpoint[_INBOXES])

    def _refill(self, saved: bytes) -> None:
        try:
            for batch in load_inboxes(saved):
                for (job, attempt), rows in split_by_attempt(batch.rows).items():
                    self._feed_job(job, attempt, Batch(batch.table, rows))
        except _FAILURES as error:
            summary = f"The last rows before a checkpoint could not be loaded, and are not analysed: {error}"
            self.report_loss(f"inboxes {self.ingest.input.rows}", summary, "Detection goes on without them.")

    @property
    def input(self) -> InputReport:
        """Rows count once they have been through the detectors."""
        waiting = sum(inbox.rows for inbox in self.inboxes.values())
        return replace(self.ingest.input, rows=max(0, self.ingest.input.rows - waiting))

    @property
    def _model(self) -> Model:
        correction = self.ingest.correction
        return (
            correction.applied_to(self._base)
            if correction and self._config.service.learn_from_labels
            else self._base
        )

    def adopt(self, correction: Correction) -> None:
        """For the jobs and attempts that start from here on."""
        if correction != self.ingest.correction:
            self.ingest.correction = correction
            for pipeline in self._pipelines.values():
                pipeline.model = self._model

    def feed(self, batch: Batch) -> None:
        self.ingest.input.rows += batch.rows.height
        for (job, attempt), rows in split_by_attempt(batch.rows).items():
            if job is not None and attempt <= self.ingest.ended.get(job, -1):
                self._reopen(job, batch.table, rows)
            if job is not None and attempt > self.ingest.ended.get(job, -1):
                self._feed_job(job, attempt, Batch(batch.table, self._since_last_run(job, batch.table, rows)))
                if batch.table == "gpus" and has_xid(rows):
                    self._idle_nodes.note(rows)
            elif batch.table == "gpus" and has_xid(rows):
                self._results.findings += self._idle_nodes.findings(rows)
            elif batch.table not in SAMPLE_TABLES:
                self.ingest.input.late_rows += rows.height
                if time_of(batch.table) is None:
                    self._held.append(Batch(batch.table, rows))
                else:
                    self.note(f"Rows came for {job} after its end, and were dropped.")

    def _feed_job(self, job: str, attempt: int, batch: Batch) -> None:
        if batch.rows.is_empty():
            return
        if job not in self._pipelines:
            self._pipelines[job], self._quiet_s[job] = self._new_pipeline(job), 0.0
            self._unsaved.add(job)
        self.ingest.attempts[job] = max(attempt, self.ingest.attempts.get(job, 0))
        self.inboxes.setdefault(job, Inbox()).add(batch)
        if batch.table not in SAMPLE_TABLES:
            self._heard.add(job)
            self._quiet_s[job] = 0.0

    def _reopen(self, job: str, table: str, rows: pl.DataFrame) -> None:
        """A start or a step from after a job's end means that its name is in use again."""
        signs = (
            rows.filter(event="started") if table == "events" else rows if table == "steps" else rows.clear()
        )
        if job not in self.ingest.last_runs or not self._is_after_last_run(job, table, signs).any():
            return
        del self.ingest.ended[job]
        for held in [held for held in self._held if held.rows["job"][0] == job]:
            self.ingest.input.late_rows -= held.rows.height
            self._feed_job(job, held.rows["attempt"][0], held)
        self._held = deque((held for held in self._held if held.rows["job"][0] != job), _MAX_HELD_BATCHES)

    def _since_last_run(self, job: str, table: str, rows: pl.DataFrame) -> pl.DataFrame:
        """Without repeats from a run that had this name and attempt before."""
        if job not in self.ingest.last_runs or rows["attempt"][0] > self.ingest.last_runs[job][0]:
            return rows
        return rows.filter(self._is_after_last_run(job, table, rows).fill_null(True))

    def _is_after_last_run(self, job: str, table: str, rows: pl.DataFrame) -> pl.Series:
        """Null for rows that have no time."""
        time_ns = time_of(table)
        if time_ns is None:
            return pl.repeat(None, rows.height, dtype=pl.Boolean, eager=True)
        return rows.select(time_ns > self.ingest.last_runs[job][1] + _AFTER_THE_END_NS).to_series()

    def take(self, live: LiveRows) -> None:
        self.ingest.input.rejected_rows += live.rejected_rows
        for note in live.notes:
            self.note(note)
        for batch in live.batches():
            self.feed(batch)

    def note(self, text: str) -> None:
        notes = self.ingest.input.notes
        if text not in notes:
            log.warning("%s", text)
            notes[:] = [*notes[1 - _MAX_NOTES :], text]

    def detect(self, jobs: Iterable[str] | None = None) -> None:
        """Gives these jobs their turn, or else all."""
        for job in list(self.inboxes if jobs is None else jobs):
            if job in self.inboxes and self.inboxes[job].rows:
                self._advance(job, finish=False)

    def report_loss(self, episode: str, summary: str, advice: str) -> None:
        """Telemetry is gone for good. It may have been any of these jobs'."""
        self.note(summary)
        for job, attempt in (self.ingest.attempts or {"": 0}).items():
            finding = gap_finding(job, attempt, episode, summary, advice)
            finding.status = "resolved"
            self._results.findings.append(finding)

    def pass_time(self, seconds: float) -> None:
        """Counts time in which telemetry could have come, and frees the jobs that are over."""
        limits = self._config.service
        for job, pipeline in list(self._pipelines.items()):
            self._quiet_s[job] += seconds
            if self._quiet_s[job] <= min(limits.ended_grace_s, limits.abandon_after_s):
                continue
            if job in self.inboxes and (not pipeline.jobs() or self.inboxes[job].shows_life):
                continue
            if job not in self._ended:
                self._ended[job] = pipeline.ended(job)
            if self._quiet_s[job] > (limits.ended_grace_s if self._ended[job] else limits.abandon_after_s):
                self._free(job, self._ended[job])

    def _free(self, job: str, ended: bool) -> None:
        ingest, stored = self.ingest, len(self._results.jobs)
        declared, last_run = ingest.attempts[job], self._pipelines[job].last_run(job)
        self._advance(job, finish=True)
        self._drop(job)
        for summary in self._results.jobs[stored:]:
            if not ended and summary.attempt == last_run[0]:
                worsen(summary, "unknown")
        ingest.ended = _with_newest(ingest.ended, job, declared)
        ingest.last_runs = _with_newest(ingest.last_runs, job, last_run)

    def end_of_input(self) -> None:
        """Runs the detectors as if the input ended here. They run on a copy, in case more follows."""
        self.detect()
        for job, pipeline in self._pipelines.items():
            try:
                self._results.extend(self._restored(job, pipeline.snapshot(job)).finish(job))
            except _FAILURES:
                log.exception("the detectors failed on job %s", job)

    def take_results(self) -> tuple[Results, list[str]]:
        """What has changed, and the jobs that were heard from. Rows that still wait may tell of an end."""
        waiting = {job for job, inbox in self.inboxes.items() if inbox.shows_life}
        taken = self._results, sorted(self._heard | waiting)
        self._results, self._heard = Results(), set()
        return taken

    @property
    def has_results(self) -> bool:
        return bool(self._results)

    @property
    def has_findings(self) -> bool:
        return bool(self._results.findings)

    def checkpoint(self) -> tuple[dict[str, bytes], list[str]]:
        """The parts that have changed since the last checkpoint, and the names of all parts."""
        changed = {job: self._pipelines[job].snapshot(job) for job in self._unsaved}
        self._unsaved = set()
        shared = {_INGEST: json.dumps(asdict(self.ingest)).encode()}
        if any(inbox.rows for inbox in self.inboxes.values()):
            shared[_INBOXES] = dump_inboxes(self.inboxes.values())
        return changed | shared, [*shared, *self._pipelines]

    def _advance(self, job: str, finish: bool) -> None:
        pipeline, inbox = self._pipelines[job], self.inboxes.setdefault(job, Inbox())
        late_before = pipeline.late_rows
        self._unsaved.add(job)
        self._ended.pop(job, None)
        try:
            for batch in inbox.take():
                pipeline.feed(batch)
            results = pipeline.finish(job) if finish else pipeline.flush()
        except _FAILURES as error:
            self._start_afresh(job, "failed", "The detectors failed on this job's telemetry", error)
        else:
            self._results.extend(results)
            inbox.step_s = max((one.step_seconds or 0 for one in results.jobs), default=0) or inbox.step_s
            self.ingest.input.late_rows += max(0, pipeline.late_rows - late_before)
            rejected = pipeline.take_rejected()
            self.ingest.input.rows -= rejected.rejected_rows
            self.ingest.input.rejected_rows += rejected.rejected_rows
            for note in rejected.notes:
                self.note(note)

    def _start_afresh(self, job: str, episode: str, what: str, error: BaseException) -> None:
        """Stopping would not help: every owner of the partition would fail the same way."""
        log.error("job %s starts afresh. %s", job, what, exc_info=error)
        summary = f"{what}, so detection starts afresh: {error}"
        advice = (
            "Earlier findings may be out of date, and new ones name no node until the job's `ranks` and "
            "`groups` are sent again. The worker's log has the details."
        )
        self._results.findings.append(gap_finding(job, self.ingest.attempts[job], episode, summary, advice))
        self._drop(job)

    def _drop(self, job: str) -> None:
        for by_job in (self._pipelines, self._quiet_s, self.ingest.attempts, self.inboxes, self._ended):
            by_job.pop(job, None)
        self._unsaved.discard(job)

    def _restored(self, job: str, snapshot: bytes) -> Pipeline:
        pipeline = self._new_pipeline(job)
        pipeline.restore(job, snapshot)
        return pipeline

    def _new_pipeline(self, job: str) -> Pipeline:
        last_attempt, _ = self.ingest.last_runs.get(job, (-1, 0))
        return Pipeline(self._config, self._model, last_attempt + 1)


def _with_newest(by_job: dict[str, T], job: str, value: T) -> dict[str, T]:
    others = [item for item in by_job.items() if item[0] != job]
    return dict(others[1 - _MAX_ENDED :]) | {job: value}
