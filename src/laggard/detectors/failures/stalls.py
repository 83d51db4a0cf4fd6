"""Notices that a job has stopped, and decides when a stall has become a hang."""

from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from laggard.detectors import wording
from laggard.detectors.context import Context
from laggard.detectors.failures.hang_finding import Signs, hang_findings
from laggard.detectors.failures.heartbeats import Heartbeats
from laggard.detectors.failures.wait_chains import Chains, follow
from laggard.detectors.stats.arrays import median
from laggard.schema.findings import Evidence, Finding, timestamp

# With no step time to go by: start-up alone often stands still for half a minute.
_UNPACED_STALL_S = 60
# Ranks are never further apart than this, so a rank further behind has only stopped reporting.
_STEPS_APART = 2
# Open findings count their revision in seconds of standstill. The final revision comes after any of those.
_FINAL = 1 << 24


@dataclass
class Standstill:
    step: int | None
    length_ns: int
    now_ns: int | None
    timed_out: bool
    silent: set[int]
    phase: str | None
    """`train` only if every rank says so."""


@dataclass
class Stalls:
    keys: list[str] = field(default_factory=list)
    """Of the findings about the present standstill."""
    unnumbered: int = 0
    hung: bool = False

    def threshold_ns(self, context: Context, step_ns: float) -> float:
        config = context.config
        return (
            max(config.min_stall_s * 1e9, config.stall_steps * step_ns)
            if step_ns > 0
            else _UNPACED_STALL_S * 1e9
        )

    def standstill(
        self, context: Context, beats: Heartbeats, last_steps: pl.DataFrame, step_ns: float, gave_up: set[int]
    ) -> Standstill | None:
        """`gave_up` are the ranks that died of a timeout."""
        ranks = beats.by_rank(last_steps).with_columns(
            pl.col("timed_out") | pl.col("rank").is_in(sorted(gave_up))
        )
        if not step_ns > 0:
            step_ns = median(last_steps["duration_ns"].cast(pl.Float64).to_numpy())
        newest = ranks.select(
            pl.max_horizontal(pl.col("in_step").max(), pl.lit(last_steps["step"].max(), pl.Int64))
        ).item()
        current = (pl.col("in_step") >= (newest or 0) - _STEPS_APART).fill_null(True)
        declared = bool(ranks.filter(current)["timed_out"].any() and ranks["waits"].any())
        still = ranks.filter(current, (pl.col("still_ns") >= self.threshold_ns(context, step_ns)) | declared)
        if still.is_empty():
            return None
        middle = still.sort("still_ns", "rank").row(still.height * 3 // 4, named=True)
        length_ns = middle["still_ns"]
        quiet = ranks.filter(pl.col("still_ns") < length_ns / 2, ~pl.col("timed_out"))
        # Ranks that have not stood still are silent or at work. If they are most of the job, it is working.
        if not declared and quiet.height > ranks.height / 2 and _ahead(beats.latest(), set(quiet["rank"])):
            return None
        phases = set(ranks.filter(current)["phase"])
        steps = still["in_step"].drop_nulls().sort()
        return Standstill(
            step=steps[(steps.len() - 1) // 2] if steps.len() else None,
            length_ns=length_ns,
            now_ns=middle["time_ns"],
            timed_out=declared,
            silent=set(quiet["rank"]) if length_ns >= context.config.silence_s * 1e9 or declared else set(),
            phase=min(phases - {"train", None}, default=None) or ("train" if phases == {"train"} else None),
        )

    def report(self, context: Context, beats: Heartbeats, stop: Standstill, signs: Signs) -> None:
        config = context.config
        chains = follow(beats.latest(), context.layout, stop.silent)
        if stop.length_ns == 0 and chains.stale:
            # Snapshots that contradict each other were taken of a job that was moving.
            self.clear(context)
            return
        findings, conclusive = hang_findings(chains, signs, context.layout)
        training = stop.phase == "train" and beats.labels_phases
        grace_ns = (config.hang_grace_train_s if training else config.hang_grace_s) * 1e9
        # Writing a checkpoint can hold the interpreter lock, and so silence a healthy rank.
        excused = stop.phase not in (None, "train") and not (signs.gpu_faults or signs.dead_nics)
        self.hung = stop.timed_out or stop.length_ns >= grace_ns or (conclusive and not excused)
        if not (self.hung and findings):
            findings = [self._stall(context, chains, stop)]

        key = f"stall/{f'#{self.unnumbered}' if stop.step is None else stop.step}"
        # The first finding keeps the stall's id: the stall has become it.
        keys = [key, *(f"{key}/{context.layout.place(finding.ranks[0])}" for finding in findings[1:])]
        self._withdraw(context, [old for old in self.keys if old not in keys], stop.now_ns)
        self.keys = keys
        for each, finding in zip(keys, findings, strict=True):
            finding.incident = context.findings.id_of(key)
            finding.first_step = finding.detected_step = stop.step
            if stop.length_ns and stop.now_ns:
                finding.gpu_hours_lost = context.gpu_hours(stop.length_ns)
                finding.started_at = timestamp(stop.now_ns - stop.length_ns)
                finding.evidence.facts.append(f"No progress for {wording.duration(stop.length_ns)}.")
            context.findings.post(each, finding, stop.now_ns, 1 + stop.length_ns // 10**9)

    def _stall(self, context: Context, chains: Chains, stop: Standstill) -> Finding:
        held_by = sorted(chains.roots or chains.unheard)
        summary = (
            f"No progress for {wording.duration(stop.length_ns)}" if stop.length_ns else "The job timed out"
        )
        if held_by:
            summary += f"; the others wait for {wording.rank_list(held_by)}"
        if self.hung:
            ending, advice = (
                "The data does not show who is at fault",
                "Collect heartbeats or dumps from every rank.",
            )
        elif stop.phase not in (None, "train"):
            ending, advice = f"The job says that it is in its {stop.phase} phase", "Wait."
        else:
            ending, advice = (
                "It may be a checkpoint",
                "Wait: nobody is blamed unless it outlasts the grace period.",
            )
        return Finding(
            kind="stall",
            suspects=context.layout.places(held_by)[: wording.LISTED],
            action="watch",
            summary=f"{summary}. {ending}.",
            evidence=Evidence(chain=chains.leading_to(held_by), advice=advice),
        )

    def clear(self, context: Context) -> None:
        if self.keys:
            self._withdraw(context, self.keys, context.now_ns)
            self.unnumbered += 1
        self.keys, self.hung = [], False

    def _withdraw(self, context: Context, keys: list[str], now_ns: int | None) -> None:
        for key in keys:
            if before := context.findings.open.get(key):
                context.findings.post(
                    key, replace(_over(None), first_step=before.first_step), now_ns, before.revision + 1
                )

    def step_ended(self, context: Context, period_ns: float, step_ns: float) -> None:
        """Records a stall that is over, whether or not it was seen while it lasted."""
        if step_ns > 0 and np.isfinite(period_ns) and period_ns >= self.threshold_ns(context, step_ns):
            key, finding = f"stall/{context.step}", _over(period_ns)
            finding.first_step = finding.detected_step = finding.last_step = context.step
            finding.started_at = finding.detected_at = timestamp(
                context.now_ns and context.now_ns - int(period_ns)
            )
            context.findings.post(key, finding, context.now_ns, _FINAL)
            self.keys = [other for other in self.keys if other != key]


def _over(period_ns: float | None) -> Finding:
    took = f"One step took {wording.duration(period_ns)}" if period_ns else "The job stood still"
    return Finding(kind="stall", status="withdrawn", summary=f"{took}, and then the job went on.")


def _ahead(state: pl.DataFrame, ranks: set[int]) -> bool:
    """Whether `ranks` have finished operations that the others have not even entered."""
    theirs = pl.col("rank").is_in(sorted(ranks))
    lead = pl.col("finished_seq").filter(theirs).max() - pl.col("entered_seq").filter(~theirs).max()
    return bool(state.filter(~pl.col("p2p")).group_by("group").agg(lead=lead > 0)["lead"].any())
