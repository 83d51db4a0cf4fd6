"""Reduces a window's rows to one `StepSample` per step: arrays indexed by rank."""

from dataclasses import dataclass, field

import numpy as np
import polars as pl

from laggard.detectors.signals.collective_waits import Cells, group_cells, overlap
from laggard.detectors.signals.layout import Layout
from laggard.detectors.stats.arrays import (
    Floats,
    Ints,
    Mask,
    floats,
    grown,
    largest,
    mean,
    median,
    medians_by,
    no_floats,
    no_ints,
)
from laggard.detectors.stats.grouping import MISSING, ints
from laggard.detectors.window import Window


@dataclass
class StepSample:
    """One step. Times are nanoseconds."""

    step: int
    duration: float
    """The median rank's."""
    period: float
    """From the end of the step before, where that is known; else the duration."""
    end_ns: int | None
    training: bool
    listed: bool
    """Whether it has rows that should carry a timing."""
    reported: Floats
    """1 for the ranks that sent a row for this step."""
    compute: Floats
    input: Floats
    gc: Floats
    tokens: Floats
    unblocked: Floats
    """Own time as inferred from the collectives."""
    exact: bool
    """Whether `unblocked` needed no guess about overlap."""
    dp_wait: Floats
    """The wait for the latest member of the data-parallel group."""


@dataclass
class StepReducer:
    """Remembers the previous step, so that the result does not depend on where a window ends."""

    last_step: int | None = None
    last_end_ns: Ints = field(default_factory=no_ints)
    last_cells: Floats = field(default_factory=no_floats)
    scatter: Floats = field(default_factory=lambda: np.zeros(2))
    """How far own times have differed among peers if sends hold up compute, and if they run beside it."""

    def reduce(
        self, window: Window, steps: Ints, layout: Layout, numbered: bool
    ) -> tuple[list[StepSample], Cells | None]:
        """The samples, and the window's `group_cells` if it has collectives."""
        rows = window.steps.drop_nulls("rank") if window.steps["rank"].has_nulls() else window.steps
        at = np.searchsorted(steps, ints(rows["step"])) * layout.size + ints(rows["rank"])
        shape = (steps.size, layout.size)

        def table(values: Floats | float, fill: float = np.nan) -> Floats:
            result = np.full(shape, fill)
            result.ravel()[at] = values
            return result

        duration, compute, waited_for_input, gc, tokens = (
            table(floats(rows[name])) for name in ("duration_ns", "compute_ns", "input_ns", "gc_ns", "tokens")
        )
        for positive in (duration, compute, tokens):
            positive[positive <= 0] = np.nan
        ends = np.full(shape, MISSING)
        ends.ravel()[at] = ints(rows["end_ns"])
        period = self._periods(steps, ends, duration)

        cells, unblocked, dp_wait = None, np.full(shape, np.nan), np.full(shape, np.nan)
        exact = np.ones(steps.size, bool)
        if window.collectives.height:
            cells = group_cells(window.collectives, steps, layout)
            measured = np.asarray(np.isfinite(compute).any(axis=1))
            unblocked, dp_wait, exact = self._infer(cells, period, ends, layout, numbered, measured)

        whole_job = _whole_job_rows(window.steps)
        off_duty = _steps_not_training(window.steps)
        reported, listed = (
            table(1.0, 0.0),
            {*_distinct_steps(window.steps), *_distinct_steps(window.collectives)},
        )
        samples = []
        for index, step in enumerate(steps.tolist()):
            logged_ns, logged_end_ns = whole_job.get(step, (None, None))
            known_ends = ends[index][ends[index] != MISSING]
            known_ends.partition(known_ends.size // 2)
            logged = logged_ns or np.nan
            typical = median(duration[index])
            samples.append(
                StepSample(
                    step=step,
                    duration=logged if np.isnan(typical) else typical,
                    period=logged if np.isnan(typical) else median(period[index]),
                    end_ns=int(known_ends[known_ends.size // 2]) if known_ends.size else logged_end_ns,
                    training=step not in off_duty,
                    listed=step in listed,
                    reported=reported[index],
                    compute=compute[index],
                    input=np.maximum(waited_for_input[index], 0),
                    gc=np.maximum(gc[index], 0),
                    tokens=tokens[index],
                    unblocked=unblocked[index],
                    exact=bool(exact[index]),
                    dp_wait=dp_wait[index],
                )
            )
        return samples, cells

    def _periods(self, steps: Ints, ends: Ints, duration: Floats) -> Floats:
        """Time between steps belongs to the next one: a rank that dawdles there makes its peers wait."""
        before = np.vstack([grown(self.last_end_ns, ends.shape[1], MISSING), ends[:-1]])
        follows = np.diff(steps, prepend=steps[0] if self.last_step is None else self.last_step) == 1
        known = follows[:, None] & (before != MISSING) & (ends != MISSING)
        self.last_step, self.last_end_ns = int(steps[-1]), ends[-1].copy()
        return np.where(known, np.fmax(np.where(known, ends - before, 0), duration), duration)

    def _infer(
        self,
        cells: Cells,
        period: Floats,
        ends: Ints,
        layout: Layout,
        numbered: bool,
        measured: Mask,
    ) -> tuple[Floats, Floats, Mask]:
        flat = cells.owner

        def total(values: Floats) -> Floats:
            # Whole nanoseconds add up exactly, so the order of rows cannot change a sum.
            sums = np.bincount(flat, np.rint(values), period.size)
            return np.asarray(sums, np.float64).reshape(period.shape)

        counted = np.bincount(flat, minlength=period.size).reshape(period.shape).astype(np.float64)
        in_dp = cells.in_groups("dp")
        dp_wait = np.full(period.shape, np.nan)
        dp_wait.ravel()[flat[in_dp]] = 0
        dp_wait += total((cells.duration_ns - cells.wire_ns) * in_dp)
        unblocked = period - total(cells.blocked_ns)
        exact = np.zeros(len(period), bool)
        exact[cells.index[cells.has_blocked]] = True

        unblocked[~exact] = np.nan
        if (guessed := np.flatnonzero(~exact & ~measured)).size:
            share, aside = overlap(cells, ends.take(flat), period.take(flat)) if numbered else (1.0, 0.0)
            busy, known = cells.busy_ns, np.where(counted > 0, period, np.nan)
            blocking, beside = (
                (known - total(waits), known - total(waits * share + aside))
                for waits in (busy, busy - cells.sending_ns)
            )
            on_wire = total(cells.wire_ns * ~cells.p2p)
            for row in guessed:
                overlaps = self._sends_overlap(blocking[1][row], beside[1][row], layout)
                gaps, sampled = beside if overlaps else blocking
                unblocked[row] = _own_from_gaps(gaps[row], sampled[row], on_wire[row], layout)

        for row in np.flatnonzero(counted.any(axis=1)):
            # A lost row would pass for own time.
            usual = medians_by(np.where(counted[row] > 0, counted[row], np.nan), layout.role)[layout.role]
            before = grown(self.last_cells, layout.size, np.inf)
            unblocked[row, counted[row] < np.fmin(usual, before)] = np.nan
            self.last_cells = np.where(counted[row] > 0, np.fmax(counted[row], before - 0.25), before)
            self.last_cells[np.isinf(self.last_cells) & (counted[row] > 0)] = counted[row].max()
        unblocked[(counted == 0) | ~(unblocked > 0)] = np.nan
        return unblocked, dp_wait, exact

    def _sends_overlap(self, if_blocking: Floats, if_beside: Floats, layout: Layout) -> bool:
        """Rows do not say if a send held up compute. Peers do equal work, so the steadier reading wins."""
        for index, own in enumerate((if_blocking, if_beside)):
            apart = mean(np.abs(own - medians_by(own, layout.role)[layout.role]))
            self.scatter[index] += np.nan_to_num(apart)
        return bool(self.scatter[1] < self.scatter[0])


def steps_of(window: Window) -> Ints:
    tables = (window.steps, window.collectives, window.transfers, window.gpus, window.nics)
    return np.array(sorted({step for table in tables for step in _distinct_steps(table)}), np.int64)


def _distinct_steps(rows: pl.DataFrame) -> list[int]:
    step = rows["step"].to_numpy()
    # Rows come in long runs of one step.
    found: list[int] = np.unique(np.append(step[:1], step[1:][step[1:] != step[:-1]])).tolist()
    return found


def _own_from_gaps(gaps: Floats, sampled: Floats, on_wire: Floats, layout: Layout) -> Floats:
    if not np.array_equal(gaps, sampled, equal_nan=True):
        # A part of the step stands for all of it; the slowest rank hardly waits, so it gives the scale.
        return sampled * max(1.0, largest(gaps) / max(largest(sampled), 1.0))
    # Where transfers fill most of the step they must overlap compute, and the gaps alone would magnify
    # every difference. The same time is given back to all the ranks of a role.
    shortfall = medians_by(on_wire - gaps, layout.role)[layout.role] / 2
    return gaps + np.fmax(shortfall, 0)


def _whole_job_rows(steps: pl.DataFrame) -> dict[int, tuple[int | None, int | None]]:
    if not steps["rank"].null_count():
        return {}
    rows = steps.filter(pl.col("rank").is_null(), pl.col("duration_ns") > 0).select(
        "step", "duration_ns", "end_ns"
    )
    return {step: (duration_ns, end_ns) for step, duration_ns, end_ns in rows.iter_rows()}


def _steps_not_training(steps: pl.DataFrame) -> set[int]:
    if not (steps["phase"] != "train").any():
        return set()
    return set(steps.filter(pl.col("phase") != "train")["step"].unique())
