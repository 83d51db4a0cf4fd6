"""Adapts a model to one cluster's labels with River, and scores that by progressive validation."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from laggard.detectors.model import BIAS, Model, Weights, expit, logit
from laggard.detectors.model.kinds import kinds_of
from laggard.detectors.stats.arrays import Floats

_LEARNING_RATE = 0.5
# The bias moves every kind of slowdown, as a change of threshold would, so it learns more slowly.
_BIAS_INPUT = 0.2


@dataclass(frozen=True)
class Labelled:
    """A candidate, and what a sweep, an operator or a recording's truth said of its node."""

    features: Mapping[str, float]
    faulty: bool
    score: float = 0.5
    """The probability that it was given at the time."""


@dataclass(frozen=True)
class Correction:
    """An adapted model, as the server passes it to the workers."""

    base: str
    name: str
    alarm: Weights

    def applied_to(self, model: Model) -> Model:
        """A worker that was given another model than the server keeps it."""
        return replace(model, name=self.name, alarm=self.alarm) if model.name == self.base else model


@dataclass
class Errors:
    false_alarms: int = 0
    misses: int = 0
    log_loss: float = 0.0

    def add(self, log_odds: float, faulty: bool, threshold: float) -> None:
        blamed = log_odds >= logit(threshold)
        self.false_alarms += blamed and not faulty
        self.misses += faulty and not blamed
        self.log_loss += float(np.logaddexp(0, -log_odds if faulty else log_odds))


@dataclass
class Adapted:
    """With its progressive validation: each label is predicted before it is learned."""

    model: Model
    labels: int = 0
    before: Errors = field(default_factory=Errors)
    """Of the base model."""
    after: Errors = field(default_factory=Errors)

    @property
    def helps(self) -> bool:
        return self.after.log_loss <= self.before.log_loss

    def text(self) -> str:
        return (
            f"on {self.labels} labels, each predicted before it was learned, false alarms went from"
            f" {self.before.false_alarms} to {self.after.false_alarms}, and misses from {self.before.misses}"
            f" to {self.after.misses}; the log loss went from {self.before.log_loss:.1f}"
            f" to {self.after.log_loss:.1f}"
        )


def adapt(base: Model, examples: Sequence[Labelled]) -> Adapted:
    """Online logistic regression, with the base model's log odds as an offset: one step of SGD a label."""
    from river import linear_model, optim

    learner = linear_model.LogisticRegression(optim.SGD(_LEARNING_RATE), intercept_lr=0)
    adapted = Adapted(base, len(examples))
    for example in examples:
        features = {name: np.array([value]) for name, value in example.features.items()}
        kind: dict[Hashable, float] = {kinds_of(features)[0]: 1, BIAS: _BIAS_INPUT}
        learner.intercept = offset = _base_log_odds(base, features, example.score)
        learned = sum(learner.weights.get(name, 0.0) * value for name, value in kind.items())
        adapted.before.add(offset, example.faulty, base.threshold)
        adapted.after.add(offset + learned, example.faulty, base.threshold)
        learner.learn_one(kind, example.faulty)
    moved = {
        str(name): weight * _BIAS_INPUT if name == BIAS else weight
        for name, weight in learner.weights.items()
    }
    adapted.model = replace(base, alarm=_added(base.alarm, moved))
    return adapted


def _base_log_odds(base: Model, features: Mapping[str, Floats], score: float) -> float:
    """A candidate that an earlier release stored lacks the features that the trees need."""
    if base.forest.features.keys() <= features.keys():
        return float(base.log_odds(features)[0])
    return logit(float(np.clip(score, expit(-7), expit(7))))


def _added(weights: Weights, more: Weights) -> Weights:
    sums = {name: round(weights.get(name, 0.0) + more.get(name, 0.0), 4) for name in sorted(weights | more)}
    return {name: weight for name, weight in sums.items() if weight}
