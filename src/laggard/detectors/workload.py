"""The look-alikes: a heavy stage, uneven work and pauses. They slow the job, and no node is to blame."""

from dataclasses import dataclass, field

import numpy as np

from laggard.detectors import words
from laggard.detectors.arrays import Floats, Mask, largest, median, medians_by, no_floats
from laggard.detectors.context import Context, Loss, slowdown
from laggard.detectors.own_time import OwnTime
from laggard.detectors.samples import Sample
from laggard.schema.findings import Evidence, Finding

_KEPT_STEPS = 64
_MIN_STEPS = 8
# Less than this share of the step is not worth a finding.
_MIN_LOSS = 0.05
_MIN_PAUSE_LOSS = 0.02
# A pause stands far out of the noise, and is gone by the next step.
_PAUSE_SIGMAS, _MIN_PAUSE = 5.0, 0.08
_MIN_PAUSES, _MIN_PAUSED_HOSTS = 5, 3


@dataclass
class StepLoad:
    """What one step lost to each look-alike, in nanoseconds."""

    step: int
    step_ns: float
    stage_factor: float
    stage_rank: int
    stage_ns: float
    uneven_ns: float
    uneven_factor: float
    by_tokens: bool
    pause_ns: float = 0.0
    pause_is_gc: bool = False
    paused: list[int] = field(default_factory=list)


@dataclass
class Spell:
    key: str
    first_step: int
    started_ns: int | None
    loss: Loss


@dataclass
class Workload:
    loads: list[StepLoad] = field(default_factory=list)
    spells: dict[str, Spell] = field(default_factory=dict)
    high_before: Floats = field(default_factory=no_floats)

    def update(
        self, context: Context, sample: Sample, own: OwnTime, excess: Floats, noise: float, culprits: Mask
    ) -> None:
        actual = np.where(culprits, np.nan, own.actual)
        if np.isfinite(actual).sum() < 2:
            return
        layout = context.layout
        step_ns = sample.duration if sample.duration > 0 else largest(actual)
        stages = medians_by(actual, layout.role)
        heaviest = int(np.nanargmax(stages))
        usual = stages[layout.role]

        high = (excess > max(_PAUSE_SIGMAS * noise, _MIN_PAUSE)) & ~culprits
        before = self.high_before if self.high_before.size == high.size else np.zeros(high.size)
        self.high_before = high.astype(np.float16)
        paused = high & (before == 0) & ~(own.load > 1 + _MIN_LOSS)
        over = np.nan_to_num(actual - usual)
        worst = int(np.argmax(np.where(paused, 0, over)))
        load = StepLoad(
            step=sample.step,
            step_ns=step_ns,
            stage_factor=stages[heaviest] / median(np.delete(stages, heaviest)),
            stage_rank=int(np.argmax(layout.role == heaviest)),
            stage_ns=stages[heaviest] - float(np.nanmean(stages)),
            uneven_ns=0.0 if paused[worst] else float(over[worst]),
            uneven_factor=float(np.nan_to_num(actual[worst] / usual[worst], nan=1.0)),
            by_tokens=bool(own.load[worst] > 1 + _MIN_LOSS),
        )
        if paused.any():
            rank = int(np.argmax(np.where(paused, over, -np.inf)))
            load.pause_ns, load.pause_is_gc = float(over[rank]), bool(sample.gc[rank] > over[rank] / 2)
            load.paused = [rank]
        self.loads = [*self.loads[1 - _KEPT_STEPS :], load]
        if context.refresh:
            self.report(context, noise)

    def report(self, context: Context, noise: float, at_end: bool = False) -> None:
        if len(self.loads) < (2 if at_end else _MIN_STEPS):
            return
        step_ns = median(np.array([load.step_ns for load in self.loads]))
        judged = {
            "stage": self._stage(context, step_ns),
            "uneven": self._uneven(step_ns, noise),
            "pauses": self._pauses(context, step_ns),
        }
        for name, verdict in judged.items():
            spell = self.spells.get(name)
            if verdict is None:
                if spell:
                    context.ledger.resolve(self.spells.pop(name).key, context.step, context.now_ns)
                continue
            finding, lost_ns = verdict
            if spell is None:
                first = next(
                    (load.step for load in self.loads if load.paused or name != "pauses"), context.step
                )
                spell = Spell(
                    f"{name}/{context.step}", first, context.recent.start_of(first), Loss(first - 1)
                )
                self.spells[name] = spell
            spell.loss.add(context.step, lost_ns)
            finding.job_slowdown = slowdown(step_ns, lost_ns)
            finding.gpu_hours_lost = context.gpu_hours(spell.loss.total_ns)
            context.post(spell.key, finding, spell.first_step, spell.started_ns)

    def _bar(self, name: str, opening: float) -> float:
        """An open finding ends only well below where it began, so that it does not flicker."""
        return opening / 2 if name in self.spells else opening

    def _stage(self, context: Context, step_ns: float) -> tuple[Finding, float] | None:
        factor = median(np.array([load.stage_factor for load in self.loads]))
        if not factor - 1 >= self._bar("stage", context.config.min_stage_excess):
            return None
        rank = int(np.argmax(np.bincount([load.stage_rank for load in self.loads])))
        layout = context.layout
        ranks = np.flatnonzero((layout.role == layout.role[rank]) & _reporting(context)).tolist()
        finding = Finding(
            kind="stage_imbalance",
            cause="workload",
            factor=factor,
            summary=f"All of {layout.role_name(rank)} ({words.rank_list(ranks)}) has {factor:.2f}x the work of"
            " the other stages. No node is at fault.",
            evidence=Evidence(advice="Move layers from this stage to the others."),
        )
        return finding, median(np.array([load.stage_ns for load in self.loads]))

    def _uneven(self, step_ns: float, noise: float) -> tuple[Finding, float] | None:
        lost = np.array([min(load.uneven_ns, load.step_ns / 2) for load in self.loads])
        by_tokens = np.mean([load.by_tokens for load in self.loads]) >= 0.25
        lost_ns = float(lost.mean())
        # Without tokens to show it, the unevenness must move between ranks: healthy GPUs differ too.
        moving = (
            noise >= self._bar("uneven", 0.04)
            or np.mean(lost > 2 * np.quantile(lost, 0.1) + 0.1 * step_ns) > 0.2
        )
        if lost_ns < self._bar("uneven", _MIN_LOSS) * step_ns or not (by_tokens or moving):
            return None
        factor = float(np.mean([load.uneven_factor for load in self.loads]))
        why = "it has more tokens" if by_tokens else "which rank that is keeps changing"
        advice = "Pack or sort sequences, or balance the experts, so that ranks get equal work."
        finding = Finding(
            kind="work_imbalance",
            cause="workload" if by_tokens else "unknown",
            factor=factor,
            summary=f"Each step's busiest rank takes {factor:.2f}x its peers' time, and {why}. No node is at fault.",
            evidence=Evidence(
                advice=advice if by_tokens else f"Record `tokens` to see if it is the data. {advice}"
            ),
        )
        return finding, lost_ns

    def _pauses(self, context: Context, step_ns: float) -> tuple[Finding, float] | None:
        pauses = [load for load in self.loads if load.paused]
        ranks = sorted({rank for load in pauses for rank in load.paused})
        if len(pauses) < self._bar("pauses", _MIN_PAUSES) or len(ranks) < self._bar(
            "pauses", _MIN_PAUSED_HOSTS
        ):
            return None
        length_ns = median(np.array([load.pause_ns for load in pauses]))
        lost_ns = length_ns * len(pauses) / len(self.loads)
        if lost_ns < self._bar("pauses", _MIN_PAUSE_LOSS) * step_ns:
            return None
        is_gc = np.mean([load.pause_is_gc for load in pauses]) >= 0.5
        finding = Finding(
            kind="pauses",
            cause="gc" if is_gc else "unknown",
            summary=f"Ranks pause in turn for about {words.duration(length_ns)}"
            f"{' to collect garbage' if is_gc else ''}, in {len(pauses)} of the last {len(self.loads)} steps."
            " No node is at fault.",
            evidence=Evidence(
                facts=[f"The longest pause of a step fell on {words.rank_list(ranks)}."],
                advice="Turn automatic garbage collection off, and call gc.collect() on all ranks at the same step.",
            ),
        )
        return finding, lost_ns


def _reporting(context: Context) -> Mask:
    seen = np.isfinite(context.recent.own).any(axis=0)
    return np.pad(seen, (0, context.layout.size - seen.size))
