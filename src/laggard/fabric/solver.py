"""Max-min fair rates, and when flows finish as they share links over time.

`links` has a padded row per flow, `capacity` is in bytes per second, and `limits` caps single flows.
"""

import numpy as np

from laggard.fabric.arrays import NO_LINK, Floats, Ints, components

_SAME = 1 + 1e-11
"""Rates and times within this ratio differ only by rounding."""
_REGROUP_BELOW = 0.9
"""Flows are regrouped when this share of them is left. Regrouping costs about as much as one solve."""


def max_min_rates(links: Ints, capacity: Floats, limits: Floats | None = None) -> Floats:
    flow, hop = np.nonzero(links != NO_LINK)
    return _fill(flow, links[flow, hop], capacity, _own_limits(len(links), limits))


def _own_limits(count: int, limits: Floats | None) -> Floats:
    return np.full(count, np.inf) if limits is None else np.array(limits, np.float64)


def _fill(flow: Ints, link: Ints, spare: Floats, rates: Floats) -> Floats:
    """Max-min fairness by progressive filling (Bertsekas and Gallager, Data Networks, 1992).

    It works on (flow, link) pairs. `rates` comes in as the limits, and is lowered in place. Each round fixes
    every link that is the bottleneck of all its remaining flows.
    """
    while len(flow):
        share = (spare / np.maximum(np.bincount(link, minlength=len(spare)), 1))[link]
        offer = rates.copy()
        np.minimum.at(offer, flow, share)
        held_elsewhere = np.bincount(link, offer[flow] * _SAME < share, len(spare))
        settled = (offer >= rates) | (np.bincount(flow, held_elsewhere[link] == 0, len(rates)) > 0)
        rates = np.where(settled, offer, rates)
        done = settled[flow]
        spare = np.maximum(spare - np.bincount(link, np.where(done, offer[flow], 0), len(spare)), 0)
        rest = np.flatnonzero(~done)
        flow, link = flow[rest], link[rest]
    return rates


def finish_times(
    links: Ints, capacity: Floats, sizes: Floats, starts: Floats | None = None, limits: Floats | None = None
) -> Floats:
    """When each flow ends, in seconds; infinity for one that crosses a dead link.

    Groups of flows that share no link keep clocks of their own, so one solve serves an event in every group.
    """
    count = len(links)
    starts = np.zeros(count) if starts is None else np.asarray(starts, np.float64)
    limits, left = _own_limits(count, limits), np.array(sizes, np.float64)
    ends = np.where(left > 0, np.nan, starts)
    clock = np.full(count, starts.min(initial=0))
    while len(rows := np.flatnonzero(np.isnan(ends))):
        sharing = _Sharing(links[rows], capacity, limits[rows])
        ends[rows], left[rows], clock[rows] = sharing.advance(left[rows], starts[rows], clock[rows])
    return ends


class _Sharing:
    """Unfinished flows and the links that they contend for. A link that cannot fill up is left out."""

    def __init__(self, links: Ints, capacity: Floats, limits: Floats):
        flow, hop = np.nonzero(links != NO_LINK)
        link = links[flow, hop]
        np.minimum.at(limits, flow, capacity[link])
        contended = np.bincount(link, limits[flow], len(capacity)) > capacity * _SAME
        kept = contended[link]
        self.flow, self.link = flow[kept], (np.cumsum(contended) - 1)[link[kept]]
        self.capacity, self.limits = capacity[contended].astype(np.float64), limits
        self.group = components(len(links), self.flow, self.link)

    def advance(self, left: Floats, starts: Floats, clock: Floats) -> tuple[Floats, Floats, Floats]:
        """Runs until some flows have ended. Gives the ends (NaN if not yet), bytes left and clocks."""
        ends = np.full(len(left), np.nan)
        unfinished = np.ones(len(left), bool)
        while np.count_nonzero(unfinished) > _REGROUP_BELOW * len(left):
            waiting = starts > clock
            active = unfinished & ~waiting
            pairs = np.flatnonzero(active[self.flow])
            rates = _fill(self.flow[pairs], self.link[pairs], self.capacity, np.where(active, self.limits, 0))
            with np.errstate(divide="ignore", invalid="ignore"):
                due = np.where(active, clock + left / rates, np.where(waiting, starts, np.inf))
                next_event = np.full(len(left), np.inf)
                np.minimum.at(next_event, self.group, due)
                then = next_event[self.group]
                over = active & (due - clock <= (then - clock) * _SAME)
                left = left - rates * (then - clock)
            ends[over] = due[over]
            unfinished &= ~over
            clock = then
        return ends, left, clock
