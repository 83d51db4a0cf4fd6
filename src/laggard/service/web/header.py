"""What a server's page says of its telemetry, above every view."""

from laggard.service.web.markup import duration
from laggard.service.web.view_data import ViewData
from laggard.store import views

# Agents ship every second, and a job's turn at the detectors may come some seconds later.
_LIVE_S = 15


def freshness(data: ViewData) -> tuple[str, bool]:
    """The words, and whether they are a warning."""
    if data.feed is None:
        return "Stored results; no telemetry is read", False
    if not data.feed.reachable:
        return "No telemetry: the feed is down", True
    if not data.feed.caught_up:
        return "Catching up", True
    heard_s = views.last_heard_s(data.store)
    if heard_s is None:
        return "No job is sending telemetry", True
    age_s = max(data.now_s - heard_s, 0)
    if age_s > _LIVE_S:
        return f"No telemetry from jobs for {duration(age_s)}", True
    return f"Live, last data {duration(age_s)} ago", False
