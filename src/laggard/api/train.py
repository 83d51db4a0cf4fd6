"""Makes the next model version from labelled recordings, or from the labels in a database."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from laggard.detectors.model import Model, load_model
from laggard.detectors.model.online import Adapted, Labelled, adapt
from laggard.evaluation.cases import recorded_cases
from laggard.evaluation.examples import examples_from
from laggard.evaluation.training import as_labels, enough_to_fit, fit
from laggard.schema.config import load_config
from laggard.schema.errors import LaggardError
from laggard.schema.progress import OnProgress
from laggard.store import Store
from laggard.store.labels import labelled_candidates


@dataclass(frozen=True)
class Trained:
    model: Model
    slow: int
    healthy: int
    refitted: bool
    """From scratch; otherwise there were few examples, and the base model was moved towards them."""
    adapted: Adapted
    """What the labels that came one at a time changed."""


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
    examples = examples_from(recorded_cases(paths), load_config(config), on_progress).candidates
    recorded = as_labels(examples, base) if examples.height else []
    labelled = [] if db is None else _labelled(db)
    if not recorded and not labelled:
        raise LaggardError("nothing to learn from: no labelled node's timing ever stood out from its peers'")
    refitted = bool(recorded) and enough_to_fit(examples)
    adapted = adapt(fit(examples, base), labelled) if refitted else adapt(base, recorded + labelled)
    trained_on = f"{base.name}, then {len(recorded)} recorded and {len(labelled)} labelled examples"
    model = replace(adapted.model, trained_on=trained_on).renamed("custom")
    # Jobs and findings refer to a model by name, so a model file is never overwritten with another.
    if out.exists() and out.read_bytes() != model.text().encode():
        raise LaggardError(f"{out}: exists, and a model is never changed; give the new version another name")
    out.write_text(model.text(), encoding="utf-8")
    slow = sum(example.faulty for example in recorded + labelled)
    return Trained(model, slow, len(recorded + labelled) - slow, refitted, adapted)


def _labelled(db: Path) -> list[Labelled]:
    with Store.open(db, read_only=True) as store:
        return [Labelled(*row) for row in labelled_candidates(store)]
