"""The contract that every built-in detector keeps, and what it is given."""

from dataclasses import dataclass

import polars as pl

from laggard.detectors.context import Context
from laggard.detectors.signals.collective_waits import Cells
from laggard.detectors.signals.connection_sums import ConnectionSums
from laggard.detectors.signals.own_time import OwnTime
from laggard.detectors.signals.step_sample import StepSample
from laggard.detectors.stats.arrays import Ints
from laggard.detectors.whatif.steps import ReplayedStep
from laggard.detectors.whatif.waits import CollectiveTimes
from laggard.detectors.window import Window
from laggard.schema.findings import JobSummary, Verdict
from laggard.schema.incidents import VERDICTS


@dataclass
class ClosedSteps:
    """A window, reduced once for all detectors. It may hold no step, and only heartbeats or events."""

    window: Window
    steps: Ints
    samples: list[StepSample]
    cells: Cells | None
    """If it has collectives."""
    waits: CollectiveTimes
    transfers: ConnectionSums | None


@dataclass
class Step:
    index: int
    """Its place in the `ClosedSteps`."""
    sample: StepSample
    own: OwnTime
    waits: CollectiveTimes
    ends_window: bool
    replayed: ReplayedStep | None = None
    """For a training step that has own times."""


@dataclass
class OpenStep:
    """What is known beyond the closed steps."""

    last_steps: pl.DataFrame
    """Each rank's latest finished step: `rank`, `step`, `end_ns`, `duration_ns`."""
    transfers: pl.DataFrame
    gpus: pl.DataFrame
    nics: pl.DataFrame
    stacks: pl.DataFrame


class JobDetector:
    """Follows one job attempt, and posts findings through the context. Override the hooks that you need.

    A detector is a dataclass whose fields all have defaults. They are its saved state, except those with
    `init=False`. Its findings must not depend on where windows begin and end.
    """

    def read(self, context: Context, closed: ClosedSteps) -> None:
        """Once for each window, before its steps: the place for work on whole frames."""

    def update(self, context: Context, step: Step) -> None:
        """Once for each closed step, in order."""

    def refresh(self, context: Context) -> None:
        """Every `REFRESH_STEPS` steps, after all detectors have seen the step."""

    def check(self, context: Context, open_step: OpenStep) -> None:
        """Whenever new rows have come, whether or not they closed a step."""

    def finish(self, context: Context) -> None:
        """No more data will come."""

    def summarise(self, context: Context, job: JobSummary) -> None:
        """Fills in what it knows about the job. It changes the verdict only through `worsen`."""


def worsen(job: JobSummary, verdict: Verdict) -> None:
    job.verdict = min(job.verdict, verdict, key=VERDICTS.index)
