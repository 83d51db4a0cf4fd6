"""Findings depend on the rows, and on nothing about how they arrive."""

from dataclasses import replace
from functools import cache

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from laggard.pipeline import Pipeline
from laggard.schema.errors import LaggardError
from laggard.schema.tables import Batch
from tests.detectors.toy import SECOND, Job, Outcome, batches, diagnose, where

seeds = st.integers(0, 2**32)
quick = settings(max_examples=8)


def troubled(compute, offsets_ns=0):
    """A hot GPU, a slow NIC, a heavy stage, and in the end a hang."""
    job = Job(ranks=32, steps=70, stages=2, tp=2)
    job.own[:, 16:] *= 1.2
    job.own[20:, 21] *= 1.3
    job.wire[45:] *= 2
    job.offset_ns += offsets_ns
    hot = (job.step[:, None] >= 20) & (job.rank == 21)
    tables = job.tables(compute=compute)
    tables["gpus"] = job.gpus(temperature_c=where(hot, 85.0), sm_clock_mhz=where(hot, 1400.0))
    tables["transfers"] = job.transfers(
        lambda step, src, dst: np.where((step >= 45) & (src == 6), 2, 1), (1, 3)
    )
    ends = job.clocks()[1][-1]
    tables["progress"] = pl.DataFrame(
        {"group": f"dp{job.stage[rank]}", "rank": rank, "time_ns": ends[rank] + second * SECOND, "step": 70}
        | {"entered_seq": 70 + (rank != 2), "finished_seq": 70}
        for rank in job.rank.tolist()
        for second in (0, 200, 400, 700)
    )
    return tables


@cache
def expected(compute):
    outcome = diagnose(batches(troubled(compute)))
    # Without `compute_ns` or recorded sends, one stage's time cannot be set against another's.
    assert outcome.kinds == {"rank_slow", "network_slow", "rank_hang"} | (
        {"stage_imbalance"} if compute else set()
    )
    assert outcome.blamed == {21, 6, 2}
    return outcome


def undated(outcome):
    """A hang is dated when it is first looked at, and a stream looks sooner than a replay does."""
    return outcome.jobs, [
        replace(f, detected_at=None) if f.kind == "rank_hang" else f for f in outcome.findings
    ]


def arrivals(tables, rng, rounds):
    """Rows out of order by up to a step, a tenth of them twice, in `rounds` deliveries."""
    ends = tables["steps"].filter(rank=0)["end_ns"].to_numpy()
    timed = []
    for batch in batches(tables):
        rows = pl.concat([batch.rows, batch.rows.sample(fraction=0.1, seed=int(rng.integers(1 << 30)))])
        if batch.table in ("ranks", "groups"):
            due = np.zeros(rows.height)
        elif batch.table in ("gpus", "progress"):
            due = np.searchsorted(ends, rows["time_ns"].to_numpy())
        else:
            due = rows["step"].to_numpy()
        timed.append((batch.table, rows, np.floor((due + rng.uniform(0, 1, rows.height)) / 72 * rounds)))
    for delivery in range(rounds):
        parts = [Batch(table, rows.filter(due == delivery)) for table, rows, due in timed]
        yield [parts[index] for index in rng.permutation(len(parts))]


@quick
@given(seeds, st.integers(1, 100), st.booleans())
def test_batch_size_duplicates_and_bounded_reordering_change_nothing(seed, rounds, compute):
    pipeline, outcome = Pipeline(), Outcome()
    for delivery in arrivals(troubled(compute), np.random.default_rng(seed), rounds):
        for batch in delivery:
            pipeline.feed(batch)
        outcome.take(pipeline.flush())
    assert undated(outcome.take(pipeline.finish())) == undated(expected(compute))


@quick
@given(seeds, st.booleans())
def test_a_job_restored_from_a_snapshot_gives_the_same_findings(seed, compute):
    rng, pipeline, outcome = np.random.default_rng(seed), Pipeline(), Outcome()
    for delivery in arrivals(troubled(compute), rng, 12):
        for batch in delivery:
            pipeline.feed(batch)
        outcome.take(pipeline.flush())
        if rng.random() < 0.4:
            saved, pipeline = pipeline.snapshot("job"), Pipeline()
            pipeline.restore("job", saved)
    assert undated(outcome.take(pipeline.finish())) == undated(expected(compute))


@settings(max_examples=4)
@given(seeds, st.integers(1, 7))
def test_any_split_into_files_gives_the_same_findings(tmp_path_factory, seed, files):
    from laggard.api.replay import diagnose as replay

    rng, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("split")
    for batch in batches(troubled(True)):
        rows = batch.rows.sample(fraction=1, shuffle=True, seed=seed)
        part = rng.integers(files, size=rows.height)
        for index in np.unique(part):
            name, piece = folder / f"{batch.table}-{index}", rows.filter(part == index)
            suffix, write = [
                ("parquet", piece.write_parquet),
                ("csv", piece.write_csv),
                ("jsonl", piece.write_ndjson),
            ][index % 3]
            write(name.with_suffix(f".{suffix}"))
    assert sorted(replay([folder]).findings, key=lambda finding: finding.id) == expected(True).findings


def verdicts(outcome):
    return [
        (f.id, f.kind, f.cause, f.ranks, f.first_step, f.detected_step, f.factor) for f in outcome.findings
    ]


@quick
@given(st.lists(st.integers(-(10**14), 10**14), min_size=8, max_size=8), st.booleans())
def test_clock_offsets_change_no_verdict(offsets_ns, compute):
    outcome = diagnose(batches(troubled(compute, np.repeat(offsets_ns, 4))))
    assert verdicts(outcome) == verdicts(expected(compute))


@quick
@given(seeds, st.booleans())
def test_losing_one_row_in_a_hundred_leaves_the_culprits(seed, compute):
    rng = np.random.default_rng(seed)
    tables = {name: rows.filter(rng.random(rows.height) >= 0.01) for name, rows in troubled(compute).items()}
    assert diagnose(batches(tables)).blamed == expected(compute).blamed


def test_jobs_that_share_a_stream_do_not_touch_each_other():
    slow, well = Job(name="slow"), Job(name="well", seed=1)
    slow.own[:, 3] *= 1.3
    mixed = [
        Batch(a.table, pl.concat([a.rows, b.rows]))
        for a, b in zip(slow.batches(), well.batches(), strict=True)
    ]
    outcome = diagnose(mixed)
    assert {job: summary.verdict for (job, _), summary in outcome.jobs.items()} == {
        "slow": "degraded",
        "well": "healthy",
    }
    assert outcome.findings == diagnose(slow).findings


def test_rows_for_a_closed_step_are_counted_and_dropped():
    *others, steps = Job().batches()
    pipeline = Pipeline()
    for batch in (*others, steps):
        pipeline.feed(batch)
    pipeline.flush()
    pipeline.feed(Batch("steps", steps.rows.filter(step=3)))
    assert pipeline.late_rows == 32


def test_a_rank_that_stops_reporting_holds_steps_open_only_for_the_lateness():
    *others, steps = Job(steps=40).batches()
    pipeline = Pipeline()
    for batch in (*others, Batch("steps", steps.rows.filter((pl.col("rank") > 0) | (pl.col("step") < 10)))):
        pipeline.feed(batch)
    (job,) = pipeline.flush().jobs
    assert job.steps == 31


def test_a_damaged_snapshot_is_refused():
    with pytest.raises(LaggardError, match="damaged"):
        Pipeline().restore("job", b"not a snapshot")
