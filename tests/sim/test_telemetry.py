import polars as pl
import pytest
from polars import col

from laggard.schema.tables import TABLES
from laggard.sim import Emulation, built_in_scenarios, load_scenario
from laggard.sim.emulation import EPOCH_NS
from tests.sim.helper import emulation, run, tables


def in_order(got):
    return {name: rows.sort(rows.columns) for name, rows in got.items()}


def same(first, second):
    return first.keys() == second.keys() and all(first[name].equals(second[name]) for name in first)


def test_a_seed_fixes_the_telemetry_and_another_changes_it():
    first, again, other = (
        tables(Emulation(load_scenario("demo", seed, nodes=8, steps=20)).batches()) for seed in (3, 3, 4)
    )
    assert same(first, again) and first.keys() == TABLES.keys() - {"settings"}
    assert not first["steps"]["compute_ns"].equals(other["steps"]["compute_ns"])


def test_small_batches_hold_the_same_rows_each_at_its_time():
    faults = {"kind": "heat"}, {"kind": "nic", "shape": "creeping"}, {"kind": "rank_hang", "start": 15}
    options = {"noise": {}, "job": {"timeout_s": 20, "sequence_skew": 0.1, "warmup_steps": 3}}
    live, seen = emulation(*faults, **options), []
    for batch in live.batches(every_s=2):
        if batch.table in ("steps", "progress"):
            ages_s = (
                live.now_s - (batch.rows["end_ns" if batch.table == "steps" else "time_ns"] - EPOCH_NS) / 1e9
            )
            assert -1e-6 <= ages_s.min() <= ages_s.max() <= 2
        seen.append(batch)
    assert same(in_order(tables(seen)), in_order(run(*faults, **options)[0]))


def test_a_steps_other_rows_never_come_after_it():
    closed = {}
    for batch in Emulation(load_scenario("demo", nodes=8, steps=50)).batches():
        if batch.table in ("collectives", "transfers"):
            assert all(
                step > closed.get(job, -1)
                for job, step in batch.rows.group_by("job").agg(pl.min("step")).rows()
            )
        elif batch.table == "steps":
            closed |= dict(batch.rows.group_by("job").agg(pl.max("step")).rows())
    assert len(closed) == 3


def test_switching_tables_and_columns_off_changes_nothing_else():
    full, _ = run(noise={})
    off = dict.fromkeys(["compute_ns", "blocked_ns", "tokens", "roles"], False)
    lean, _ = run(noise={}, telemetry={"tables": ["ranks", "steps", "collectives"], **off})
    assert lean.keys() == {"ranks", "steps", "collectives"}
    for table, hidden in (
        ("steps", ["compute_ns", "input_ns", "gc_ns", "tokens"]),
        ("collectives", ["blocked_ns"]),
        ("ranks", ["role"]),
    ):
        assert lean[table].drop(hidden).equals(full[table].drop(hidden))
        assert all(lean[table][name].is_null().all() for name in hidden)


def test_clocks_differ_between_hosts_and_agree_within_one():
    starts = run(telemetry={"clock_offset_s": 2})[0]["steps"].filter(step=3)["start_ns"]
    assert starts.n_unique() == 8 and starts.max() - starts.min() > 1e9


def test_rows_are_lost_repeated_and_late_as_often_as_asked():
    got, _ = run(steps=100, telemetry={"lost": 0.1, "repeated": 0.2})
    distinct = got["steps"].n_unique()
    assert distinct / 6400 == pytest.approx(0.9, abs=0.02)
    assert len(got["steps"]) / distinct == pytest.approx(1.2, abs=0.02)
    assert len(got["ranks"]) == 64

    steps = tables(emulation(telemetry={"late": 0.2, "late_s": 20}).batches(every_s=2))["steps"]
    assert len(steps) == 64 * 20
    assert 0.1 < steps.select((col("step") < col("step").cum_max()).mean()).item() < 0.25


def test_heartbeats_count_the_operations_that_collectives_report():
    got, _ = run(noise={}, telemetry={"heartbeat_s": 1})
    ops = got["collectives"].filter(col("peer").is_null())
    beats = got["progress"].filter(~col("p2p")).join(ops, on=["group", "rank", "step"])
    done = beats.select((col("finished_seq") - col("seq") + 1) / col("count")).to_series()
    assert (done.min(), done.max()) == (0, 1) and done.n_unique() > 20
    assert beats.filter(col("time_ns") < col("start_ns"), col("entered_seq") >= col("seq")).is_empty()


@pytest.mark.parametrize("name", built_in_scenarios())
def test_every_built_in_runs_small_and_feels_all_its_faults(name):
    scenario = load_scenario(name, nodes=8, steps=12)
    running = Emulation(scenario)
    assert tables(running.batches())["events"]["event"][-1] in ("finished", "crashed")
    assert sum(truth.first_step is not None for truth in running.truth()) == len(scenario.faults)
