"""The papers' experiments on the emulator.

Each module here whose name has no leading underscore is a study, with `run(quick, on_progress) -> Study`.
"""

import pkgutil
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from laggard.schema.errors import LaggardError
from laggard.schema.progress import OnProgress, no_progress

if TYPE_CHECKING:
    from laggard.evaluation.studies._report import Study


def study_names() -> list[str]:
    """Found without importing them, so that `--help` stays quick."""
    return sorted(found.name for found in pkgutil.iter_modules(__path__) if not found.name.startswith("_"))


def run_study(
    name: str, quick: bool = False, on_progress: OnProgress = no_progress, history: Path | None = None
) -> "Study":
    if name not in study_names():
        raise LaggardError(f"there is no study '{name}'; there are {', '.join(study_names())}")
    if history and name != "c4d":
        raise LaggardError("only `study c4d` takes --history")
    study: Study = import_module(f"{__name__}.{name}").run(quick, on_progress, *filter(None, [history]))
    return study
