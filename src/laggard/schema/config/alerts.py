"""`[[alerts]]`: who is told of which incidents."""

import logging
from typing import TYPE_CHECKING

from pydantic import Field, SecretStr, field_validator

from laggard.schema.findings import Kind
from laggard.schema.settings import Settings

if TYPE_CHECKING:
    from apprise import AppriseAsset, NotifyBase

# Each of these logs URLs, or the tokens in them, at some level.
_LOGGERS = ("apprise", "urllib3", "oauthlib", "requests_oauthlib")


class AlertRoute(Settings):
    url: SecretStr
    jobs: tuple[str, ...] = Field(default=("*",), min_length=1)
    """Shell patterns for the job's name."""
    kinds: tuple[Kind, ...] | None = Field(default=None, min_length=1)
    """By default, the faults that stop or slow a job."""
    # From here on the detectors ask for a restart at the next checkpoint.
    min_slowdown: float = Field(default=1.05, ge=1)
    # A stall is already several step times long. Set this above your checkpoints' length to pass over them.
    min_stall_s: float = Field(default=0.0, ge=0)

    @field_validator("url")
    @classmethod
    def _is_an_apprise_url(cls, url: SecretStr) -> SecretStr:
        apprise_service(url.get_secret_value())
        return url


def apprise_service(url: str, asset: "AppriseAsset | None" = None) -> "NotifyBase":
    """Raises a ValueError that repeats nothing of the URL."""
    from apprise import Apprise

    for name in _LOGGERS:
        logging.getLogger(name).propagate = False
    try:
        service = Apprise.instantiate(url, asset)
    except Exception:  # A plugin's parser may raise anything, with the URL in the message.
        service = None
    if service is not None:
        return service
    if url.lower().startswith(("http://", "https://")):
        raise ValueError("Apprise knows no service at this address; for your own, use json:// or jsons://")
    raise ValueError(
        "Apprise cannot use this URL: its scheme is unknown, a part is missing or malformed, or the service "
        "needs another package. `apprise --dry-run -vv URL` says which"
    )
