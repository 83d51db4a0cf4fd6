"""The 1F1B pipeline schedule (Narayanan et al., 2021). Bubbles follow from its dependencies."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from laggard.sim.arrays import Floats

FORWARD, BACKWARD = 0, 1


@cache
def passes(stages: int, microbatches: int) -> list[tuple[int, int, int]]:
    """Every (direction, microbatch, stage), after those that it depends on."""
    queues = [_stage_order(min(stages - 1 - s, microbatches), microbatches)[::-1] for s in range(stages)]
    ordered: dict[tuple[int, int, int], None] = {}
    while any(queues):
        for stage, queue in enumerate(queues):
            while queue:
                direction, microbatch = queue[-1]
                source = upstream(direction, stage)
                if 0 <= source < stages and (direction, microbatch, source) not in ordered:
                    break
                ordered[(*queue.pop(), stage)] = None
    return list(ordered)


def _stage_order(ahead: int, microbatches: int) -> list[tuple[int, int]]:
    order = [(FORWARD, microbatch) for microbatch in range(ahead)]
    for microbatch in range(microbatches):
        if microbatch + ahead < microbatches:
            order.append((FORWARD, microbatch + ahead))
        order.append((BACKWARD, microbatch))
    return order


def upstream(direction: int, stage: int) -> int:
    return stage - 1 if direction == FORWARD else stage + 1


@dataclass(frozen=True)
class Passes:
    """Seconds into the step, each as directions x microbatches x stages x steps x pipelines."""

    posted: Floats
    """The stage is free, and asks for its input."""
    began: Floats
    ended: Floats


def run_pipeline(work_s: Floats, wire_s: Floats) -> Passes:
    """`work_s` is shaped like the result. `wire_s` has no microbatches: it is one message into a stage."""
    _, microbatches, stages = work_s.shape[:3]
    posted, began, ended = (np.empty_like(work_s) for _ in range(3))
    free = [np.zeros(work_s.shape[3:])] * stages
    for index in passes(stages, microbatches):
        direction, microbatch, stage = index
        source = upstream(direction, stage)
        posted[index] = start = free[stage]
        if 0 <= source < stages:
            # A message moves only once both sides have called.
            start = np.maximum(start, ended[direction, microbatch, source]) + wire_s[direction, stage]
        began[index] = start
        ended[index] = free[stage] = start + work_s[index]
    return Passes(posted, began, ended)
