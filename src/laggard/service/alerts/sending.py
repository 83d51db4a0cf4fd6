"""Hands one message to Apprise. Nothing that leaves this module holds any part of a URL."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlencode

from laggard.schema.alerts import Letter
from laggard.schema.config.alerts import AlertRoute, apprise_service
from laggard.schema.errors import LaggardError

# Apprise waits 4 s. A message that is given up on too soon may have arrived, and is then sent twice.
_ANSWER_WITHIN_S = 20
# What on-call services name the key that ties an alert's end to its start.
_KEY_PARAMETERS = ("dedup", "entity_id", "alias")

# Apprise escapes a body for the service's markup, but not mentions, nor links where it sends plain text.
_STARTS_MARKUP = re.compile(r"@(?=[\w&])|<(?=[!#]|\w+:)|\](?=\()")
_ZERO_WIDTH_SPACE = "\u200b"
# Each service treats a title in its own way, and in mail it is a header.
_UNSAFE_IN_TITLE = re.compile(r"[^\w .,:;()/+=%'>-]")
_LONGEST_TITLE = 120


@dataclass(frozen=True)
class Destination:
    id: str
    name: str
    """Its place in the config file and its service, as in `alerts.0 (Slack)`."""
    url: str = field(repr=False)
    routes: tuple[AlertRoute, ...]


def destination_id(route: AlertRoute) -> str:
    return hashlib.sha256(route.url.get_secret_value().encode()).hexdigest()[:16]


def destinations(routes: Sequence[AlertRoute]) -> list[Destination]:
    """Entries with one URL are one destination, which hears of an incident once."""
    found: dict[str, Destination] = {}
    for position, route in enumerate(routes):
        url, key = route.url.get_secret_value(), destination_id(route)
        if key not in found:
            name = f"alerts.{position} ({apprise_service(url).service_name})"
            found[key] = Destination(key, name, url, tuple(one for one in routes if one.url == route.url))
    return list(found.values())


def send(destination: Destination, letter: Letter, folder: Path | None = None) -> None:
    """`folder` keeps the ids by which Opsgenie and Jira close their alerts."""
    from apprise import Apprise, AppriseAsset, NotifyFormat, OverflowMode, PersistentStoreMode

    url, parameters = destination.url, {}
    given = {name.lower() for name in parse_qs(url.partition("?")[2])}
    arguments: dict[str, Any] = apprise_service(url).template_args
    key = next((name for name in _KEY_PARAMETERS if name in arguments), None)
    if key and "map" in arguments.get("action", {}).get("values", ()):
        parameters = {"action": "map", key: letter.key}
    if missing := {name: value for name, value in parameters.items() if name not in given}:
        url += f"{'&' if '?' in url else '?'}{urlencode(missing)}"
    storage = str(folder) if folder and "alias" in parameters else None
    asset = AppriseAsset(storage_path=storage, storage_mode=PersistentStoreMode.FLUSH)
    asset.app_id = asset.app_desc = "Laggard"
    service = apprise_service(url, asset)
    if "rto" not in given:
        service.socket_read_timeout = _ANSWER_WITHIN_S
    if "overflow" not in given:
        service.overflow_mode = OverflowMode.TRUNCATE

    title = _UNSAFE_IN_TITLE.sub("_", letter.title)[:_LONGEST_TITLE]
    body = _STARTS_MARKUP.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", letter.body)
    if letter.link:
        # The link survives where a service cuts the message short. Some put the title into the body.
        room = service.body_maxlen - len(title) - len(letter.link) - 4
        body = f"{body[: max(room, 0)]}\n{letter.link}".lstrip()
    with Apprise(service).notify(body, title, letter.level, NotifyFormat.TEXT) as result:
        if not result:
            raise LaggardError(_cause(" ".join(entry.message for entry in result.logs())))


def _cause(logged: str) -> str:
    """Apprise's own words may quote the URL, so only a status is taken from them."""
    if status := re.search(r"error=([1-5]\d\d)\b", logged):
        return f"HTTP {status[1]}"
    return "no connection, or no answer" if re.search(r"(?i)connection|timed out", logged) else "not accepted"
