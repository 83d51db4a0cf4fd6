"""The demo: emulate a faulty cluster, replay its recording, and compare with what was injected."""

from dataclasses import dataclass
from pathlib import Path

from laggard.api.planning import ecmp_against_planned
from laggard.api.replaying import diagnose
from laggard.api.simulating import Recording, run_scenario
from laggard.evaluation.matching import Comparison, compare
from laggard.schema.plans import Plan
from laggard.schema.progress import OnProgress, no_progress
from laggard.schema.queries import Report
from laggard.sim import load_scenario
from laggard.store import Store
from laggard.store.plans import write_plan


@dataclass(frozen=True)
class Demo:
    recording: Recording
    db: Path
    report: Report
    comparison: Comparison
    plan: Plan


def run_demo(out: Path, on_progress: OnProgress = no_progress) -> Demo:
    recording = run_scenario(load_scenario("demo"), out / "recording", on_progress)
    # Not the default database's name, so that `--out .` never adds emulated jobs to real results.
    db = out / "demo.duckdb"
    report = diagnose([recording.path], db=db, on_progress=on_progress)
    plan = ecmp_against_planned()
    with Store.open(db) as store:
        write_plan(store, plan)
    return Demo(recording, db, report, compare(recording.truth, report.findings), plan)
