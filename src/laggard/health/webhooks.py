"""Lines of the log as webhook messages."""

import json
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from laggard.health.draft import stable_id
from laggard.schema.errors import LaggardError
from laggard.schema.findings import FORMAT, timestamp
from laggard.schema.node_health import Entry

_TIMEOUT_S = 10
# With these statuses the receiver rejects this one message. Any other error may be transient.
_REFUSALS = (400, 413, 415, 422)


class RefusedError(LaggardError):
    """Sending the same message again would not help."""


def message(number: int, entry: Entry, mode: str) -> dict[str, Any]:
    """`id` is the same on every retry. `alert` is the same from `firing` to `resolved`."""
    subject = entry.node or (entry.job and f"job {entry.job}") or "Laggard"
    text = f"{subject}: {entry.event.replace('_', ' ')}: {entry.reason}"
    return {
        "format": FORMAT,
        "id": stable_id(number, entry.time_s, entry.alert),
        "alert": entry.alert,
        "status": "resolved" if entry.resolved else "firing",
        "mode": mode,
        "time": timestamp(round(entry.time_s * 1e9)),
        **{
            name: getattr(entry, name) or None for name in ("event", "node", "state", "job", "finding", "who")
        },
        "reason": entry.reason,
        # Chat services read markup in this field.
        "text": text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;"),
    }


def send(url: str, body: dict[str, Any]) -> None:
    """Errors leave out the URL, which may hold a secret."""
    headers = {"Content-Type": "application/json", "Idempotency-Key": body["id"]}
    try:
        urlopen(Request(url, json.dumps(body).encode(), headers), timeout=_TIMEOUT_S).close()
    except HTTPError as error:
        raise (RefusedError if error.code in _REFUSALS else LaggardError)(f"HTTP {error.code}") from None
    except OSError as error:
        raise LaggardError(f"no answer ({getattr(error, 'reason', error)})") from None
    except (HTTPException, ValueError) as error:
        raise LaggardError(f"a bad URL or a bad answer ({type(error).__name__})") from None
