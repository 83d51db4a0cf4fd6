"""Emulated network faults with no `transfers` and no counters, followed from the finding to the sweep."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from laggard.api.plan import plan
from laggard.detectors.slow_network.cluster import place_in_fabric
from laggard.fabric import ClosSettings, build_fabric
from laggard.health.evidence import unix_s
from laggard.health.outcomes import settle
from laggard.health.policy import decide
from laggard.health.sweep.judge import judge
from laggard.health.sweep.probe import pair_rounds
from laggard.pipeline import Pipeline
from laggard.schema.config.policy import PolicyConfig
from laggard.schema.node_health import Fleet, Machine, Measurement, Observation, Outcome, SweepReadings
from laggard.schema.records import latest_revisions
from laggard.schema.results import RESULT_TABLES, Results
from laggard.schema.tables import Batch
from laggard.sim import Emulation, Scenario
from laggard.sim.hardware import default_fabric
from laggard.store import Store

STOCK_TABLES = ["ranks", "groups", "events", "steps", "collectives"]
POLICY = PolicyConfig(mode="act", sweep={"command": ["emulated"], "required": ["collective"]})


def fabric_of(nodes, collides, seed=0):
    """The default fabric is rail-optimised. In the other, a node's NICs share a leaf, and flows collide."""
    shared_leaf = ClosSettings(
        leaves=nodes // 4, spines=32, nodes_per_leaf=4, nics_per_node=8, oversubscription=1
    )
    return (shared_leaf if collides else default_fabric(nodes, 8)).model_copy(update={"hash_seed": seed})


def as_recorded(batch):
    """The recorder sums a rank's sends to a peer and its receives from it into one row."""
    if batch.table != "collectives":
        return batch
    key, sums = (
        ["job", "attempt", "group", "rank", "peer", "step"],
        ["count", "duration_ns", "blocked_ns", "bytes"],
    )
    pairs = batch.rows.drop_nulls("peer").group_by(key)
    summed = pairs.agg(
        pl.col(sums).sum(), pl.col("seq", "start_ns").min(), pl.col("end_ns").max(), op=pl.lit("mixed")
    )
    others = batch.rows.filter(pl.col("peer").is_null())
    return Batch("collectives", pl.concat([others, summed.select(others.columns)]))


@dataclass
class Trial:
    emulation: Emulation
    alone: list
    """The findings without a fabric file."""
    placed: list
    leaves: dict

    @property
    def blamed(self):
        return {node for finding in self.placed for node in finding.nodes}


def run_trial(fault, jobs, fabric, seed, recorded=False):
    """With `recorded`, one step in four is timed, and sends and receives are summed."""
    scale = 4 if recorded else 1
    scenario = {
        "seed": seed,
        "steps": 56 * scale,
        "cluster": {"nodes": fabric.node_count},
        "fabric": fabric.model_dump(),
        "telemetry": {"tables": STOCK_TABLES, "timed_every": scale},
        "jobs": [{"parameters_b": 26} | job for job in jobs],
        "faults": [fault] if fault else [],
    }
    emulation, results = Emulation(Scenario.of(scenario)), Results()
    for part in Pipeline().run(map(as_recorded, emulation.batches()) if recorded else emulation.batches()):
        results.extend(part)
    table, switches = RESULT_TABLES["exchanges"], build_fabric(fabric)
    rows = pl.concat([table.frame(), *(rows for name, rows in results.frames if name == "exchanges")])
    findings, summaries = latest_revisions(results.findings), {job.job: job for job in results.jobs}
    placed = place_in_fabric(
        findings, list(summaries.values()), rows.unique(table.key, keep="last"), switches
    )
    return Trial(emulation, findings, latest_revisions(findings + placed), switches.leaves_by_rail())


def sweep_suspects(trial, with_fabric):
    """The health policy's first sweeps once the job has ended: their verdicts, and how many rounds."""
    findings, leaves = (trial.placed, trial.leaves) if with_fabric else (trial.alone, {})
    now_s = max((unix_s(finding.updated_at) for finding in findings), default=0)
    machines = dict.fromkeys(trial.emulation.nodes, Machine(idle=True))
    seen = Observation(findings, machines=machines, leaves=leaves)
    fleet, verdicts, most_rounds = decide(Fleet(), seen, POLICY, now_s).fleet, [], 0
    for action in [action for action in fleet.pending.values() if action.kind == "sweep"]:
        schedule = pair_rounds(
            [action.node, *action.others], {node: rails[0] for node, rails in leaves.items()}
        )
        rows = pl.concat(
            trial.emulation.sweep([], pairs, action.seconds, True).node_pairs for pairs in schedule
        )
        # An all-reduce is as slow as its slower direction.
        rows = rows.group_by("gpu", nodes=pl.concat_list("src", "dst").list.sort()).agg(pl.col("gbps").min())
        measured = [
            Measurement("collective", "emulated", tuple(nodes), f"gpu{gpu}", gbps)
            for gpu, nodes, gbps in rows.iter_rows()
        ]
        own = judge(SweepReadings(measured, leaves=leaves), POLICY.sweep)
        fleet = settle(fleet, {action.id: Outcome("done", verdicts=tuple(own))}, seen, POLICY, now_s).fleet
        verdicts, most_rounds = verdicts + own, max(most_rounds, len(schedule))
    return verdicts, most_rounds


def planned_and_measured_gain(fault, fabric, seed, db):
    """The slowest connection's time before a plan over that after it: as promised, and as then emulated."""
    tables = [*STOCK_TABLES, "transfers"]
    scenario = {
        "seed": seed,
        "steps": 1000,
        "cluster": {"nodes": fabric.node_count},
        "fabric": fabric.model_dump(),
        "telemetry": {"tables": tables},
        "jobs": [{"tp": 4, "pp": 2, "parameters_b": 26}],
        "faults": [fault | {"start": 20}],
    }
    emulation = Emulation(Scenario.of(scenario))
    step_s = emulation.jobs["train"].step_s
    before = list(emulation.advance(45 * step_s))
    with Store.open(db) as store:
        for results in Pipeline().run(before):
            store.write(results)
    made = plan(fabric.model_dump(), db=db)
    emulation.apply_plan(made.flows)
    after = list(emulation.advance(12 * step_s))
    return made.seconds.ecmp / made.seconds.planned, _slowest_s(before) / _slowest_s(after)


def _slowest_s(batches):
    rows = pl.concat(batch.rows for batch in batches if batch.table == "transfers")
    latest = rows.filter(pl.col("step") > pl.col("step").max() - 6)
    by_connection = latest.group_by("src_rank", "dst_rank", "connection").agg(pl.col("duration_ns").median())
    return np.max(by_connection["duration_ns"].to_numpy())
