"""Batches in, results out: the one detection path, for replay and for live streams alike."""

from collections.abc import Iterable, Iterator

import polars as pl

from laggard.detectors.context import Context
from laggard.detectors.failures.detector import OpenStep
from laggard.detectors.finding_log import FindingLog
from laggard.detectors.model import Model, load_model
from laggard.detectors.runner import DetectorRunner
from laggard.pipeline import snapshot
from laggard.pipeline.attempt import AttemptState
from laggard.pipeline.step_buffer import StepBuffer
from laggard.schema.config import Config
from laggard.schema.results import Results
from laggard.schema.tables import Batch, split_by_attempt

__all__ = ["Model", "Pipeline", "load_model"]

NO_JOB = ""
"""Stands for the job of counters that name none."""


class Pipeline:
    """Findings depend on the rows alone: not on batching, repeats, or their order within the lateness."""

    def __init__(self, config: Config | None = None, model: Model | None = None) -> None:
        self._config = (config or Config()).detection
        self.model = model or load_model(None)
        """For jobs that start from now on."""
        self._attempts: dict[tuple[str, int], AttemptState] = {}
        self._late_rows_of_finished = 0

    @property
    def late_rows(self) -> int:
        return self._late_rows_of_finished + sum(
            attempt.stream.late_rows for attempt in self._attempts.values()
        )

    def feed(self, batch: Batch) -> None:
        for (job, attempt), rows in split_by_attempt(batch.rows).items():
            key = job or NO_JOB, attempt or 0
            if key not in self._attempts:
                diagnosis = DetectorRunner(FindingLog(*key, self.model.name))
                self._attempts[key] = AttemptState(StepBuffer(*key), diagnosis, self.model)
            self._attempts[key].stream.add(batch.table, rows)
            self._attempts[key].changed = True

    def flush(self) -> Results:
        """Judges the steps that have closed and the latest heartbeats, and returns what changed."""
        return self._flush(judge_endings=True)

    def _flush(self, judge_endings: bool) -> Results:
        results = Results()
        for attempt in self._attempts.values():
            if attempt.changed:
                attempt.changed = False
                self._close_steps(attempt, everything=False)
                if judge_endings:
                    self._judge_ending(attempt)
                results.extend(self._results(attempt))
        return results

    def finish(self, job: str | None = None) -> Results:
        """The end of input, for one job or for all: closes every step and frees the state."""
        results = Results()
        for key in [key for key in self._attempts if job in (None, key[0])]:
            attempt = self._attempts.pop(key)
            self._close_steps(attempt, everything=False)
            self._judge_ending(attempt)
            self._close_steps(attempt, everything=True)
            attempt.diagnosis.finish(self._context(attempt))
            results.extend(self._results(attempt))
            self._late_rows_of_finished += attempt.stream.late_rows
        return results

    def run(self, batches: Iterable[Batch]) -> Iterator[Results]:
        """For input that ends. A stall that is over by then needs no alarm, so endings are judged once."""
        for batch in batches:
            self.feed(batch)
            if batch.table == "steps" or any(attempt.stream.crowded for attempt in self._attempts.values()):
                yield self._flush(judge_endings=False)
        yield self.finish()

    def jobs(self) -> list[str]:
        return sorted({job for job, _ in self._attempts})

    def ended(self, job: str) -> bool:
        """Whether the job's latest attempt has said that it finished or crashed."""
        attempts = self._of(job)
        return bool(attempts) and attempts[-1].diagnosis.endings.ended

    def snapshot(self, job: str) -> bytes:
        """Call it after `flush`, whose results are not part of it."""
        return snapshot.dump(self._of(job))

    def restore(self, job: str, data: bytes) -> None:
        attempts: list[AttemptState] = snapshot.load(data)
        self.forget(job)
        self._attempts.update({(job, attempt.stream.attempt): attempt for attempt in attempts})

    def forget(self, job: str) -> None:
        self._attempts = {key: attempt for key, attempt in self._attempts.items() if key[0] != job}

    def _of(self, job: str) -> list[AttemptState]:
        return [
            attempt
            for key, attempt in sorted(self._attempts.items(), key=lambda item: item[0])
            if key[0] == job
        ]

    def _context(self, attempt: AttemptState) -> Context:
        return attempt.diagnosis.context(self._config, attempt.stream.layout(), attempt.model)

    def _close_steps(self, attempt: AttemptState, everything: bool) -> None:
        for window in attempt.stream.windows(self._config, everything):
            attempt.diagnosis.ledger.numbered = attempt.stream.numbered
            attempt.diagnosis.update(self._context(attempt), window)

    def _judge_ending(self, attempt: AttemptState) -> None:
        stream = attempt.stream
        unclosed = OpenStep(stream.last_steps.frame, *map(stream.pending, ("transfers", "gpus", "nics")))
        attempt.diagnosis.judge_ending(self._context(attempt), unclosed)

    def _results(self, attempt: AttemptState) -> Results:
        stream, context = attempt.stream, self._context(attempt)
        if stream.placements_changed:
            stream.placements_changed = False
            placed = context.layout.ranks.filter(pl.col("job").is_not_null())
            attempt.diagnosis.summaries.add(context, "placements", placed)
        results = attempt.diagnosis.results(context, stream.rank_count(), stream.late_rows)
        if stream.job == NO_JOB:
            results.jobs = []
        return results
