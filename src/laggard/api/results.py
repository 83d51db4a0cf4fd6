"""Results as polars frames, from a replay, a database or a server."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from os import PathLike
from pathlib import Path

import polars as pl
import polars.selectors as cs

from laggard.schema.findings import InputReport
from laggard.schema.queries import Report, ResultSource, Selection
from laggard.schema.records import findings_frame, jobs_frame
from laggard.schema.results import RESULT_TABLES

# What a spreadsheet may take for the start of a formula.
_FORMULA = r"^(\s*[=+\-@]|[\t\r])"


class Diagnosis:
    """Verdicts, findings and summaries. All attributes but `input` are polars frames."""

    def __init__(self, report: Report, load_frame: Callable[[str], pl.DataFrame]) -> None:
        self.jobs: pl.DataFrame = jobs_frame(report.jobs)
        self.findings: pl.DataFrame = findings_frame(report.findings)
        self.input: InputReport = report.input
        self._load_frame = load_frame

    @cached_property
    def placements(self) -> pl.DataFrame:
        """Where each rank ran."""
        return self._load_frame("placements")

    @cached_property
    def step_times(self) -> pl.DataFrame:
        """The median rank's time for each step, and the parts of the step."""
        return self._load_frame("step_times")

    @cached_property
    def rank_windows(self) -> pl.DataFrame:
        """Each rank's own and waiting time per step, as means over a window of steps."""
        return self._load_frame("rank_windows")

    @cached_property
    def rank_means(self) -> pl.DataFrame:
        """Each rank's own time per step, and that over its peers', as means over the attempt."""
        return self._load_frame("rank_means")

    @cached_property
    def node_scores(self) -> pl.DataFrame:
        """The model's probability that a node is slow, for each window in which it was a candidate."""
        return self._load_frame("node_scores")

    @cached_property
    def traffic(self) -> pl.DataFrame:
        """The bytes per step on each connection between nodes."""
        return self._load_frame("traffic")

    @cached_property
    def exchanges(self) -> pl.DataFrame:
        """The connections of each group or pair, and how strongly a finding says that it slowed."""
        return self._load_frame("exchanges")

    @cached_property
    def settings(self) -> pl.DataFrame:
        """Versions and settings, of the job (rank -1) and of its nodes' first ranks."""
        return self._load_frame("settings")

    @cached_property
    def functions(self) -> pl.DataFrame:
        """How many stack samples of the training steps were in each function."""
        return self._load_frame("functions")

    def __repr__(self) -> str:
        return f"Diagnosis(jobs={self.jobs.height}, findings={self.findings.height})"


def open_results(db: str | PathLike[str] = "laggard.duckdb", *, url: str | None = None) -> Diagnosis:
    """The results in a database, or in the server at `url`.

    The summaries are read on first use. The database is not held open, so a server can start on it meanwhile.
    """
    path = Path(db).absolute()

    def load_frame(table: str) -> pl.DataFrame:
        with result_source(path, url) as source:
            return source.frame(table)

    with result_source(Path(db), url) as source:
        return Diagnosis(source.report(Selection()), load_frame)


@contextmanager
def result_source(db: Path, url: str | None) -> Iterator[ResultSource]:
    from laggard.service.client import server_for

    if server := server_for(db, url):
        yield server
    else:
        from laggard.store import Store

        with Store.open(db, read_only=True) as store:
            yield store


def export(results: Diagnosis, folder: Path, file_format: str) -> dict[Path, int]:
    """Writes one file per table, and returns the number of rows in each."""
    folder.mkdir(parents=True, exist_ok=True)
    written = {}
    for table in ("jobs", "findings", *RESULT_TABLES):
        frame: pl.DataFrame = getattr(results, table)
        path = folder / f"{table}.{file_format}"
        write_frame(frame, path)
        written[path] = frame.height
    return written


def write_frame(frame: pl.DataFrame, path: Path) -> None:
    """As Parquet, JSON Lines or CSV, by the name's ending."""
    with path.open("wb") as file:
        if path.suffix == ".parquet":
            frame.write_parquet(file)
        elif path.suffix == ".jsonl":
            frame.write_ndjson(file)
        else:
            _for_spreadsheets(frame).write_csv(file)


def _for_spreadsheets(frame: pl.DataFrame) -> pl.DataFrame:
    frame = frame.unnest(cs.struct(), separator="_")
    lists = [name for name, dtype in frame.schema.items() if isinstance(dtype, pl.List)]
    flat = frame.with_columns(pl.col(name).cast(pl.List(pl.String)).list.join(" ") for name in lists)
    return flat.with_columns(pl.col(pl.String).str.replace(_FORMULA, "'${1}"))
