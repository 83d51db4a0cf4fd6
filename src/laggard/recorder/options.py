"""What the environment asks of the recorder."""

import math
import os
import socket
from dataclasses import dataclass
from pathlib import Path

from laggard.recorder.errors import failed

# A rank in twenty groups writes about 15 MB an hour.
DEFAULT_MAX_MB = 64.0


def disabled() -> bool:
    return os.environ.get("LAGGARD_DISABLE", "").strip().lower() not in ("", "0", "false", "no", "off")


@dataclass(frozen=True)
class Options:
    directory: Path
    node: str
    max_bytes: int
    sample_every: float | None
    """Time one step in this many. None leaves it to the overhead budget."""

    @classmethod
    def read(cls, directory: str | os.PathLike[str] | None) -> "Options":
        env = os.environ
        return cls(
            directory=Path(directory or env.get("LAGGARD_DIR") or "laggard-recording")
            .expanduser()
            .absolute(),
            # The scheduler's name for a node is the one that a drain needs.
            node=env.get("LAGGARD_NODE") or env.get("SLURMD_NODENAME") or socket.gethostname(),
            max_bytes=int((_positive("LAGGARD_MAX_MB") or DEFAULT_MAX_MB) * 1e6),
            sample_every=_positive("LAGGARD_SAMPLE_EVERY"),
        )


def _positive(variable: str) -> float | None:
    text = os.environ.get(variable)
    if not text:
        return None
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if 0 < value < math.inf:
        return value
    failed(f"use {variable}", f"{text!r} is not a positive number, so the default holds")
    return None
