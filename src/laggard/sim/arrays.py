"""Array types and seeded random streams."""

import zlib

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]


def stream(seed: int, *purpose: object) -> np.random.Generator:
    """A generator for one purpose, so that switching a table or a fault on changes no other draw."""
    return np.random.default_rng([seed, *(zlib.crc32(str(part).encode()) for part in purpose)])


def nanoseconds(seconds: Floats | float) -> Ints:
    return np.asarray(np.rint(np.multiply(seconds, 1e9)), dtype=np.int64)


class AR1Noise:
    """Standard normal AR(1) series, one per column, with a correlation time of `memory_steps`."""

    def __init__(self, rng: np.random.Generator, columns: int, memory_steps: float) -> None:
        self._rng = rng
        self._kept = float(np.exp(-1 / memory_steps))
        self._last = rng.standard_normal(columns)

    def draw(self, steps: int) -> Floats:
        series = self._rng.standard_normal((steps, len(self._last))) * float(np.sqrt(1 - self._kept**2))
        for row in series:
            row += self._kept * self._last
            self._last = row
        return series
