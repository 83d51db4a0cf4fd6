"""Sorts candidates into kinds, so that a label teaches the model only about slowdowns of its own kind."""

from collections.abc import Mapping

import numpy as np

from laggard.detectors.stats.arrays import Floats


def kinds_of(features: Mapping[str, Floats]) -> list[str]:
    """Such as `moderate new input on a replica`. An absent feature is 0."""
    absent = np.zeros(len(features["margin"]))

    def over(name: str, least: float = 0.5) -> np.ndarray:
        return features.get(name, absent) >= least

    excess = 0.1 * np.exp(features.get("excess", absent))
    size = np.select([excess < 0.05, excess < 0.35], ["small", "moderate"], "large")
    age = np.where(over("chronic"), "chronic", "new")
    sign = np.select([over("input"), over("throttled") | over("power")], ["input", "throttling"], "compute")
    extent = np.select(
        [over("crowd", 0.15), over("replica_shaped"), over("whole_node")],
        ["crowd", "replica", "node"],
        "rank",
    )
    return ["{} {} {} on a {}".format(*words) for words in zip(size, age, sign, extent, strict=True)]
