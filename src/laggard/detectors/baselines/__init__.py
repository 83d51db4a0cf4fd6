"""Other tools' rules, written again from their descriptions. None is the original code."""

from laggard.detectors.baselines.base import Baseline
from laggard.detectors.baselines.greyhound import GreyhoundStyle
from laggard.detectors.baselines.guard import GuardStyle
from laggard.detectors.baselines.nvidia import NvidiaStyle
from laggard.detectors.baselines.outliers import HalfSpaceTrees, IsolationForest
from laggard.detectors.baselines.traceml import TraceMLStyle

BASELINES: dict[str, type[Baseline]] = {
    "nvidia-style": NvidiaStyle,
    "traceml-style": TraceMLStyle,
    "greyhound-style": GreyhoundStyle,
    "guard-style": GuardStyle,
    "half-space-trees": HalfSpaceTrees,
    "isolation-forest": IsolationForest,
}
