"""Reduces `collectives` to what each rank waited in each group and step."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from laggard.detectors.signals.layout import Layout
from laggard.detectors.stats.arrays import Floats, Ints, Mask, extremes_by
from laggard.detectors.stats.grouping import (
    MISSING,
    NEVER,
    coded,
    factorize,
    ints,
    largest_by,
    least_by,
    running_max,
    sums_by,
)

# Gradient buckets start once the forward pass is done, which takes about a third of the work.
_BACKWARD_STARTS_AT = 0.25


@dataclass
class WindowGroups:
    """The groups that a window's rows name, in name order."""

    names: list[str]
    kind: Ints
    """As `Layout.group_facts` has these three."""
    size: Ints
    host: Ints


@dataclass
class Cells:
    """One entry for each step, group and rank, in no order. Times are nanoseconds, summed over its rows."""

    groups: WindowGroups
    index: Ints
    """The step's place in the window."""
    group: Ints
    rank: Ints
    meeting: Ints
    """Labels a step and group."""
    owner: Ints
    """Labels a step and rank: its place in a flat array of steps by ranks."""
    p2p: Mask
    count: Floats
    bytes: Floats
    duration_ns: Floats
    busy_ns: Floats
    """As `duration_ns`, but time in which the rank's operations overlap each other may count once."""
    sending_ns: Floats
    blocked_ns: Floats
    has_blocked: Mask
    wire_ns: Floats
    """The group's shortest duration, which holds no waiting."""
    start_ns: Ints
    end_ns: Ints
    """Both are `MISSING` where no row has them."""

    def in_groups(self, *kinds: str | None) -> Mask:
        chosen: Mask = Layout.are_kinds(self.groups.kind, kinds)[self.group]
        return chosen


def group_cells(collectives: pl.DataFrame, steps: Ints, layout: Layout) -> Cells:
    rows = collectives
    if ints(rows["duration_ns"]).min() < 0:
        rows = rows.filter(rows["duration_ns"] >= 0)
    group, names = coded(rows["group"])
    listed: list[str] = names.to_list()
    groups = WindowGroups(listed, *layout.facts_of(listed))
    index, rank = np.searchsorted(steps, ints(rows["step"])), ints(rows["rank"])
    meeting, owner = index * names.len() + group, index * layout.size + rank
    key = meeting * layout.size + rank
    cell, one = factorize(key)

    def total(values: Ints) -> Floats:
        return sums_by(values, cell, one.size).astype(np.float64)

    def any_of(marked: Mask) -> Mask:
        found = np.zeros(one.size, bool)
        found[cell[marked]] = True
        return found

    start_ns, end_ns, calls = ints(rows["start_ns"], NEVER), ints(rows["end_ns"]), ints(rows["count"], 0)
    busy_ns = duration_ns = ints(rows["duration_ns"])
    if collectives["blocked_ns"].has_nulls():
        # A summed row does not say when within its span the waits were.
        busy_ns = _untangled(np.flatnonzero(calls == 1), owner, start_ns, end_ns, duration_ns, key)
    sends, receives = (rows["op"].eq_missing(op).to_numpy() for op in ("send", "recv"))
    p2p = any_of(sends | receives | rows["peer"].is_not_null().to_numpy())
    p2p |= Layout.are_kinds(groups.kind, ["pp"])[group[one]]
    meeting, count = meeting[one], total(calls)
    # Members of a collective all make the same calls, so a shortfall is lost rows.
    scale = np.where(p2p, 1.0, extremes_by(np.fmax, count, meeting)[meeting] / count)
    summed_ns = total(duration_ns) * scale
    first_ns = least_by(start_ns, cell, one.size)
    first_ns[first_ns == NEVER] = MISSING
    return Cells(
        *(groups, index[one], group[one], rank[one], meeting, owner[one], p2p, count),
        bytes=total(ints(rows["bytes"], 0)) * scale,
        duration_ns=summed_ns,
        busy_ns=summed_ns if busy_ns is duration_ns else total(busy_ns) * scale,
        sending_ns=total(busy_ns * sends),
        blocked_ns=total(ints(rows["blocked_ns"], 0)) * scale,
        has_blocked=any_of(rows["blocked_ns"].is_not_null().to_numpy()),
        wire_ns=extremes_by(np.fmin, summed_ns, meeting)[meeting],
        start_ns=first_ns,
        end_ns=largest_by(end_ns, cell, one.size),
    )


def _untangled(
    singles: Ints, owner: Ints, start_ns: Ints, end_ns: Ints, duration_ns: Ints, key: Ints
) -> Ints:
    """The durations, where the rows `singles` lose the time that their owner's earlier ones cover."""
    busy_ns = duration_ns.copy()
    busy_ns[singles] = 0
    singles = singles[(start_ns[singles] != NEVER) & (end_ns[singles] != MISSING)]
    singles = singles[_by_start(owner[singles], start_ns[singles], end_ns[singles], key[singles])]
    owner, began_ns, ended_ns = owner[singles], start_ns[singles], end_ns[singles]
    covered_ns = running_max(ended_ns, owner)
    np.maximum(began_ns[1:], covered_ns[:-1], out=began_ns[1:], where=owner[1:] == owner[:-1])
    busy_ns[singles] = np.minimum(np.maximum(ended_ns - began_ns, 0), duration_ns[singles])
    return busy_ns


def _by_start(owner: Ints, start_ns: Ints, end_ns: Ints, key: Ints) -> Ints:
    """The order by owner, start, end and key.

    One sort of numbers that pack the owner, a rounded start and the position is many times as fast as a sort
    by four columns, which is left to settle the ties.
    """
    owners = int(owner.max(initial=0)) + 1
    since_ns = (start_ns - least_by(start_ns, owner, owners)[owner]).view(np.uint64)
    position_bits = owner.size.bit_length()
    time_bits = 63 - owners.bit_length() - position_bits
    rounded = since_ns >> np.uint64(max(int(since_ns.max(initial=0)).bit_length() - time_bits, 0))
    packed = (owner << time_bits | rounded.view(np.int64)) << position_bits | np.arange(owner.size)
    packed = pl.Series(packed).sort().to_numpy()
    order: Ints = packed & (1 << position_bits) - 1
    coarse = packed >> position_bits
    same = np.flatnonzero(coarse[1:] == coarse[:-1])
    tied = np.union1d(same, same + 1)
    rows = order[tied]
    order[tied] = rows[np.lexsort((key[rows], end_ns[rows], start_ns[rows], owner[rows]))]
    return order


def overlap(cells: Cells, step_end_ns: Ints, step_ns: Floats) -> tuple[Floats, Floats]:
    """Where gradient traffic may run beside compute: the share of each cell's time to count, and time to add.

    Such operations' durations say little about waiting. Their whole span is set aside instead, with the share
    of other groups' waits that falls inside it, and what is left of the step is a fair sample of own time.
    """
    start, end = (
        np.where((times != MISSING) & (step_end_ns != MISSING), times - step_end_ns, np.nan)
        for times in (cells.start_ns, cells.end_ns)
    )
    meeting, owner = cells.meeting, cells.owner
    late = extremes_by(np.fmax, 1 + start / step_ns, meeting)[meeting] >= _BACKWARD_STARTS_AT
    buckets = late & cells.in_groups("dp", None) & ~cells.p2p & (cells.count > 1) & np.isfinite(start)
    first = extremes_by(np.fmin, np.where(buckets, start, np.nan), owner)[owner]
    last = extremes_by(np.fmax, np.where(buckets, end, np.nan), owner)[owner]
    inside = np.fmax(np.minimum(end, last) - np.maximum(start, first), 0) / np.fmax(end - start, 1)
    span = (last - first) / np.maximum(np.bincount(owner, buckets)[owner], 1)
    return np.where(buckets, 0, 1 - inside), np.where(buckets, span, 0)
