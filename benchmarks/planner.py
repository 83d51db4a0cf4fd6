"""Plans 16,384 connections, then re-plans after one uplink fails.

python -m benchmarks.planner
"""

import time

import numpy as np

from laggard.fabric import ClosSettings, RailXSettings, build_fabric
from laggard.planner.demand import Demand
from laggard.planner.planning import make_plan

CONNECTIONS = 16_384
FABRICS = {
    "two-tier": {"leaves": 512, "spines": 32, "nodes_per_leaf": 32},
    "dual-port rails": {
        "leaves": 256,
        "spines": 32,
        "nodes_per_leaf": 32,
        "nics_per_node": 8,
        "ports_per_nic": 2,
        "rail_optimised": True,
    },
    "two-tier at 4:1": {"leaves": 128, "spines": 16, "nodes_per_leaf": 128, "oversubscription": 4},
    "three-tier": {"pods": 16, "leaves": 32, "spines": 32, "nodes_per_leaf": 32, "cores": 1024},
}


def timed(work):
    began = time.process_time()
    return work(), time.process_time() - began


def measure(settings, mixed, failed_share):
    random = np.random.default_rng(0)
    fabric = build_fabric(settings)
    is_clos = fabric.kind == "clos"
    uplinks = fabric.leaf_up if is_clos else fabric.port_link
    uplinks = uplinks[uplinks >= 0]
    fabric.set_speed(random.choice(uplinks, int(failed_share * len(uplinks)), replace=False), 0)
    endpoints = len(fabric.nodes) * fabric.nics_per_node
    ring = random.permutation(endpoints)
    src, dst = (np.repeat(ends, CONNECTIONS // endpoints) for ends in (ring, np.roll(ring, 1)))
    sizes = random.integers(10**8, 10**9, CONNECTIONS) if mixed else np.full(CONNECTIONS, 10**9)
    demand = Demand(src, dst, sizes, [None] * CONNECTIONS)

    plan, plan_s = timed(lambda: make_plan(fabric, demand))
    busiest = plan.links.filter(tier="leaf-spine" if is_clos else "rail").sort("planned_bytes")["link"][-1]
    dead = fabric.capacity == 0
    fabric = build_fabric(settings)  # A new one, as a new command would have: nothing is cached.
    fabric.capacity[dead] = 0
    again, again_s = timed(lambda: fabric.set_speed(busiest, 0) or make_plan(fabric, demand, previous=plan))
    seconds = plan.seconds
    return (
        f"plan {plan_s:5.2f} s, {seconds.planned / seconds.lower_bound:.3f}x the bound, "
        f"ECMP {seconds.ecmp / seconds.planned:.2f}x; re-plan {again_s:.2f} s, {again.moved} moved"
    )


def main():
    print("CPU seconds, from the demand to the finished plan with its ECMP baseline, bound and link table.")
    for name, shape in FABRICS.items():
        for label, mixed, failed_share in (
            ("equal", False, 0),
            ("mixed", True, 0),
            ("mixed, 5% down", True, 0.05),
        ):
            print(
                f"{name + ', ' + label:32}", measure(ClosSettings(**shape), mixed, failed_share), flush=True
            )
    print(f"{'RailX HyperX, equal':32}", measure(RailXSettings(mesh=4, ports=8, size=32), False, 0))


if __name__ == "__main__":
    main()
