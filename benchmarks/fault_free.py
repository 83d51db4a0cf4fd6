"""Runs a healthy job of 16,384 GPUs through the detectors, and lists what they say. No node should be blamed.

python -m benchmarks.fault_free [STEPS [SEED]]
"""

import sys

from laggard.pipeline import Pipeline
from laggard.schema.records import latest_revisions
from laggard.sim import Emulation, load_scenario

LOOK_ALIKES = {
    "last_stage": 1.2,
    "sequence_skew": 0.05,
    "gc_every": 150,
    "checkpoint_every": 250,
    "warmup_steps": 3,
}


def main(steps=2000, seed=0):
    job = {"tp": 8, "pp": 4, "parameters_b": 100, **LOOK_ALIKES}
    scenario = {"seed": seed, "steps": steps, "cluster": {"nodes": 2048}, "jobs": [job]}
    findings, highest = [], 0.0
    for results in Pipeline().run(Emulation(load_scenario(scenario)).batches()):
        findings = latest_revisions(findings + results.findings)
        highest = max(
            [highest, *(rows["score"].max() for name, rows in results.frames if name == "node_scores")]
        )
    for finding in findings:
        print(finding.kind, finding.status, finding.detected_step, finding.summary)
    blamed = {node for finding in findings for node in finding.nodes}
    print(f"{steps} steps: {len(blamed)} of 2,048 nodes blamed; the highest probability was {highest:.2f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
