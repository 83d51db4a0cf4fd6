"""What GPU and NIC counters say: the cause of a slowdown, and warnings where timing shows none."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from laggard.detectors import gauges as g
from laggard.detectors.arrays import Floats, Ints, Mask
from laggard.detectors.context import Context
from laggard.detectors.gauges import Gauges
from laggard.detectors.words import LISTED, count, some
from laggard.schema.findings import Cause, Counter, Evidence, Finding

_THERMAL_BITS, _POWER_CAP_BIT, _POWER_BRAKE_BIT, _SLOWDOWN_BIT = 0x60, 0x4, 0x80, 0x8
# Healthy GPUs under one load differ by about 3% in clock, 5% in power and 10 C.
_LOW_CLOCK, _LOW_POWER, _LOW_UTILIZATION = 0.955, 0.92, 0.92
_WARM_C, _HOT_C, _THROTTLES_FROM_C = 8, 15, 75
# A warning waits this long for timing to confirm it, and an error counter stays news for this long.
_WARNING_AFTER_STEPS = 16
_NEWS_STEPS = 64
_GPU_COUNTERS = ("temperature_c", "sm_clock_mhz", "power_w", "utilization")


@dataclass
class Reading:
    """What the counters of some devices show."""

    cause: Cause = "unknown"
    text: str = ""
    counters: list[Counter] = field(default_factory=list)
    clock_deficit: float = 0.0
    power_deficit: float = 0.0
    heat_c: float = 0.0


@dataclass
class Hardware:
    gpus: Gauges = field(default_factory=lambda: Gauges("gpus"))
    nics: Gauges = field(default_factory=lambda: Gauges("nics"))
    odd_since: dict[str, int] = field(default_factory=dict)
    """For each node whose counters stand out, the step at which they began to."""

    def read_gpus(self, names: Iterable[str], since_step: int) -> Reading:
        devices = [self.gpus.index[name] for name in names if name in self.gpus.index]
        if not devices:
            return Reading()
        typical, latest = self.gpus.typical(), self.gpus.live(self.gpus.latest)
        device = max(devices, key=lambda device: np.nan_to_num(-latest[g.CLOCK, device], nan=-1e9))
        now, name = latest[:, device], self.gpus.names(np.array([device]))[0]
        share = np.nan_to_num(now / np.where(typical > 0, typical, np.nan), nan=1.0)
        reading = Reading(
            counters=[
                Counter(name, counter, round(float(now[row]), 2), round(float(typical[row]), 2))
                for row, counter in enumerate(_GPU_COUNTERS)
                if np.isfinite(now[row])
            ],
            clock_deficit=float(1 - share[g.CLOCK]),
            power_deficit=float(1 - share[g.POWER]),
            heat_c=float(np.nan_to_num(now[g.TEMPERATURE] - typical[g.TEMPERATURE])),
        )
        bits = int(np.nan_to_num(now[g.THROTTLE]))
        low_clock, low_power = share[g.CLOCK] <= _LOW_CLOCK, share[g.POWER] <= _LOW_POWER
        clock = f"clock {now[g.CLOCK]:.0f} MHz against {typical[g.CLOCK]:.0f}" if now[g.CLOCK] > 0 else ""
        heat = f"{now[g.TEMPERATURE]:.0f} C" if now[g.TEMPERATURE] > 0 else ""
        power = f"{now[g.POWER]:.0f} W against {typical[g.POWER]:.0f}" if now[g.POWER] > 0 else ""
        errors = [text for device in devices if (text := self._gpu_errors(device, since_step))]
        parts: list[str] = []
        if bits & _THERMAL_BITS or (low_clock and reading.heat_c >= _WARM_C):
            reading.cause, parts = "thermal", [heat, clock] if heat or clock else ["thermal throttling"]
        elif bits & _POWER_BRAKE_BIT or (low_clock and (bits & _POWER_CAP_BIT or low_power)):
            reading.cause, parts = "power", [power, clock] if power or clock else ["power brake on"]
        elif errors or low_clock or bits & _SLOWDOWN_BIT:
            reading.cause, parts = "gpu", errors[:1] or [clock or "hardware slowdown on"]
        elif share[g.UTILIZATION] <= _LOW_UTILIZATION:
            reading.cause = "cpu"
            parts = [f"GPU busy {now[g.UTILIZATION]:.0%} of the time against {typical[g.UTILIZATION]:.0%}"]
        elif low_power:
            reading.cause, parts = "power", [f"{power} at a normal clock"]
        reading.text = ", ".join(part for part in parts if part)
        return reading

    def _gpu_errors(self, device: int, since_step: int) -> str:
        rose, code = self.gpus.rose_at[:, device] >= since_step, self.gpus.latest[g.XID, device]
        if rose[g.XID] and code not in (0, *g.APPLICATION_XIDS):
            return f"Xid {code:.0f}"
        return "ECC errors rising" if rose[g.ECC] else ""

    def gpu_faults(self, since_step: int) -> dict[str, str]:
        """The GPUs with a new Xid or ECC error, and what it was."""
        if not self.gpus.index:
            return {}
        devices = np.flatnonzero((self.gpus.rose_at[g.ECC :] >= since_step).any(axis=0))
        texts = zip(self.gpus.names(devices), (self._gpu_errors(d, since_step) for d in devices), strict=True)
        return {name: text for name, text in sorted(texts) if text}

    def nic_faults(self, since_step: int, down_only: bool = False) -> dict[str, str]:
        """The NICs that are down or counting errors. A port that was never up is spare, not broken."""
        if not self.nics.index:
            return {}
        latest = self.nics.latest
        down = (latest[g.LINK_UP] == 0) & ((self.nics.smooth[g.LINK_UP] > 0) | ~(latest[g.TX_BYTES] == 0))
        erring = (self.nics.rose_at[g.ERRORS] >= since_step) & (not down_only)
        if erring.sum() > max(2, np.isfinite(self.nics.sampled_at).sum() / 10):
            # A few errors everywhere are the fabric's way; only a count far above the rest points anywhere.
            erring &= latest[g.ERRORS] > 10 * (1 + np.nanmedian(latest[g.ERRORS]))
        devices = np.flatnonzero(down | erring)
        texts = ("link down" if down[device] else "errors rising" for device in devices)
        return dict(sorted(zip(self.nics.names(devices), texts, strict=True)))

    def warn(self, context: Context, blamed: set[str], at_end: bool = False) -> None:
        """`blamed` are the nodes that timing already accuses: their counters explain that finding instead."""
        odd = self._odd_devices(context)
        for node in sorted(self.odd_since.keys() - odd.keys()):
            key = f"hardware/{node}/{self.odd_since.pop(node)}"
            context.ledger.resolve(key, context.step, context.now_ns)
        for node, (cause, texts) in sorted(odd.items()):
            since = self.odd_since.setdefault(node, context.step)
            key = f"hardware/{node}/{since}"
            event = cause in ("gpu", "nic")
            if node in blamed:
                context.ledger.withdraw(key, context.now_ns)
                del self.odd_since[node]
            elif key not in context.ledger.open and (
                context.step - since >= _WARNING_AFTER_STEPS or (at_end and event)
            ):
                facts = [f"{device}: {text}" for device, text in texts.items()]
                finding = Finding(
                    kind="hardware_warning",
                    cause=cause,
                    suspects=[node],
                    action="watch",
                    summary=f"{some(facts, 2)}. No slowdown shows on {node}.",
                    evidence=Evidence(
                        facts=facts, advice="Counters alone condemn no node. Check it when idle."
                    ),
                )
                stepped = context.recent.length > 0
                context.post(key, finding, since if stepped else None, context.recent.start_of(since))
        self._report_frozen(context)

    def _odd_devices(self, context: Context) -> dict[str, tuple[Cause, dict[str, str]]]:
        odd: dict[str, tuple[Cause, dict[str, str]]] = {}

        def note(gauges: Gauges, cause: Cause, texts: dict[str, str]) -> None:
            for device, text in texts.items():
                odd.setdefault(gauges.nodes[gauges.index[device]], (cause, {}))[1].setdefault(device, text)

        note(self.gpus, "gpu", self.gpu_faults(context.step - _NEWS_STEPS))
        note(self.nics, "nic", self.nic_faults(context.step - _NEWS_STEPS))
        if self.gpus.index and context.recent.length:
            smooth, typical = self.gpus.live(self.gpus.smooth), self.gpus.typical()
            heat = smooth[g.TEMPERATURE]
            hot = (heat >= max(typical[g.TEMPERATURE] + _HOT_C, _THROTTLES_FROM_C)) | self._bits(
                _THERMAL_BITS
            )
            note(self.gpus, "thermal", self._texts(hot, heat, f"C against {typical[g.TEMPERATURE]:.0f}"))
            braked = self._bits(_POWER_BRAKE_BIT)
            note(self.gpus, "power", self._texts(braked, smooth[g.POWER], "W, power brake on"))
        return odd

    def _bits(self, mask: int) -> Mask:
        bits: Ints = np.nan_to_num(self.gpus.live(self.gpus.latest)[g.THROTTLE]).astype(np.int64)
        return bits & mask != 0

    def _texts(self, chosen: Mask, values: Floats, unit: str) -> dict[str, str]:
        devices = np.flatnonzero(chosen)
        texts = (f"{value:.0f} {unit}" if value > 0 else "throttled" for value in values[devices])
        return dict(sorted(zip(self.gpus.names(devices), texts, strict=True)))

    def _report_frozen(self, context: Context) -> None:
        frozen = self.gpus.frozen()
        key = next((key for key in context.ledger.open if key.startswith("frozen/")), None)
        if key and not frozen.size:
            context.ledger.resolve(key, context.step, context.now_ns)
        elif frozen.size and not key:
            nodes = sorted({self.gpus.nodes[device] for device in frozen})
            finding = Finding(
                kind="data_gap",
                suspects=nodes[:LISTED],
                summary=f"The gauges of {count(frozen.size, 'GPU')} on {some(nodes)} are frozen, and are not used.",
                evidence=Evidence(advice="Restart the GPU exporter there."),
            )
            context.post(f"frozen/{context.step}", finding, context.step, context.now_ns)
