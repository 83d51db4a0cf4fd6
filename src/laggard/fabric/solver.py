"""Max-min fair rates, and when flows finish as they share links over time."""

import numpy as np

from laggard.fabric.arrays import NO_LINK, Floats, Ints

_SAME = 1 + 1e-11


def max_min_rates(links: Ints, capacity: Floats, limits: Floats | None = None) -> Floats:
    """Each flow's rate. `links` has a padded row per flow, and `limits` caps single flows."""
    rates = np.full(len(links), np.inf) if limits is None else np.array(limits, np.float64)
    flow, hop = np.nonzero(links != NO_LINK)
    link = links[flow, hop]
    spare = capacity.astype(np.float64)
    while len(flow):
        share = (spare / np.maximum(np.bincount(link, minlength=len(spare)), 1))[link]
        offer = rates.copy()
        np.minimum.at(offer, flow, share)
        held_elsewhere = np.zeros(len(spare), bool)
        held_elsewhere[link[offer[flow] * _SAME < share]] = True
        settled = offer >= rates
        settled[flow[~held_elsewhere[link]]] = True
        rates[settled] = offer[settled]
        done = settled[flow]
        spare = np.maximum(spare - np.bincount(link[done], rates[flow[done]], len(spare)), 0)
        flow, link = flow[~done], link[~done]
    return rates


def finish_times(
    links: Ints, capacity: Floats, sizes: Floats, starts: Floats | None = None, limits: Floats | None = None
) -> Floats:
    """When each flow ends, in seconds; infinity for one that crosses a dead link."""
    starts = np.zeros(len(links)) if starts is None else starts
    left = np.array(sizes, np.float64)
    ends = np.where(left > 0, np.inf, starts)
    now = starts.min(initial=np.inf)
    while now < np.inf:
        active = np.flatnonzero((starts <= now) & (ends == np.inf))
        rates = max_min_rates(links[active], capacity, None if limits is None else limits[active])
        with np.errstate(divide="ignore"):
            due = now + left[active] / rates
        then = min(due.min(initial=np.inf), starts[starts > now].min(initial=np.inf))
        if then == np.inf:
            break
        over = due <= then * _SAME
        ends[active[over]] = due[over]
        left[active[~over]] -= rates[~over] * (then - now)
        now = then
    return ends
