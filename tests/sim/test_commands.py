import polars as pl
import pytest
from polars import col

from laggard import LaggardError
from laggard.sim import FaultSpec
from tests.sim.helper import emulation, tables

SAVING = {"checkpoint_every": 10, "checkpoint_s": 1, "timeout_s": 20}
WITH_SPARE = [f"node{number}" for number in (0, 1, 8, 3, 4, 5, 6, 7)]


def test_a_replaced_node_takes_its_fault_out_of_the_next_attempt():
    running = emulation({"kind": "heat", "node": 2, "factor": 2, "start": 5}, spares=1, steps=40, job=SAVING)
    before = tables(running.advance(80))
    running.restart("train", 300, WITH_SPARE)
    after = tables(running.batches())
    resumed = after["steps"].filter(attempt=1)
    assert 10 < before["steps"]["step"].max() < 19 and resumed["step"].min() == 10
    assert resumed["start_ns"].min() - before["steps"]["end_ns"].max() > 300e9
    assert resumed["duration_ns"].median() == pytest.approx(
        before["steps"].filter(step=2)["duration_ns"][0], rel=0.01
    )
    assert after["ranks"].filter(rank=16)["node"].item() == "node8"
    assert [(truth.attempt, truth.node) for truth in running.truth()] == [(0, "node2")]
    with pytest.raises(LaggardError, match="job 'train' has finished"):
        running.restart("train")


@pytest.mark.parametrize(
    ("fault", "replaced", "hung_nodes"),
    [
        ({}, False, ["node2"]),
        ({"hardware": True}, False, ["node2", "node2"]),
        ({"hardware": True}, True, ["node2"]),
        ({"repeats": True}, True, ["node2", "node8"]),
    ],
)
def test_hardware_hangs_stay_with_the_node_and_bugs_with_the_rank(fault, replaced, hung_nodes):
    running = emulation(
        {"kind": "rank_hang", "rank": 17, "start": 15, **fault}, spares=1, steps=40, job=SAVING
    )
    tables(running.batches())
    assert running.jobs["train"].state == "crashed"
    running.restart("train", nodes=WITH_SPARE if replaced else None)
    tables(running.batches())
    assert [truth.node for truth in running.truth()] == hung_nodes
    assert running.jobs["train"].state == ("finished" if len(hung_nodes) == 1 else "crashed")


def test_an_injected_fault_lasts_until_its_repair():
    running = emulation(steps=100)
    healthy = tables(running.advance(30))["steps"]
    running.inject(FaultSpec(kind="cpu", node="node3", factor=2))
    slow = tables(running.advance(60))["steps"]
    running.repair("node3")
    repaired = tables(running.advance(60))["steps"]
    (truth,) = running.truth()
    assert slow["duration_ns"].median() > 1.5 * healthy["duration_ns"].median()
    assert repaired["duration_ns"].median() == pytest.approx(healthy["duration_ns"].median(), rel=0.01)
    assert healthy["step"].max() < truth.first_step < truth.last_step <= repaired["step"].min()


def test_skipping_gets_as_far_as_emulating_and_stops_at_a_hang():
    faults = (
        {"kind": "gpu", "factor": 1.5, "shape": "passing", "start": 100, "end": 300},
        {"kind": "crash", "start": 600},
    )
    emulated, skipped = (emulation(*faults, steps=10**6, job=SAVING, noise={}) for _ in range(2))
    tables(emulated.advance(2000))
    skipped.skip(2000)
    assert skipped.jobs["train"].step == pytest.approx(emulated.jobs["train"].step, rel=0.02)
    skipped.skip(86_400)
    assert (skipped.jobs["train"].state, skipped.jobs["train"].step) == ("crashed", 600)
    assert "steps" not in tables(skipped.advance(1))


def planned(running, spine):
    """On a fabric with one node to a leaf."""
    first, last = (col(end).str.replace("node", "leaf") for end in ("src", "dst"))
    path = pl.concat_list("src", first, pl.format("spine{}", spine), last, "dst")
    return running.connections().with_columns(path=path, source_port=None, weight=1.0)


def test_a_plan_that_spreads_connections_shortens_the_step():
    fabric = {"leaves": 2, "spines": 8, "nodes_per_leaf": 1, "nics_per_node": 8}
    running = emulation(nodes=2, steps=100, fabric=fabric, job={"tp": 8, "pp": 1, "microbatches": 2})
    hashed = tables(running.advance(10))
    plan = planned(running, pl.col("src_nic"))
    running.apply_plan(plan)
    pinned = tables(running.advance(10))
    moved = pinned["transfers"].filter(step=pinned["transfers"]["step"].max())
    assert moved["path"].n_unique() == 16
    assert (moved["bytes"] / moved["duration_ns"]).to_list() == pytest.approx([50] * 16)
    assert pinned["steps"]["duration_ns"].median() < 0.9 * hashed["steps"]["duration_ns"].median()

    running.inject(FaultSpec(kind="link_down", link="leaf0>spine3"))
    rerouted = tables(running.advance(10))["transfers"]
    assert not rerouted.filter(step=rerouted["step"].max())["path"].str.contains("spine3").any()
    with pytest.raises(LaggardError, match="spine99"):
        running.apply_plan(planned(running, pl.lit(99)))


def test_weights_shift_a_flows_bytes_to_its_faster_connection():
    fabric = {
        "leaves": 2,
        "spines": 2,
        "nodes_per_leaf": 1,
        "uplink_gbps": 200,
        "slow": {"leaf0>spine1": 0.25},
    }
    cluster = {"nodes": 2, "gpus_per_node": 1}
    running = emulation(cluster=cluster, fabric=fabric, jobs=[{"tp": 1, "connections": 2}])
    spine = pl.int_range(pl.len()) % 2
    running.apply_plan(planned(running, spine))
    even_s = running.connections()["seconds"]
    running.apply_plan(planned(running, spine).with_columns(weight=1.6 - 1.2 * spine))
    assert running.connections()["seconds"].to_list() == pytest.approx([0.4 * even_s.max()] * 4)
    sent = tables(running.batches())["transfers"].filter(step=0, src_rank=0)
    assert sent["connection"].to_list() == ["dp0", "dp1"]
    assert sent["bytes"][0] / sent["bytes"][1] == pytest.approx(4)


def test_only_a_long_sweep_meets_heat_and_only_a_pair_a_slow_nic():
    running = emulation(spares=2)
    running.inject(FaultSpec(kind="heat", node="node8", gpu=1, factor=1.5))
    running.inject(FaultSpec(kind="nic", node="node8", gpu=2, direction="tx", factor=4))
    running.inject(FaultSpec(kind="nvlink", node="node9", gpu=3, factor=2))
    running.inject(FaultSpec(kind="cpu", node="node9", factor=1.3))
    assert running.sweep(["node8"], seconds=30).gpus["tflops"].min() > 480

    sweep = running.sweep(["node8", "node9"], [("node8", "node7")], seconds=3600)
    slow = sweep.gpus.filter(col("tflops") < 480, second=3600)
    assert slow.select("node", "gpu").rows() == [("node8", 1)]
    assert slow["tflops"].item() == pytest.approx(500 / 1.5, rel=0.02)
    assert sweep.node_pairs.filter(col("gbps") < 300).select("src", "dst", "gpu").rows() == [
        ("node8", "node7", 2)
    ]
    copies = sweep.gpu_pairs.filter(col("gbps") < 2000)
    assert len(copies) == 14 and copies.filter(col("src_gpu") != 3, col("dst_gpu") != 3).is_empty()
    assert sweep.hosts["speed"].to_list() == pytest.approx([1, 1 / 1.3], rel=0.04)
    assert running.truth() == []
