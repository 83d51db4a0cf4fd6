"""Splits each rank's time in collectives into time on the wire and waiting."""

from dataclasses import dataclass, fields

import numpy as np

from laggard.detectors.signals.collective_waits import Cells
from laggard.detectors.stats.arrays import Floats, Mask, extremes_by
from laggard.detectors.whatif.schedule import IN_LAYERS


@dataclass
class CollectiveTimes:
    """Nanoseconds, as steps by ranks, or by rank for one step. NaN where a rank has no such rows."""

    held: Floats
    """In all groups."""
    wire: Floats
    """The part of `held` that the latest member of each group spent too. Sends and receives have none."""
    layer_wire: Floats
    """The part of `wire` inside layers."""
    pipeline: Floats
    """The part of `held` that went on other stages."""
    messages: Floats
    """How many sends and receives the rank made."""

    @classmethod
    def of(cls, cells: Cells | None, steps: int, size: int) -> "CollectiveTimes":
        if cells is None:
            return cls(*np.broadcast_to(np.nan, (len(fields(cls)), steps, size)))

        def total(values: Floats, chosen: Mask | slice) -> Floats:
            owner, sums = cells.owner[chosen], np.full(steps * size, np.nan)
            sums[owner] = 0
            # Whole nanoseconds add up exactly, so the order of rows cannot change a sum.
            np.add.at(sums, owner, np.rint(values[chosen]))
            return sums.reshape(steps, size)

        p2p, meeting = cells.p2p, cells.meeting
        held = np.where(cells.has_blocked, cells.blocked_ns, cells.busy_ns - cells.sending_ns)
        wire = np.where(p2p, 0, extremes_by(np.fmin, held, meeting)[meeting])
        # A sum that mixes sends with receives does not say how long compute stood still.
        between_stages = p2p & (cells.has_blocked | (cells.sending_ns > 0))
        return cls(
            held=total(held, slice(None)),
            wire=total(wire, slice(None)),
            layer_wire=total(wire, cells.in_groups(*IN_LAYERS)),
            pipeline=total(held, between_stages),
            messages=total(cells.count, p2p),
        )

    def in_step(self, index: int) -> "CollectiveTimes":
        return CollectiveTimes(*(getattr(self, field.name)[index] for field in fields(self)))
