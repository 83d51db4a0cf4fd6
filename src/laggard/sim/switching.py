"""The wait for RailX's circuit switches, where two kinds of traffic take turns on the same rails."""

from collections.abc import Mapping

import numpy as np

from laggard.fabric import RailXSettings
from laggard.sim.arrays import Floats
from laggard.sim.layout import ParallelLayout
from laggard.sim.pipelining import BACKWARD, FORWARD

_WORK = {FORWARD: 1, BACKWARD: 2}


def switching_waits(
    layout: ParallelLayout, settings: RailXSettings, turns: Mapping[str, int], compute_s: Floats
) -> dict[str, Floats]:
    """By kind of exchange, steps x ranks. `turns` says which setting of the switches each kind's routes need.

    It follows a layer's passes. The switches begin to change when an exchange ends, and the ranks compute a
    projection meanwhile. They wait for what is left of the change, so a slower rank waits less.
    """
    needs = [(each.kind, turns[each.kind]) for each in layout.blocking if turns.get(each.kind)]
    projection_s = compute_s * (layout.projection_flops / layout.rank_flops)
    waits_s: dict[str, Floats] = {}
    for direction, work in _WORK.items():
        gap_s = work * projection_s
        if settings.gap_ms is not None:
            gap_s = np.full_like(compute_s, settings.gap_ms / 1e3)
        order = needs if direction == FORWARD else needs[::-1]
        # A pass begins with the setting that the same pass through the layer before it has left.
        for (_, setting), (kind, wanted) in zip(order[-1:] + order, order, strict=False):
            if setting != wanted:
                left_s = np.maximum(settings.reconfigure_ms / 1e3 - gap_s, 0)
                waits_s[kind] = waits_s.get(kind, 0) + layout.layer_passes * left_s
    return waits_s
