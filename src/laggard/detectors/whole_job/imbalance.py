"""The look-alikes: a heavy stage, uneven work and pauses. They slow the job, and no node is to blame."""

from dataclasses import dataclass, field, replace

import numpy as np

from laggard.detectors import wording
from laggard.detectors.context import Context
from laggard.detectors.contract import JobDetector, Step
from laggard.detectors.stats.arrays import Floats, largest, median, medians_by, no_floats, zeroed
from laggard.detectors.whatif.prices import Loss
from laggard.detectors.whatif.steps import not_long
from laggard.detectors.whatif.uneven import MIN_PAUSE, imbalance_losses
from laggard.schema.findings import Evidence, Finding

_KEPT_STEPS = 64
_MIN_STEPS, _MIN_UNEVEN_STEPS = 8, 16
# Less than this share of the step is not worth a finding.
_MIN_LOSS = 0.05
_MIN_PAUSE_LOSS = 0.02
# A pause stands far out of the noise, and is gone by the next step.
_PAUSE_SIGMAS = 5.0
_MIN_PAUSES, _MIN_PAUSED_HOSTS = 5, 3
# Per rank and step. Rarer hiccups are the tail of the noise, which a large job meets in every step.
_MIN_PAUSE_RATE = 0.002


@dataclass
class StepLoad:
    """The signs of each look-alike in one step. Times are nanoseconds."""

    step: int
    step_ns: float
    stage_factor: float
    stage_rank: int
    uneven_ns: float
    uneven_factor: float
    by_tokens: bool
    busiest_host: int
    pause_ns: float = 0.0
    pause_is_gc: bool = False
    paused: list[int] = field(default_factory=list)
    paused_share: float = 0.0


@dataclass
class ImbalanceEpisode:
    key: str
    first_step: int
    found_step: int
    started_ns: int | None
    loss: Loss


@dataclass
class ImbalanceDetector(JobDetector):
    loads: list[StepLoad] = field(default_factory=list)
    episodes: dict[str, ImbalanceEpisode] = field(default_factory=dict)
    lost_ns: float = 0.0
    """Over all its findings, but for those that were withdrawn."""
    high_before: Floats = field(default_factory=no_floats)

    def update(self, context: Context, step: Step) -> None:
        sample, own, compared = step.sample, step.own, context.compared
        excess, noise, culprits = compared.excess, compared.noise, compared.culprits
        for onset in compared.onsets:
            self._discount(context, onset)
        if not excess.size:
            return
        actual = np.where(culprits, np.nan, own.actual)
        if np.isfinite(actual).sum() < 2:
            return
        layout = context.layout
        step_ns = sample.duration if sample.duration > 0 else largest(actual)
        stages = medians_by(actual, layout.role)
        heaviest = int(np.fmax(stages, -np.inf).argmax())
        usual = stages[layout.role]

        high = (excess > max(_PAUSE_SIGMAS * noise, MIN_PAUSE)) & ~culprits
        before = self.high_before if self.high_before.size == high.size else np.zeros(high.size)
        self.high_before = high.astype(np.float16)
        paused = high & (before == 0) & ~(own.load > 1 + _MIN_LOSS)
        over = zeroed(actual - usual)
        worst = int(np.where(paused, 0, over).argmax())
        # Inferred own times of different stages differ by whatever waits went unrecorded.
        comparable = own.measured or "pp" in layout.kinds
        is_known = usual[worst] > 0 and not np.isnan(actual[worst])
        load = StepLoad(
            step=sample.step,
            step_ns=step_ns,
            stage_factor=stages[heaviest] / median(np.sort(stages[np.isfinite(stages)])[:-1])
            if comparable
            else np.nan,
            stage_rank=int((layout.role == heaviest).argmax()),
            uneven_ns=0.0 if paused[worst] else float(over[worst]),
            uneven_factor=float(actual[worst] / usual[worst]) if is_known else 1.0,
            by_tokens=bool(own.load[worst] > 1 + _MIN_LOSS),
            busiest_host=int(layout.host[worst]),
        )
        if paused.any():
            rank = int(np.argmax(np.where(paused, over, -np.inf)))
            load.pause_ns, load.pause_is_gc = float(over[rank]), bool(sample.gc[rank] > over[rank] / 2)
            load.paused, load.paused_share = [rank], float(paused.sum() / np.isfinite(actual).sum())
        self.loads = [*self.loads[1 - _KEPT_STEPS :], load]

    def _discount(self, context: Context, since_step: int) -> None:
        """A culprit has been found: what it did until then was no look-alike."""
        self.loads = [
            replace(load, uneven_ns=0.0, paused=[]) if load.step >= since_step else load
            for load in self.loads
        ]
        for name in ("uneven", "pauses"):
            if name in self.episodes and self.episodes[name].found_step >= since_step:
                episode = self.episodes.pop(name)
                self.lost_ns -= episode.loss.total_ns
                context.findings.withdraw(episode.key, context.now_ns)

    def refresh(self, context: Context) -> None:
        self._report(context, _MIN_STEPS)

    def finish(self, context: Context) -> None:
        self._report(context, 2)

    def _report(self, context: Context, min_steps: int) -> None:
        if len(self.loads) < min_steps:
            return
        step_ns = median(np.array([load.step_ns for load in self.loads]))
        found = {
            "stage": self._stage(context),
            "uneven": self._uneven(context, step_ns, context.compared.heavy),
            "pauses": self._pauses(context, step_ns),
        }
        for name, finding in found.items():
            if finding is None and name in self.episodes:
                context.findings.resolve(self.episodes.pop(name).key, context.step, context.now_ns)
            elif finding is not None and name not in self.episodes:
                first = self._first_step(name)
                key, started_ns = f"{name}/{context.step}", context.recent.start_of(first)
                self.episodes[name] = ImbalanceEpisode(key, first, context.step, started_ns, Loss(first - 1))
        self._price(context)
        for name, episode in self.episodes.items():
            if finding := found[name]:
                finding.job_slowdown = episode.loss.slowdown
                finding.gpu_hours_lost = context.gpu_hours(episode.loss.total_ns)
                finding.summary = context.acquitting(finding.summary)
                context.post(episode.key, finding, episode.first_step, episode.started_ns)

    def _price(self, context: Context) -> None:
        timed = context.what_if.timed
        slots = timed.slots()
        if not (self.episodes and slots.size and timed.own.shape[1]):
            return
        losses, even_ns = imbalance_losses(
            timed, context.layout, slots, self.episodes, context.compared.culprits
        )
        steps, ordinary = timed.steps[slots], not_long(timed.step_ns[slots])
        for name, episode in self.episodes.items():
            lost_ns = np.where(ordinary, losses[name], 0)
            self.lost_ns += episode.loss.add(steps, lost_ns)
            if (during := ordinary & (steps >= episode.first_step)).any():
                episode.loss.slowdown = 1 + max(float(lost_ns[during].sum() / even_ns[during].sum()), 0.0)

    def _first_step(self, name: str) -> int:
        """The step from which the look-alike's cost is most above its average before."""
        costs = [
            bool(load.paused) if name == "pauses" else load.uneven_ns / load.step_ns for load in self.loads
        ]
        if name == "stage":
            return self.loads[0].step
        return self.loads[int(np.argmin(np.cumsum([0, *(costs - np.mean(costs) / 2)])[:-1]))].step

    def _threshold(self, name: str, opening: float) -> float:
        """Hysteresis: an open finding ends only well below where it began, so that it does not flap."""
        return opening / 2 if name in self.episodes else opening

    def _stage(self, context: Context) -> Finding | None:
        factor = median(np.array([load.stage_factor for load in self.loads]))
        if not factor - 1 >= self._threshold("stage", context.config.min_stage_excess):
            return None
        rank = int(np.argmax(np.bincount([load.stage_rank for load in self.loads])))
        layout = context.layout
        ranks = np.flatnonzero(
            (layout.role == layout.role[rank]) & context.recent.reporting(layout.size)
        ).tolist()
        return Finding(
            kind="stage_imbalance",
            cause="workload",
            factor=factor,
            summary=f"All of {layout.role_name(rank)} ({wording.rank_list(ranks)}) has {factor:.2f}x"
            " the work of the other stages.",
            evidence=Evidence(advice="Move layers from this stage to the others."),
        )

    def _uneven(self, context: Context, step_ns: float, heavy: list[int]) -> Finding | None:
        # Warm-up and checkpoints make a few steps far longer, and say nothing about the work.
        loads = [load for load in self.loads if load.step_ns < 2 * step_ns]
        if len(loads) < _MIN_UNEVEN_STEPS:
            return None
        shares = np.array([load.uneven_ns / load.step_ns for load in loads])
        lost_ns = float(np.mean(np.minimum(shares, np.quantile(shares, 0.75)))) * step_ns
        by_tokens = np.mean([load.by_tokens for load in loads]) >= 0.25
        # Without tokens to show it, the unevenness must be large and move about: healthy GPUs differ too.
        hosts = [load.busiest_host for load, share in zip(loads, shares, strict=True) if share >= _MIN_LOSS]
        moving = len(set(hosts)) > 1 and np.bincount(hosts).max() <= 0.75 * len(hosts)
        threshold = self._threshold("uneven", _MIN_LOSS if by_tokens or heavy else 2 * _MIN_LOSS)
        if lost_ns < threshold * step_ns or not (by_tokens or moving or heavy):
            return None
        factor = median(np.array([load.uneven_factor for load in loads]))
        why = "it has more tokens" if by_tokens else "which rank that is keeps changing"
        if heavy and not by_tokens:
            why = f"lately that is {wording.rank_list(heavy)}, like one replica or one stage"
        advice = "Pack or sort sequences, or balance the experts, so that ranks get equal work."
        if not context.layout.knows_roles:
            advice += " It may be a heavy pipeline stage: give `role` in `ranks`, or `groups`, to tell."
        return Finding(
            kind="work_imbalance",
            cause="workload" if by_tokens or heavy else "unknown",
            factor=factor,
            summary=f"Each step's busiest rank takes {factor:.2f}x its peers' time, and {why}.",
            evidence=Evidence(
                advice=advice if by_tokens else f"Record `tokens` to see if it is the data. {advice}"
            ),
        )

    def _pauses(self, context: Context, step_ns: float) -> Finding | None:
        pauses = [load for load in self.loads if load.paused]
        ranks = sorted({rank for load in pauses for rank in load.paused})
        if len(pauses) < self._threshold("pauses", _MIN_PAUSES) or len(ranks) < self._threshold(
            "pauses", _MIN_PAUSED_HOSTS
        ):
            return None
        length_ns = median(np.array([load.pause_ns for load in pauses]))
        lost_ns = length_ns * len(pauses) / len(self.loads)
        if lost_ns < self._threshold("pauses", _MIN_PAUSE_LOSS) * step_ns:
            return None
        is_gc = np.mean([load.pause_is_gc for load in pauses]) >= 0.5
        rate = sum(load.paused_share for load in pauses) / len(self.loads)
        if not is_gc and rate < self._threshold("pauses", _MIN_PAUSE_RATE):
            return None
        return Finding(
            kind="pauses",
            cause="gc" if is_gc else "unknown",
            summary=f"Ranks pause in turn for about {wording.duration(length_ns)}"
            f"{' to collect garbage' if is_gc else ''},"
            f" in {len(pauses)} of the last {len(self.loads)} steps.",
            evidence=Evidence(
                facts=[f"The longest pause of a step fell on {wording.rank_list(ranks)}."],
                advice="Turn automatic garbage collection off,"
                " and call gc.collect() on all ranks at the same step.",
            ),
        )
