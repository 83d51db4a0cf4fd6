"""Whether the server's plans bring a job back to its pace after a fault between switches.

    python -m benchmarks.replanning [CASES [FIRST_SEED [KIND...]]]

KIND is link, switch (a spine) or congestion. Each case has 32 nodes, and a fault of 3x to 6x.
Only those count in which the fault costs the job 5% or more.
"""

import sys
import tempfile
from pathlib import Path
from statistics import median

import numpy as np

from laggard.store import Store
from tests.network_trials import fabric_of
from tests.replan_trials import Replanned

LAYOUTS = [
    {"tp": 8},
    {"tp": 4, "pp": 2},
    {"tp": 4},
    {"tp": 8, "pp": 2},
    {"tp": 2, "pp": 4},
    {"tp": 2, "ep": 8},
]
START, STEPS = 60, 240


def case(kind, seed, transfers):
    """Step times when healthy, under the fault and at the end, and the re-plans."""
    rng = np.random.default_rng(seed)
    fabric = fabric_of(32, collides=seed % 3 == 0, seed=seed)
    fault = {"kind": kind, "factor": rng.uniform(3, 6), "start": START}
    if kind == "switch":
        fault["switch"] = f"spine{rng.integers(fabric.spines)}"
    job = LAYOUTS[rng.integers(len(LAYOUTS))] | {"parameters_b": 26, "microbatches": 12}
    scenario = {"seed": seed, "steps": STEPS, "cluster": {"nodes": 32}, "fabric": fabric.model_dump()}
    with tempfile.TemporaryDirectory() as folder, Store.open(Path(folder) / "db") as store:
        run = Replanned(
            store, scenario | {"jobs": [job], "faults": [fault]}, transfers, timed_every=1 + 3 * (seed % 2)
        )
        run.run(every_s=20)
        paces = [
            run.pace_s(first, first + count) for first, count in ((30, 30), (START, 5), (STEPS - 20, 20))
        ]
        return *paces, run.replans


def main(cases=12, first_seed=1000, *kinds):
    print("fault       telemetry  cases  back within 5%  plans  steps to the last  predicted off by")
    for kind in kinds or ("link", "switch"):
        for transfers in (False, True):
            runs = [case(kind, int(first_seed) + number, transfers) for number in range(int(cases))]
            felt = [run for run in runs if run[1] >= 1.05 * run[0]]
            back = [plans for healthy_s, _, end_s, plans in felt if end_s <= 1.05 * healthy_s]
            lasts = [plans[-1].jobs[0] for plans in back if plans]
            errors = [
                abs(one.predicted_s / one.measured_s - 1)
                for one in lasts
                if one.measured_s and one.predicted_s
            ]
            print(
                f"{kind:11} {'transfers' if transfers else 'default':10} {len(felt):5} {len(back):15} "
                f"{median(map(len, back)):6} {median(one.step - START for one in lasts):18} "
                f"{median(errors):9.1%}, at most {max(errors):.1%}",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
