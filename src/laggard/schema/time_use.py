"""Where a job's time goes: the parts of a step, and the shares of its wall time."""

from dataclasses import dataclass, fields


@dataclass
class Breakdown:
    """Mean seconds of a step, for the mean rank. None where the telemetry does not tell; `other` has that."""

    compute: float | None = None
    input: float | None = None
    gc: float | None = None
    communication: float | None = None
    """On the wire, as far as compute stood still for it."""
    waiting: float | None = None
    """For other ranks, pipeline bubbles included."""
    other: float | None = None

    @property
    def step_seconds(self) -> float:
        return float(sum(seconds or 0 for seconds in vars(self).values()))


PARTS = tuple(part.name for part in fields(Breakdown))
PART_NAMES = {
    "compute": "compute",
    "input": "waiting for data",
    "gc": "garbage collection",
    "communication": "communication",
    "waiting": "waiting for other ranks",
    "other": "other time",
}


@dataclass
class LostTime:
    """What wall time went on, other than training at the healthy pace."""

    restarts: float = 0.0
    """Between attempts, and each attempt's start-up and warm-up."""
    repeated_steps: float = 0.0
    hangs: float = 0.0
    checkpoints: float = 0.0
    evaluation: float = 0.0
    stragglers: float = 0.0
    """Slow ranks and slow links."""
    imbalance: float = 0.0
    """A heavy stage, uneven work and pauses."""
    input: float = 0.0
    other: float = 0.0


@dataclass(kw_only=True)
class TimeAccount:
    """One attempt's own wall time, in seconds. A job's goodput follows from those of its attempts."""

    training: float
    lost: LostTime
    started_s: float | None
    ended_s: float | None
    """Both on the job's clocks."""
    first_step: int | None
    last_step: int | None
    unsaved: float
    """The part of `training` since the last checkpoint. 0 where the job may have saved one unseen."""
