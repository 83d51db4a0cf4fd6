"""Things that happen to a device at one moment: an Xid, or a link that goes down."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import astuple, dataclass

import polars as pl

from laggard.schema import xids

_KEPT_DROPS = 8
_COLUMNS = {"device": pl.String, "step": pl.Int64, "time_ns": pl.Int64, "xid": pl.Int64}


@dataclass
class DeviceEvent:
    device: str
    step: int
    time_ns: int | None
    """None if its age is unknown, as for a gauge that was already set when it was first read."""
    xid: int = 0
    """0 for a link that went down."""

    @property
    def node(self) -> str:
        return self.device.rsplit("/", 1)[0]


def as_frame(events: Iterable[DeviceEvent] = ()) -> pl.DataFrame:
    return pl.DataFrame([astuple(event) for event in events], _COLUMNS, orient="row")


def pruned(events: pl.DataFrame) -> pl.DataFrame:
    """Each device's latest event for each Xid, and its latest few drops."""
    age = pl.int_range(pl.len(), 0, -1).over("device", "xid")
    kept = age <= pl.when(pl.col("xid") > 0).then(1).otherwise(_KEPT_DROPS)
    return events.filter(kept).sort("step", "time_ns", "device", "xid")


def worst_by_device(events: Iterable[DeviceEvent]) -> dict[str, DeviceEvent]:
    by_code: dict[str, dict[int, DeviceEvent]] = defaultdict(dict)
    for event in events:
        by_code[event.device][event.xid] = event
    return {device: codes[xids.worst(codes) or 0] for device, codes in sorted(by_code.items())}
