"""Makes the next model version from labelled recordings, or from the labels in a database."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from laggard.detectors.model import Model, load_model
from laggard.evaluation.cases import recorded_cases
from laggard.evaluation.training import Example, enough_to_fit, examples_from, fit, learn
from laggard.schema.config import load_config
from laggard.schema.errors import LaggardError
from laggard.schema.progress import OnProgress
from laggard.store import Store
from laggard.store.evaluations import labelled_candidates


@dataclass(frozen=True)
class Trained:
    model: Model
    slow: int
    healthy: int
    refitted: bool
    """From scratch; otherwise there were few examples, and the base model was moved towards them."""


def train(
    paths: Sequence[Path],
    db: Path | None,
    out: Path,
    config: Path | None,
    base_path: Path | None,
    on_progress: OnProgress,
) -> Trained:
    if not paths and db is None:
        raise LaggardError("give recordings that hold a truth.jsonl, or --db to learn from its labels")
    base = load_model(base_path)
    recorded = examples_from(recorded_cases(paths), load_config(config), on_progress) if paths else []
    labelled = [] if db is None else _labelled(db)
    if not recorded and not labelled:
        raise LaggardError("nothing to learn from: no labelled node's timing ever stood out from its peers'")
    refitted = enough_to_fit(recorded)
    model = fit(recorded, base) if refitted else learn(recorded, base)
    examples = [*recorded, *labelled]
    trained_on = f"{base.name}, then {len(recorded)} recorded and {len(labelled)} labelled examples"
    model = replace(learn(labelled, model), trained_on=trained_on).renamed("custom")
    # Jobs and findings refer to a model by name, so a model file is never overwritten with another.
    if out.exists() and out.read_bytes() != model.text().encode():
        raise LaggardError(f"{out}: exists, and a model is never changed; give the new version another name")
    out.write_text(model.text(), encoding="utf-8")
    slow = sum(example.slow for example in examples)
    return Trained(model, slow, len(examples) - slow, refitted)


def _labelled(db: Path) -> list[Example]:
    with Store.open(db, read_only=True) as store:
        rows = labelled_candidates(store)["job", "features", "healthy"].rows()
    return [Example(job, json.loads(features), not healthy) for job, features, healthy in rows]
