"""Loads a user's own detector, and asks it. Whatever it raises becomes an error that says where."""

import sys
import traceback
from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path

from laggard.detectors.window import Alarm, Detector, Window
from laggard.schema.config import Config
from laggard.schema.errors import LaggardError


def imported(name: str, folder: str) -> Callable[[], Detector]:
    """`name` is `module:Class`. The module may also be in `folder`."""
    module, _, attribute = name.rpartition(":")
    if not module:
        raise LaggardError(f"detector {name} cannot be loaded: give module:Class")
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        found: Callable[[], Detector] = getattr(import_module(module), attribute)
    except Exception as error:  # The user's module may raise anything.
        raise LaggardError(f"detector {name} cannot be loaded: {type(error).__name__}: {error}") from None
    if not hasattr(found, "update"):
        raise LaggardError(f"detector {name} has no update(window) method")
    return found


def ask(name: str, detector: Detector, window: Window) -> list[Alarm]:
    assert window.last_step is not None
    try:
        alarms = detector.update(window) or ()
        return [Alarm(str(a.node), max(int(a.step), window.last_step), float(a.score)) for a in alarms]
    except Exception as error:  # The user's code may raise anything.
        frame = traceback.extract_tb(error.__traceback__)[:2][-1]
        raise LaggardError(
            f"detector {name} failed on job {window.job}, steps {window.first_step}-{window.last_step}:"
            f" {type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"
        ) from None


def with_detectors(config: Config, names: Iterable[str]) -> Config:
    """Adds these to the config's detectors, and refuses at once any that cannot be loaded."""
    every = tuple(dict.fromkeys([*config.detection.detectors, *names]))
    for name in every:
        imported(name, str(Path.cwd()))
    return config.model_copy(update={"detection": config.detection.model_copy(update={"detectors": every})})
