import numpy as np
import polars as pl
import pytest

from laggard.sim import Emulation
from laggard.sim.scenario import load_scenario
from tests.detectors.toy import Job, batches, diagnose


def with_transfers(slow, hops=(1, 3), **more):
    job = Job(ranks=64)
    job.wire[40:] *= 2
    return job, job.tables() | {"transfers": job.transfers(slow, hops)} | more


@pytest.mark.parametrize("start", [0, 40])
@pytest.mark.parametrize("direction", ["sent by", "received by"])
def test_a_hot_row_is_the_sender_and_a_hot_column_the_receiver(direction, start):
    end = {"sent by": 0, "received by": 1}[direction]
    _, tables = with_transfers(lambda step, *ends: np.where((step >= start) & (ends[end] == 22), 2, 1))
    finding = diagnose(batches(tables)).only("network_slow")
    assert (finding.nodes, finding.ranks, finding.devices, finding.cause) == (
        ["n5"],
        [22],
        ["n5/nic2"],
        "nic",
    )
    assert direction in finding.summary
    assert finding.factor == pytest.approx(2, rel=0.05)


def test_one_hot_cell_blames_neither_end():
    _, tables = with_transfers(lambda step, src, dst: np.where((step >= 40) & (src == 22), 2, 1), hops=[1])
    finding = diagnose(batches(tables)).only("network_slow")
    assert (finding.nodes, finding.ranks, finding.suspects) == ([], [], ["n5", "n6"])


def test_rising_errors_decide_between_the_two_ends():
    job, tables = with_transfers(lambda step, src, dst: np.where((step >= 40) & (src == 22), 2, 1), hops=[1])
    errors = np.maximum(job.step[:, None] - 40, 0) * (job.rank == 26) * 50
    nics = job.frame(node=np.array(job.nodes), nic=job.gpu, time_ns=job.clocks()[0] + 5, errors=errors)
    finding = diagnose(batches(tables | {"nics": nics})).only("network_slow")
    assert (finding.nodes, finding.devices) == (["n6"], ["n6/nic2"])


def test_many_nodes_that_slow_together_are_one_finding_and_no_blame():
    _, tables = with_transfers(
        lambda step, src, dst: np.where((step >= 40) & ((src < 24) | (dst < 24)), 2, 1)
    )
    outcome = diagnose(batches(tables))
    assert outcome.blamed == set()
    assert set(outcome.only("network_slow").suspects) >= {f"n{node}" for node in range(6)}


def test_collisions_from_the_start_blame_nobody():
    rng = np.random.default_rng(1)
    job = Job(ranks=64)
    transfers = job.transfers(lambda step, src, dst: rng.choice([1, 1, 1, 2, 3], src.shape), hops=(1, 3))
    outcome = diagnose(batches(job.tables() | {"transfers": transfers}))
    assert (outcome.blamed, outcome.verdict) == (set(), "healthy")


def test_from_collectives_alone_a_slow_wire_gives_suspects_only():
    job = Job(stages=2)
    job.wire[40:, 1] *= 3
    outcome = diagnose(job.batches(compute=False))
    finding = outcome.only("network_slow")
    assert (outcome.kinds, outcome.blamed) == ({"network_slow"}, set())
    assert (finding.suspects, finding.first_step) == (["n4", "n5", "n6", "n7"], 40)


def test_d6_a_slow_gpu_and_then_a_slow_shared_link_at_the_same_step_time():
    job = Job(ranks=64, steps=140)
    job.own[30:70, 9] *= 1.3
    job.wire[70:] += 0.28
    # Nodes 0-7 hang off leaf0, and even ranks cross spine0.
    transfers = job.transfers(
        lambda step, src, dst: np.where((step >= 70) & (src < 32) & (dst >= 32) & (src % 2 == 0), 4, 1)
    )
    leaf = {end: pl.format("leaf{}", pl.col(end) // 32) for end in ("src_rank", "dst_rank")}
    across = pl.format("{}>spine{}>{}", leaf["src_rank"], pl.col("src_rank") % 2, leaf["dst_rank"])
    path = pl.when(leaf["src_rank"] == leaf["dst_rank"]).then(leaf["src_rank"]).otherwise(across)
    outcome = diagnose(batches(job.tables() | {"transfers": transfers.with_columns(path=path)}))
    gpu, link = outcome.only("rank_slow"), outcome.only("network_slow")
    assert (gpu.ranks, gpu.last_step, gpu.status) == ([9], 69, "resolved")
    assert (link.first_step, link.nodes, link.cause) == (70, [], "link")
    assert "leaf0>spine0" in link.links
    assert link.job_slowdown == pytest.approx(1.25, abs=0.05)


@pytest.mark.parametrize("scenario", ["bad-link", "bad-switch", "congestion"])
def test_steady_slowness_is_hardware_and_bursts_are_congestion(scenario):
    emulation = Emulation(load_scenario(scenario, seed=1, steps=90))
    finding = diagnose(emulation.batches()).only("network_slow")
    (truth,) = emulation.truth()
    assert (finding.cause, finding.nodes) == (truth.cause, [])
    assert finding.links and set(finding.links) <= set(truth.links)
    assert finding.factor == pytest.approx(truth.factor, rel=0.2)
    assert finding.devices == (["leaf30"] if scenario == "bad-switch" else [])
