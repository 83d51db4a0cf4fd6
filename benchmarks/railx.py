"""Builds the paper's largest RailX, of 200,704 chips, and runs all-reduces of 1 GB on it.

python -m benchmarks.railx
"""

import resource
import time

import numpy as np

from laggard.fabric import RailXSettings, build_fabric, railx_traffic
from laggard.fabric.rings import rail_rings

M, N, K, P = 7, 9, 2, 64
RING_S = 1e9 / (2 * N * 50e9)
FORMULAS_S = {
    railx_traffic.ring_2d_all_reduce: 4 * M * P * railx_traffic.HOP_LATENCY_S + RING_S,
    railx_traffic.mesh_first_all_reduce: 4 * P * railx_traffic.HOP_LATENCY_S + (2 / K + 1 / M) * RING_S,
}


def main():
    began = time.process_time()
    rail_rings(P)
    print(f"rings for {P} nodes: {time.process_time() - began:.3f} CPU s")
    for topology in ("hyperx", "torus"):
        began = time.process_time()
        fabric = build_fabric(RailXSettings(mesh=M, ports=N, mesh_speedup=K, topology=topology))
        print(
            f"{topology}: {len(np.unique(fabric.link_start)):,} chips, {len(fabric.capacity):,} links, "
            f"diameter {fabric.node_distances().max()}, built in {time.process_time() - began:.1f} CPU s"
        )
    for algorithm, formula_s in FORMULAS_S.items():
        began = time.process_time()
        seconds = sum(railx_traffic.collective_seconds(fabric, algorithm(fabric, 1e9)))
        print(
            f"{algorithm.__name__} on the torus: {seconds * 1e3:.3f} ms, "
            f"{seconds / formula_s:.3f}x the formula, in {time.process_time() - began:.1f} CPU s"
        )
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB")


if __name__ == "__main__":
    main()
