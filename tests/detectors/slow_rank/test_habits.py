"""A job's own habits against faults that look like them: the field cases S1 to S7, and real recordings."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

import laggard
from tests.detectors.toy import Job, batches, diagnose, ns, where

RECORDINGS = Path(__file__).parent / "recordings"


def slow_ranks(outcome):
    return [one for one in outcome.findings if one.kind == "rank_slow" and one.status != "withdrawn"]


@pytest.mark.parametrize(("rank", "share", "start"), [(0, 0.08, 0), (0, 0.2, 30), (15, 0.15, 0)])
def test_s1_a_first_or_last_rank_with_a_chore_is_named_and_its_node_only_suspected(rank, share, start):
    job = Job(ranks=16)
    job.own[start:, rank] *= 1 + share
    finding = diagnose(job).only("rank_slow")
    assert (finding.ranks, finding.nodes, finding.suspects) == ([rank], [], [job.nodes[rank]])
    assert (finding.action, finding.job_slowdown) == ("watch", pytest.approx(1 + 0.8 * share, abs=0.03))


@pytest.mark.parametrize(("factor", "throttled"), [(1.15, True), (1.6, False)])
def test_s1_rank_0_is_blamed_where_no_chore_explains_it(factor, throttled):
    job = Job(ranks=16)
    job.own[30:, 0] *= factor
    sick = (job.step[:, None] >= 30) & (job.rank == 0) & throttled
    signs = {"temperature_c": 84.0, "sm_clock_mhz": 1650.0, "throttle_reasons": 0x20}
    gpus = job.gpus(**{name: where(sick, value) for name, value in signs.items()})
    assert diagnose(batches(job.tables() | {"gpus": gpus})).only("rank_slow").nodes == ["n0"]


def test_a_chore_hides_no_fault_on_its_node():
    job = Job(ranks=16, tp=2)
    job.own[:, 0] *= 1.2
    job.own[40:, 2] *= 1.12
    found = sorted((one.ranks, one.nodes) for one in slow_ranks(diagnose(job)))
    assert found == [([0], []), ([2], ["n0"])]


def test_a_job_may_have_no_rank_left_that_is_well():
    job = Job(ranks=2, per_node=1, steps=90)
    job.own[:, 0] *= 1.15
    job.own[50:, 1] *= 2.5
    assert diagnose(job).nodes == {"n1"}


def test_s2_a_hiccup_of_storage_is_one_incident_that_blames_no_node():
    job = Job(ranks=32, per_node=2, steps=90)
    waited = np.full(job.own.shape, 0.01)
    waited[30:55, np.isin(job.rank // 2, [1, 6, 7, 12])] = 0.4
    job.own += waited
    job.extra["input_ns"] = ns(waited)
    outcome = diagnose(job)
    found = slow_ranks(outcome)
    assert {(one.incident, one.cause, one.status) for one in found} == {
        (found[0].incident, "input", "resolved")
    }
    assert (len(found), outcome.nodes, outcome.verdict) == (4, set(), "healthy")
    assert not any(one.suspects for one in found)


@pytest.mark.parametrize("start", [40, 70])
def test_a_hiccup_of_storage_hides_no_fault_that_begins_during_it_or_soon_after(start):
    job = Job(ranks=32, per_node=2, steps=100)
    waited = np.full(job.own.shape, 0.01)
    waited[30:55, np.isin(job.rank // 2, [1, 6, 7, 12])] = 0.6
    job.own[start:, job.rank // 2 == 6] *= 1.12
    job.own += waited
    job.extra["input_ns"] = ns(waited)
    found = slow_ranks(diagnose(job))
    [fault] = (one for one in found if one.status == "open")
    assert (fault.nodes, fault.factor) == (["n6"], pytest.approx(1.12, abs=0.02)) and fault.cause != "input"
    assert [(one.cause, one.last_step) for one in found if one is not fault] == [("input", 54)] * 4


@pytest.mark.parametrize("tp", [1, 4])
def test_s3_long_documents_in_turn_are_uneven_work(tp):
    job = Job(ranks=16, tp=tp, steps=100)
    for turn, start in enumerate(range(20, 100, 15)):
        job.own[start : start + 15, job.rank // tp == (3 * turn + 1) % (16 // tp)] *= job.rng.uniform(
            1.15, 1.35
        )
    outcome = diagnose(job)
    assert (outcome.blamed, outcome.nodes) == (set(), set())
    assert outcome.only("work_imbalance").cause == "workload"


@pytest.mark.parametrize("tp", [1, 2, 4])
def test_s3_turns_that_pass_through_one_node_do_not_add_up_to_a_slow_node(tp):
    job = Job(ranks=64, tp=tp, per_node=8, steps=130, noise=0.03)
    for turn, start in enumerate(range(40, 130, 15)):
        job.own[start : start + 15, job.rank // tp == turn] *= 1.25
    assert diagnose(job.batches(collectives=False)).nodes == set()


@pytest.mark.parametrize("counters", [True, False])
def test_s4_half_of_the_nodes_throttle_as_one_incident(counters):
    job = Job(ranks=32, per_node=2)
    sick = (job.step[:, None] >= 30) & (job.rank // 2 % 4 >= 2)
    job.own *= np.where(sick, 1.25, 1)
    gpus = job.gpus(sm_clock_mhz=where(sick, 1500.0), throttle_reasons=where(sick, 0x20))
    outcome = diagnose(batches(job.tables() | ({"gpus": gpus} if counters else {})))
    assert outcome.nodes == {f"n{node}" for node in range(16) if node % 4 >= 2}
    assert (outcome.verdict, outcome.kinds) == ("degraded", {"rank_slow"})
    assert len({one.incident for one in slow_ranks(outcome)}) == 1


def test_s6_sampled_steps_give_the_same_cost_and_action():
    job = Job(ranks=16, steps=640)
    job.own[320:, 5] *= 1.5
    tables, found = job.tables(collectives=False), []
    for every in (4, 32):
        compute = pl.when(pl.col("step") % every == 0).then("compute_ns")
        finding = diagnose(batches(tables | {"steps": tables["steps"].with_columns(compute)})).only(
            "rank_slow"
        )
        found.append((finding.nodes, finding.action, finding.job_slowdown))
    assert found == [(["n1"], "restart_now", pytest.approx(1.61 / 1.13, abs=0.04))] * 2


@pytest.mark.parametrize(("ranks", "stages"), [(4, 4), (16, 2), (32, 4)])
def test_s7_a_heavy_last_stage_with_no_roles_advises_no_restart(ranks, stages):
    job = Job(ranks=ranks, stages=stages)
    job.own[:, job.stage == stages - 1] *= 1.3
    outcome = diagnose(batches({"steps": job.tables(collectives=False)["steps"]}))
    assert {one.action for one in outcome.findings} <= {"none", "watch"}
    assert any("`role`" in one.evidence.advice for one in outcome.findings)


@pytest.mark.parametrize("start", [0, 21])
def test_s7_without_roles_one_slow_rank_in_the_middle_is_still_named(start):
    job = Job(ranks=4, per_node=1, steps=50)
    job.own[start:, 1] *= 1.5
    tables = job.tables(collectives=False)
    assert diagnose(batches({name: tables[name] for name in ("ranks", "steps")})).nodes == {"n1"}


def test_most_but_not_all_of_a_node_may_be_slow():
    job = Job(ranks=32, per_node=8, steps=70)
    job.own[40:, 8:14] *= 1.06
    assert diagnose(job).only("rank_slow").ranks == list(range(8, 14))


def test_weak_evidence_gives_a_suspect_which_is_blamed_or_withdrawn_later():
    def first_steps(count, slow_until):
        job = Job(steps=count)
        job.own[40:slow_until, 13] *= 1.25
        (finding,) = (one for one in diagnose(job).findings if one.kind == "rank_slow")
        return finding

    early, passed, lasting = first_steps(54, 54), first_steps(80, 54), first_steps(80, 80)
    assert (early.suspects, early.ranks, early.nodes, early.action) == (["n3"], [], [], "watch")
    assert passed.status == "withdrawn"
    assert (lasting.nodes, lasting.suspects, lasting.first_step) == (["n3"], [], 40)
    assert lasting.detected_step > early.detected_step


@pytest.mark.parametrize(
    ("name", "ranks", "nodes", "named"),
    [
        ("trainer-rank0-logs", [0], [], ["node0"]),
        ("accelerate-slow-in-noise", [1], ["node1"], ["node1"]),  # S5
        ("trainer-slow", [1], ["node1"], ["node1"]),
        ("trainer-uneven-batches", [], [], []),
        ("trainer-slow-uneven-batches", None, None, ["node1"]),
    ],
)
def test_real_training_loops(name, ranks, nodes, named):
    found = laggard.replay(RECORDINGS / name).findings.filter(
        pl.col("status") != "withdrawn", kind="rank_slow"
    )

    def listed(column):
        return [item for items in found[column].to_list() for item in items]

    assert listed("nodes") + listed("suspects") == named
    assert ranks is None or (listed("ranks"), listed("nodes")) == (ranks, nodes)
