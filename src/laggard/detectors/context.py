"""What the detectors of one job attempt share."""

from dataclasses import dataclass

from laggard.detectors.finding_log import FindingLog
from laggard.detectors.model import Model
from laggard.detectors.signals.layout import Layout
from laggard.detectors.signals.recent_steps import RecentSteps
from laggard.schema.config.detection import DetectionConfig
from laggard.schema.findings import Action, Finding, timestamp

REFRESH_STEPS = 10
"""An open finding's estimates are revised this often."""


@dataclass
class Context:
    config: DetectionConfig
    layout: Layout
    model: Model
    ledger: FindingLog
    recent: RecentSteps
    step: int = 0
    now_ns: int | None = None
    refresh: bool = False
    """Whether this step revises open findings."""

    def post(self, key: str, finding: Finding, first_step: int | None, started_ns: int | None) -> None:
        finding.first_step, finding.detected_step = first_step, self.step
        finding.started_at = timestamp(started_ns)
        self.ledger.post(key, finding, self.now_ns)

    def action_for(self, slowdown: float | None) -> Action:
        """Guard's three levels."""
        if slowdown is not None and slowdown >= self.config.restart_slowdown:
            return "restart_now"
        if slowdown is not None and slowdown >= self.config.checkpoint_slowdown:
            return "at_checkpoint"
        return "watch"

    def gpu_hours(self, lost_ns: float) -> float:
        return lost_ns / 3.6e12 * self.layout.size


@dataclass
class Loss:
    """The job's time lost to one finding. Steps that were not sampled count like the next one that was."""

    counted_to: int
    total_ns: float = 0.0

    def add(self, step: int, per_step_ns: float) -> None:
        if step > self.counted_to and per_step_ns > 0:
            self.total_ns += per_step_ns * (step - self.counted_to)
        self.counted_to = max(step, self.counted_to)


def slowdown(step_ns: float, lost_ns: float) -> float:
    return step_ns / max(step_ns - max(lost_ns, 0), step_ns / 100)
