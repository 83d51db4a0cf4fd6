"""Batches in, results out: the one detection path, for replay and for live streams alike."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

import polars as pl

from laggard.detectors.context import Context
from laggard.detectors.contract import OpenStep
from laggard.detectors.finding_log import FindingLog
from laggard.detectors.model import Model, load_model
from laggard.detectors.runner import DetectorRunner
from laggard.pipeline import snapshot
from laggard.pipeline.attempt import AttemptState, Closing, DeadAttempt
from laggard.pipeline.runs import LAYOUT, Run
from laggard.pipeline.step_buffer import StepBuffer
from laggard.pipeline.stray_ranks import stray_note
from laggard.schema.config import Config
from laggard.schema.findings import InputReport
from laggard.schema.prefetch import prefetched
from laggard.schema.results import Results
from laggard.schema.tables import Batch, split_by_attempt

__all__ = ["Model", "Pipeline", "load_model"]

NO_JOB = ""
"""Stands for the job of counters that name none."""
# An agent that was cut off may still bring an attempt's last rows, which say why it ended.
_OUTLIVED_NS = 600 * 10**9
_DEAD_KEPT = 32


class Pipeline:
    """Findings depend on the rows alone: not on batching, repeats, or their order within the lateness."""

    def __init__(
        self, config: Config | None = None, model: Model | None = None, first_attempt: int = 0
    ) -> None:
        """Attempts below `first_attempt` are taken, by runs whose state is gone."""
        self._first_attempt = first_attempt
        self._config = (config or Config()).detection
        self.model = model or load_model(None)
        """For jobs that start from now on."""
        self._attempts: dict[tuple[str, int], AttemptState] = {}
        self._dead: dict[tuple[str, int], DeadAttempt] = {}
        self._late_rows_of_finished = 0
        self._rejected: Counter[str] = Counter()

    @property
    def late_rows(self) -> int:
        return self._late_rows_of_finished + sum(
            attempt.buffer.late_rows for attempt in (self._attempts | self._dead).values()
        )

    def take_rejected(self) -> InputReport:
        """The rows that were kept from the detectors since the last call, and why."""
        rejected, self._rejected = +self._rejected, Counter()
        return InputReport(rejected_rows=rejected.total(), notes=list(map(stray_note, rejected)))

    def feed(self, batch: Batch) -> None:
        for (job, attempt), rows in split_by_attempt(batch.rows).items():
            name, declared = job or NO_JOB, attempt or 0
            runs = [each for each in self._with_dead(name) if each.run.declared == declared]
            runs = runs or [self._begin(name, Run(declared))]
            while following := _next_run(runs, batch.table, rows):
                runs.append(self._follow(runs[-1], following, rows))
            for later in reversed(runs[1:]):
                own = later.run.holds(batch.table, rows)
                _add(later, batch.table, rows.filter(own))
                rows = rows.filter(~own)
            _add(runs[0], batch.table, rows)

    def _begin(self, job: str, run: Run) -> AttemptState:
        taken = [self._first_attempt - 1, *(each.buffer.attempt for each in self._with_dead(job))]
        is_free = run.declared >= self._first_attempt and run.declared not in taken
        key = job, run.declared if is_free else max(taken) + 1
        runner = DetectorRunner(FindingLog(*key, self.model.name))
        self._attempts[key] = AttemptState(StepBuffer(*key), runner, self.model, run)
        return self._attempts[key]

    def _follow(self, before: AttemptState | DeadAttempt, run: Run, rows: pl.DataFrame) -> AttemptState:
        """`rows` are the events or the steps that show the new run."""
        attempt = self._begin(before.buffer.job, run)
        is_events = "world_size" in rows.columns
        sizes = rows.filter(run.holds("events", rows))["world_size"].to_list() if is_events else []
        for table, moved in before.run.hand_on(before.buffer, run, max(filter(None, sizes), default=0)):
            attempt.buffer.add(table, moved.with_columns(attempt=pl.lit(attempt.buffer.attempt, pl.Int64)))
        _add(attempt, "ranks", before.run.next_ranks)
        return attempt

    def flush(self) -> Results:
        """Runs the detectors on the closed steps and the latest heartbeats, and returns what changed."""
        results = Results()
        for closing in self._close_changed():
            self._detect(closing)
            self._check_open_step(closing.attempt)
            results.extend(self._results(closing))
        for key in filter(self._is_outlived, list(self._attempts)):
            results.extend(self._retire(key))
        return results

    def _is_outlived(self, key: tuple[str, int]) -> bool:
        later = [each for each in self._of(key[0]) if each.buffer.attempt > key[1]]
        if len(later) != 1:
            return bool(later)
        return _last_moved_ns(later[0]) - _last_moved_ns(self._attempts[key]) > _OUTLIVED_NS

    def _retire(self, key: tuple[str, int]) -> Results:
        attempt = self._attempts[key]
        self._dead[key] = DeadAttempt(StepBuffer(*key, last_steps=attempt.buffer.last_steps), attempt.run)
        for oldest in sorted(each for each in self._dead if each[0] == key[0])[:-_DEAD_KEPT]:
            self._late_rows_of_finished += self._dead.pop(oldest).buffer.late_rows
        return self._finish(key)

    def finish(self, job: str | None = None) -> Results:
        """The end of input, for one job or for all: closes every step and frees the state."""
        results = Results()
        for key in [key for key in self._attempts if job in (None, key[0])]:
            results.extend(self._finish(key))
        for key in [key for key in self._dead if job in (None, key[0])]:
            self._late_rows_of_finished += self._dead.pop(key).buffer.late_rows
        return results

    def _finish(self, key: tuple[str, int]) -> Results:
        attempt = self._attempts.pop(key)
        self._detect(self._close(attempt, everything=False))
        self._check_open_step(attempt)
        self._detect(closing := self._close(attempt, everything=True))
        attempt.runner.finish(self._context(attempt))
        self._late_rows_of_finished += attempt.buffer.late_rows
        return self._results(closing)

    def run(self, batches: Iterable[Batch]) -> Iterator[Results]:
        """For input that ends. A stall that is over needs no alarm, so the open step is checked once.

        One thread reads, buffers and reduces rows, while this one runs the detectors on earlier steps.
        """
        for closing in prefetched(self._closings(batches)):
            self._detect(closing)
            yield self._results(closing)
        yield self.finish()

    def _closings(self, batches: Iterable[Batch]) -> Iterator[Closing]:
        for batch in batches:
            self.feed(batch)
            if batch.table == "steps" or any(attempt.buffer.crowded for attempt in self._attempts.values()):
                yield from self._close_changed()

    def jobs(self) -> list[str]:
        return sorted({job for job, _ in self._attempts})

    def ended(self, job: str) -> bool:
        """Whether the job's latest attempt has said that it finished or crashed."""
        attempts = self._of(job)
        return bool(attempts) and attempts[-1].runner.summary(self._context(attempts[-1])).ended

    def last_run(self, job: str) -> tuple[int, int]:
        """The attempt that the job's latest results have, and about when that run last moved."""
        attempt = self._of(job)[-1]
        return attempt.buffer.attempt, _last_moved_ns(attempt)

    def snapshot(self, job: str) -> bytes:
        """Call it after `flush`, whose results are not part of it."""
        return snapshot.dump(self._with_dead(job))

    def restore(self, job: str, data: bytes) -> None:
        attempts: list[AttemptState | DeadAttempt] = snapshot.load(data)
        self.forget(job)
        for attempt in attempts:
            if isinstance(attempt, DeadAttempt):
                self._dead[job, attempt.buffer.attempt] = attempt
            else:
                self._attempts[job, attempt.buffer.attempt] = attempt

    def forget(self, job: str) -> None:
        self._attempts = {key: attempt for key, attempt in self._attempts.items() if key[0] != job}
        self._dead = {key: attempt for key, attempt in self._dead.items() if key[0] != job}

    def _with_dead(self, job: str) -> list[AttemptState | DeadAttempt]:
        attempts = self._attempts | self._dead
        return [attempts[key] for key in sorted(key for key in attempts if key[0] == job)]

    def _of(self, job: str) -> list[AttemptState]:
        return [self._attempts[key] for key in sorted(key for key in self._attempts if key[0] == job)]

    def _context(self, attempt: AttemptState) -> Context:
        return attempt.runner.context(self._config, attempt.buffer.layout(), attempt.model)

    def _close_changed(self) -> Iterator[Closing]:
        for attempt in self._attempts.values():
            if attempt.changed:
                attempt.changed = False
                yield self._close(attempt, everything=False)

    def _close(self, attempt: AttemptState, everything: bool) -> Closing:
        buffer = attempt.buffer
        windows = [
            attempt.runner.reduce(window, buffer.layout(), buffer.numbered)
            for window in buffer.windows(self._config, everything)
        ]
        self._rejected[buffer.job] += buffer.rejected_rows
        placed, buffer.placements_changed, buffer.rejected_rows = buffer.placements_changed, False, 0
        return Closing(
            attempt, windows, buffer.layout(), buffer.numbered, placed, buffer.rank_count(), buffer.late_rows
        )

    def _context_of(self, closing: Closing) -> Context:
        return closing.attempt.runner.context(self._config, closing.layout, closing.attempt.model)

    def _detect(self, closing: Closing) -> None:
        runner = closing.attempt.runner
        while closing.windows:
            runner.findings.numbered = closing.numbered
            runner.update(self._context_of(closing), closing.windows.pop(0))
        if closing.placements_changed:
            placed = closing.layout.ranks.filter(pl.col("job").is_not_null())
            self._context_of(closing).store("placements", placed)

    def _check_open_step(self, attempt: AttemptState) -> None:
        buffer = attempt.buffer
        pending = map(buffer.pending, ("transfers", "gpus", "nics", "stacks"))
        open_step = OpenStep(buffer.last_steps.frame, *pending)
        attempt.runner.check(self._context(attempt), open_step)

    def _results(self, closing: Closing) -> Results:
        runner = closing.attempt.runner
        results = runner.take_results()
        if runner.findings.job != NO_JOB:
            job = runner.summary(self._context_of(closing))
            results.jobs = [replace(job, ranks=closing.ranks, late_rows=closing.late_rows)]
        return results


def _next_run(runs: list[AttemptState | DeadAttempt], table: str, rows: pl.DataFrame) -> Run | None:
    latest = runs[-1]
    if table == "events":
        return latest.run.restarted(rows, runs[-2].run if len(runs) > 1 else None)
    if table != "steps":
        return None
    own = rows.filter(latest.run.holds(table, rows)) if len(runs) > 1 else rows
    return latest.run.went_back(own, latest.buffer.last_steps) if own.height else None


def _add(attempt: AttemptState | DeadAttempt, table: str, rows: pl.DataFrame) -> None:
    if rows.is_empty():
        return
    if isinstance(attempt, DeadAttempt) and table not in LAYOUT:
        attempt.buffer.late_rows += rows.height
        return
    if attempt.buffer.attempt != rows["attempt"][0]:
        rows = rows.with_columns(attempt=pl.lit(attempt.buffer.attempt, pl.Int64))
    attempt.buffer.add(table, attempt.run.new_layout(table, rows, attempt.buffer))
    if isinstance(attempt, AttemptState):
        attempt.changed = True
    else:
        attempt.buffer.layout()  # Merges repeats.


def _last_moved_ns(attempt: AttemptState) -> int:
    ends_ns = attempt.buffer.last_steps.frame["end_ns"].drop_nulls().sort()
    times_ns = [attempt.runner.now_ns or 0, int(attempt.run.started_ns.max(initial=0))]
    return max(*times_ns, int(ends_ns[ends_ns.len() // 2]) if ends_ns.len() else 0)
