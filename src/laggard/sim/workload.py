"""Each rank's own time on healthy hardware: its share of the model, the look-alikes, and noise."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from laggard.schema.truth import Truth
from laggard.sim.arrays import AR1Noise, Flags, Floats, Ints, stream
from laggard.sim.habits import Habits
from laggard.sim.layout import ParallelLayout
from laggard.sim.scenario import Scenario

_TAIL_FREEDOM = 4
_TAIL_LIMIT = 12
_DAY_S = 86_400
_EXPERT_MEMORY_STEPS = 8
# Attention grows faster than the sequence, so twice the time is less than twice the tokens.
_TOKENS_EXPONENT = 0.9
_INPUT_SHARE = 0.004
_LOGGING_SHARE = 0.002
_FIRST_STEP_EXTRA = 4.0


@dataclass
class Work:
    """Steps x ranks, unless said otherwise. Faults add to the times."""

    compute_s: Floats
    input_s: Floats
    gc_s: Floats
    saving_s: Floats
    chores_s: Floats
    """The part of `compute_s` that the host spends on a habit."""
    tokens: Ints
    wire_noise: Floats
    microbatch_shares: Floats
    """Steps x pipelines x microbatches; a pipeline's add up to 1."""
    batch_scale: Floats
    """Per step, as are the rest."""
    logging_s: Floats
    warming: Flags
    saving: Flags

    def volume(self, kind: str) -> Floats:
        """A column by step: activations grow with the batch, and gradients do not."""
        return self.batch_scale[:, None] ** (kind not in ("dp", "world"))


class WorkModel:
    def __init__(
        self, scenario: Scenario, layout: ParallelLayout, attempt: int, gpu_slowness: Floats
    ) -> None:
        spec = self._spec = layout.spec
        self._layout, self._noise = layout, scenario.noise
        self._gpus_per_node = scenario.cluster.gpus_per_node
        self._changes = sorted((scenario.step_at(c.step), c.scale) for c in spec.batch_changes)
        self.nominal_s = layout.rank_flops / (scenario.cluster.gpu_tflops * 1e12)
        self._steady_s = self.nominal_s * gpu_slowness
        if spec.pp > 1:
            self._steady_s[layout.stage == spec.pp - 1] *= spec.last_stage
        rng = partial(stream, scenario.seed, spec.name, attempt)
        self._jitter, self._spikes, self._input = rng("jitter"), rng("spikes"), rng("input")
        self._wire, self._shares, self._warmup = rng("wire"), rng("shares"), rng("warmup")
        self._hosts = AR1Noise(rng("hosts"), layout.world // self._gpus_per_node, self._noise.memory_steps)
        self._common = AR1Noise(rng("common"), 1, self._noise.memory_steps)
        self._lengths = AR1Noise(rng("lengths"), layout.dp, spec.skew_memory_steps)
        self._experts = AR1Noise(rng("experts"), spec.pp * spec.ep, _EXPERT_MEMORY_STEPS)
        self._habits = Habits(scenario, layout)
        self._gc_turn = rng("gc").integers(max(spec.gc_every, 1), size=layout.world)

    def draw(self, steps: Ints, since_start: Ints, started_s: float) -> Work:
        layout, spec, shape = self._layout, self._spec, (len(steps), self._layout.world)
        scale = np.ones(len(steps))
        for first_step, new_scale in self._changes:
            scale[steps >= first_step] = new_scale
        lengths = np.exp(spec.sequence_skew * self._lengths.draw(len(steps)))[:, layout.replica]
        habits = self._habits.draw(steps)
        lengths *= 1 + habits.work
        expert = layout.stage * spec.ep + layout.replica % spec.ep
        routed = np.exp(spec.expert_imbalance * self._experts.draw(len(steps)))[:, expert]
        compute_s = self._steady_s * scale[:, None] * lengths * routed * self._disturbance(shape)
        days = (started_s + since_start[:, None] * self.nominal_s) / _DAY_S
        compute_s *= 1 + self._noise.daily_drift / 2 * np.sin(2 * np.pi * days)

        warming = since_start < spec.warmup_steps
        compiling = _FIRST_STEP_EXTRA * 0.5 ** since_start[warming, None]
        compute_s[warming] *= 1 + compiling * self._warmup.uniform(0.6, 1.4, (warming.sum(), layout.world))

        gc_s, saving_s = np.zeros(shape), np.zeros(shape)
        if spec.gc_every:
            gc_s[(steps[:, None] + self._gc_turn) % spec.gc_every == 0] = spec.gc_pause_s
        saving = (steps + 1) % max(spec.checkpoint_every, 1) == 0 if spec.checkpoint_every else steps < 0
        saving_s[saving, 0] = spec.checkpoint_s

        shares = np.exp(
            spec.sequence_skew
            * self._shares.standard_normal((len(steps), layout.pipelines, spec.microbatches))
        )
        tokens = layout.rank_tokens * scale[:, None] * lengths ** (0 if spec.packed else _TOKENS_EXPONENT)
        usual_s = self._steady_s * scale[:, None]
        usual_input_s = self.nominal_s * _INPUT_SHARE * self._input.lognormal(0, 0.4, shape)
        return Work(
            compute_s=compute_s + usual_s * habits.host,
            input_s=usual_input_s + usual_s * habits.input,
            chores_s=usual_s * habits.host,
            gc_s=gc_s,
            saving_s=saving_s,
            tokens=tokens.astype(np.int64),
            wire_noise=1 + self._noise.wire * self._wire.standard_exponential(shape),
            microbatch_shares=shares / shares.sum(axis=2, keepdims=True),
            batch_scale=scale,
            logging_s=np.full(len(steps), self.nominal_s * _LOGGING_SHARE),
            warming=warming,
            saving=saving,
        )

    def _disturbance(self, shape: tuple[int, int]) -> Floats:
        """Heavy-tailed jitter per rank, AR(1) drift per host and per job, and rare spikes."""
        noise = self._noise
        tails = self._jitter.standard_t(_TAIL_FREEDOM, shape).clip(-_TAIL_LIMIT / 4, _TAIL_LIMIT)
        unit = np.sqrt((_TAIL_FREEDOM - 2) / _TAIL_FREEDOM)
        hosts = np.repeat(self._hosts.draw(shape[0]), self._gpus_per_node, axis=1)
        factor: Floats = np.exp(
            noise.jitter * unit * tails + noise.host * hosts + noise.job * self._common.draw(shape[0])
        )
        chance = self._spikes.random(shape)
        hit = chance < noise.spike_rate
        # Inverse transform sampling: given a hit, chance / rate is uniform, so its log is exponential.
        factor[hit] *= 1 - noise.spike_size * np.log(chance[hit] / noise.spike_rate)
        return factor

    def look_alikes(self, attempt: int) -> list[Truth]:
        spec = self._spec
        about = partial(Truth, job=spec.name, attempt=attempt)
        truths = list(self._habits.truths(attempt))
        if spec.last_stage > 1:
            truths.append(about(kind="stage_imbalance", cause="workload", factor=spec.last_stage))
        if spec.sequence_skew or spec.expert_imbalance:
            truths.append(about(kind="work_imbalance", cause="workload"))
        if spec.gc_every:
            truths.append(about(kind="pauses", cause="gc"))
        return truths
