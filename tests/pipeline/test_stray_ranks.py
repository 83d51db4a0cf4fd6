"""One damaged rank must not size the detectors' arrays."""

import tracemalloc

import numpy as np
import polars as pl
import pytest

import laggard
from laggard.pipeline import Pipeline
from laggard.schema.config import Config
from laggard.schema.tables import Batch
from laggard.service.worker.jobs import JobPipelines
from tests.detectors.toy import EPOCH_NS, Job, Outcome, batches


def tables_of(stated):
    job = Job(ranks=8, steps=16, per_node=2)
    job.own[6:, 5] *= 1.6
    start = pl.DataFrame({"time_ns": EPOCH_NS, "event": "started", "world_size": 8})
    transfers = job.transfers(lambda *_: 1, hops=(1,))
    return ({"events": start} if stated else {}) | job.tables() | {"transfers": transfers}


def with_strays(tables, rank):
    columns = {"ranks": "rank", "groups": "rank", "steps": "rank", "collectives": "rank"}
    return tables | {
        table: pl.concat([tables[table].tail(1).with_columns(**{column: np.int64(rank)}), tables[table]])
        for table, column in (columns | {"transfers": "dst_rank"}).items()
    }


def test_a_replay_rejects_them_and_finds_what_it_would_have(tmp_path):
    found = []
    for name, tables in {"clean": tables_of(False), "stray": with_strays(tables_of(False), 10**6)}.items():
        (tmp_path / name).mkdir()
        for table, rows in tables.items():
            rows.write_parquet(tmp_path / name / f"{table}.parquet")
        found.append(laggard.replay(tmp_path / name, job="llm"))
    clean, stray = found
    assert stray.findings.equals(clean.findings) and stray.jobs.equals(clean.jobs)
    assert clean.findings["ranks"].to_list() == [[5]]
    assert (stray.input.rows, stray.input.rejected_rows) == (clean.input.rows, 5)
    assert "llm were rejected: their rank is far beyond" in stray.input.notes[0]


@pytest.mark.parametrize(("stated", "rank"), [(False, 10**6), (True, 5000)])
def test_a_worker_rejects_them_in_little_memory_even_across_a_checkpoint(stated, rank):
    *first, steps = batches(with_strays(tables_of(stated), rank))
    jobs = JobPipelines(Config(), None, {})
    tracemalloc.start()
    for batch in first:
        jobs.feed(batch)
    jobs.detect()
    jobs = JobPipelines(Config(), None, jobs.checkpoint()[0])
    jobs.feed(steps)
    jobs.detect()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    outcome = Outcome().take(jobs.take_results()[0])
    assert outcome.blamed == {5} and outcome.jobs["job", 0].ranks == 8
    assert jobs.input.rejected_rows == 5 and "far beyond" in jobs.input.notes[0]
    assert peak_bytes < 50e6


def test_the_first_rows_of_a_huge_job_are_kept_for_when_the_others_have_come():
    pipeline = Pipeline()
    for ranks in ([140_000], range(10_000)):
        pipeline.feed(Batch.of("ranks", {"job": "job", "rank": ranks, "node": "n"}))
        results = pipeline.flush()
    assert results.jobs[0].ranks == 10_001 and not pipeline.take_rejected().rejected_rows
