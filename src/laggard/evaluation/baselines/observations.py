"""What the baselines see of each timed step: the own times and counters that our detector starts from."""

from dataclasses import dataclass

import numpy as np

from laggard.detectors.hardware import gauges as g
from laggard.detectors.hardware.monitor import HardwareMonitor
from laggard.detectors.signals.layout import Layout
from laggard.detectors.signals.own_time import OwnTime, TokenCost
from laggard.detectors.signals.step_sample import StepReducer, steps_of
from laggard.detectors.stats.arrays import Floats, Mask
from laggard.detectors.window import Window


@dataclass
class StepObservation:
    step: int
    step_ns: float
    own: OwnTime
    counters: Floats
    """Temperature, clock, power and utilisation, by rank."""
    nic_trouble: Mask
    layout: Layout


class Observer:
    def __init__(self) -> None:
        self._sampler, self._cost, self._hardware = StepReducer(), TokenCost(), HardwareMonitor()
        self._layout: Layout | None = None

    def read(self, window: Window) -> list[StepObservation]:
        steps, hardware = steps_of(window), self._hardware
        if not steps.size:
            return []
        layout = self._layout_of(window)
        samples, _ = self._sampler.reduce(window, steps, layout, numbered=True)
        readings = hardware.readings(window, steps, layout)
        names = [next(iter(layout.gpu_names([rank])), "") for rank in range(layout.size)]
        device = np.array([hardware.gpus.index.get(name, -1) for name in names], np.int64)
        nics = np.array([layout.nic_name(rank) for rank in range(layout.size)])
        observations = []
        for sample, taken in zip(samples, readings, strict=True):
            hardware.take(taken, sample.step)
            with np.errstate(invalid="ignore", divide="ignore"):
                own = self._cost.own_time(sample, layout)
            if not sample.training or np.isnan(own.actual).all():
                continue
            counters = np.full((g.THROTTLE, layout.size), np.nan)
            if hardware.gpus.index:
                counters[:, device >= 0] = hardware.gpus.latest[: g.THROTTLE, device[device >= 0]]
            faults = list(hardware.nic_faults(sample.step - 12))
            trouble = np.isin(nics, faults) if faults else np.zeros(layout.size, bool)
            observations.append(StepObservation(sample.step, sample.duration, own, counters, trouble, layout))
        return observations

    def _layout_of(self, window: Window) -> Layout:
        tables = (window.ranks, window.groups, window.steps, window.collectives)
        size = max(int(table["rank"].fill_null(-1).to_numpy().max(initial=-1)) for table in tables) + 1
        known = self._layout
        if known is None or size > known.size or known.groups.height != window.groups.height:
            self._layout = known = Layout(window.ranks, window.groups, max(size, known.size if known else 0))
        return known
