"""Decides who says where a step ends: the script, its framework or its optimizer."""

import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Any

from laggard.recorder.attempt import RecordedAttempt
from laggard.recorder.errors import guarded

# More than a GAN's critic takes between two steps of its generator.
TAKEOVER_STEPS = 10


class StepSource(IntEnum):
    """Each may drive those below it, as Trainer drives DeepSpeed. The highest that has spoken counts."""

    OPTIMIZER = 0
    ENGINE = 1
    TRAINER = 2
    SCRIPT = 3


class LeadOptimizer:
    """Of several optimizers, the first to step marks the steps, until it falls out of use."""

    def __init__(self) -> None:
        self._lead: weakref.ref[Any] | None = None
        self._steps_since: Counter[int] = Counter()

    def may_lead(self, optimizer: Any) -> bool:
        lead = self._lead and self._lead()
        return lead is None or lead is optimizer

    def leads(self, optimizer: Any) -> bool:
        """Call it once for each step of each optimizer."""
        self._steps_since[id(optimizer)] += 1
        if not self.may_lead(optimizer) and self._steps_since[id(optimizer)] <= TAKEOVER_STEPS:
            return False
        self._lead = weakref.ref(optimizer)
        self._steps_since.clear()
        return True


class StepMarks:
    def __init__(self, attempt: Callable[[], RecordedAttempt], restart: Callable[[], object]) -> None:
        self.attempt, self._restart = attempt, restart
        self._source = StepSource.OPTIMIZER
        self._lead = LeadOptimizer()
        self._tokens = 0

    def script_stepped(self, tokens: Any) -> None:
        first_call, self._source = self._source != StepSource.SCRIPT, StepSource.SCRIPT
        # This step has been ended already, before we knew that the script would do it.
        if not (first_call and self.attempt().steps.count):
            self.attempt().end_step(None if tokens is None else _token_count(tokens))

    def optimizer_stepped(self, optimizer: Any) -> None:
        if self._source == StepSource.OPTIMIZER and self._lead.leads(optimizer):
            self._end_step()

    def counter_reads(self, source: StepSource, number: int) -> None:
        """A framework has finished `number` steps. Call it before its optimizer runs, and again after."""
        if source < self._source:
            return
        if source == self._source and number == self.attempt().steps.number + 1:
            self._end_step()
            return
        if source > self._source:
            self._source, self._tokens = source, 0
        self.resume_at(source, number)

    def resume_at(self, source: StepSource, number: int) -> None:
        if source != self._source:
            return
        steps = self.attempt().steps
        # Training again from an earlier step would repeat the numbers of rows that are already written.
        if steps.count and number < steps.number:
            self._restart()
        self.attempt().steps.number = number

    def release(self, source: StepSource) -> None:
        """The framework's training loop is over, and the script may go on with one of its own."""
        if source == self._source:
            self._source = StepSource.OPTIMIZER

    def add_batch(self, source: StepSource, batch: Any) -> None:
        if source == self._source and self.attempt().steps.phases.current != "eval":
            self._tokens += _tokens_in(batch)

    def evaluating(self, source: StepSource) -> None:
        steps = self.attempt().steps
        # Models are also put in evaluation mode as they are loaded.
        if source == self._source and steps.count:
            steps.phases.evaluate_until_step_ends()

    def _end_step(self) -> None:
        tokens, self._tokens = self._tokens, 0
        self.attempt().end_step(tokens or None)


def _tokens_in(batch: Any) -> int:
    """From the shape alone, so that a batch on the GPU is not waited for. Padding is work too."""
    if isinstance(batch, Mapping):
        ids = batch.get("input_ids", batch.get("tokens"))
        return int(ids.numel()) if hasattr(ids, "numel") else 0
    if isinstance(batch, list | tuple):
        return _tokens_in(batch[0]) if batch else 0
    is_token_ids = getattr(batch, "ndim", 0) == 2 and str(batch.dtype) in ("torch.int64", "torch.int32")
    return int(batch.numel()) if is_token_ids else 0


@guarded("count tokens")
def _token_count(tokens: Any) -> int:
    if getattr(tokens, "is_cuda", False):
        raise TypeError("reading a tensor on the GPU would synchronise; pass an int")
    return int(tokens)
