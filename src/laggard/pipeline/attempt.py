"""All that is kept about one run of one job."""

from dataclasses import dataclass, field

from laggard.detectors.contract import ClosedSteps
from laggard.detectors.model import Model
from laggard.detectors.runner import DetectorRunner
from laggard.detectors.signals.layout import Layout
from laggard.pipeline.runs import Run
from laggard.pipeline.step_buffer import StepBuffer


@dataclass
class AttemptState:
    buffer: StepBuffer
    runner: DetectorRunner
    model: Model
    """A job keeps the model that it started with."""
    run: Run
    changed: bool = field(default=True, init=False)


@dataclass
class DeadAttempt:
    """What is left once later attempts have run: enough to tell its rows from those of a new run."""

    buffer: StepBuffer
    """It holds only layout, which may be the first sign of a new run."""
    run: Run


@dataclass
class Closing:
    """Closed steps, with all that the detectors need of the buffer, which may then go on filling."""

    attempt: AttemptState
    windows: list[ClosedSteps]
    layout: Layout
    numbered: bool
    placements_changed: bool
    ranks: int
    late_rows: int
