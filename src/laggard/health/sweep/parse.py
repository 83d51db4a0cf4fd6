"""Finds measurements in a sweep's output or in nccl-tests logs, whatever else is printed around them."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from laggard.health.sweep import nccl_tests
from laggard.health.sweep.nccl_tests import NcclTestRun
from laggard.health.sweep.probe import FORMAT
from laggard.schema.errors import LaggardError
from laggard.schema.node_health import Measurement, SweepReadings
from laggard.schema.records import from_plain
from laggard.schema.text import NotText, read_text

_OBJECT = re.compile(r'\{\s*"format"')
_LARGEST_FILE_BYTES = 1 << 28


def read_files(paths: Iterable[Path]) -> SweepReadings:
    """A folder stands for the files under it."""
    total, paths = SweepReadings(), list(paths)
    dead: list[NcclTestRun] = []
    files = (file for path in paths for file in (sorted(path.rglob("*")) if path.is_dir() else [path]))
    for file in dict.fromkeys(file for file in files if not file.is_dir()):
        text = ""
        with suppress(NotText):
            text = read_text(file) if file.stat().st_size <= _LARGEST_FILE_BYTES else ""
        part = _parse(text, str(file), dead)
        total.measurements += part.measurements
        total.unfinished += part.unfinished
        total.notes += part.notes
    _add_dead_runs(total, dead)
    if not total.measurements and not total.unfinished:
        raise LaggardError(f"{', '.join(map(str, paths))}: no sweep results and no finished nccl-tests run")
    return total


def parse_measurements(text: str, source: str) -> SweepReadings:
    dead: list[NcclTestRun] = []
    found = _parse(text, source, dead)
    _add_dead_runs(found, dead)
    return found


def _add_dead_runs(readings: SweepReadings, dead: list[NcclTestRun]) -> None:
    """A dead run counts against its nodes only if like runs finished, as the launch may be wrong."""
    finished = list(readings.measurements)
    for run in dead:
        if like := next((one for one in finished if one.setup.startswith(run.scale)), None):
            nodes = tuple(dict.fromkeys(run.hosts))
            readings.measurements.append(replace(like, nodes=nodes, value=0, error=run.error))
        else:
            readings.unfinished += run.hosts


def _parse(text: str, source: str, dead: list[NcclTestRun]) -> SweepReadings:
    """Adds the runs that died of an error to `dead`."""
    found = SweepReadings()
    for start in _OBJECT.finditer(text):
        try:
            document, _ = json.JSONDecoder().raw_decode(text, start.start())
        except (ValueError, RecursionError):
            continue
        if "measurements" in document:
            found.measurements += _checked(document, source)
    for run in nccl_tests.runs(text):
        if run.finished and run.size:
            found.measurements.append(run.measurement(Path(source).name))
        elif run.error and run.hosts:
            dead.append(run)
            found.notes.append(f"{source}: a run of nccl-tests died: {run.error}")
        else:
            found.unfinished += run.hosts
            found.notes.append(f"{source}: a run of nccl-tests did not finish")
    if not found.measurements and not found.notes:
        found.notes.append(f"{source}: skipped, as it holds no sweep results")
    return found


def _checked(document: dict[str, Any], source: str) -> list[Measurement]:
    if document["format"] != FORMAT:
        raise LaggardError(
            f"{source}: sweep format {document['format']!r}; this Laggard reads format {FORMAT}"
        )
    try:
        return [from_plain(Measurement, row) for row in document["measurements"]]
    except (ValueError, TypeError):
        raise LaggardError(
            f"{source}: a measurement needs test, setup, nodes, device and a value from 0"
        ) from None
