"""Random draws that the suites share."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np

T = TypeVar("T")
Span = tuple[float, float]


def weighted(rng: np.random.Generator, weights: Mapping[T, float]) -> T:
    chances = np.array(list(weights.values())) / sum(weights.values())
    return list(weights)[int(rng.choice(len(weights), p=chances))]


def log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))
