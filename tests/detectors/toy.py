"""A second, much simpler source of telemetry than the emulator: own times in, tables out."""

from dataclasses import dataclass, field

import numpy as np
import polars as pl

from laggard.pipeline import Pipeline
from laggard.schema.config import Config
from laggard.schema.records import latest_revisions
from laggard.schema.tables import Batch

EPOCH_NS = 1_780_000_000 * 10**9 + 1
SECOND = 10**9


def ns(seconds):
    return np.rint(np.asarray(seconds) * 1e9).astype(np.int64)


class Job:
    """Each step: compute, a blocking all-reduce per tensor-parallel group, then one per stage."""

    def __init__(
        self, ranks=32, steps=80, noise=0.01, stages=1, tp=1, per_node=4, seed=0, name="job", attempt=0
    ):
        self.name, self.attempt, self.tp = name, attempt, tp
        self.rng = np.random.default_rng(seed)
        self.rank, self.step = np.arange(ranks), np.arange(steps)
        self.stage = self.rank * stages // ranks
        self.nodes = [f"n{rank // per_node}" for rank in self.rank]
        self.gpu = self.rank % per_node
        self.own = np.maximum(1 + noise * self.rng.standard_normal((steps, ranks)), 0.2)
        self.wire = 0.1 * (1 + 0.01 * self.rng.standard_normal((steps, stages)))
        self.offset_ns = np.zeros((steps, ranks), np.int64)
        self.extra = {}

    def clocks(self):
        length = self.own.max(axis=1) + self.wire.max(axis=1) + 0.01
        start = EPOCH_NS + np.cumsum(ns(length))[:, None] - ns(length)[:, None] + self.offset_ns
        return start, start + ns(length)[:, None]

    def frame(self, **columns):
        shape = self.own.shape
        flat = {name: np.broadcast_to(values, shape).ravel() for name, values in columns.items()}
        grid = {"step": np.repeat(self.step, shape[1]), "rank": np.tile(self.rank, shape[0])}
        return pl.DataFrame(grid | flat)

    def tables(self, compute=True, blocked=False, collectives=True):
        start, end = self.clocks()
        steps = self.frame(start_ns=start, end_ns=end, **self.extra)
        if compute:
            busy = ns(self.own) - self.extra.get("input_ns", 0) - self.extra.get("gc_ns", 0)
            steps = steps.with_columns(compute_ns=busy.ravel())
        names = {"dp": [f"dp{stage}" for stage in self.stage]}
        arrived, ops = self.own, []
        if self.tp > 1:
            names["tp"] = [f"tp{rank // self.tp}" for rank in self.rank]
            done = self.own.reshape(len(self.step), -1, self.tp).max(axis=2).repeat(self.tp, axis=1) + 0.005
            ops.append(("tp", arrived, done))
            arrived = done
        ops.append(("dp", arrived, self.own.max(axis=1, keepdims=True) + 0.005 + self.wire[:, self.stage]))
        tables = {
            "ranks": pl.DataFrame({"rank": self.rank, "node": self.nodes, "gpu": self.gpu}),
            "groups": pl.concat(
                pl.DataFrame({"group": groups, "rank": self.rank, "kind": kind})
                for kind, groups in names.items()
            ),
            "steps": steps,
        }
        if collectives:
            rows = pl.concat(
                self.frame(group=np.array(names[kind]), start_ns=start + ns(begin), end_ns=start + ns(finish))
                for kind, begin, finish in ops
            ).with_columns(seq=pl.col("step") + 1, op=pl.lit("all_reduce"), bytes=10**8)
            tables["collectives"] = (
                rows.with_columns(blocked_ns=pl.col("end_ns") - pl.col("start_ns")) if blocked else rows
            )
        return tables

    def transfers(self, slow, hops=(1, 4)):
        """Rings over one rank of each node. `slow(step, src, dst)` is the factor on the wire."""
        start, _ = self.clocks()
        per_node = int(self.gpu.max()) + 1
        parts = []
        for hop in hops:
            dst = (self.rank + hop * per_node) % self.rank.size
            factor = slow(self.step[:, None], self.rank[None], dst[None]) * np.ones(self.own.shape)
            took = ns(0.05 * factor * (1 + 0.02 * self.rng.standard_normal(self.own.shape)))
            parts.append(self.frame(dst_rank=dst, time_ns=start + hop, bytes=10**8, duration_ns=took))
        return pl.concat(parts).rename({"rank": "src_rank"})

    def gpus(self, **given):
        """A sample in every step."""
        usual = {"temperature_c": 60.0, "sm_clock_mhz": 1900.0, "power_w": 600.0, "utilization": 0.9}
        values = {
            name: level * (1 + 0.005 * self.rng.standard_normal(self.own.shape))
            for name, level in usual.items()
        }
        for name, change in given.items():
            values[name] = change(values.get(name, np.zeros(self.own.shape, np.int64)))
        frame = self.frame(node=np.array(self.nodes), gpu=self.gpu, time_ns=self.clocks()[0] + 5, **values)
        return frame.drop("step", "rank")

    def batches(self, tables=None, **options):
        tables = self.tables(**options) if tables is None else tables
        return batches(tables, self.name, self.attempt)


def batches(tables, job="job", attempt=0):
    named = {"job": pl.lit(job), "attempt": attempt}
    order = sorted(tables, key=lambda table: table == "steps")
    return [Batch.of(table, pl.DataFrame(tables[table]).with_columns(**named)) for table in order]


@dataclass
class Outcome:
    jobs: dict = field(default_factory=dict)
    findings: list = field(default_factory=list)

    def take(self, results):
        self.jobs |= {(job.job, job.attempt): job for job in results.jobs}
        self.findings = sorted(latest_revisions(self.findings + results.findings), key=lambda f: f.id)
        return self

    @property
    def verdict(self):
        (job,) = self.jobs.values()
        return job.verdict

    @property
    def kinds(self):
        return {finding.kind for finding in self.findings if finding.status != "withdrawn"}

    @property
    def blamed(self):
        return {rank for finding in self.findings for rank in finding.ranks}

    @property
    def nodes(self):
        return {node for finding in self.findings for node in finding.nodes}

    def only(self, kind):
        (finding,) = (f for f in self.findings if f.kind == kind and f.status != "withdrawn")
        return finding


def diagnose(given, **settings):
    outcome = Outcome()
    pipeline = Pipeline(Config.model_validate({"detection": settings}))
    for results in pipeline.run(given.batches() if isinstance(given, Job) else given):
        outcome.take(results)
    return outcome


def where(mask, value):
    """For `Job.gpus`: the usual values, but `value` where `mask` holds."""
    return lambda usual: np.where(
        mask, value * (1 + 1e-4 * (usual % 7)) if isinstance(value, float) else value, usual
    )
