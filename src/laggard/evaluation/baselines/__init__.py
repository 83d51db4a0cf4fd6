"""Other tools' rules, written again from their descriptions. None is the original code."""

from laggard.evaluation.baselines.base import Baseline
from laggard.evaluation.baselines.greyhound import GreyhoundStyle
from laggard.evaluation.baselines.guard import GuardStyle
from laggard.evaluation.baselines.nvidia import NvidiaStyle
from laggard.evaluation.baselines.outliers import HalfSpaceTrees, IsolationForest
from laggard.evaluation.baselines.robust_z import RobustZ
from laggard.evaluation.baselines.traceml import TraceMLStyle

BASELINES: dict[str, type[Baseline]] = {
    "robust-z": RobustZ,
    "nvidia-style": NvidiaStyle,
    "traceml-style": TraceMLStyle,
    "greyhound-style": GreyhoundStyle,
    "guard-style": GuardStyle,
    "half-space-trees": HalfSpaceTrees,
    "isolation-forest": IsolationForest,
}
