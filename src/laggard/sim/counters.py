"""GPU and NIC counters: what the load and the faults do to them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from laggard.sim.arrays import Floats, Ints, stream
from laggard.sim.faults import Fault, Levels
from laggard.sim.hardware import Hardware
from laggard.sim.reporter import RowWriter

# Guard reports 1.93 GHz at 50 C, 1.38 GHz at 77 C, and faulty GPUs that draw 10-15% too little.
_CLOCK_MHZ, _COOL_C = 1930.0, 50.0
_THROTTLE_ONSET_C, _THROTTLE_SLOPE_C = 70.0, 25.0
_REGULATED_SHARE = 0.8
_HOT_GPU_C = 25.0
_POWER_LOSS = (0.10, 0.15)
_IDLE_W, _WORKING_W, _SPINNING_W = 110.0, 560.0, 60.0
_IDLE_BIT, _POWER_CAP_BIT, _THERMAL_BIT = 0x1, 0x4, 0x20
_POWER_CAP_SHARE = 0.05
_STRAY_ERRORS_PER_S = 1e-4
_FAULT_ERRORS_PER_S = 2.0
_XIDS = {"rank_hang": 119, "crash": 48}


@dataclass(frozen=True)
class Load:
    """Shares of time, as samples x ranks. For the rest a GPU spins in a collective, and looks busy."""

    working: Floats
    """As it would be without faults: a slow GPU does the same work as its peers, and so draws the same."""
    idle: Floats


class CounterModel:
    def __init__(
        self,
        hardware: Hardware,
        nodes: Ints,
        writer: RowWriter,
        seed: int,
        *purpose: object,
        lag_s: float = 0,
    ) -> None:
        self._hardware, self._writer, self._lag_s = hardware, writer, lag_s
        self.dead_node: int | None = None
        self.xids: dict[int, int] = {}
        """By GPU, a code that a program caused or that means no harm."""
        self._gpus, self.nics = hardware.gpus_of(nodes), hardware.nics_of(nodes)
        self._noise, self._capped, self._errors = (
            stream(seed, *purpose, name) for name in ("gauges", "capped", "errors")
        )

    def sample_gpus(self, times_s: Floats, load: Load, levels: Levels) -> None:
        if not self._writer.wants("gpus"):
            return
        hardware, gpus, shape = self._hardware, self._gpus, (len(times_s), len(self._gpus))
        noise = self._noise.standard_normal((shape[0], 4, shape[1])).transpose(1, 0, 2)
        working = np.broadcast_to(load.working, shape)
        gauges = {
            "temperature_c": _COOL_C + hardware.warmth_c[gpus] + 15 * (working - 0.85) + 0.7 * noise[0],
            "sm_clock_mhz": _CLOCK_MHZ / hardware.slowness[gpus] * (1 + 0.004 * noise[1]),
            "power_w": (_IDLE_W + _WORKING_W * working + _SPINNING_W * (1 - load.idle))
            * (1 + 0.02 * noise[2]),
            "utilization": (1 - load.idle - 0.01 * np.abs(noise[3])).clip(0, 1),
            "throttle_reasons": np.where(
                self._capped.random(shape) < _POWER_CAP_SHARE * working, _POWER_CAP_BIT, 0
            ),
            "ecc_errors": np.zeros(shape, np.int64),
            "xid": np.zeros(shape, np.int64),
        }
        gauges["throttle_reasons"] |= np.where(load.idle >= 1, _IDLE_BIT, 0)
        for fault, level in levels:
            if fault.spec.counters:
                _show(fault, level[:, None] * np.isin(gpus, fault.place.gpus), gauges)
        for gpu, xid in self.xids.items():
            gauges["xid"][:, gpus == gpu] = xid
        for name, digits in (("temperature_c", 0), ("sm_clock_mhz", 0), ("power_w", 1), ("utilization", 2)):
            gauges[name] = gauges[name].round(digits)
        nodes, places = np.divmod(gpus, hardware.gpus_per_node)
        self._post("gpus", times_s + self._lag_s, nodes, gpu=places, **gauges)

    def sample_nics(self, times_s: Floats, sent: Floats, levels: Levels, every_s: float) -> None:
        """`sent` is each NIC's counter at each time."""
        if not self._writer.wants("nics") or not len(times_s):
            return
        hardware, nics, shape = self._hardware, self.nics, (len(times_s), len(self.nics))
        errors_per_s, up = np.full(shape, _STRAY_ERRORS_PER_S), np.ones(shape, bool)
        for fault, level in levels:
            struck = level[:, None] * np.isin(nics, fault.place.nics) * fault.spec.counters
            if fault.kind == "nic":
                errors_per_s += struck * _FAULT_ERRORS_PER_S * (0.25 + fault.trait)
            else:
                up &= struck == 0
        errors = hardware.nic_errors[nics] + self._errors.poisson(errors_per_s * every_s).cumsum(axis=0)
        hardware.nic_errors[nics] = errors[-1]
        nodes, names = np.divmod(nics, hardware.nics_per_node)
        self._post(
            "nics",
            times_s,
            nodes,
            nic=pl.Series(names).cast(pl.String),
            tx_bytes=sent,
            errors=errors,
            link_up=up,
        )

    def _post(self, table: str, times_s: Floats, nodes: Ints, **columns: Any) -> None:
        if self.dead_node is not None:
            up = nodes != self.dead_node
            nodes = nodes[up]
            columns = {
                name: values.filter(up) if isinstance(values, pl.Series) else values[..., up]
                for name, values in columns.items()
            }
        due_s, hardware = times_s[:, None], self._hardware
        names, time_ns = hardware.node_names.gather(nodes), hardware.clock_ns(nodes, due_s)
        self._writer.post(table, (len(times_s), len(nodes)), due_s, node=names, time_ns=time_ns, **columns)


def _show(fault: Fault, level: Floats, gauges: dict[str, np.ndarray]) -> None:
    """Adds a fault's signs. `level` is samples x GPUs."""
    holds = level > 0
    if fault.kind == "heat":
        speed = 1 / fault.slowdown(level)
        gauges["sm_clock_mhz"] *= speed
        # A GPU throttles because it has reached its limit, however cool it ran before.
        throttling_c = _THROTTLE_ONSET_C + _THROTTLE_SLOPE_C * (1 - speed)
        gauges["temperature_c"] += holds * (
            throttling_c - _COOL_C - _REGULATED_SHARE * (gauges["temperature_c"] - _COOL_C)
        )
        gauges["throttle_reasons"] |= holds * _THERMAL_BIT
    elif fault.kind == "hot_gpu":
        gauges["temperature_c"] += _HOT_GPU_C * level
    elif fault.kind == "power":
        gauges["power_w"] *= 1 - np.interp(fault.trait, (0, 1), _POWER_LOSS) * level
    elif fault.spec.hardware:
        gauges["xid"][holds] = _XIDS[fault.kind]
        gauges["ecc_errors"] += holds * (fault.kind == "crash")
