"""All that is kept about one attempt of one job."""

from dataclasses import dataclass, field

from laggard.detectors.model import Model
from laggard.detectors.runner import DetectorRunner
from laggard.pipeline.step_buffer import StepBuffer


@dataclass
class AttemptState:
    buffer: StepBuffer
    runner: DetectorRunner
    model: Model
    """A job keeps the model that it started with."""
    changed: bool = field(default=True, init=False)
