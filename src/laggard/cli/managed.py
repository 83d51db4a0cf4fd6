"""Prints what happened to a managed emulation."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from laggard.cli.common import print_table

if TYPE_CHECKING:
    from laggard.schema.node_health import Entry
    from laggard.service.managed.pace import JobPace

# The next line of the log says as much.
_ROUTINE = ("drained", "resumed", "triage", "waiting", "blamed")


def print_log(log: Sequence["Entry"]) -> None:
    from laggard.sim.emulation import EPOCH_NS

    rows = []
    for entry in log:
        is_partner = entry.event.startswith("sweep_") and entry.state == "healthy"
        if entry.event not in _ROUTINE and not is_partner:
            minutes, seconds = divmod(round(entry.time_s - EPOCH_NS / 1e9), 60)
            time = f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
            rows.append([time, entry.node or entry.job or None, entry.event.replace("_", " "), entry.reason])
    if rows:
        print_table(["time", "on", "event", "why"], rows, "What was done")
    else:
        print("Nothing called for an action.")


def print_paces(paces: Sequence["JobPace"]) -> None:
    rows = [
        [
            pace.job,
            pace.attempts,
            *(
                each and f"{each:.2f} s"
                for each in (pace.first_seconds, pace.slowest_seconds, pace.last_seconds)
            ),
            pace.goodput and f"{pace.goodput:.0%}",
            pace.end_reason,
        ]
        for pace in paces
    ]
    header = ["job", "attempts", "step at first", "at worst", "at last", "goodput", "end"]
    print_table(header, rows, "Step time, from the jobs' own telemetry")
