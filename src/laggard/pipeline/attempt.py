"""All that is kept about one run of one job."""

from dataclasses import dataclass, field

from laggard.detectors.model import Model
from laggard.detectors.runner import DetectorRunner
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
