"""Gives a step to rows that have only a time, by the clock of the host that wrote them."""

import numpy as np
import polars as pl

from laggard.detectors.signals.layout import Layout
from laggard.detectors.stats.arrays import order_by_label
from laggard.detectors.stats.grouping import MISSING, factorize, ints, running_max

_OWNER = {
    "collectives": ("rank", "start_ns"),
    "transfers": ("src_rank", "time_ns"),
    "stacks": ("rank", "time_ns"),
}


def place_in_steps(
    table: str, rows: pl.DataFrame, steps: pl.DataFrame, layout: Layout
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The rows that fall in `steps`, with their step, and the rows that come after them."""
    rank, step, start_ns, end_ns = (ints(steps[name]) for name in ("rank", "step", "start_ns", "end_ns"))
    ends = np.flatnonzero((rank != MISSING) & (end_ns != MISSING))
    if not ends.size:
        return rows.clear(), rows
    name, time = _OWNER.get(table, ("node", "time_ns"))
    if table in _OWNER:
        keys = [rank[ends], ints(rows[name])]
    else:
        keys = [layout.ranks["node"].hash().to_numpy()[rank[ends]], rows["node"].hash().to_numpy()]
    labels, distinct = factorize(np.concatenate(keys))
    stepper, owner = labels[: ends.size], labels[ends.size :]
    order = np.argsort(step[ends], kind="stable")
    order = order[order_by_label(stepper[order])]
    ends, counts = ends[order], np.bincount(stepper, minlength=distinct.size)
    # A clock that is set back repeats times. They go to the first step that has them.
    reached_ns, time_ns = running_max(end_ns[ends], stepper[order]), ints(rows[time])

    # For all rows at once, a binary search among the owner's ends for the first that is not before the row.
    stop = counts.cumsum()[owner]
    found, stride = stop - counts[owner], 1 << int(counts.max()).bit_length()
    while stride := stride >> 1:
        probe = found + stride - 1
        found += stride * ((probe < stop) & (reached_ns.take(probe, mode="clip") < time_ns))
    later, end = (found == stop) | (time_ns == MISSING), ends.take(found, mode="clip")
    # Where steps are sampled, what happened between them belongs to none.
    inside = ~later & (time_ns >= start_ns[end]) if table in _OWNER else ~later
    return rows.filter(inside).with_columns(step=step[end[inside]]), rows.filter(later)
