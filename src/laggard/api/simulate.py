"""Runs the emulator into a folder."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from laggard.schema.config import Config, load_config
from laggard.schema.errors import LaggardError
from laggard.schema.node_health import Entry
from laggard.schema.plans import Plan
from laggard.schema.progress import OnProgress, no_progress
from laggard.schema.tables import Batch
from laggard.schema.truth import Truth
from laggard.sim import Emulation, Scenario, load_scenario
from laggard.sim.recording import MANAGED_DB, record

if TYPE_CHECKING:
    from laggard.service.managed.pace import JobPace


@dataclass(frozen=True)
class Recording:
    """An emulation on disk. It can be given wherever its folder can."""

    path: Path
    gpus: int
    seconds: float
    """Emulated."""
    rows: dict[str, int]
    truth: list[Truth]
    db: Path | None = None
    """Of a managed run, as are the rest: what its detectors and policy stored."""
    log: list[Entry] = field(default_factory=list)
    paces: "list[JobPace]" = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Why a slow node was still in its job at the end."""

    def __fspath__(self) -> str:
        return str(self.path)


def simulate(
    scenario: str | PathLike[str] | Mapping[str, Any],
    out: str | PathLike[str],
    *,
    seed: int | None = None,
    nodes: int | None = None,
    steps: int | None = None,
    plan: Plan | str | PathLike[str] | None = None,
    managed: bool = False,
    config: str | PathLike[str] | None = None,
) -> Recording:
    """Writes a scenario's telemetry and `truth.jsonl` into the folder `out`.

    `scenario` is a built-in name, a TOML file, or a dict with a file's keys. `out` must be new, empty, or
    an earlier emulation, which is replaced. Raises `LaggardError` otherwise, and for a bad scenario.

    With `plan`, from `laggard.plan` or a file of `laggard plan --json`, connections take its paths.
    With `managed`, the detectors, the health policy and the planner look after the cluster, as `config` says.
    """
    if config is not None and not managed:
        raise LaggardError("config goes with managed=True")
    chosen = load_scenario(scenario, seed, nodes, steps).following(plan)
    return run_managed(chosen, Path(out), load_config(config)) if managed else run_scenario(chosen, Path(out))


def run_scenario(scenario: Scenario, out: Path, on_progress: OnProgress = no_progress) -> Recording:
    return _record(Emulation(scenario), out, on_progress)


def run_managed(
    scenario: Scenario,
    out: Path,
    config: Config,
    on_progress: OnProgress = no_progress,
    db: Path | None = None,
) -> Recording:
    """`db` must not exist. By default it is in `out`."""
    # The detectors and DuckDB take a while to load.
    from laggard.service.managed.cluster import ManagedCluster, with_default_spares
    from laggard.service.managed.in_process import managed_batches
    from laggard.service.managed.pace import paces
    from laggard.service.managed.unmended import unmended
    from laggard.store import Store, health

    cluster, db = ManagedCluster(Emulation(with_default_spares(scenario))), db or out / MANAGED_DB
    recording = _record(cluster.emulation, out, on_progress, managed_batches(cluster, config, db))
    with Store.open(db, read_only=True) as store:
        log = [entry for entry in health.entries_after(store, 0).values() if entry.event != "past"]
        notes = unmended(store, scenario, config.policy)
        return replace(recording, db=db, log=log, paces=paces(store), notes=notes)


def _record(
    emulation: Emulation, out: Path, on_progress: OnProgress, batches: Iterator[Batch] | None = None
) -> Recording:
    rows = record(emulation, out, on_progress, batches)
    gpus = sum(job.layout.world for job in emulation.jobs.values())
    return Recording(out, gpus, emulation.now_s, rows, emulation.truth())
