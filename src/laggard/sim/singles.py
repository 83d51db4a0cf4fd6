"""A span's operations one by one, for telemetry that does not sum them."""

from typing import NamedTuple

import numpy as np

from laggard.sim.arrays import Floats
from laggard.sim.layout import ParallelLayout
from laggard.sim.pipelining import Passes


class SingleOps(NamedTuple):
    """Operations x steps x ranks."""

    start_s: Floats
    end_s: Floats
    blocked_s: Floats


def layer_operations(
    layout: ParallelLayout, passes: Passes, count: int, wait_s: Floats, after_s: Floats
) -> SingleOps:
    """A pass is cut into equal slots, each of which ends with one operation of every blocking exchange.

    `wait_s` is the step's time in this exchange, and `after_s` in those that follow it in a slot.
    """
    began_s, ended_s = (
        np.sort(layout.by_rank(times_s.reshape(-1, *times_s.shape[2:])), axis=0)[:, None]
        for times_s in (passes.began, passes.ended)
    )
    slots = count // len(began_s)
    slot_s = (ended_s - began_s) / slots
    share = slot_s / (slot_s.sum(axis=0) * slots)
    end_s = began_s + slot_s * np.arange(1, slots + 1)[:, None, None] - share * after_s
    start_s, end_s = (times_s.reshape(count, *wait_s.shape) for times_s in (end_s - share * wait_s, end_s))
    return SingleOps(start_s, end_s, end_s - start_s)


def messages(
    layout: ParallelLayout, called_s: Floats, arrived_s: Floats, early_s: Floats, blocks: bool
) -> SingleOps:
    start_s, end_s = layout.by_rank(called_s), layout.by_rank(arrived_s) - early_s / len(called_s)
    return SingleOps(start_s, end_s, (end_s - start_s) * blocks)


def background_operations(starts_s: list[Floats], ends_s: list[Floats], computed_s: Floats) -> SingleOps:
    """They hold the rank up only once it has nothing left to compute."""
    start_s, end_s = np.stack(starts_s), np.stack(ends_s)
    return SingleOps(start_s, end_s, np.maximum(end_s - np.maximum(start_s, computed_s), 0))
