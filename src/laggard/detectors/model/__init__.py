"""The classifier, as data: decision trees and regression weights in a JSON file. Loading one runs no code."""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cache, cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
from pydantic import TypeAdapter, ValidationError

from laggard.detectors.model.kinds import kinds_of
from laggard.detectors.model.trees import Forest, forest_of
from laggard.detectors.stats.arrays import Floats
from laggard.schema.errors import LaggardError
from laggard.schema.findings import Cause

FORMAT = 2
DEFAULT_PATH = Path(__file__).parent / "default.json"
BIAS = "bias"
_MAX_BYTES = 1 << 20

Weights = dict[str, float]
Harmless = Literal["workload", "burst", "noise"]

# The model that was shipped in format 1. Others of that format are read as differences from it.
_FORMAT_1_THRESHOLD = 0.9
_FORMAT_1_ALARM = {
    "bias": -0.0507,
    "margin": 7.8914,
    "height": 2.058,
    "length": 0.7065,
    "chronic": -1.5989,
    "intermittent": -0.0147,
    "mates": 0.1375,
    "inferred": -0.0597,
    "whole_node": -1.8233,
    "sampled": -1.2209,
    "throttled": 5.2846,
    "power": 4.8529,
    "idle": 5.5121,
    "input": 1.8066,
}


@dataclass(frozen=True)
class Model:
    """Classifies in two stages: fault or not, and if not, workload, burst or noise."""

    name: str
    alarm: Weights
    """What labels have taught, added to the trees' log odds: weights of features, and of `kinds_of`."""
    threshold: float
    """The probability of a fault from which a node is blamed."""
    causes: dict[Cause, Weights]
    trained_on: str = ""
    harmless: dict[Harmless, Weights] = field(default_factory=dict)
    trees: list[str] = field(default_factory=list)

    @cached_property
    def forest(self) -> Forest:
        return forest_of(tuple(self.trees))

    def log_odds(self, features: Mapping[str, Floats]) -> Floats:
        """Of a fault, for each candidate."""
        odds: Floats = self.forest.sums(features, len(features["margin"])) + dot(self.alarm, features)
        return odds + [self.alarm.get(kind, 0.0) for kind in kinds_of(features)] if self.alarm else odds

    def if_harmless(self, features: Mapping[str, Floats]) -> dict[Harmless, Floats]:
        """Each other class's probability, given no fault, by multinomial logistic regression."""
        zeros, weights = np.zeros(len(features["margin"])), self.harmless or {"noise": {}}
        scores = {name: zeros + dot(each, features) for name, each in weights.items()}
        total = np.logaddexp.reduce(list(scores.values()))
        return {
            name: np.exp(scores[name] - total) if name in scores else zeros for name in get_args(Harmless)
        }

    def likeliest(self, causes: Iterable[Cause], features: Mapping[str, float]) -> Cause:
        """The best of `causes` by multinomial logistic regression. One that the model lacks comes last."""
        return max(
            causes,
            key=lambda c: dot(self.causes[c], features) if c in self.causes else -math.inf,
            default="unknown",
        )

    def renamed(self, stem: str) -> "Model":
        """The name ends with a hash of the contents, so two different models never share one."""
        digest = hashlib.sha256(json.dumps(asdict(replace(self, name=""))).encode()).hexdigest()
        return replace(self, name=f"{stem}-{digest[:8]}")

    def text(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=1) + "\n"


def dot(weights: Weights, features: Mapping[str, Any]) -> Any:
    """Of one candidate's features, or of arrays of them."""
    terms = (weight * features[name] for name, weight in weights.items() if name in features)
    return weights.get(BIAS, 0.0) + sum(terms)


def expit(log_odds: Floats | float) -> Floats:
    return np.asarray(np.exp(-np.logaddexp(0, -log_odds)))


def logit(probability: float) -> float:
    return math.log(probability / (1 - probability))


# The statistical test alone: the probability is 0.5 where the statistic just reaches its critical value.
UNTRAINED = Model("untrained", {"margin": 10.0}, 0.5, {})


def from_format_1(old: Model) -> Model:
    """The shipped model, moved as far as `old` had moved from the model that was shipped with it.

    Format 1 had no trees. Its weights relied on rules that had ruled out a job's habits beforehand.
    """
    shipped, names = _default(), _FORMAT_1_ALARM | old.alarm
    moved = {name: round(old.alarm.get(name, 0.0) - _FORMAT_1_ALARM.get(name, 0.0), 4) for name in names}
    moved[BIAS] = round(moved[BIAS] + logit(_FORMAT_1_THRESHOLD) - logit(old.threshold), 4)
    alarm = {name: weight for name, weight in moved.items() if weight}
    return replace(shipped, name=old.name, alarm=alarm, causes=old.causes, trained_on=old.trained_on)


def load_model(path: str | PathLike[str] | None) -> Model:
    return _default() if path is None else _read(Path(path))


@cache
def _default() -> Model:
    return _read(DEFAULT_PATH)


def _read(path: Path) -> Model:
    try:
        with path.open("rb") as file:
            fields = json.loads(file.read(_MAX_BYTES))
    except OSError as error:
        raise LaggardError(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError):
        raise LaggardError(f"{path}: not a Laggard model, which is a small JSON file") from None
    if not isinstance(fields, dict) or not isinstance(fields.get("format"), int):
        raise LaggardError(f"{path}: not a Laggard model: it has no format version")
    if fields["format"] > FORMAT:
        raise LaggardError(f"{path}: the model has format {fields['format']}; upgrade Laggard to use it")
    try:
        model = TypeAdapter(Model).validate_python(fields)
        forest_of(tuple(model.trees))
    except ValidationError as error:
        problem = error.errors()[0]
        raise LaggardError(f"{path}: {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
    except ValueError as error:
        raise LaggardError(f"{path}: {error}") from None
    every = (model.alarm, *model.causes.values(), *model.harmless.values())
    finite = all(math.isfinite(weight) for weights in every for weight in weights.values())
    if not finite or not 0 < model.threshold < 1:
        raise LaggardError(f"{path}: weights must be finite, and the threshold between 0 and 1")
    return from_format_1(model) if fields["format"] < FORMAT else model
