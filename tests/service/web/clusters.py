"""Databases to look at."""

import polars as pl

from laggard.api import plan as planning
from laggard.api.replay import diagnose
from laggard.api.simulate import run_scenario
from laggard.schema.config.policy import PolicyConfig
from laggard.schema.findings import Cell, Counter, Evidence, Finding, JobSummary, Series, Wait
from laggard.schema.node_health import Order
from laggard.schema.results import RESULT_TABLES, Results
from laggard.schema.time_use import LostTime, TimeAccount
from laggard.service.node_health.loop import HealthLoop
from laggard.sim import Scenario
from laggard.store import Store
from laggard.store.evaluations import write_evaluation
from laggard.store.results import note_nodes

JOB, ONSET = "<script>", 25
BUSY_JOBS = [*(f"run-{n:03}" for n in range(109)), "Über_50%", "deadlock", "bug"]
# Would end the embedded data, an attribute of either kind, or make a link in a chart.
MARKUP = """</script><!--<img src=x>'"<a href="#">b</a>&amp;"""


def job(name="llm", **fields):
    return JobSummary(
        **{"job": name, "attempt": 0, "verdict": "degraded", "ranks": 8, "nodes": 1, "steps": 9} | fields
    )


def finding(id, **fields):
    return Finding(**{"id": id, "job": "llm", "kind": "rank_slow", "summary": f"Summary of {id}."} | fields)


def rows(table, name, **columns):
    return table, RESULT_TABLES[table].frame(pl.DataFrame(columns).with_columns(job=pl.lit(name), attempt=0))


def small_cluster(folder):
    """From the real pipeline, a job called `<script>` with a hot GPU and one whose NIC goes down.

    A third has markup in every name.
    """
    faults = [
        {"kind": "heat", "job": JOB, "node": "node2", "factor": 1.5, "start": ONSET},
        {"kind": "network_hang", "job": "stuck", "node": "node5", "start": 20},
    ]
    jobs = [{"name": JOB, "tp": 2, "nodes": 4}, {"name": "stuck", "tp": 4, "pp": 2, "nodes": 4}]
    scenario = Scenario.of({"steps": 110, "cluster": {"nodes": 8}, "jobs": jobs, "faults": faults})
    db = folder / "small.duckdb"
    diagnose([run_scenario(scenario, folder / "recording").path], db=db)
    flows = pl.DataFrame(
        [{"src": f"node{n}", "dst": f"node{(n + 5) % 16}", "bytes": 10**9} for n in range(16)]
    )
    planning.plan({"kind": "railx", "mesh": 2, "ports": 2}, flows, db=db)
    clos = {"kind": "clos", "leaves": 4, "spines": 4, "nodes_per_leaf": 4, "failed": ["leaf3>spine1"]}
    planning.plan(clos, flows, db=db)
    with Store.open(db) as store:
        store.write(_markup_everywhere())
        HealthLoop(store, PolicyConfig()).apply_order(Order("quarantine", MARKUP, MARKUP, node=MARKUP))
        curve = [{"fpr": 0, "fnr": 1}, {"fpr": 0.01, "fnr": 0.2}, {"fpr": 1, "fnr": 0}]
        detector = {"name": MARKUP, "fpr": 0.01, "fnr": 0.2, "fpr_interval": [0, 0.02], "curve": curve}
        blind = {"name": "blind", "fpr": 0, "fnr": None, "median_delay_steps": None, "curve": []}
        counts = {"healthy_nodes": 100, "unhealthy_nodes": 10}
        write_evaluation(
            store,
            {"suite": MARKUP, "emulated": True, **counts, "detectors": [detector, blind]},
            pl.DataFrame(),
        )
    return db


def busy_cluster(folder):
    """A job a day from 2026-01-01, all stored at once. 32 ran on gpu-0, and the last on 200 nodes."""
    days = {name: 1_767_225_600 + 86400 * day for day, name in enumerate(BUSY_JOBS)}
    spent = {"training": 60, "lost": LostTime(), "first_step": 0, "last_step": 9, "unsaved": 0}
    verdicts = {"bug": "failed", "deadlock": "hung", "Über_50%": "degraded"}
    jobs = [
        job(
            name,
            verdict=verdicts.get(name, "healthy"),
            account=TimeAccount(started_s=began_s, ended_s=began_s + 60, **spent),
        )
        for name, began_s in days.items()
    ]
    findings = [
        finding("slow", job="Über_50%", nodes=["gpu-0"], job_slowdown=1.15, action="at_checkpoint"),
        finding("error", job="bug", kind="rank_crash", cause="software", ranks=[3]),
        finding("mismatch", job="deadlock", kind="collective_mismatch", cause="software"),
        finding("warm", job="bug", kind="hardware_warning", suspects=["gpu-199"], action="watch"),
    ]
    frames = [rows("placements", name, rank=[0], node=["gpu-0"]) for name in BUSY_JOBS[:32]]
    frames.append(rows("placements", "bug", rank=range(200), node=[f"gpu-{n}" for n in range(1, 201)]))
    with Store.open(db := folder / "busy.duckdb") as store:
        store.write(Results(jobs, findings, frames))
    return db


def _markup_everywhere():
    evidence = Evidence(
        facts=[MARKUP],
        series=Series(MARKUP, MARKUP, [1, 2, 3], [1.0, None, 2.0], [1.0, 1.0, 1.0]),
        counters=[Counter(MARKUP, MARKUP, 1, None)],
        chain=[Wait(MARKUP, [1], [0])],
        matrix=[Cell(MARKUP, "b", 3), Cell("a", "b", 1), Cell("a", MARKUP, 1)],
        advice=MARKUP,
    )
    names = {"nodes": [MARKUP], "devices": [MARKUP], "suspects": [MARKUP], "summary": MARKUP, "model": MARKUP}
    found = finding(
        "markup", job=MARKUP, ranks=[0], first_step=2, action="at_checkpoint", evidence=evidence, **names
    )
    frames = [
        rows("placements", MARKUP, rank=[0, 1], node=[MARKUP, "other"]),
        rows("step_times", MARKUP, step=[1, 2, 3], duration_ns=10**9),
        rows(
            "rank_windows",
            MARKUP,
            rank=[0, 1],
            node=[MARKUP, "other"],
            factor=[2.0, 1.0],
            first_step=1,
            last_step=3,
        ),
    ]
    return Results([job(MARKUP)], [found], frames)


def add_large_job(store, name="llm", steps=2000):
    """16,384 GPUs. In the second half one of them, on node1500, is 1.4 times slower."""
    store.write(Results([job(name, ranks=16384, nodes=2048, steps=steps)]))
    given = {"job": name, "steps": steps}
    store.execute(
        "INSERT INTO placements BY NAME "
        "SELECT ? AS job, 0 AS attempt, rank, 'node' || rank // 8 AS node FROM range(16384) t(rank)",
        [name],
    )
    note_nodes(store, (f"node{number}" for number in range(2048)))
    store.execute(
        "INSERT INTO step_times BY NAME SELECT $job AS job, 0 AS attempt, step, "
        "5e9 + hash(step) % 1e8 + if(step >= $steps / 2, 1e9, 0) AS duration_ns FROM range($steps) t(step)",
        given,
    )
    store.execute(
        """
        INSERT INTO rank_windows BY NAME
        SELECT job, attempt, rank, node, step AS first_step, step + 24 AS last_step,
            if(rank = 12003 AND step >= $steps / 2, 1.4, 0.97 + hash(rank * 7 + step) % 600 / 1e4) AS factor
        FROM placements, range(0, $steps, 25) t(step) WHERE job = $job
        """,
        given,
    )
