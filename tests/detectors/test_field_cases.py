"""D2 and D8 are with the readers; D6 is with the network; D7, D10, D13 and D14 are with the hangs."""

import numpy as np
import polars as pl
import pytest

from laggard.evaluation.cases import SuiteCase
from tests.detectors.toy import SECOND, Job, batches, diagnose, where


def test_d1_without_timings_the_verdict_is_unknown():
    tables = Job().tables(collectives=False)
    outcome = diagnose(batches(tables | {"steps": tables["steps"].select("rank", "step")}))
    assert (outcome.kinds, outcome.verdict) == ({"data_gap"}, "unknown")


def test_d3_equal_step_times_hide_the_culprit_and_collectives_show_it():
    job = Job()
    job.own[:, 7] *= 1.3
    assert diagnose(job.batches(compute=False)).blamed == {7}
    blind = diagnose(job.batches(compute=False, collectives=False))
    assert (blind.blamed, blind.verdict) == (set(), "unknown")


@pytest.mark.parametrize(("pattern", "blamed"), [("steady", {3}), ("rotating", set()), ("once", set())])
def test_d4_of_equal_mean_delays_only_the_steady_one_blames(pattern, blamed):
    job = Job(ranks=8, per_node=1)
    if pattern == "steady":
        job.own[:, 3] += 0.25
    elif pattern == "rotating":
        job.own[job.step, job.step % 8] += 0.25
    else:
        job.own[50, 3] += 0.25 * 80
    assert diagnose(job).blamed == blamed


def test_d5_a_heavy_stage_with_uneven_tokens_and_later_one_slow_rank_in_it():
    job = Job(stages=4, steps=140)
    load = job.rng.uniform(0.75, 1.3, job.own.shape)
    job.own *= load
    job.own[:, 24:] *= 1.4
    job.own[90:, 29] *= 1.15
    job.extra["tokens"] = (8192 * load).astype(int)
    outcome = diagnose(job)
    finding = outcome.only("rank_slow")
    assert (finding.ranks, finding.first_step) == ([29], 90)
    assert outcome.kinds == {"rank_slow", "stage_imbalance", "work_imbalance"}


def test_d9_after_a_restart_state_is_clean_and_blame_follows_the_host():
    first, second = Job(), Job(attempt=1, seed=1)
    first.own[:, 5] *= 1.3
    second.nodes[4:8], second.nodes[20:24] = ["n5"] * 4, ["n1"] * 4
    second.own[:, 21] *= 1.3
    outcome = diagnose(first.batches() + second.batches())
    assert sorted((f.attempt, f.ranks, f.nodes) for f in outcome.findings) == [
        (0, [5], ["n1"]),
        (1, [21], ["n1"]),
    ]


@pytest.mark.parametrize("source", [{}, {"compute": False}])
def test_d11_a_clock_that_is_ahead_and_steps_back_changes_no_verdict(source):
    job = Job()
    job.own[30:, 13] *= 1.3
    expected = diagnose(job.batches(**source))
    job.offset_ns[:50, 8:12] = 2 * SECOND
    outcome = diagnose(job.batches(**source))
    assert [(f.id, f.kind, f.ranks) for f in outcome.findings] == [
        (f.id, f.kind, f.ranks) for f in expected.findings
    ]


@pytest.mark.parametrize(
    ("xid", "expected"),
    [(48, [(["n1"], [], "open")]), (61, [([], ["n1"], "resolved")]), (63, []), (43, [])],
    ids=["fatal", "unlisted", "ignored", "the program's"],
)
def test_d12_an_xid_that_stays_set_is_at_most_one_event(xid, expected):
    job = Job(steps=300)
    gpus = job.gpus(xid=where((job.step[:, None] >= 20) & (job.rank == 5), xid))
    outcome = diagnose(batches(job.tables() | {"gpus": gpus}))
    assert [(f.nodes, f.suspects, f.status) for f in outcome.findings] == expected
    assert outcome.kinds <= {"hardware_warning"}


@pytest.mark.parametrize("refresh_steps", [27, 54])
def test_an_exporter_that_repeats_its_values_until_it_refreshes_is_not_frozen(refresh_steps):
    job = Job(steps=300)
    # Each node's exporter refreshes at a moment of its own.
    shown = (job.step[:, None] + 3 * (job.rank // 4)) // refresh_steps
    names = ("temperature_c", "sm_clock_mhz", "power_w", "utilization")
    gpus = job.gpus(**dict.fromkeys(names, lambda usual: usual[shown, job.rank]))
    assert diagnose(batches(job.tables() | {"gpus": gpus})).findings == []


def test_d12_frozen_gauges_and_no_value_are_missing_and_give_no_cause():
    job = Job()
    job.own[40:, [5, 20]] *= 1.3
    stuck = {"temperature_c": 85, "sm_clock_mhz": 1200, "power_w": 600, "utilization": 1}
    gpus = job.gpus(**{name: where(job.rank == 5, value) for name, value in stuck.items()})
    no_value = pl.when(node="n5").then(float(0x7FFFFFF0)).otherwise("temperature_c")
    outcome = diagnose(batches(job.tables() | {"gpus": gpus.with_columns(temperature_c=no_value)}))
    assert {f.cause for f in outcome.findings if f.ranks} == {"unknown"}
    assert (outcome.only("data_gap").suspects, outcome.kinds) == (["n1"], {"rank_slow", "data_gap"})


def test_a_silent_agent_is_a_gap_while_its_peers_keep_stepping():
    job = Job()
    heard = ~((pl.col("rank") // 4 == 2) & (pl.col("step") >= 30))
    tables = job.tables()
    tables |= {name: tables[name].filter(heard) for name in ("steps", "collectives")}
    beats = job.frame(
        time_ns=job.clocks()[0], entered_seq=job.step[:, None] + 1, finished_seq=job.step[:, None]
    )
    outcome = diagnose(batches(tables | {"progress": beats.with_columns(group=pl.lit("dp0")).filter(heard)}))
    gap = outcome.only("data_gap")
    assert (outcome.kinds, gap.suspects, gap.first_step) == ({"data_gap"}, ["n2"], 30)


def test_two_steps_give_no_verdict():
    job = Job(steps=2)
    job.own[:, 3] *= 3
    outcome = diagnose(job)
    assert (outcome.blamed, outcome.verdict) == (set(), "unknown")


def test_sampled_steps_and_few_reporting_ranks_are_enough():
    job = Job(steps=300)
    job.own[150:, 8] *= 1.3
    kept = (pl.col("rank") % 4 == 0) & pl.col("step").is_in(np.flatnonzero(job.rng.random(300) < 0.2))
    tables = job.tables()
    outcome = diagnose(
        batches(tables | {name: tables[name].filter(kept) for name in ("steps", "collectives")})
    )
    assert (outcome.kinds, outcome.blamed) == ({"rank_slow"}, {8})


def test_a_node_that_slows_as_its_first_rank_is_suspected_gets_one_finding():
    """In this job, both happen in step 76."""
    findings = diagnose(SuiteCase(2, "test", 1_300_080).batches()).findings
    standing = [one for one in findings if one.status == "open" and "node0" in (*one.nodes, *one.suspects)]
    assert [(one.kind, one.nodes) for one in standing] == [("rank_slow", ["node0"])]
