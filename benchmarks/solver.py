"""Runs 16,384 flows to completion in our solver and in SimGrid, and compares times and answers.

python -m benchmarks.solver [WORKLOAD...]
"""

import sys
import time

import numpy as np

from laggard.fabric import ClosSettings, build_fabric, finish_times
from scripts.parts import PARTS
from tests.fabric.reference import simgrid_finish_times

FLOWS = 16_384
FABRICS = {
    "two-tier": ClosSettings(leaves=512, spines=32, nodes_per_leaf=32),
    "three-tier": ClosSettings(pods=16, leaves=32, spines=32, nodes_per_leaf=32, cores=1024),
}
SIZES = {
    "equal": lambda random: np.full(FLOWS, 1e9),
    "four-sizes": lambda random: 1e9 * 2.0 ** random.integers(4, size=FLOWS),
    "all-different": lambda random: np.round(random.uniform(1e9, 8e9, FLOWS)),
}


def main(wanted):
    print("A random permutation of 16,384 nodes under ECMP. CPU seconds, set-up left out.")
    for shape, settings in FABRICS.items():
        for mix, draw in SIZES.items():
            if wanted and f"{shape}/{mix}" not in wanted:
                continue
            random = np.random.default_rng(0)
            fabric = build_fabric(settings)
            order = random.permutation(FLOWS)
            case = (
                fabric.route(order, np.roll(order, 1)).links,
                fabric.capacity,
                draw(random),
                np.zeros(FLOWS),
            )
            began = time.process_time()
            ours = finish_times(*case)
            our_seconds = time.process_time() - began
            theirs, their_seconds = simgrid_finish_times(PARTS["simgrid_python"].find(), [case])
            print(
                f"{shape + '/' + mix:26} ours {our_seconds:6.2f}  SimGrid {their_seconds:7.2f}  "
                f"{their_seconds / our_seconds:5.1f}x  "
                f"largest difference {np.abs(ours / theirs - 1).max():.1e}",
                flush=True,
            )


if __name__ == "__main__":
    main(sys.argv[1:])
