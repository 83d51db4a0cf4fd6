"""Rebuilds the shipped model and the baselines' tunings: `python -m laggard.evaluation.rebuild`.

Only suite 2's `train` and `tune` parts are used. No real recording is.
"""

import json
import math
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial

from laggard.detectors.model import DEFAULT_PATH, UNTRAINED, Model, expit
from laggard.evaluation.baselines import BASELINES
from laggard.evaluation.baselines.base import Tuning
from laggard.evaluation.cases import suite_cases
from laggard.evaluation.examples import Examples, examples_from
from laggard.evaluation.metrics import fnr_at
from laggard.evaluation.parallel import over_cases
from laggard.evaluation.registry import TUNINGS_PATH, NamedDetector
from laggard.evaluation.training import fit, strongest
from laggard.evaluation.trial import Scores, score_case
from laggard.schema.config import Config
from laggard.schema.progress import no_progress

# Under the target of 0.1%, since a threshold that is chosen on a few false alarms is uncertain.
_MODEL_FPR = 0.0008
_BASELINE_FPR = 0.002
_BASELINE_JOBS = 120
_BLOCK_STEPS = (10, 20, 40)


def build_model(train: Examples, tune: Examples, left_out: Sequence[str] = ()) -> Model:
    model = fit(train.candidates, UNTRAINED, left_out)
    false = strongest(tune.candidates, model).filter(faulty=False)["log_odds"]
    allowed = int(_MODEL_FPR * tune.healthy_nodes)
    threshold = math.ceil(1000 * expit(false[allowed])) / 1000
    return replace(model, name="default-2", threshold=threshold, trained_on="emulated suite 2")


def tune_baselines() -> dict[str, Tuning]:
    """For each, per stage: the block length and threshold that miss least at an FPR of 0.2%."""
    named_detectors = [
        NamedDetector(f"{name} {steps}", partial(baseline, Tuning(0, steps, per_stage=True)), built_in=True)
        for name, baseline in BASELINES.items()
        for steps in _BLOCK_STEPS
    ]
    work = partial(score_case, named_detectors=named_detectors, config=Config())
    nodes = Scores.joined(
        over_cases(work, suite_cases(2, "tune", _BASELINE_JOBS), "Tuning", no_progress)
    ).nodes
    tunings = {}
    for name in BASELINES:
        tried = {
            steps: fnr_at(nodes.filter(detector=f"{name} {steps}"), _BASELINE_FPR) for steps in _BLOCK_STEPS
        }
        steps = min(tried, key=lambda steps: tried[steps][0])
        tunings[name] = Tuning(round(tried[steps][1] + 5e-5, 4), steps, per_stage=True)
    return tunings


def main(parts: list[str]) -> None:
    if "baselines" in parts or not parts:
        tunings = {name: asdict(tuning) for name, tuning in tune_baselines().items()}
        TUNINGS_PATH.write_text(json.dumps(tunings, indent=1) + "\n", encoding="utf-8")
    if "model" in parts or not parts:
        train, tune = (
            examples_from(suite_cases(2, part), Config(), no_progress) for part in ("train", "tune")
        )
        DEFAULT_PATH.write_text(build_model(train, tune).text(), encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1:])
