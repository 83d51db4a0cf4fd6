"""The demo: emulate a faulty cluster, diagnose it, plan some traffic, and write the report."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from laggard.api import plan as plan_api
from laggard.api.replay import diagnose
from laggard.api.report import write_report
from laggard.api.simulate import Recording, run_scenario
from laggard.evaluation.matching import Comparison, compare
from laggard.health.evidence import unix_s
from laggard.health.policy import decide
from laggard.schema.config.policy import PolicyConfig
from laggard.schema.node_health import Observation
from laggard.schema.plans import Plan
from laggard.schema.progress import OnProgress, no_progress
from laggard.schema.queries import Report
from laggard.sim import load_scenario
from laggard.store import Store, health
from laggard.store.plans import write_plan


@dataclass(frozen=True)
class Demo:
    recording: Recording
    db: Path
    report: Report
    comparison: Comparison
    plan: Plan
    page: Path


def run_demo(out: Path, on_progress: OnProgress = no_progress) -> Demo:
    recording = run_scenario(load_scenario("demo"), out / "recording", on_progress)
    # Not the default database's name, so that `--out .` never adds emulated jobs to real results.
    db, page = out / "demo.duckdb", out / "report.html"
    for earlier in (db, out / "demo.duckdb.wal"):
        earlier.unlink(missing_ok=True)
    report = diagnose([recording.path], db=db, on_progress=on_progress)
    plan = plan_api.ecmp_against_planned()
    with Store.open(db) as store:
        _assess_nodes(store, report)
        write_plan(store, _railx_plan())
        write_plan(store, plan)
    write_report(page, db, emulated=True)
    return Demo(recording, db, report, compare(recording.truth, report.findings), plan, page)


def _assess_nodes(store: Store, report: Report) -> None:
    """Gives nodes the states that a server would as the last job ends. The default policy only observes."""
    fleet = health.load_fleet(store)
    seen = Observation(report.findings, {job.job: job for job in report.jobs})
    now_s = max(unix_s(job.updated_at) for job in report.jobs)
    health.commit(store, fleet, decide(fleet, seen, PolicyConfig(), now_s))


def _railx_plan() -> Plan:
    """Each of 100 chips, in a grid of 5 x 5 nodes, sends 1 GB to a random chip of another node."""
    src = np.arange(100)
    dst = np.random.default_rng(0).permutation(src)
    ends = {"src": src // 4, "src_nic": src % 4, "dst": dst // 4, "dst_nic": dst % 4}
    flows = pl.DataFrame(ends).filter(pl.col("src") != pl.col("dst"))
    named = flows.with_columns(src=pl.format("node{}", "src"), dst=pl.format("node{}", "dst"), bytes=10**9)
    return plan_api.plan({"kind": "railx", "mesh": 2, "ports": 2}, named)
