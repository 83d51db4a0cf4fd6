"""The classifier, as data: logistic regression weights in a JSON file. Loading one runs no code."""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cache
from os import PathLike
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from laggard.schema.errors import LaggardError
from laggard.schema.findings import Cause

FORMAT = 1
DEFAULT_PATH = Path(__file__).parent / "models" / "default.json"
BIAS = "bias"
_MAX_BYTES = 1 << 20

Weights = dict[str, float]


@dataclass(frozen=True)
class Model:
    name: str
    alarm: Weights
    """Give the calibrated log odds that a candidate's node is slow."""
    threshold: float
    causes: dict[Cause, Weights]
    trained_on: str = ""
    adapts: bool = True
    """Whether counters are scored against each job's own scatter, or against fixed scales."""

    def log_odds(self, features: Mapping[str, float]) -> float:
        return _dot(self.alarm, features)

    def probability(self, features: Mapping[str, float]) -> float:
        return 1 / (1 + math.exp(-max(self.log_odds(features), -50)))

    def likeliest(self, causes: Iterable[Cause], features: Mapping[str, float]) -> Cause:
        """The best of `causes` by multinomial logistic regression. One that the model lacks comes last."""
        return max(
            causes,
            key=lambda c: _dot(self.causes[c], features) if c in self.causes else -math.inf,
            default="unknown",
        )

    def renamed(self, stem: str) -> "Model":
        """The name ends with a hash of the contents, so two different models never share one."""
        digest = hashlib.sha256(json.dumps(asdict(replace(self, name=""))).encode()).hexdigest()
        return replace(self, name=f"{stem}-{digest[:8]}")

    def text(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=1) + "\n"


def _dot(weights: Weights, features: Mapping[str, float]) -> float:
    return weights.get(BIAS, 0.0) + sum(weights.get(name, 0.0) * value for name, value in features.items())


# The statistical test alone: the probability is 0.5 where the statistic just reaches its threshold.
UNTRAINED = Model("untrained", {"margin": 10.0}, 0.5, {})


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
    except ValidationError as error:
        problem = error.errors()[0]
        raise LaggardError(f"{path}: {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
    numbers = [
        *model.alarm.values(),
        *(value for weights in model.causes.values() for value in weights.values()),
    ]
    if not all(map(math.isfinite, numbers)) or not 0 < model.threshold < 1:
        raise LaggardError(f"{path}: weights must be finite, and the threshold between 0 and 1")
    return model
