"""Splits each rank's time in collectives into time on the wire and waiting."""

from dataclasses import dataclass, fields

import numpy as np
import polars as pl

from laggard.detectors.stats.arrays import Floats, Mask, extremes_by, floats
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
    def of(cls, cells: pl.DataFrame | None, steps: int, size: int) -> "CollectiveTimes":
        """From a window's `group_cells`."""
        if cells is None:
            return cls(*np.broadcast_to(np.nan, (len(fields(cls)), steps, size)))
        flat = cells["index"].to_numpy() * size + cells["rank"].to_numpy()

        def total(values: Floats, chosen: Mask | slice) -> Floats:
            # Whole nanoseconds add up exactly, so the order of rows cannot change a sum.
            sums = np.bincount(flat[chosen], np.rint(values[chosen]), steps * size)
            seen = np.zeros(steps * size, bool)
            seen[flat[chosen]] = True
            return np.where(seen, sums, np.nan).reshape(steps, size)

        has_blocked, p2p = cells["has_blocked"].to_numpy(), cells["p2p"].to_numpy()
        sending = floats(cells["sending_ns"])
        held = np.where(has_blocked, floats(cells["blocked_ns"]), floats(cells["busy_ns"]) - sending)
        meeting = cells["meeting"].to_numpy()
        wire = np.where(p2p, 0, extremes_by(np.fmin, held, meeting)[meeting])
        in_layers = cells["kind"].is_in(IN_LAYERS).fill_null(False).to_numpy()
        # A sum that mixes sends with receives does not say how long compute stood still.
        between_stages = p2p & (has_blocked | (sending > 0))
        return cls(
            held=total(held, slice(None)),
            wire=total(wire, slice(None)),
            layer_wire=total(wire, in_layers),
            pipeline=total(held, between_stages),
            messages=total(floats(cells["count"]), p2p),
        )

    def in_step(self, index: int) -> "CollectiveTimes":
        return CollectiveTimes(*(getattr(self, field.name)[index] for field in fields(self)))
