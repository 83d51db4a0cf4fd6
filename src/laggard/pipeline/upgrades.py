"""Brings a job's saved state from an older format to the current one, a format at a time."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from laggard.detectors.hardware.events import DeviceEvent, as_frame
from laggard.detectors.model import Model, from_format_1

FORMAT = 2


@dataclass
class Saved:
    """A stored object before it is built. Its fields hold plain data, arrays, frames and other `Saved`."""

    tag: str
    fields: dict[str, Any]


Upgrade = Callable[[Saved], None]


def renamed(**names: str) -> Upgrade:
    def rename(saved: Saved) -> None:
        saved.fields = {names.get(name, name): value for name, value in saved.fields.items()}

    return rename


def _list_detectors(runner: Saved) -> None:
    renamed(ledger="findings", sampler="reducer")(runner)
    names = "hardware slow_ranks slow_transfers slow_groups workload pace gaps endings summaries"
    detectors = [runner.fields.pop(name) for name in names.split()]
    warnings = Saved("HardwareWarnings", {"odd_since": detectors[0].fields.pop("odd_since")})
    runner.fields["detectors"] = [*detectors, warnings]


def _drop_exposed_time(episode: Saved) -> None:
    """Format 1 measured it against the busiest rank and not against a replay, so it is measured anew."""
    del episode.fields["exposed_before_ns"]


def _drop_stage_estimate(load: Saved) -> None:
    del load.fields["stage_ns"]


def _add_run(attempt: Saved) -> None:
    renamed(stream="buffer", diagnosis="runner")(attempt)
    attempt.fields["run"] = Saved("Run", {"declared": attempt.fields["buffer"].fields["attempt"]})


def _list_xids(gauges: Saved) -> None:
    """Format 1 kept each GPU's last Xid and its step in the last row of two arrays."""
    fields = gauges.fields
    if fields["table"] == "gpus" and fields["index"]:
        last = zip(fields["index"], fields["rose_at"][-1], fields["latest"][-1], strict=True)
        events = [
            DeviceEvent(name, int(step), None, int(xid)) for name, step, xid in last if step >= 0 and xid > 0
        ]
        fields["event_rows"] = as_frame(events)


def _drop_counter_scales(hardware: Saved) -> None:
    del hardware.fields["scales"]


def _add_trees(model: Saved) -> None:
    del model.fields["adapts"]
    model.fields = asdict(from_format_1(Model(**model.fields)))


def _scan_slow_ranks(detector: Saved) -> None:
    """Each view keeps its history. Time on the host was a third view, and is part of own time instead."""
    fields = detector.fields
    trackers = fields.pop("trackers")
    views = {"peers": Saved("View", {})}
    for name in sorted(trackers.keys() & {"peers", "mates"}):
        views[name] = Saved("View", {"history": trackers[name].fields["history"]})
    fields["proposer"] = Saved("Proposer", {"scan": Saved("Scan", {"views": views})})
    fields["heavy"] = {rank: fields["compared_steps"] for ranks in fields["heavy"].values() for rank in ranks}
    for episode in fields["episodes"].values():
        _lead_episode(episode.fields, trackers)


def _lead_episode(fields: dict[str, Any], trackers: dict[str, Saved]) -> None:
    """Format 1 followed every slow rank of a node. Of those that are still slow, the slowest leads."""
    watches: dict[int, tuple[str, Saved]] = {}
    for entry in fields.pop("active"):
        rank, view = entry.split("/")
        watches.setdefault(int(rank), (view, trackers[view].fields["watched"][int(rank)]))
    slow = {rank: evidence.fields for rank, evidence in fields["ranks"].items()}
    rank = max(watches, key=lambda rank: slow[rank]["shape"].fields["excess"])
    (view, watch), lead = watches[rank], slow[rank]
    shares = {name: float(fields["cause"] == name) for name in ("input", "gc")}
    lead |= {
        "rank": rank,
        "view": "mates" if view == "mates" else "peers",
        "features": lead.pop("timing") | shares,
    }
    fields["loss"].fields["slowdown"] = fields.pop("job_slowdown")
    fields |= {"ranks": sorted(slow), "watch": watch, "symptoms": lead.pop("symptoms")}
    fields["lead"] = Saved("Slowness", lead)
    del fields["last_slow_step"]


UPGRADES: dict[int, dict[str, Upgrade]] = {
    1: {
        "Attempt": _add_run,
        "Diagnosis": _list_detectors,
        "Gauges": _list_xids,
        "Hardware": _drop_counter_scales,
        "Model": _add_trees,
        "SlowRanks": _scan_slow_ranks,
        "Stream": renamed(stepless_drains="stepless_flushes"),
        "StepLoad": _drop_stage_estimate,
        "WireEpisode": _drop_exposed_time,
        "Workload": renamed(spells="episodes"),
    }
}
"""By format and tag, what turns an object of that format into one of the next, in place."""


def upgrade(state: Any, stored_format: int) -> None:
    for older in range(stored_format, FORMAT):
        _apply(UPGRADES[older], state)


def _apply(steps: dict[str, Callable[[Saved], None]], value: Any) -> None:
    """An object's parts are upgraded before it is."""
    if isinstance(value, Saved):
        _apply(steps, value.fields)
        if step := steps.get(value.tag):
            step(value)
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _apply(steps, item)
