"""The `[service]` section."""

import re

from pydantic import Field, field_validator

from laggard.schema.settings import Settings


class ServiceConfig(Settings):
    # Where people reach the dashboard, for the links in alerts. By default, the server's own address.
    public_url: str | None = None

    # Long enough to look back at last week's incident. Findings and placements never expire.
    keep_summaries_days: float = Field(default=14.0, gt=0)

    # Agents ship every second, so a minute without a row is more than a passing delay.
    job_silence_s: float = Field(default=60.0, gt=0)
    # A job without heartbeats is quiet for a whole step, however long that takes.
    job_silence_steps: float = Field(default=5.0, gt=1)

    # Sweep verdicts and operators' labels move the model for the jobs that start later.
    learn_from_labels: bool = True

    # Heat and throttling last minutes, and `nvidia-smi` is too slow to run every second.
    sample_every_s: float = Field(default=5.0, gt=0)

    # A finding stays open when its job dies of it. Its alert should last a while longer, and then end.
    alert_after_end_s: float = Field(default=3600.0, ge=0)

    # Ranks say that they finished at different moments, and their last rows may still be on the way.
    ended_grace_s: float = Field(default=15.0, ge=0)
    # A job that was killed never says that it ended. Its state is freed after this much silence.
    abandon_after_s: float = Field(default=6 * 3600.0, gt=0)

    @field_validator("public_url")
    @classmethod
    def _is_an_address(cls, url: str | None) -> str | None:
        if url is not None and not re.fullmatch(r"https?://[^\s@?#/]+(/[^\s?#]*)?", url):
            raise ValueError("give http:// or https://, a host and perhaps a path, with no password or query")
        return url
