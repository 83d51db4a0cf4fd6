"""Runs the probe in a Python that has PyTorch."""

import json
import subprocess
from collections.abc import Mapping

from laggard.health.sweep import probe
from laggard.health.sweep.parse import parse_measurements
from laggard.schema.errors import LaggardError
from laggard.schema.node_health import SweepReadings

_HAS_TORCH = "import importlib.util, sys; sys.exit(importlib.util.find_spec('torch') is None)"


class ProbeError(LaggardError):
    """The probe died, so nothing is known of any node."""


def measure(python: str, seconds: float, leaf_of: Mapping[str, str]) -> SweepReadings:
    """Only rank 0 gets measurements."""
    if subprocess.run([python, "-c", _HAS_TORCH]).returncode:
        raise LaggardError(
            f"{python} has no PyTorch. Install laggard[sweep], or name your training Python with --python"
        )
    done = subprocess.run(
        [python, probe.__file__, str(seconds), "-"],
        input=json.dumps(leaf_of),
        stdout=subprocess.PIPE,
        text=True,
    )
    if done.returncode:
        raise ProbeError(f"the measuring process ended with status {done.returncode}; its error is above")
    return SweepReadings(parse_measurements(done.stdout, "the probe").measurements)
