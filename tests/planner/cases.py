"""Random planning problems, and their exact answers by integer programming."""

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp

from laggard.fabric import ClosSettings, build_fabric
from laggard.planner.demand import Demand


def clos(**keys):
    return build_fabric(ClosSettings(**keys))


def demand(src, dst, sizes):
    src, dst, sizes = (np.array(each, np.int64) for each in np.broadcast_arrays(src, dst, sizes))
    return Demand(src, dst, sizes, [None] * len(src))


def mixed_case(seed):
    """Mixed sizes with 5% of the switch links failed. Uplinks are slow, so the choice matters."""
    random = np.random.default_rng(seed)
    shape = [
        {"leaves": 5, "spines": 4, "nodes_per_leaf": 4},
        {"leaves": 7, "spines": 3, "nodes_per_leaf": 3},
        {"leaves": 2, "spines": 3, "nodes_per_leaf": 4, "pods": 2, "cores": 6},
    ][seed % 3]
    fabric = clos(**shape, uplink_gbps=100)
    cables = np.arange(fabric.host_links, len(fabric.capacity), 2)
    fabric.set_speed(random.choice(cables, round(0.05 * len(cables)), replace=False), 0)
    src = random.integers(len(fabric.nodes), size=random.integers(12, 30))
    dst = (src + random.integers(1, len(fabric.nodes), len(src))) % len(fabric.nodes)
    return fabric, demand(src, dst, random.integers(1, 20, len(src)) * 10**8)


def exact_seconds(fabric, wanted):
    """It finds the paths by trying source ports, so it shares no code with the planner."""
    paths = [
        np.unique(fabric.route(a, b, np.arange(200)).links, axis=0)
        for a, b in zip(wanted.src, wanted.dst, strict=True)
    ]
    columns = [(flow, path[path >= 0]) for flow, options in enumerate(paths) for path in options]
    busy, one = np.zeros((len(fabric.capacity), len(columns) + 1)), np.zeros((len(paths), len(columns) + 1))
    for column, (flow, links) in enumerate(columns):
        busy[links, column] = 1e3 * wanted.bytes[flow] / fabric.capacity[links]
        one[flow, column] = 1
    busy[:, -1] = -1
    is_time = np.arange(len(columns) + 1) == len(columns)
    constraints = [LinearConstraint(busy, ub=0), LinearConstraint(one, 1, 1)]
    result = milp(is_time, constraints=constraints, integrality=~is_time, bounds=Bounds(0, np.inf))
    assert result.success
    return result.fun / 1e3
