"""What gets scored: a job of the suite, or a folder of telemetry with its ground truth."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from laggard.evaluation import suites
from laggard.ingest import read_logs
from laggard.schema.errors import LaggardError
from laggard.schema.progress import OnProgress
from laggard.schema.tables import Batch
from laggard.schema.truth import TRUTH_FILE, Truth, read_truth
from laggard.sim import Emulation, load_scenario
from laggard.sim.recording import record


class Case(Protocol):
    name: str
    truth: list[Truth]
    """Complete once the batches have been read."""

    def batches(self) -> Iterator[Batch]: ...


@dataclass
class SuiteCase:
    suite: int
    part: str
    seed: int
    name: str = "suite"
    truth: list[Truth] = field(default_factory=list)

    def emulation(self) -> Emulation:
        return Emulation(load_scenario(suites.scenario(self.suite, self.part, self.seed)))

    def batches(self) -> Iterator[Batch]:
        emulation = self.emulation()
        yield from emulation.batches()
        self.truth = emulation.truth()


@dataclass
class RecordedCase:
    name: str
    truth: list[Truth]

    def batches(self) -> Iterator[Batch]:
        with read_logs([Path(self.name)]) as logs:
            yield from logs.batches()


def suite_cases(suite: int, part: str, jobs: int | None = None) -> list[Case]:
    return [SuiteCase(suite, part, seed) for seed in suites.seeds(suite, part, jobs)]


def recorded_cases(paths: Sequence[Path]) -> list[Case]:
    """Each folder that holds a truth file is one recording."""
    files: list[Path] = []
    for path in paths:
        if not path.is_dir():
            raise LaggardError(f"{path}: no such folder")
        found = [path / TRUTH_FILE] if (path / TRUTH_FILE).is_file() else sorted(path.rglob(TRUTH_FILE))
        if not found:
            raise LaggardError(f"{path}: holds no {TRUTH_FILE}; an empty one says that all nodes are healthy")
        files += found
    return [RecordedCase(str(file.parent), read_truth(file)) for file in dict.fromkeys(files)]


def write_suite(suite: int, part: str, jobs: int | None, folder: Path, on_progress: OnProgress) -> int:
    """One recording per job, and a manifest from which each can be made again."""
    seeds = suites.seeds(suite, part, jobs)
    for done, seed in enumerate(seeds, 1):
        record(SuiteCase(suite, part, seed).emulation(), folder / f"{part}-{seed}")
        on_progress("Emulating", done, len(seeds))
    runs = [
        {"folder": f"{part}-{seed}", "seed": seed, "scenario": suites.scenario(suite, part, seed)}
        for seed in seeds
    ]
    manifest = {"format": 1, "suite": suite, "part": part, "runs": runs}
    (folder / "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")
    return len(seeds)
