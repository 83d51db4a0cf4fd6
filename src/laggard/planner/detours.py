"""A plan around the parts that findings blame or suspect, and how much of each job's loss it should undo."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import polars as pl

from laggard.fabric.arrays import NO_LINK, Floats, Ints, link_loads, mix, stack
from laggard.fabric.clos import Clos
from laggard.fabric.railx import RailX
from laggard.planner.demand import Demand, endpoints, rail_map
from laggard.planner.observed import demand_from_traffic, slow_down
from laggard.planner.planning import make_plan, planned_links
from laggard.schema.errors import LaggardError
from laggard.schema.findings import JobSummary
from laggard.schema.plans import Plan

_LIKE_SIZE = 4
_SLOW, _NORMAL = 2, -3
"""Weights in the table `exchanges`."""


def plan_around(
    fabric: Clos | RailX,
    avoided: Mapping[str, float],
    traffic: pl.DataFrame,
    jobs: Sequence[JobSummary],
    in_force: Plan | None,
) -> tuple[Plan, dict[str, float]]:
    """Also gives, by job, its time on the wire under the plan over its time before on a healthy fabric.

    Connections keep their paths where those are known, unless they cross what is avoided or the plan gains.
    """
    damaged, notes = fabric.copy(), list[str]()
    for part, share in avoided.items():
        with suppress(LaggardError):  # The server may since have been given another fabric.
            slow_down(damaged, part, share)
    if isinstance(fabric, Clos):
        # A factor is measured on connections, which may have used only one NIC's worth of a faster link.
        nic_share = np.minimum(fabric.nominal[: fabric.host_links].min() / fabric.nominal, 1)
        damaged.capacity *= np.where(damaged.capacity < fabric.capacity, nic_share, 1)
    if (traffic := _inside(fabric, traffic)).is_empty():
        raise LaggardError("the running jobs' nodes are not in the fabric")
    demand = _by_size(demand_from_traffic(fabric, traffic, jobs, notes))
    known = demand.observed if in_force is None else planned_links(fabric, demand, in_force)
    plan = make_plan(damaged, demand, previous=known, leave=damaged.capacity < fabric.capacity)
    plan.notes[:0] = notes

    before = fabric.route(demand.src, demand.dst, mix(np.arange(len(demand.src))) % (1 << 16)).links
    if known is not None:
        before, known = np.split(stack([before, known]), 2)
        before = np.where((known != NO_LINK).any(axis=1, keepdims=True), known, before)
    before_s = _busiest_s(demand, before, np.ones(len(before)), fabric.capacity)
    after = planned_links(fabric, demand, plan)
    after_s = _busiest_s(demand, after, plan.flows["weight"].to_numpy(), damaged.capacity)
    return plan, {job: after_s[job] / before_s[job] for job in after_s if before_s[job]}


def _inside(fabric: Clos | RailX, connections: pl.DataFrame) -> pl.DataFrame:
    return connections.filter(pl.col("src").is_in(fabric.nodes), pl.col("dst").is_in(fabric.nodes))


def _by_size(demand: Demand) -> Demand:
    """Telemetry does not say what runs together. A job's gradients seldom meet its much smaller sends."""
    _, job = np.unique(np.array(demand.jobs, str), return_inverse=True)
    largest = np.zeros(job.max() + 1)
    np.maximum.at(largest, job, demand.sizes)
    large = demand.sizes * _LIKE_SIZE > largest[job]
    return replace(demand, phases=np.where(large, "large", "small").tolist())


def _busiest_s(demand: Demand, links: Ints, weights: Floats, capacity: Floats) -> dict[str, float]:
    """By job, how long the busiest of its links needs, summed over the phases."""
    names, job = np.unique(np.array(demand.jobs, str), return_inverse=True)
    total_s = np.zeros(len(names))
    for rows in demand.rows_by_phase().values():
        load = link_loads(links[rows], (demand.sizes * weights)[rows], len(capacity))
        link_s = np.append(np.divide(load, capacity, out=np.zeros(len(load)), where=capacity > 0), 0)
        longest_s = np.zeros(len(names))
        np.maximum.at(longest_s, job[rows], link_s[links[rows]].max(axis=1, initial=0))
        total_s += longest_s
    return dict(zip(names.tolist(), total_s.tolist(), strict=True))


def suspect_cables(
    fabric: Clos, exchanges: pl.DataFrame, plan: Plan | None, seen_under_it: bool
) -> list[str] | None:
    """The cables between switches that the plan gives to slow connections, or None if they need none.

    If the exchanges were weighed under this plan, those that kept their pace clear the links that they use.
    """
    rows = _inside(fabric, exchanges).to_dicts()
    rails = rail_map(fabric, rows, fold=True)
    src, dst = np.array([endpoints(rails, row) for row in rows], np.int64).reshape(-1, 2).T
    weight = np.array([row["weight"] for row in rows], np.float64)
    if not (fabric.port_leaf[src, 0] != fabric.port_leaf[dst, 0])[weight >= _SLOW].any():
        return None
    if plan is None:
        return []
    links = planned_links(fabric, Demand(src, dst, np.ones_like(src), [row["job"] for row in rows]), plan)
    slow = np.unique(links[weight >= _SLOW])
    slow = slow[slow >= fabric.host_links]
    if seen_under_it and len(left := np.setdiff1d(slow, links[weight <= _NORMAL])):
        slow = left
    return [fabric.link_name(link) for link in np.unique(slow & ~1).tolist()]
