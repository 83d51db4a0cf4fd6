"""Runs the detectors that the config names beside the built-in ones. Their alarms only raise suspects."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import polars as pl

from laggard.detectors.context import Context
from laggard.detectors.contract import ClosedSteps, JobDetector, Step
from laggard.detectors.signals.own_time import OwnTime, own_times_frame
from laggard.detectors.users.loading import ask, imported
from laggard.detectors.window import USER_WINDOW_STEPS, Alarm, Detector, Window
from laggard.schema.errors import LaggardError
from laggard.schema.findings import Evidence, Finding
from laggard.schema.tables import TABLES

_BY_STEP = ("steps", "collectives", "transfers", "gpus", "nics")
_AS_ARRIVED = tuple(name for name in TABLES if name not in (*_BY_STEP, "ranks", "groups"))
_QUIET_WINDOWS = 10


@dataclass
class UserDetectors(JobDetector):
    """A user's objects cannot be saved, so they start afresh when a job's state is loaded."""

    windows: int = 0
    alarmed_in: dict[str, int] = field(default_factory=dict)
    """By open finding, the count of windows at its latest alarm."""
    _detectors: dict[str, Detector | None] = field(default_factory=dict, init=False)
    """None for one that has failed."""
    _rows: Window | None = field(default=None, init=False)
    """Those that the detectors have not seen."""
    _steps: list[int] = field(default_factory=list, init=False)
    _own: dict[int, OwnTime] = field(default_factory=dict, init=False)

    def read(self, context: Context, closed: ClosedSteps) -> None:
        if not context.config.detectors:
            return
        window, earlier = closed.window, self._rows
        names = (*_BY_STEP, *_AS_ARRIVED) if earlier else ()
        self._rows = replace(
            window, **{n: pl.concat([getattr(earlier, n), getattr(window, n)]) for n in names}
        )

    def update(self, context: Context, step: Step) -> None:
        if self._rows is None:
            return
        self._steps.append(context.step)
        if step.sample.training:
            self._own[context.step] = step.own
        if len(self._steps) == USER_WINDOW_STEPS:
            self._hand_over(context, self._rows)

    def finish(self, context: Context) -> None:
        if self._rows and self._steps:
            self._hand_over(context, self._rows)

    def _hand_over(self, context: Context, rows: Window) -> None:
        first, last = self._steps[0], self._steps[-1]
        due = {name: getattr(rows, name).filter(pl.col("step") <= last) for name in _BY_STEP}
        later = {name: getattr(rows, name).filter(pl.col("step") > last) for name in _BY_STEP}
        own_times = own_times_frame(context.layout, self._own)
        window = replace(rows, first_step=first, last_step=last, own_times=own_times, **due)
        self._rows = replace(rows, **later, **{name: getattr(rows, name).clear() for name in _AS_ARRIVED})
        self._steps, self._own, self.windows = [], {}, self.windows + 1

        for name in context.config.detectors:
            for alarm in self._alarms(context, name, window):
                self._suspect(context, name, alarm, first)
        for key in [key for key, at in self.alarmed_in.items() if self.windows - at >= _QUIET_WINDOWS]:
            del self.alarmed_in[key]
            context.findings.resolve(key, last, context.now_ns)

    def _alarms(self, context: Context, name: str, window: Window) -> list[Alarm]:
        """A detector that fails is dropped for this job, and the built-in ones go on."""
        try:
            if name not in self._detectors:
                self._detectors[name] = imported(name, str(Path.cwd()))()
            detector = self._detectors[name]
            alarms = ask(name, detector, window) if detector is not None else []
            places = set(context.layout.places(range(context.layout.size))) if alarms else set()
            if strangers := {alarm.node for alarm in alarms} - places:
                raise LaggardError(f"detector {name} named '{min(strangers)}', which is no node of the job")
        except Exception as error:  # The user's constructor may raise anything.
            self._detectors[name] = None
            why = error if isinstance(error, LaggardError) else f"detector {name} cannot be made: {error!r}"
            advice = "It is not asked again about this job. Try it with `laggard evaluate --detector`."
            finding = Finding(kind="data_gap", summary=f"Your {why}.", evidence=Evidence(advice=advice))
            context.post(f"user/{name}", finding, window.first_step, None)
            return []
        return alarms

    def _suspect(self, context: Context, name: str, alarm: Alarm, first_step: int) -> None:
        prefix = f"user/{name}/{alarm.node}/"
        key = next((key for key in self.alarmed_in if key.startswith(prefix)), None)
        if key is None:
            key = f"{prefix}{first_step}"
            finding = Finding(
                kind="user_alarm",
                suspects=[alarm.node],
                action="watch",
                summary=f"Your detector {name} flags {alarm.node}, with a score of {alarm.score:.3g}.",
                evidence=Evidence(advice="Nothing is drained on its word alone. A sweep would settle it."),
            )
            context.post(key, finding, first_step, context.recent.start_of(first_step))
        self.alarmed_in[key] = self.windows
