"""Reading the stored files, and the part of a finding that must outlast any change to the detectors."""

import base64
import gzip
import json
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import polars as pl

from laggard.schema.records import latest_revisions
from laggard.schema.tables import Batch

RELEASE_1 = Path(__file__).parent / "1"
FORMAT_2 = Path(__file__).parent / "2"

_LASTING = ("job", "attempt", "kind", "status", "ranks", "first_step")


def read_json(path):
    data = path.read_bytes()
    return json.loads(gzip.decompress(data) if path.suffix == ".gz" else data)


def lasting(findings):
    """By id. Withdrawn findings are left out: which of them are raised at all is the detectors' choice."""
    return {
        one["id"]: {name: one[name] for name in _LASTING} for one in findings if one["status"] != "withdrawn"
    }


def latest(findings):
    """As the store keeps them, so a revision that starts again from 1 is not seen."""
    return [asdict(one) for one in latest_revisions(findings)]


def assert_holds(now, stored, path=""):
    """Every stored value is in `now`, which may have more keys."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert key in now, f"{path}/{key} is gone"
            assert_holds(now[key], value, f"{path}/{key}")
    elif isinstance(stored, list):
        assert len(now) == len(stored), path
        for index, (one, value) in enumerate(zip(now, stored, strict=True)):
            assert_holds(one, value, f"{path}/{index}")
    else:
        assert now == stored, path


def following_batches(folder):
    """The rows after a snapshot, in the batches and the order in which they came."""
    numbered = {
        number: Batch.of(path.stem, rows)
        for path in folder.glob("*.parquet")
        for (number,), rows in pl.read_parquet(path).partition_by("batch", as_dict=True).items()
    }
    return [numbered[number] for number in sorted(numbered)]


def kafka_records(topic):
    def raw(text):
        return None if text is None else base64.b64decode(text)

    lines = gzip.decompress((RELEASE_1 / "kafka" / f"{topic}.jsonl.gz").read_bytes()).splitlines()
    records = [SimpleNamespace(**json.loads(line)) for line in lines]
    for one in records:
        one.key, one.value = raw(one.key), raw(one.value)
        one.headers = [(name, raw(value)) for name, value in one.headers]
    return records


def unpacked_database(folder, release=RELEASE_1):
    db = folder / "results.duckdb"
    db.write_bytes(gzip.decompress((release / "database" / "whole.duckdb.gz").read_bytes()))
    return db


def stored_rows(table):
    """The database's rows as they were written, with every value as text."""
    dump = read_json(RELEASE_1 / "database" / "rows.json.gz")[table]
    return [dict(zip(dump["columns"], row, strict=True)) for row in dump["rows"]]


def moved(positions, folder):
    """Saved file positions, for a copy of the recorder's folder."""
    paths = {name: folder.joinpath(*Path(name).parts[-2:]) for name in positions}
    return {str(path): positions[name] | {"inode": path.stat().st_ino} for name, path in paths.items()}
