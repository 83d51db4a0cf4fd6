"""Writes an emulation into a folder as it runs: Parquet files, then the ground truth."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import polars as pl

from laggard.schema.errors import LaggardError
from laggard.schema.progress import OnProgress, no_progress
from laggard.schema.tables import FORMAT, TABLES, Batch
from laggard.schema.truth import TRUTH_FILE, write_truth
from laggard.sim.emulation import Emulation

MANAGED_DB = "managed.duckdb"
"""What the detectors and the policy of a managed emulation stored."""
_MARK = {"laggard.format": str(FORMAT), "laggard.source": "emulator"}
_UNFINISHED = ".laggard-unfinished"
_ROWS_PER_FLUSH = 1_000_000


def record(
    emulation: Emulation,
    folder: Path,
    on_progress: OnProgress = no_progress,
    batches: Iterator[Batch] | None = None,
) -> dict[str, int]:
    """Returns the rows written to each table. `batches`, if given, drives the emulation."""
    _clear(folder)
    written: Counter[str] = Counter()
    waiting: defaultdict[str, list[pl.DataFrame]] = defaultdict(list)
    jobs, part, waiting_rows = emulation.jobs.values(), 0, 0
    for batch in batches or emulation.batches():
        waiting[batch.table].append(batch.rows)
        written[batch.table] += len(batch.rows)
        waiting_rows += len(batch.rows)
        if waiting_rows >= _ROWS_PER_FLUSH:
            _flush(waiting, folder, part)
            part, waiting_rows = part + 1, 0
        on_progress("Emulating", sum(job.step for job in jobs), len(jobs) * emulation.scenario.steps)
    _flush(waiting, folder, part)
    write_truth(folder / TRUTH_FILE, emulation.truth())
    return {table: written[table] for table in TABLES if written[table]}


def _flush(waiting: dict[str, list[pl.DataFrame]], folder: Path, part: int) -> None:
    """A file is renamed once complete, so that the folder can be followed, or a run interrupted."""
    for table, frames in waiting.items():
        pl.concat(frames).write_parquet(folder / _UNFINISHED, compression="lz4", metadata=_MARK)
        (folder / _UNFINISHED).replace(folder / f"{table}-{part:06}.parquet")
    waiting.clear()


def _clear(folder: Path) -> None:
    """Removes an earlier emulation. Any other file is someone's data, which must not be lost or mixed in."""
    if folder.exists() and not folder.is_dir():
        raise LaggardError(f"{folder}: is a file; give a new or empty folder")
    folder.mkdir(parents=True, exist_ok=True)
    present = set(folder.iterdir())
    ours = set(filter(_is_emulated, present))
    beside = [TRUTH_FILE] if ours else []
    ours |= {folder / name for name in (_UNFINISHED, MANAGED_DB, f"{MANAGED_DB}.wal", *beside)}
    if foreign := sorted(present - ours):
        raise LaggardError(
            f"{folder}: holds {foreign[0].name}, which no emulation wrote; give a new or empty folder"
        )
    # The truth goes first, since it is known as ours only beside our tables.
    for path in sorted(present, key=lambda path: path.name != TRUTH_FILE):
        path.unlink()


def _is_emulated(path: Path) -> bool:
    if path.suffix != ".parquet" or not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return _MARK.items() <= pl.read_parquet_metadata(file).items()
    except (OSError, pl.exceptions.PolarsError):
        return False
