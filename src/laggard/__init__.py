"""Laggard names the node that slows or hangs a distributed training job.

The names in `__all__`, and `laggard.recorder`, are public. Every other module is internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from laggard.api.compare import compare
    from laggard.api.evaluate import evaluate
    from laggard.api.plan import plan
    from laggard.api.replay import replay
    from laggard.api.results import open_results
    from laggard.api.simulate import simulate
    from laggard.detectors.window import Alarm, Detector, Window
    from laggard.schema.errors import LaggardError

__version__ = "0.1.0"
__all__ = [
    "Alarm",
    "Detector",
    "LaggardError",
    "Window",
    "compare",
    "evaluate",
    "open_results",
    "plan",
    "replay",
    "simulate",
]

# Loaded on first use, so that a training process can import the recorder with nothing else installed.
_HOMES = {
    "Alarm": "laggard.detectors.window",
    "Detector": "laggard.detectors.window",
    "Window": "laggard.detectors.window",
    "compare": "laggard.api.compare",
    "evaluate": "laggard.api.evaluate",
    "LaggardError": "laggard.schema.errors",
    "open_results": "laggard.api.results",
    "plan": "laggard.api.plan",
    "replay": "laggard.api.replay",
    "simulate": "laggard.api.simulate",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'laggard' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
