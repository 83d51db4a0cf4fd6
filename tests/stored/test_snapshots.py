"""A job's saved state, taken in mid-run in each format, loads whole and carries on."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from laggard.pipeline import Pipeline, snapshot
from laggard.pipeline.upgrades import Saved
from laggard.schema.findings import Finding
from laggard.schema.records import from_plain
from laggard.schema.results import Results
from tests.stored.released import (
    FORMAT_2,
    RELEASE_1,
    assert_holds,
    following_batches,
    lasting,
    latest,
    read_json,
)

CASES = sorted((RELEASE_1 / "snapshots").iterdir())
each_case = pytest.mark.parametrize(
    "case", [*CASES, *sorted((FORMAT_2 / "snapshots").iterdir())], ids=lambda case: case.name
)

# Release 1 also reported these, and they match no injected fault. A later release need not repeat them.
DOUBTFUL = {"no-steps": "pauses", "slow-nic-recovers": "hardware_warning"}


def plain(value):
    if isinstance(value, Saved):
        return {value.tag: plain(value.fields)}
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    if isinstance(value, pl.DataFrame):
        return {column.name: repr(column.to_list()) for column in value}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        by_tag = {item.tag: item.fields for item in value if isinstance(item, Saved)}
        if len(by_tag) == len(value) > 1:  # The detectors, which may gain members or change order.
            return plain(by_tag)
        return [plain(item) for item in value]
    return "NaN" if value != value else value


@each_case
def test_every_saved_value_is_loaded(case):
    """Only an upgrade step may drop or change one."""
    data, pipeline = (case / "state.zip").read_bytes(), Pipeline()
    pipeline.restore("llm", data)
    assert_holds(plain(snapshot.read(pipeline.snapshot("llm"))), plain(snapshot.read(data)))


@each_case
def test_a_job_carries_on_with_no_finding_lost_or_doubled(case):
    expected, pipeline = read_json(case / "findings.json"), Pipeline()
    pipeline.restore("llm", (case / "state.zip").read_bytes())
    results = Results(findings=[from_plain(Finding, one) for one in expected["before"]])
    for batch in following_batches(case):
        pipeline.feed(batch)
        if batch.table in ("steps", "progress", "events"):
            results.extend(pipeline.flush())
    results.extend(pipeline.finish())
    jobs = {job.attempt: job for job in results.jobs}

    def sure(found):
        return lasting(one for one in found if one["kind"] != DOUBTFUL.get(case.name))

    assert sure(latest(results.findings)) == sure(expected["after"])
    assert [(job.attempt, job.ranks, job.nodes, job.steps) for _, job in sorted(jobs.items())] == [
        (job["attempt"], job["ranks"], job["nodes"], job["steps"]) for job in expected["jobs"]
    ]


def test_the_snapshots_hold_every_class_and_field_that_release_1_saved():
    fields = set()

    def note(stored):
        if "class" in stored and "fields" in stored:
            fields.update((stored["class"], name) for name in stored["fields"])
        return stored

    for case in CASES:
        with zipfile.ZipFile(case / "state.zip") as archive:
            json.loads(archive.read("state.json"), object_hook=note)
    assert (len({tag for tag, _ in fields}), len(fields)) == (45, 289)


_WITH_ADDED_COLUMNS = """
import sys, polars, pytest
from laggard.schema.tables import TABLES
for table in TABLES.values():
    table.columns["added_later"] = polars.Int64()
sys.exit(pytest.main(sys.argv[1:]))
"""


def test_stored_state_and_messages_survive_an_added_telemetry_column():
    """In a process of its own, because modules read the tables as they are imported."""
    chosen = "no-steps or hang-begins or slow-gpu-begins or crash or test_kafka_messages"
    arguments = [str(Path(__file__).parent), "-q", "--tb=short", "-p", "no:cacheprovider", "-k", chosen]
    ran = subprocess.run(
        [sys.executable, "-c", _WITH_ADDED_COLUMNS, *arguments], capture_output=True, text=True, check=False
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
