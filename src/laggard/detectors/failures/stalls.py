"""Notices that a job has stopped, and decides when a stall has become a hang."""

from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from laggard.detectors import wording
from laggard.detectors.context import Context
from laggard.detectors.failures.hang_finding import hang_findings, phase_of
from laggard.detectors.failures.heartbeats import Heartbeats, Standstill
from laggard.detectors.failures.reported_hangs import reported_hangs
from laggard.detectors.failures.signs import Signs
from laggard.detectors.failures.wait_chains import Chains, follow, with_blocked_calls
from laggard.detectors.stats.arrays import median
from laggard.schema.findings import Evidence, Finding, timestamp

# With no step time to go by: start-up alone often stands still for half a minute.
_UNPACED_STALL_S = 60
# Ranks are never further apart than this, so a rank further behind has only stopped reporting.
_STEPS_APART = 2
# A node that dies takes its last rows with it, and short steps may be many in that time.
_UNSHIPPED_NS = 3 * 10**9
# An evaluation on one rank can take most of an hour. A collective's own timeout still ends it sooner.
_PHASE_GRACES = 6
# Open findings count their revision in seconds of standstill. The final revision comes after any of those.
_FINAL = 1 << 24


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
        self,
        context: Context,
        beats: Heartbeats,
        ranks: pl.DataFrame,
        last_steps: pl.DataFrame,
        step_ns: float,
        gave_up: set[int],
    ) -> Standstill | None:
        """`ranks` is `beats.by_rank`, and `gave_up` are the ranks that died of a timeout."""
        ranks = ranks.with_columns(pl.col("timed_out") | pl.col("rank").is_in(sorted(gave_up)))
        if not step_ns > 0:
            step_ns = median(last_steps["duration_ns"].cast(pl.Float64).to_numpy())
        newest = ranks.select(
            pl.max_horizontal(pl.col("in_step").max(), pl.lit(last_steps["step"].max(), pl.Int64))
        ).item()
        apart = max(_STEPS_APART, int(_UNSHIPPED_NS / step_ns) if step_ns > 0 else 0)
        current = ranks.filter((pl.col("in_step") >= (newest or 0) - apart).fill_null(True))
        timed_out = bool(current["timed_out"].any())
        declared = timed_out and bool(ranks["waits"].any())
        still = current.filter((pl.col("still_ns") >= self.threshold_ns(context, step_ns)) | declared)
        if still.is_empty():
            return None
        length_ns = still["still_ns"].sort()[still.height * 3 // 4]
        quiet = ranks.filter(pl.col("beating_ns") < length_ns / 2, ~pl.col("timed_out"))
        # Ranks that have not stood still are silent or at work. If they are most of the job, it is working.
        if not declared and quiet.height > ranks.height / 2 and _ahead(beats.latest(), set(quiet["rank"])):
            return None
        silence_ns = context.config.silence_s * 1e9
        # An agent that is merely late would have caught up by now.
        unheard_ns = 0 if timed_out else min(context.config.lateness_s * 1e9, silence_ns)
        overdue = quiet.filter(length_ns - pl.col("beating_ns") >= unheard_ns)
        silent = set(overdue["rank"]) if length_ns >= silence_ns or timed_out else set()
        # A dead node's last rows are lost with it. The step names the finding, so it must not hinge on them.
        heard = still.filter(~pl.col("rank").is_in(sorted(silent)))
        steps = (heard if heard.height else still)["in_step"].drop_nulls().sort()
        labelled = current.filter(pl.col("phase") != "train")
        return Standstill(
            step=steps[(steps.len() - 1) // 2] if steps.len() else None,
            length_ns=length_ns,
            now_ns=median_time(still.filter(pl.col("still_ns") >= length_ns / 2)["time_ns"]),
            timed_out=timed_out,
            silent=silent,
            lost=silent.intersection(current["rank"]) if length_ns >= silence_ns else set(),
            late=set(still.filter(pl.col("beating_ns") < length_ns - silence_ns)["rank"]) - silent,
            phases=dict(labelled.select("rank", "phase").iter_rows()),
            training=beats.labels_phases and set(current["phase"]) == {"train"},
        )

    def report(
        self, beats: Heartbeats, stop: Standstill, signs: Signs, finished: set[int], ended: bool
    ) -> None:
        """`finished` are the ranks that said so, and `ended` is whether the whole job is over."""
        context = signs.context
        state = with_blocked_calls(beats.latest(), set() if stop.timed_out else stop.silent)
        chains = follow(state, context.layout, stop.silent)
        if stop.length_ns == 0 and chains.stale:
            # Snapshots that contradict each other were taken of a job that was moving.
            self.clear(context)
            return
        findings, conclusive = hang_findings(chains, signs, stop, finished)
        held_by = sorted(chains.roots or chains.unheard)
        grace_s = _grace_s(context, stop, held_by, findings)
        self.hung = stop.timed_out or stop.length_ns >= grace_s * 1e9 or conclusive
        if not (self.hung and findings):
            findings = [self._stall(chains, signs, stop, held_by, None if ended else grace_s)]

        for finding in findings:
            finding.first_step = finding.detected_step = stop.step
            if stop.length_ns and stop.now_ns:
                finding.gpu_hours_lost = context.gpu_hours(stop.length_ns) / len(findings)
                finding.started_at = timestamp(stop.now_ns - stop.length_ns)
                finding.evidence.facts.append(f"No progress for {wording.duration(stop.length_ns)}.")
        self._post(context, findings, stop.step, stop.now_ns, 1 + stop.length_ns // 10**9)

    def report_stated(self, waiting: pl.DataFrame, signs: Signs) -> None:
        """For a hang that `waiting` events state."""
        self.hung = True
        now_ns = median_time(waiting["time_ns"])
        self._post(signs.context, reported_hangs(waiting, signs), None, now_ns, waiting.height)

    def _post(
        self, context: Context, findings: list[Finding], step: int | None, now_ns: int | None, revision: int
    ) -> None:
        key = f"stall/{f'#{self.unnumbered}' if step is None else step}"
        places = [context.layout.place(f.ranks[0]) if f.ranks else "".join(f.nodes) for f in findings[1:]]
        # The first finding keeps the stall's id: the stall has become it.
        keys = [key, *(f"{key}/{place}" for place in places)]
        self._withdraw(context, [old for old in self.keys if old not in keys], now_ns)
        self.keys = keys
        for each, finding in zip(keys, findings, strict=True):
            finding.incident = context.findings.id_of(key)
            context.findings.post(each, finding, now_ns, revision)

    def _stall(
        self, chains: Chains, signs: Signs, stop: Standstill, held_by: list[int], grace_s: float | None
    ) -> Finding:
        """`grace_s` is None once the job has ended."""
        layout, phase = signs.layout, phase_of(stop, held_by)
        summary = (
            f"No progress for {wording.duration(stop.length_ns)}" if stop.length_ns else "The job timed out"
        )
        if held_by:
            summary += f"; the others wait for {wording.rank_list(held_by)}"
        whom = wording.rank_list(held_by) if held_by else "the ranks"
        if self.hung:
            remark = "The data does not show who is at fault"
            advice = "Collect heartbeats or dumps from every rank."
        elif grace_s is None:
            remark, advice = "Then the job ended", f"Look in the job's output for the last lines of {whom}."
        else:
            remark = f"The job says that it is in its {phase} phase" if phase else "It may be a checkpoint"
            advice = (
                f"If the job still runs, look at the stack of {whom} (py-spy dump); it counts as hung after"
                f" {wording.duration(grace_s * 1e9)}. If it is gone, look at the end of its output."
            )
        # Where many nodes are only unheard, the telemetry is the likelier fault.
        named = held_by if chains.roots or len(layout.by_place(held_by)) == 1 else []
        finding = Finding(
            kind="stall",
            ranks=named,
            suspects=layout.places(held_by)[: wording.LISTED],
            action="watch",
            summary=f"{summary}. {remark}.",
            evidence=Evidence(chain=chains.leading_to(held_by), advice=advice),
        )
        signs.stacks(named).add_to(finding)
        return finding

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


def median_time(times_ns: pl.Series) -> int:
    """One host's wrong clock does not date the finding."""
    middle_ns: int = times_ns.sort()[(times_ns.len() - 1) // 2]
    return middle_ns


def _grace_s(context: Context, stop: Standstill, held_by: list[int], findings: list[Finding]) -> float:
    config = context.config
    # A label of `train` does not rule out a debugger, or a chore that the job forgot to label.
    attributions = (finding.evidence.attribution for finding in findings)
    may_be_the_job = any(one and one.points_at != "machine" for one in attributions)
    if stop.training and not may_be_the_job:
        return config.hang_grace_train_s
    # A rank that is silent in its phase may be dead.
    if phase_of(stop, held_by) and not stop.silent.intersection(held_by):
        return _PHASE_GRACES * config.hang_grace_s
    return config.hang_grace_s


def _over(period_ns: float | None) -> Finding:
    took = f"One step took {wording.duration(period_ns)}" if period_ns else "The job stood still"
    return Finding(kind="stall", status="withdrawn", summary=f"{took}, and then the job went on.")


def _ahead(state: pl.DataFrame, ranks: set[int]) -> bool:
    """Whether `ranks` have finished operations that the others have not even entered."""
    theirs = pl.col("rank").is_in(sorted(ranks))
    lead = pl.col("finished_seq").filter(theirs).max() - pl.col("entered_seq").filter(~theirs).max()
    return bool(state.filter(~pl.col("p2p")).group_by("group").agg(lead=lead > 0)["lead"].any())
