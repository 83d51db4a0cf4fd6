"""The demo: look after an emulated cluster with faults, plan some traffic, and write the report."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from laggard.api import plan as plan_api
from laggard.api.report import write_report
from laggard.api.simulate import Recording, run_managed
from laggard.evaluation.matching import Comparison, compare
from laggard.schema.config import Config
from laggard.schema.config.policy import PolicyConfig
from laggard.schema.plans import Plan
from laggard.schema.progress import OnProgress, no_progress
from laggard.schema.queries import Report, Selection
from laggard.sim import load_scenario
from laggard.store import Store
from laggard.store.plans import write_plan

# The run takes as long as the loop has turns.
_TICK_S = 60


@dataclass(frozen=True)
class Demo:
    recording: Recording
    db: Path
    report: Report
    comparison: Comparison
    plan: Plan
    page: Path


def run_demo(out: Path, on_progress: OnProgress = no_progress) -> Demo:
    # Not the default database's name, so that `--out .` never adds emulated jobs to real results.
    db, page = out / "demo.duckdb", out / "report.html"
    for earlier in (db, out / "demo.duckdb.wal"):
        earlier.unlink(missing_ok=True)
    config = Config(policy=PolicyConfig(tick_s=_TICK_S))
    recording = run_managed(load_scenario("demo"), out / "recording", config, on_progress, db)
    plan = plan_api.ecmp_against_planned()
    with Store.open(db) as store:
        report = store.report(Selection())
        write_plan(store, _railx_plan())
        write_plan(store, plan)
    write_report(page, db, emulated=True)
    return Demo(recording, db, report, compare(recording.truth, report.findings), plan, page)


def _railx_plan() -> Plan:
    """Each of 100 chips, in a grid of 5 x 5 nodes, sends 1 GB to a random chip of another node."""
    src = np.arange(100)
    dst = np.random.default_rng(0).permutation(src)
    ends = {"src": src // 4, "src_nic": src % 4, "dst": dst // 4, "dst_nic": dst % 4}
    flows = pl.DataFrame(ends).filter(pl.col("src") != pl.col("dst"))
    named = flows.with_columns(src=pl.format("node{}", "src"), dst=pl.format("node{}", "dst"), bytes=10**9)
    return plan_api.plan({"kind": "railx", "mesh": 2, "ports": 2}, named)
