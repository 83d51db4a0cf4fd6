"""Runs the emulator into a folder."""

from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from laggard.schema.progress import OnProgress, no_progress
from laggard.schema.truth import Truth
from laggard.sim import Emulation, Scenario, load_scenario
from laggard.sim.recording import record


@dataclass(frozen=True)
class Recording:
    """An emulation on disk. It can be given wherever its folder can."""

    path: Path
    gpus: int
    seconds: float
    """Emulated."""
    rows: dict[str, int]
    truth: list[Truth]

    def __fspath__(self) -> str:
        return str(self.path)


def simulate(
    scenario: str | PathLike[str] | Mapping[str, Any],
    out: str | PathLike[str],
    *,
    seed: int | None = None,
    nodes: int | None = None,
    steps: int | None = None,
) -> Recording:
    """Writes a scenario's telemetry and `truth.jsonl` into the folder `out`.

    `scenario` is a built-in name, a TOML file, or a dict with a file's keys. `out` must be new, empty, or
    an earlier emulation, which is replaced. Raises `LaggardError` otherwise, and for a bad scenario.
    """
    return run_scenario(load_scenario(scenario, seed, nodes, steps), Path(out))


def run_scenario(scenario: Scenario, out: Path, on_progress: OnProgress = no_progress) -> Recording:
    emulation = Emulation(scenario)
    rows = record(emulation, out, on_progress)
    gpus = sum(job.layout.world for job in emulation.jobs.values())
    return Recording(out, gpus, emulation.now_s, rows, emulation.truth())
