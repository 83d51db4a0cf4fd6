"""The `[detection]` section."""

from pydantic import Field

from laggard.schema.settings import Settings


class DetectionConfig(Settings):
    # Agents ship every second or so; this leaves room for a retry without holding verdicts back for long.
    lateness_s: float = Field(default=10.0, ge=0)
    lateness_steps: int = Field(default=2, ge=1)

    # Long sequences keep a healthy rank 30% over its peers for several steps running.
    min_slow_steps: int = Field(default=8, ge=3, le=32)
    # Healthy GPUs of one model are up to 5% over the median; machines known as slow are about 10% over.
    min_chronic_excess: float = Field(default=0.075, gt=0)
    # Heat moves a healthy GPU by 1-2% over a day.
    min_change: float = Field(default=0.015, gt=0)
    # Other jobs' traffic moves transfer times far more than anything moves compute times.
    min_network_excess: float = Field(default=0.15, gt=0)
    # Less is enough where all the connections of one NIC or board move together, and no others do.
    min_nic_excess: float = Field(default=0.04, gt=0)
    # The chance that noise alone blames some rank in one step. It is divided among the ranks (Bonferroni).
    false_alarm_rate: float = Field(default=1e-5, gt=0, lt=0.1)

    # An embedding or a loss layer makes the end stages about 5% heavier in a well-balanced pipeline.
    min_stage_excess: float = Field(default=0.12, gt=0)
    # The smallest whole-job change worth reporting: BLOOM's slow GPU cost 5.7%.
    min_job_change: float = Field(default=0.04, gt=0)

    # Guard acts at the next checkpoint at about 10%, and at once from 20%.
    checkpoint_slowdown: float = Field(default=1.05, gt=1)
    restart_slowdown: float = Field(default=1.20, gt=1)

    # A stall is a few step times without progress, and never less than a few heartbeats.
    stall_steps: float = Field(default=3.0, gt=1)
    min_stall_s: float = Field(default=5.0, gt=0)
    # A silent rank counts as evidence only once the job has stood this long: well past `lateness_s`.
    silence_s: float = Field(default=15.0, gt=0)
    # An unlabelled checkpoint can take minutes. Where a job labels its phases, `train` rules one out.
    hang_grace_s: float = Field(default=600.0, gt=0)
    hang_grace_train_s: float = Field(default=60.0, gt=0)

    # Your own, each as `module:Class`. They run beside the built-in ones, and only raise suspects.
    detectors: tuple[str, ...] = ()

    # Short enough to show when a fault began on a heat map, long enough to keep the database small.
    summary_steps: int = Field(default=10, ge=1)
