"""Fits the classifier: scikit-learn on labelled recordings, River on labels that come one at a time."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from river import linear_model, optim
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_predict

from laggard.detectors.model import BIAS, UNTRAINED, Model, Weights
from laggard.evaluation.cases import Case
from laggard.evaluation.parallel import over_cases
from laggard.evaluation.registry import DefaultDetector, named_detector
from laggard.evaluation.trial import runs_of
from laggard.schema.config import Config
from laggard.schema.findings import Cause
from laggard.schema.progress import OnProgress

_FOLDS = 5
_MIN_EXAMPLES = 30
_LEARNING_RATE = 0.05
# A fault shows in the longest window for a while after it has ended.
_AFTERGLOW_STEPS = 64
# Heat and clock are left out: alone, they mark a warm or slow-binned healthy GPU as often as a faulty one.
_ALARM_FEATURES = (
    *("margin", "height", "length", "chronic", "intermittent", "mates", "inferred", "whole_node"),
    *("sampled", "throttled", "power", "idle", "input"),
)
_CAUSE_FEATURES = ("heat", "clock", "power", "idle", "whole_node", "height")


@dataclass(frozen=True)
class Example:
    run: str
    features: dict[str, float]
    slow: bool
    cause: Cause | None = None


def examples_from(cases: Sequence[Case], config: Config, on_progress: OnProgress) -> list[Example]:
    found = over_cases(partial(_examples_of, config=config), cases, "Collecting examples", on_progress)
    return [example for examples in found for example in examples]


def _examples_of(case: Case, config: Config) -> list[Example]:
    examples = []
    for run in runs_of(case, [named_detector("default", config, UNTRAINED)], config):
        (detector,) = run.detectors
        assert isinstance(detector, DefaultDetector)
        faults, name = run.faults(case.truth), f"{case.name}/{run.buffer.job}/{run.buffer.attempt}"
        for frame in detector.candidates:
            for node, step, features in frame["node", "step", "features"].rows():
                truth = faults.get(node)
                begun = truth is not None and truth.kind == "rank_slow" and step >= (truth.first_step or 0)
                slow = begun and truth is not None and step <= (truth.last_step or step) + _AFTERGLOW_STEPS
                examples.append(
                    Example(name, json.loads(features), slow, truth.cause if truth and slow else None)
                )
    return examples


def enough_to_fit(examples: Sequence[Example]) -> bool:
    kinds = [[example for example in examples if example.slow == slow] for slow in (True, False)]
    return all(len(kind) >= _MIN_EXAMPLES and len({e.run for e in kind}) >= _FOLDS for kind in kinds)


def fit(examples: Sequence[Example], base: Model) -> Model:
    """Logistic regression, calibrated by Platt scaling (Platt, 1999) on folds that are grouped by job."""
    rows = np.array([[example.features[name] for name in _ALARM_FEATURES] for example in examples])
    slow = np.array([example.slow for example in examples])
    classifier = LogisticRegression(C=3, max_iter=1000)
    runs = [example.run for example in examples]
    held_out = cross_val_predict(
        classifier, rows, slow, groups=runs, cv=GroupKFold(_FOLDS), method="decision_function"
    )
    platt = LogisticRegression(C=100).fit(held_out[:, None], slow)
    classifier.fit(rows, slow)
    slope, shift = platt.coef_[0, 0], platt.intercept_[0]
    alarm = _weights(_ALARM_FEATURES, slope * classifier.coef_[0], slope * classifier.intercept_[0] + shift)
    return replace(base, alarm=alarm, causes=_fit_causes(examples) or base.causes)


def _fit_causes(examples: Sequence[Example]) -> dict[Cause, Weights]:
    """Multinomial logistic regression, on the faults whose GPUs were sampled.

    A slow GPU that no counter shows is labelled `unknown`.
    """
    shown = [e for e in examples if e.cause in ("thermal", "power", "cpu", "gpu") and e.features["sampled"]]
    causes = ["unknown" if example.cause == "gpu" else example.cause for example in shown]
    if len(set(causes)) < 3 or len(shown) < _MIN_EXAMPLES:
        return {}
    rows = [[example.features[name] for name in _CAUSE_FEATURES] for example in shown]
    classifier = LogisticRegression(C=10, max_iter=1000).fit(rows, causes)
    fitted = zip(classifier.classes_.tolist(), classifier.coef_, classifier.intercept_, strict=True)
    return {cause: _weights(_CAUSE_FEATURES, weights, bias) for cause, weights, bias in fitted}


def _weights(names: Sequence[str], weights: Sequence[float], bias: float) -> Weights:
    return {
        name: round(float(value), 4) for name, value in zip((BIAS, *names), (bias, *weights), strict=True)
    }


def learn(examples: Sequence[Example], base: Model) -> Model:
    """Online logistic regression from `base`: one small step of stochastic gradient descent per example."""
    learner = linear_model.LogisticRegression(optim.SGD(_LEARNING_RATE), intercept_lr=_LEARNING_RATE)
    # River starts from zero, so it learns a correction, given the base model's log odds as a fixed offset.
    correction = 0.0
    for example in examples:
        offset = base.log_odds(example.features)
        learner.intercept = correction + offset
        learner.learn_one({name: example.features.get(name, 0.0) for name in _ALARM_FEATURES}, example.slow)
        correction = learner.intercept - offset
    learned = {str(name): weight for name, weight in learner.weights.items()}
    names = sorted({*base.alarm, *learned} - {BIAS})
    weights = [base.alarm.get(name, 0.0) + learned.get(name, 0.0) for name in names]
    return replace(base, alarm=_weights(names, weights, base.alarm.get(BIAS, 0.0) + correction))
