"""Compares plans with the exact optimum, on small cases with mixed sizes and 5% of the links failed.

python -m benchmarks.plan_quality [CASES [FIRST_SEED]]
"""

import sys

import numpy as np

from laggard.planner.paths import choose_paths
from tests.planner.cases import exact_seconds, mixed_case


def main(cases=300, first_seed=1000):
    ratios = []
    for seed in range(first_seed, first_seed + cases):
        fabric, demand = mixed_case(seed)
        seconds = choose_paths(fabric, demand).seconds
        ratios.append(
            np.array([seconds.planned, seconds.ecmp, seconds.lower_bound]) / exact_seconds(fabric, demand)
        )
    print(f"Over the exact optimum, in {cases} cases:")
    for name, values in zip(("planned", "ECMP", "lower bound"), np.transpose(ratios), strict=True):
        equal = np.isclose(values, 1, 1e-4).mean()
        print(
            f"{name:12} least {values.min():.3f}  mean {values.mean():.3f}  "
            f"most {values.max():.3f}  equal in {equal:.0%}"
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
