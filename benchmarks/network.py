"""How well network faults are placed with no `transfers` and no counters, and how true plans' gains are.

python -m benchmarks.network [NODES [CASES [FIRST_SEED]]]
"""

import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from tests.network_trials import fabric_of, planned_and_measured_gain, run_trial, sweep_suspects

PIPELINES = [
    {"tp": 4, "pp": 2},
    {"tp": 8, "pp": 4},
    {"tp": 2, "pp": 4},
    {"tp": 1, "pp": 4},
    {"tp": 8, "pp": 2},
]
OTHERS = [{"tp": 8}, {"tp": 4}, {"tp": 2}, {"tp": 2, "ep": 8}, {"tp": 1}]


def node_fault(rng):
    fault = {"kind": "nic", "counters": False, "direction": str(rng.choice(["tx", "rx", "both"]))}
    return (fault if rng.random() < 0.5 else {"kind": "pcie"}) | {"factor": rng.uniform(2, 4)}


def leaf_fault(rng, fabric):
    return {"kind": "switch", "switch": f"leaf{rng.integers(fabric.leaves)}", "factor": rng.uniform(2, 4)}


def sweep(trial, score, label, culprit):
    for with_fabric in (False, True):
        verdicts, rounds = sweep_suspects(trial, with_fabric)
        failed = {one.node for one in verdicts if one.verdict == "fail"}
        score["a healthy node is blamed, by a finding or a sweep"].append(
            bool((failed | trial.blamed) - {culprit})
        )
        if culprit:
            name = (
                f"{label}: a sweep blames the node in three rounds, {'with' if with_fabric else 'no'} fabric"
            )
            score[name].append(culprit in failed and rounds <= 3)
    return verdicts


def one_case(nodes, seed, score):
    rng = np.random.default_rng(seed)
    fabric, recorded = fabric_of(nodes, seed % 3 == 2, seed), seed % 2 == 1
    pipeline, other = PIPELINES[seed % len(PIPELINES)], OTHERS[seed % len(OTHERS)]
    for label, job in (("NIC or PCIe, pipeline", pipeline), ("NIC or PCIe, no pipeline", other)):
        trial = run_trial(node_fault(rng), [job], fabric, seed, recorded)
        truths = [truth for truth in trial.emulation.truth() if truth.node]
        if not truths:
            continue
        node, rail = truths[0].node, truths[0].ranks[0] % 8
        score[f"{label}: reported"].append(any(one.kind == "network_slow" for one in trial.alone))
        for name, findings in (("no", trial.alone), ("with", trial.placed)) if job is pipeline else ():
            named = any(f"{node}/nic{rail}" in one.devices and len(one.suspects) <= 4 for one in findings)
            score[f"{label}: four nodes at most, and the rail, {name} fabric"].append(named)
        sweep(trial, score, label, node)
    for label, job in (("leaf, pipeline", pipeline), ("leaf, no pipeline", other)):
        fault = leaf_fault(rng, fabric)
        trial = run_trial(fault, [job], fabric, seed, recorded)
        named = any(one.links and one.devices == [fault["switch"]] for one in trial.placed)
        by_sweep = any(
            f"under {fault['switch']} are slow" in one.reason for one in sweep(trial, score, label, None)
        )
        score[f"{label}: named by the finding"].append(named)
        score[f"{label}: named by the finding or a sweep"].append(named or by_sweep)
    sweep(
        run_trial({"kind": "link", "factor": 4}, [PIPELINES[0]], fabric, seed, recorded), score, "link", None
    )
    healthy = run_trial(
        None, [pipeline if seed % 4 < 2 else other], fabric_of(nodes, True, seed), seed, recorded
    )
    sweep(healthy, score, "healthy", None)
    score["no fault, with collisions: any network finding"].append(
        any(one.kind == "network_slow" for one in healthy.placed)
    )


def plan_errors(nodes, seeds):
    errors = defaultdict(list)
    for seed in seeds:
        rng, fabric = np.random.default_rng(seed), fabric_of(nodes, seed % 2 == 1, seed)
        factor = rng.uniform(2, 4)
        spine = {"kind": "switch", "switch": f"spine{rng.integers(fabric.spines)}", "factor": factor}
        faults = {"link": {"kind": "link", "factor": factor}, "spine": spine, "leaf": leaf_fault(rng, fabric)}
        for name, fault in faults.items():
            with tempfile.TemporaryDirectory() as folder:
                planned, measured = planned_and_measured_gain(
                    fault, fabric, seed, Path(folder, "plan.duckdb")
                )
            errors[name].append(abs(planned / measured - 1))
    return errors


def main(nodes=32, cases=30, first_seed=5000):
    score = defaultdict(list)
    for seed in range(first_seed, first_seed + cases):
        one_case(nodes, seed, score)
    print(f"{nodes} nodes:")
    for name, hits in sorted(score.items()):
        print(f"{name:80} {sum(hits):3} of {len(hits)}")
    for name, errors in plan_errors(nodes, range(first_seed, first_seed + cases // 3)).items():
        within = sum(error <= 0.1 for error in errors)
        label = f"slow {name}: a plan's gain is right within 10% (at worst {max(errors):.0%} off)"
        print(f"{label:80} {within:3} of {len(errors)}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
