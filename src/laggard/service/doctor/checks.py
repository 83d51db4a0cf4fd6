"""Checks a rollout: who reports and who does not, clock offsets, lag, and what to turn on."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Literal

import polars as pl

from laggard.ingest.hosts import load_hosts
from laggard.schema.tables import Batch, split_by_attempt
from laggard.schema.wording import counted, listed, rank_list

Level = Literal["ok", "advice", "problem", "unknown"]

# Verdicts do not depend on clocks, but people who compare logs do. Pipeline stages end up to a step apart.
_CLOCK_OFFSET_S = 1.0
# Ranks ship at different moments, so the last steps of a healthy one may be on their way.
_SLACK_STEPS = 2
_SLACK_S = 10.0
_LAST_STEPS = 20

# What a table, or a column of it, adds.
_EVIDENCE = {
    "steps": "Without step times, nothing can be called slow: run the job under `laggard.recorder`.",
    "collectives": "Without collectives, waits cannot be followed: run the job under `laggard.recorder`.",
    "progress": "Without heartbeats, hangs go unseen: run the job under `laggard.recorder`.",
    "gpus": "Without GPU samples, heat and power cannot be named: give the agent --dcgm, or nvidia-smi.",
    "nics": "Without NIC samples, a dead link cannot be named: let the agent read /sys/class/infiniband.",
    "steps.tokens": "Without token counts, long sequences look slow: call `recorder.step(tokens=N)`.",
    "steps.phase": "Without phases, a hang takes 10 minutes to name: mark checkpoints: `recorder.phase()`.",
    "gpus.throttle_reasons": "Without throttle reasons, causes are less sure: export "
    "DCGM_FI_DEV_CLOCKS_EVENT_REASONS.",
}


@dataclass
class Check:
    level: Level
    subject: str
    text: str


@dataclass
class DoctorReport:
    checks: list[Check] = field(default_factory=list)


@dataclass
class _Seen:
    """What one attempt has sent."""

    evidence: set[str] = field(default_factory=set)
    nodes: dict[int, str] = field(default_factory=dict)
    expected: set[int] = field(default_factory=set)
    last_step: dict[int, int] = field(default_factory=dict)
    last_beat_ns: dict[int, int] = field(default_factory=dict)
    step_ends: pl.DataFrame | None = None


class RollCall:
    def __init__(self) -> None:
        self._attempts: dict[tuple[str, int], _Seen] = defaultdict(_Seen)
        self._sampled_nodes: set[str] = set()

    @property
    def attempts(self) -> list[tuple[str, int]]:
        """The latest of each job."""
        return sorted(dict(sorted(self._attempts)).items())

    def add(self, batch: Batch) -> None:
        if batch.table in ("gpus", "nics"):
            self._sampled_nodes.update(batch.rows["node"].unique())
        for (job, attempt), rows in split_by_attempt(batch.rows).items():
            if job is not None:
                _take(self._attempts[job, attempt], batch.table, rows)

    def checks(self, nodelist: str | None) -> list[Check]:
        expected = load_hosts(None, nodelist)
        checks = []
        heard_nodes = set(self._sampled_nodes)
        for job, attempt in self.attempts:
            seen = self._attempts[job, attempt]
            reporting = _reporting(seen)
            heard_nodes |= {seen.nodes[rank] for rank in reporting if rank in seen.nodes}
            checks += [_who_reports(job, seen, reporting), *_clocks(job, seen), *_to_turn_on(job, seen)]
        if not checks:
            checks.append(Check("unknown", "jobs", "No job has sent telemetry."))
        if silent := sorted(set(expected.names if expected else ()) - heard_nodes):
            checks.append(
                Check("problem", "nodes", f"Nothing came from {listed(silent)}. Does the agent run there?")
            )
        elif heard_nodes:
            checks.append(Check("ok", "nodes", f"Heard from {counted(len(heard_nodes), 'node')}."))
        return checks


def _take(seen: _Seen, table: str, rows: pl.DataFrame) -> None:
    seen.evidence |= {
        table,
        *(f"{table}.{one.name}" for one in rows.get_columns() if one.null_count() < len(one)),
    }
    if table == "events":
        seen.expected.update(range(rows.select(pl.col("world_size").max()).item() or 0))
    elif table in ("ranks", "groups"):
        seen.expected.update(rows["rank"])
    if table == "ranks":
        seen.nodes.update(rows.select("rank", "node").drop_nulls().iter_rows())
    if table in ("steps", "collectives", "progress"):
        _keep_latest(seen.last_step, rows, pl.col("step").fill_null(0))
    if table == "progress":
        _keep_latest(seen.last_beat_ns, rows, pl.col("time_ns"))
    if table == "steps":
        ends = rows.select("rank", "step", "end_ns").drop_nulls()
        ends = ends if seen.step_ends is None else pl.concat([seen.step_ends, ends])
        seen.step_ends = ends.filter(pl.col("step") > pl.col("step").max() - _LAST_STEPS)


def _keep_latest(latest: dict[int, int], rows: pl.DataFrame, value: pl.Expr) -> None:
    for rank, last in rows.drop_nulls("rank").group_by("rank").agg(value.max()).iter_rows():
        latest[rank] = max(last, latest.get(rank, last))


def _reporting(seen: _Seen) -> set[int]:
    """Ranks that keep up with the furthest one: in steps, or by heartbeats where steps are short."""
    last_step, last_beat_ns = (
        max(seen.last_step.values(), default=0),
        max(seen.last_beat_ns.values(), default=0),
    )
    stepping = {rank for rank, step in seen.last_step.items() if last_step - step <= _SLACK_STEPS}
    return stepping | {rank for rank, at in seen.last_beat_ns.items() if last_beat_ns - at <= _SLACK_S * 1e9}


def _who_reports(job: str, seen: _Seen, reporting: set[int]) -> Check:
    expected = seen.expected | set(range(max(seen.last_step, default=-1) + 1))
    if not reporting:
        return Check("unknown", job, "No single rank reports, so no culprit can be named.")
    if not (silent := expected - reporting):
        return Check("ok", job, f"All {counted(len(reporting), 'rank')} that are known report.")
    nodes = sorted({seen.nodes[rank] for rank in silent if rank in seen.nodes})
    where = f", on {listed(nodes)}" if nodes else ""
    return Check(
        "problem",
        job,
        f"{len(reporting):,} of {len(expected):,} ranks report. Silent: {rank_list(silent)}{where}.",
    )


def _clocks(job: str, seen: _Seen) -> list[Check]:
    """Estimates clock offsets from the ends of steps, which ranks reach at nearly the same moment."""
    if seen.step_ends is None or seen.step_ends["rank"].n_unique() < 2:
        return []
    late_ns = pl.col("end_ns") - pl.col("end_ns").min().over("step")
    by_rank = seen.step_ends.select("rank", offset_s=(late_ns - late_ns.median().over("step")) / 1e9)
    offsets: dict[str, float] = {}
    for rank, offset_s in by_rank.group_by("rank").median().sort("rank").iter_rows():
        offsets.setdefault(seen.nodes.get(rank, f"rank {rank}"), offset_s)
    off = Counter(
        {name: abs(offset_s) for name, offset_s in offsets.items() if abs(offset_s) > _CLOCK_OFFSET_S}
    )
    if not off:
        return [Check("ok", job, f"Clocks agree within {_CLOCK_OFFSET_S:g} s.")]
    worst = listed([f"{name} {offsets[name]:+.1f} s" for name, _ in off.most_common()])
    return [
        Check("advice", job, f"Clocks differ from the job's median: {worst}. Verdicts do not depend on them.")
    ]


def _to_turn_on(job: str, seen: _Seen) -> list[Check]:
    return [
        Check("advice", job, advice)
        for name, advice in _EVIDENCE.items()
        if name not in seen.evidence and ("." not in name or name.partition(".")[0] in seen.evidence)
    ]
