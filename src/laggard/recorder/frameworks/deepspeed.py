"""DeepSpeed. Steps are numbered by `global_steps`: ZeRO calls its optimizer several times in each."""

from typing import Any

import torch

from laggard.recorder.frameworks.hooks import Hooks
from laggard.recorder.marks import LeadOptimizer, StepSource

_ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine"
_SETTINGS = """
    zero_optimization_stage zero_cpu_offload zero_overlap_comm zero_reduce_bucket_size bfloat16_enabled
    fp16_enabled train_micro_batch_size_per_gpu gradient_accumulation_steps wall_clock_breakdown
"""


def attach(hooks: Hooks) -> None:
    marks, source = hooks.marks, StepSource.ENGINE
    # Reinforcement learning has several engines, each with a counter of its own.
    engines = LeadOptimizer()

    def is_trained(engine: Any) -> bool:
        return engine.optimizer is not None and engines.may_lead(engine)

    def before_step(engine: Any, /, *_: Any, **__: Any) -> None:
        if engines.leads(engine):
            if not marks.attempt().steps.count:
                hooks.record_settings("deepspeed", engine, _SETTINGS)
            marks.counter_reads(source, engine.global_steps)

    def after_step(engine: Any, /, *_: Any, **__: Any) -> None:
        if engines.may_lead(engine):
            marks.counter_reads(source, engine.global_steps)

    def before_forward(engine: Any, /, *inputs: Any, **named: Any) -> None:
        if is_trained(engine) and torch.is_grad_enabled():
            marks.counter_reads(source, engine.global_steps)
            marks.add_batch(source, inputs or named)

    def on_eval(engine: Any) -> None:
        if is_trained(engine):
            marks.evaluating(source)

    if hooks.watch(f"{_ENGINE}._take_model_step", before_step, after_step):
        hooks.watch(f"{_ENGINE}.forward", before_forward)
    hooks.watch(f"{_ENGINE}.eval", on_eval)
    hooks.label("checkpoint", f"{_ENGINE}.save_checkpoint", f"{_ENGINE}.save_16bit_model")
