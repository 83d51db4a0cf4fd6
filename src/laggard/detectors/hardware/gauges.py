"""The latest state of each GPU and NIC, with values that mean "no value" and frozen gauges left out."""

import weakref
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from laggard.detectors.hardware.events import DeviceEvent, as_frame, pruned
from laggard.detectors.signals.layout import Layout, gpu_name, nic_name
from laggard.detectors.stats.arrays import Floats, Ints, Mask, floats, grown, median, medians_by
from laggard.detectors.stats.grouping import ints, places_in
from laggard.schema import xids
from laggard.schema.findings import timestamp

TEMPERATURE, CLOCK, POWER, UTILIZATION = range(4)
THROTTLE, ECC, XID = range(4, 7)
TX_BYTES, ERRORS, LINK_UP = range(3)
THERMAL_BITS, POWER_CAP_BIT, POWER_BRAKE_BIT, SLOWDOWN_BIT = 0x60, 0x4, 0x80, 0x8

# Exporters write "no value" as a huge number.
_GPU_RANGES = {
    "temperature_c": (1, 150),
    "sm_clock_mhz": (1, 10_000),
    "power_w": (1, 10_000),
    "utilization": (0, 1),
    "throttle_reasons": (0, 0xFFFF),
    "ecc_errors": (0, 0x7FFFFFEF),
    "xid": (0, 0xFFFF),
}
_NIC_RANGES = {"tx_bytes": (0, 0x7FFFFFFFFFFFF000), "errors": (0, 0x7FFFFFEF), "link_up": (0, 1)}
_FROZEN_SAMPLES = 5
# An exporter repeats its values until it refreshes them, and the other GPUs show how long that takes.
_FROZEN_REFRESHES = 3
# A kernel log that repeats a code within this time is still reporting one failure.
_SAME_XID_NS = 600e9
_SMOOTHING = 0.5
# A sound link logs an error now and then.
_STRAY_ERRORS = 3


@dataclass
class Readings:
    """Samples as arrays, sorted by step and time."""

    step: Ints
    device: Ints
    time_ns: Ints
    values: Floats

    def __getitem__(self, part: slice | Ints) -> "Readings":
        return Readings(self.step[part], self.device[part], self.time_ns[part], self.values[:, part])


@dataclass
class Gauges:
    """Arrays of counters by devices, for one table."""

    table: str
    index: dict[str, int] = field(default_factory=dict)
    nodes: list[str] = field(default_factory=list)
    time_ns: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    latest: Floats = field(default_factory=lambda: np.zeros((0, 0)))
    smooth: Floats = field(default_factory=lambda: np.zeros((0, 0)))
    rose_at: Floats = field(default_factory=lambda: np.zeros((0, 0)))
    """The step in which each counter last rose, or an Xid last appeared."""
    repeats: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    sampled_at: Floats = field(default_factory=lambda: np.zeros(0))
    role: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    """Each GPU's role in the job, plus one; 0 where it has none. A busier stage draws more power."""
    middle: Floats = field(default_factory=lambda: np.zeros((THROTTLE, 0)))
    """By role, the median temperature, clock, power and utilisation."""
    deviations: Floats = field(default_factory=lambda: np.zeros((THROTTLE, 0)))
    """From those, when each device was sampled: degrees over, then shares under."""
    earlier: Floats = field(default_factory=lambda: np.zeros((THROTTLE + 1, 0)))
    """The deviations of the sample before, and its step."""
    interval_ns: Floats = field(default_factory=lambda: np.zeros(0))
    """Between each device's last two samples."""
    unchanged_ns: Floats = field(default_factory=lambda: np.zeros(0))
    refresh_ns: Floats = field(default_factory=lambda: np.zeros(0))
    """How long each GPU's gauges have read the same, and how long they did before they last changed."""
    event_rows: pl.DataFrame = field(default_factory=as_frame)
    _hashes: Ints = field(default_factory=lambda: np.zeros(0, np.uint64), init=False)
    _ids: Ints = field(default_factory=lambda: np.zeros(0, np.int64), init=False)
    """The device behind each hash of a node and a number, because naming it takes a microsecond."""
    _roles_from: weakref.ref[Layout] | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self._grow_timers()

    @property
    def events(self) -> list[DeviceEvent]:
        return [DeviceEvent(*row) for row in self.event_rows.iter_rows()]

    def _grow_timers(self) -> None:
        timers = self.interval_ns, self.unchanged_ns, self.refresh_ns
        self.interval_ns, self.unchanged_ns, self.refresh_ns = (
            grown(one, len(self.index), 0) for one in timers
        )

    def readings(self, rows: pl.DataFrame, layout: Layout) -> Readings:
        ranges = _GPU_RANGES if self.table == "gpus" else _NIC_RANGES
        device, step, time_ns = self._devices(rows), ints(rows["step"], 0), ints(rows["time_ns"])
        order = np.lexsort((device, time_ns, step))
        values = np.stack([floats(rows[name])[order] for name in ranges])
        low, high = np.array(list(ranges.values()), float).T[..., None]
        values[(values < low) | (values > high)] = np.nan

        size = len(self.index)
        has_roles = self.role.size == size and self._roles_from and self._roles_from() is layout
        if self.table == "gpus" and not has_roles:
            self.role = np.array([layout.gpu_roles.get(name, -1) + 1 for name in self.index], np.int64)
            self._roles_from = weakref.ref(layout)
        self.latest, self.smooth, self.rose_at = (
            grown(array if array.size else np.zeros((len(ranges), 0)), size, np.nan)
            for array in (self.latest, self.smooth, self.rose_at)
        )
        self.time_ns, self.repeats = grown(self.time_ns, size, -1), grown(self.repeats, size, 0)
        self.sampled_at = grown(self.sampled_at, size, np.nan)
        self._grow_timers()
        return Readings(step[order], device[order], time_ns[order], values)

    def _devices(self, rows: pl.DataFrame) -> Ints:
        named = rows["node", "gpu" if self.table == "gpus" else "nic"]
        hashes = named.hash_rows().to_numpy()
        places = places_in(self._hashes, hashes)
        if (places < 0).any():
            new = named.filter(places < 0).unique().sort(named.columns)
            self._ids = np.append(self._ids, [self._id(node, part) for node, part in new.iter_rows()])
            self._hashes = np.append(self._hashes, new.hash_rows().to_numpy())
            places = places_in(self._hashes, hashes)
        return self._ids[places]

    def _id(self, node: str, part: int | str | None) -> int:
        name = nic_name(node, str(part)) if self.table == "nics" else gpu_name(node, part)
        if name not in self.index:
            self.index[name] = len(self.nodes)
            self.nodes.append(node)
        return self.index[name]

    def take(self, readings: Readings, step: int) -> None:
        if self.table == "gpus":
            self.deviations, self.earlier = (
                grown(a, len(self.index), np.nan) for a in (self.deviations, self.earlier)
            )
            self.earlier[:THROTTLE, readings.device] = self.deviations[:, readings.device]
            self.earlier[THROTTLE, readings.device] = self.sampled_at[readings.device]
        waiting = np.arange(readings.device.size)
        while waiting.size:
            first = np.unique(readings.device[waiting], return_index=True)[1]
            self._take_one_each(readings[waiting[first]], step)
            waiting = np.delete(waiting, first)
        if self.table == "gpus" and readings.device.size:
            latest = self.live(self.latest)[:THROTTLE]
            self.middle = np.array([medians_by(row, self.role) for row in latest])
            now, middle = latest[:, readings.device], self.middle[:, self.role[readings.device]]
            self.deviations[:, readings.device] = 1 - now / np.where(middle > 0, middle, np.nan)
            self.deviations[TEMPERATURE, readings.device] = (now - middle)[TEMPERATURE]

    def _take_one_each(self, readings: Readings, step: int) -> None:
        fresh = np.flatnonzero(readings.time_ns != self.time_ns[readings.device])
        device, new = readings.device[fresh], readings.values[:, fresh]
        old, smooth, known = self.latest[:, device], self.smooth[:, device], np.isfinite(new)
        time_ns, is_first = readings.time_ns[fresh], self.time_ns[device] < 0
        self.interval_ns[device] = np.where(is_first, 0, np.abs(time_ns - self.time_ns[device]))
        rose = new > old
        if self.table == "gpus":
            # A gauge keeps its last code for hours, so only a new code is an event. A log has no gauges.
            logged = ~known[:THROTTLE].any(axis=0)
            again = logged & (self.interval_ns[device] > _SAME_XID_NS)
            rose[XID] = (new[XID] > 0) & ((new[XID] != old[XID]) | again)
            at = np.flatnonzero(rose[XID])
            self._note(device[at], np.where(is_first & ~logged, 0, time_ns)[at], new[XID, at], step)
            self._count_repeats(device, ((new == old) | ~known)[:THROTTLE].all(axis=0) & known[POWER])
        else:
            rose[ERRORS] = new[ERRORS] - old[ERRORS] > _STRAY_ERRORS
            at = np.flatnonzero((new[LINK_UP] == 0) & (old[LINK_UP] != 0))
            self._note(device[at], np.where(old[LINK_UP] == 1, time_ns, 0)[at], np.zeros(at.size), step)
        self.rose_at[:, device] = np.where(rose, step, self.rose_at[:, device])
        self.latest[:, device] = np.where(known, new, old)
        blended = np.where(np.isfinite(smooth), smooth + _SMOOTHING * (new - smooth), new)
        self.smooth[:, device] = np.where(known, blended, smooth)
        self.time_ns[device], self.sampled_at[device] = time_ns, step

    def _note(self, devices: Ints, times_ns: Ints, codes: Floats, step: int) -> None:
        if not devices.size:
            return
        new = []
        for name, time_ns, code in zip(self.names(devices), times_ns.tolist(), codes.tolist(), strict=True):
            if self.table == "nics":
                new.append(DeviceEvent(name, step, time_ns or None))
            elif xids.severity(int(code)) != "none":
                new.append(DeviceEvent(name, step, time_ns if timestamp(time_ns) else None, int(code)))
        self.event_rows = pruned(pl.concat([self.event_rows, as_frame(new)]))

    def _count_repeats(self, device: Ints, same: Mask) -> None:
        lasted_ns = self.unchanged_ns[device] + self.interval_ns[device]
        self.repeats[device] = np.where(same, self.repeats[device] + 1, 0)
        self.unchanged_ns[device] = np.where(same, lasted_ns, 0)
        self.refresh_ns[device] = np.where(same, self.refresh_ns[device], lasted_ns)

    def is_sampled(self, device: int) -> bool:
        """A kernel log has only Xids, and is silent while nothing happens."""
        return self.table == "nics" or bool(np.isfinite(self.latest[:XID, device]).any())

    def frozen(self, least_ns: float = 0) -> Ints:
        """Power never reads the same for long on a busy GPU. Where it does on most, the source rounds it."""
        stuck = (self.repeats >= _FROZEN_SAMPLES) & (self.unchanged_ns > least_ns)
        if not stuck.any():
            return np.flatnonzero(stuck)
        moving = ~stuck & (self.refresh_ns > 0)
        stuck &= self.unchanged_ns > _FROZEN_REFRESHES * median(self.refresh_ns[moving])
        return np.flatnonzero(stuck & (stuck.sum() <= moving.sum()))

    def live(self, values: Floats) -> Floats:
        values = values.copy()
        values[:, self.frozen()] = np.nan
        return values

    def typical(self) -> Floats:
        return np.array([median(row) for row in self.live(self.smooth)])

    def names(self, devices: Ints) -> list[str]:
        every = list(self.index) if devices.size else []
        return [every[device] for device in devices]
