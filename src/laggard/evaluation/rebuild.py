"""Rebuilds the shipped model and the baselines' tunings: `python -m laggard.evaluation.rebuild`.

Only the suite's `train` and `tune` parts are used. No real recording is.
"""

import json
import sys
from dataclasses import asdict, replace
from functools import partial

import numpy as np
import polars as pl

from laggard.detectors.model import DEFAULT_PATH, UNTRAINED, Model
from laggard.evaluation.baselines import BASELINES
from laggard.evaluation.baselines.base import Tuning
from laggard.evaluation.cases import suite_cases
from laggard.evaluation.metrics import fnr_at
from laggard.evaluation.parallel import over_cases
from laggard.evaluation.registry import TUNINGS_PATH, NamedDetector
from laggard.evaluation.training import examples_from, fit
from laggard.evaluation.trial import score_case
from laggard.schema.config import Config
from laggard.schema.progress import no_progress

_BASELINE_FPR = 0.002
_BLOCK_STEPS = (5, 10, 20)
# One wrong drain costs more than one late finding, so the threshold is never below these odds.
_MIN_THRESHOLD = 0.9


def build_model() -> Model:
    config = Config()
    model = fit(examples_from(suite_cases(1, "train"), config, no_progress), UNTRAINED)
    healthy = [e for e in examples_from(suite_cases(1, "tune"), config, no_progress) if not e.slow]
    # Just over every false candidate of the tuning jobs but the worst one's.
    worst = sorted(
        {
            e.run: model.probability(e.features)
            for e in sorted(healthy, key=lambda e: model.probability(e.features))
        }.values()
    )
    threshold = float(np.clip(np.ceil(worst[-2] * 1000) / 1000, _MIN_THRESHOLD, 0.99))
    return replace(model, name="default-1", threshold=threshold, trained_on="emulated suite 1")


def tune_baselines() -> dict[str, Tuning]:
    """For each, per stage: the block length and threshold that miss least at an FPR of 0.2%."""
    named_detectors = [
        NamedDetector(f"{name} {steps}", partial(baseline, Tuning(0, steps, per_stage=True)))
        for name, baseline in BASELINES.items()
        for steps in _BLOCK_STEPS
    ]
    work = partial(score_case, named_detectors=named_detectors, config=Config())
    nodes = pl.concat(over_cases(work, suite_cases(1, "train"), "Tuning", no_progress))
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
        DEFAULT_PATH.write_text(build_model().text(), encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1:])
