import polars as pl
import pytest
from polars import col

from tests.sim.helper import change, last_beats, run, waiting

EVERY_SECOND = {"counters_s": 1}
TWO_LEAVES = {"leaves": 2, "spines": 2, "nodes_per_leaf": 4, "hash_seed": 1}


def own_times(got):
    return got["steps"].with_columns(own=col("compute_ns") + col("input_ns"))


@pytest.mark.parametrize(("kind", "ranks"), [("heat", 1), ("power", 1), ("gpu", 1), ("cpu", 8), ("input", 8)])
def test_the_truth_gives_exactly_who_slowed_and_by_how_much(kind, ranks):
    got, (truth,) = run({"kind": kind, "factor": 1.3, "start": 10})
    slowed = change(own_times(got), "own", "rank").filter(col("change") > 1.01)
    assert tuple(slowed["rank"]) == truth.ranks and len(truth.ranks) == ranks
    assert slowed["change"].to_list() == pytest.approx([1.3] * ranks, rel=0.005)
    assert set(got["ranks"].filter(col("rank").is_in(truth.ranks))["node"]) == {truth.node}
    assert (truth.first_step, truth.last_step, truth.factor) == (10, None, 1.3)


@pytest.mark.parametrize(
    ("kind", "signs"),
    [
        ("heat", {"temperature_c", "sm_clock_mhz"}),
        ("hot_gpu", {"temperature_c"}),
        ("power", {"power_w"}),
        ("input", {"utilization"}),
        ("cpu", {"utilization"}),
        ("gpu", set()),
    ],
)
def test_counters_show_only_their_own_fault(kind, signs):
    got, _ = run({"kind": kind, "node": 1, "gpu": 2, "shape": "chronic"}, telemetry=EVERY_SECOND)
    healthy, _ = run(telemetry=EVERY_SECOND)

    def against_peers(gpus, gauge):
        return gpus.filter(node="node1", gpu=2)[gauge].mean() / gpus[gauge].mean()

    gauges = ["temperature_c", "sm_clock_mhz", "power_w", "utilization"]
    assert {
        g for g in gauges if abs(against_peers(got["gpus"], g) - against_peers(healthy["gpus"], g)) > 0.07
    } == signs
    assert got["steps"].equals(healthy["steps"]) == (kind == "hot_gpu")


def slowdowns(**shape):
    got, (truth,) = run({"kind": "gpu", "rank": 0, "factor": 2, **shape}, steps=100)
    steps = got["steps"].sort("step")
    return (steps.filter(rank=0)["compute_ns"] / steps.filter(rank=1)["compute_ns"]).round(1).to_list(), truth


def test_faults_keep_their_shape():
    assert slowdowns(shape="chronic")[0] == [2] * 100
    assert slowdowns(start=0.25)[0] == [1] * 25 + [2] * 75
    creeping, _ = slowdowns(shape="creeping", start=10, ramp=40)
    assert creeping == sorted(creeping) and (creeping[9], creeping[29], creeping[49]) == (1, 1.5, 2)
    passing, truth = slowdowns(shape="passing", start=10, end=30)
    assert passing == [1] * 10 + [2] * 20 + [1] * 70 and (truth.first_step, truth.last_step) == (10, 29)
    factors, truth = slowdowns(shape="intermittent", start=0, period=10, duty=0.3)
    assert set(factors) == {1, 2} and 20 < factors.count(2) < 40 and truth.last_step is None


def slowed_connections(got):
    return change(got["transfers"], "duration_ns", ["src_rank", "dst_rank"]).filter(col("change") > 1.01)


@pytest.mark.parametrize(
    ("fault", "sends", "receives"),
    [
        ({"kind": "nic", "direction": "tx"}, True, False),
        ({"kind": "nic", "direction": "rx"}, False, True),
        ({"kind": "pcie"}, True, True),
    ],
)
def test_a_slow_nic_slows_only_its_row_or_column(fault, sends, receives):
    got, (truth,) = run(fault | {"rank": 11, "factor": 3, "start": 10})
    slowed = slowed_connections(got)
    assert (11 in slowed["src_rank"], 11 in slowed["dst_rank"]) == (sends, receives)
    assert slowed.filter(col("src_rank") != 11, col("dst_rank") != 11).is_empty()
    assert slowed["change"].max() == pytest.approx(3) == truth.factor
    assert change(got["steps"], "duration_ns", "job")["change"].item() > 1.02
    assert change(got["steps"], "compute_ns", "job")["change"].item() == 1


def test_slow_nvlink_shows_in_its_group_and_not_in_transfers():
    got, (truth,) = run({"kind": "nvlink", "rank": 11, "factor": 3, "start": 10})
    shortest = got["collectives"].group_by("group", "step").agg(col("duration_ns").min())
    slowed = change(shortest, "duration_ns", "group").filter(
        col("group").str.starts_with("tp"), col("change") > 2.5
    )
    assert slowed["group"].to_list() == ["tp2"] and truth.node == "node1"
    assert slowed_connections(got).is_empty()


def test_failover_moves_traffic_to_the_next_nic():
    got, (truth,) = run(
        {"kind": "nic_failover", "node": 1, "gpu": 7, "shape": "chronic"}, job={"tp": 8, "pp": 1}
    )
    last = got["nics"].filter(node="node1", time_ns=got["nics"]["time_ns"].max()).sort("nic")
    assert last["link_up"].to_list() == [True] * 7 + [False]
    assert (last["tx_bytes"] / last["tx_bytes"][1]).round(3).to_list() == [2, 1, 1, 1, 1, 1, 1, 0]
    assert truth.factor == 2


@pytest.mark.parametrize("kind", ["link", "congestion", "switch"])
def test_a_bad_link_slows_the_connections_that_cross_it_and_blames_no_node(kind):
    got, (truth,) = run({"kind": kind, "factor": 4, "start": 10}, job={"tp": 8})
    paths = got["transfers"].unique(["src_rank", "dst_rank"])
    crossing = paths.filter(col("path").str.contains_any([name.split("/")[0] for name in truth.links]))
    slowed = slowed_connections(got)
    assert len(slowed) and truth.node is None and not truth.ranks
    if kind != "switch":
        assert set(slowed.select("src_rank", "dst_rank").rows()) == set(
            crossing.select("src_rank", "dst_rank").rows()
        )


def test_a_flapping_link_moves_its_connections_away_and_back():
    flap = {"kind": "link_down", "link": "leaf0>spine0", "shape": "intermittent", "start": 4, "period": 4}
    got, _ = run(flap, fabric=TWO_LEAVES | {"nics_per_node": 8}, job={"tp": 8, "pp": 1})
    used = (
        got["transfers"].group_by("step").agg(col("path").str.contains("spine0").any()).sort("step")["path"]
    )
    assert used[:4].all() and not used[4] and used[5:].any()


def test_jobs_share_links_and_a_fault_on_them():
    fabric = {"leaves": 3, "spines": 1, "nodes_per_leaf": 2}
    cluster = {"nodes": 6, "gpus_per_node": 1}
    a, b = ({"name": name, "tp": 1, "nodes": 3} for name in "ab")

    def slowest_ns(got):
        return got["transfers"].filter(job="a", step=1)["duration_ns"].max()

    alone, _ = run(fabric=fabric, cluster=cluster, jobs=[a])
    fault = {"kind": "link", "link": "leaf1>spine0", "start": 10}
    together, truths = run(
        fault, fabric=fabric, cluster=cluster, jobs=[a, b | {"microbatches": 12}], steps=40
    )
    assert slowest_ns(together) == pytest.approx(2 * slowest_ns(alone))
    onsets = [
        together["steps"].filter(job=t.job, step=t.first_step, rank=0).row(0, named=True) for t in truths
    ]
    assert [truth.job for truth in truths] == ["a", "b"] and truths[1].first_step > truths[0].first_step
    assert abs(onsets[0]["start_ns"] - onsets[1]["start_ns"]) < 3 * onsets[0]["duration_ns"]


def test_a_fault_that_no_traffic_meets_is_not_in_the_truth():
    assert run({"kind": "nic"}, nodes=1)[1] == []


@pytest.mark.parametrize(
    "job", [{}, {"tp": 1, "pp": 1}, {"tp": 1, "pp": 8}, {"tp": 2, "cp": 2, "ep": 2, "pp": 4}]
)
@pytest.mark.parametrize("rank", [0, 29, 63])
def test_in_a_rank_hang_everyone_waits_but_the_culprit(job, rank):
    got, (truth,) = run({"kind": "rank_hang", "rank": rank, "start": 5}, job=job | {"timeout_s": 30})
    stuck = waiting(got["progress"])
    assert set(stuck["rank"]) == set(range(64)) - {rank} and stuck["timed_out"].all()
    assert (got["steps"]["step"].max(), truth.first_step, truth.ranks) == (4, 5, (rank,))
    groups = last_beats(got["progress"]).filter(~col("p2p")).group_by("group")
    assert groups.agg(agree=col("finished_seq").n_unique() == 1)["agree"].all()
    growth = got["progress"].sort("time_ns").select(col("entered_seq").diff().over("rank", "group", "p2p"))
    assert growth.min().item() >= 0


def test_in_a_network_hang_the_whole_group_has_entered_and_a_link_is_down():
    got, (truth,) = run({"kind": "network_hang", "rank": 9, "start": 5})
    stuck = waiting(got["progress"])
    assert dict(stuck["group"].value_counts().rows()) == {"dp1": 8, "world": 56}
    assert got["nics"].filter(~col("link_up")).select("node", "nic").unique().rows() == [(truth.node, "1")]


@pytest.mark.parametrize(
    ("hardware", "error", "node"), [(False, "out of memory", None), (True, "ECC", "node1")]
)
def test_a_crash_comes_first_and_the_others_time_out(hardware, error, node):
    got, (truth,) = run({"kind": "crash", "rank": 9, "start": 5, "hardware": hardware})
    first, *others = got["events"].filter(event="crashed").sort("time_ns").rows(named=True)
    assert first["rank"] == 9 and error in first["message"] and truth.node == node
    assert len(others) == 64 and others[0]["time_ns"] - first["time_ns"] > 600e9
    assert got["progress"].filter(rank=9)["time_ns"].max() < first["time_ns"]
    assert got["gpus"]["xid"].max() == (48 if hardware else 0)


def test_a_mismatch_shows_two_operations_at_one_number():
    got, (truth,) = run({"kind": "mismatch", "rank": 9, "start": 5})
    group = waiting(got["progress"]).filter(group="dp1")
    assert (
        group["entered_seq"].n_unique() == 1
        and group.filter(pl.col("op") != "all_reduce")["rank"].item() == 9
    )
    assert not truth.has_culprit


def test_a_job_on_railx_feels_a_slow_rail():
    fabric = {"kind": "railx", "mesh": 2, "ports": 1, "topology": "hyperx"}
    cluster = {"nodes": 9, "gpus_per_node": 4}
    got, (truth,) = run(
        {"kind": "link", "factor": 4, "start": 10}, fabric=fabric, cluster=cluster, job={"pp": 1}
    )
    assert got["transfers"]["path"].str.contains("east|west|north|south").all()
    assert slowed_connections(got)["change"].max() == pytest.approx(truth.factor, rel=0.01)
    assert change(got["steps"], "duration_ns", "job")["change"].item() > 1.05
