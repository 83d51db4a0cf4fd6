import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from laggard.evaluation.studies.c4p import LINE_RATE, eight_training_jobs, plan_and_apply
from laggard.fabric import RailXSettings, build_fabric
from laggard.fabric.arrays import link_loads
from laggard.planner.paths import choose_paths
from laggard.planner.planning import make_plan
from tests.planner.cases import clos, demand, exact_seconds, mixed_case


def checked_plan(fabric, wanted, **options):
    """Every path exists and is up, and the time is what those paths give."""
    plan = make_plan(fabric, wanted, **options)
    load = np.zeros(len(fabric.capacity))
    for src, dst, flow in zip(wanted.src, wanted.dst, plan.flows.iter_rows(named=True), strict=True):
        links = fabric.pin(src, dst, flow["path"][1:-1])
        assert (fabric.capacity[links] > 0).all()
        load[links] += flow["bytes"] * flow["weight"]
    assert plan.seconds.planned == pytest.approx((load[load > 0] / fabric.capacity[load > 0]).max(initial=0))
    assert plan.seconds.lower_bound <= plan.seconds.planned
    return plan


def permutation(fabric, seed=0, connections=1):
    ring = np.random.default_rng(seed).permutation(len(fabric.nodes) * fabric.nics_per_node)
    return demand(ring.repeat(connections), np.roll(ring, 1).repeat(connections), 10**9)


@settings(max_examples=60)
@given(*[st.integers(1, 9)] * 3, st.integers(1, 300), st.sampled_from([25, 400]), st.integers(0, 10**6))
def test_equal_flows_on_a_healthy_two_tier_clos_reach_the_lower_bound(
    leaves, spines, hosts, count, gbps, seed
):
    fabric = clos(leaves=leaves, spines=spines, nodes_per_leaf=hosts, uplink_gbps=gbps)
    src, dst = np.random.default_rng(seed).integers(leaves * hosts, size=(2, count))
    seconds = checked_plan(fabric, demand(src, dst, 10**9)).seconds

    def most(ends):
        return np.bincount(ends, minlength=1).max()

    away, far = src != dst, src // hosts != dst // hosts
    on_a_nic, on_a_leaf = (
        max(most(src[away]), most(dst[away])),
        max(most(src[far] // hosts), most(dst[far] // hosts)),
    )
    assert seconds.planned == seconds.lower_bound
    assert seconds.planned == pytest.approx(max(on_a_nic / 50, -(-on_a_leaf // spines) * 8 / gbps))


@pytest.mark.parametrize("seed", range(18))
def test_mixed_sizes_with_failed_links_come_within_10_percent_of_the_optimum(seed):
    fabric, wanted = mixed_case(seed)
    seconds, best = checked_plan(fabric, wanted).seconds, exact_seconds(fabric, wanted)
    assert seconds.lower_bound <= best * 1.0001
    assert seconds.planned <= min(1.1 * best, seconds.ecmp)


@given(st.integers(0, 10**6))
@settings(max_examples=8)
def test_on_any_damaged_clos_the_plan_is_sound_and_no_worse_than_ecmp(seed):
    random = np.random.default_rng(seed)
    extra = {"ports_per_nic": int(random.integers(1, 3)), "rail_optimised": bool(random.integers(2))}
    fabric = clos(leaves=4, spines=4, nodes_per_leaf=2, nics_per_node=2, pods=2, cores=8, **extra)
    cables = np.arange(fabric.host_links, len(fabric.capacity), 2)
    fabric.set_speed(random.choice(cables, 4), 0.3)
    fabric.set_speed(random.choice(cables, 3), 0)
    src, dst = random.integers(len(fabric.nodes) * 2, size=(2, 40))
    seconds = checked_plan(fabric, demand(src, dst, random.integers(0, 10**9, 40))).seconds
    assert seconds.planned <= seconds.ecmp


def test_a_full_three_tier_fabric_has_no_collision():
    fabric = clos(leaves=4, spines=4, nodes_per_leaf=4, pods=4, cores=16)
    assert checked_plan(fabric, permutation(fabric)).seconds.planned == 0.02


def test_dual_ports_are_balanced_and_left_stays_left():
    fabric = clos(leaves=8, spines=4, nodes_per_leaf=4, ports_per_nic=2)
    plan = checked_plan(fabric, permutation(fabric, connections=2))
    assert plan.seconds.planned == 0.02
    assert all(int(path[1][4:]) % 2 == int(path[-2][4:]) % 2 for path in plan.flows["path"])


def test_a_dead_port_sends_traffic_across():
    fabric = clos(
        leaves=4, spines=2, nodes_per_leaf=1, ports_per_nic=2, failed=["node0>leaf0", "leaf3>node1"]
    )
    [path] = checked_plan(fabric, demand([0], [1], 10**9)).flows["path"].to_list()
    assert (path[1], path[-2]) == ("leaf1", "leaf2")


def test_uplinks_are_balanced_even_when_a_nic_is_the_bottleneck():
    fabric = clos(leaves=2, spines=4, nodes_per_leaf=6)
    wanted = demand([0, 2, 3, 4, 5], [1, 6, 7, 8, 9], [10**12, 4, 4, 4, 4])
    load = link_loads(choose_paths(fabric, wanted).links, wanted.sizes, len(fabric.capacity))
    assert load[fabric.host_links :].max() == 4


def test_a_replan_moves_only_what_the_failure_cut():
    fabric = clos(leaves=8, spines=8, nodes_per_leaf=8)
    wanted = demand(np.arange(64), (np.arange(64) + 20) % 64, 10**9)
    before = checked_plan(fabric, wanted)
    assert checked_plan(fabric, wanted, previous=before).moved == 0
    uplink = before.links.filter(tier="leaf-spine").sort("planned_bytes")["link"][-1]
    fabric.set_speed(uplink, 0)
    after = checked_plan(fabric, wanted, previous=before)
    cut = [set(uplink.split(">")) <= set(path) for path in before.flows["path"].to_list()]
    assert (before.flows["path"] != after.flows["path"]).to_list() == cut
    assert after.moved == sum(cut) > 0


def test_a_replan_moves_a_few_more_where_that_avoids_a_collision():
    fabric = clos(leaves=8, spines=8, nodes_per_leaf=7)
    wanted = demand(np.arange(56), (np.arange(56) + 17) % 56, 10**9)
    before = checked_plan(fabric, wanted)
    fabric.set_speed(">".join(before.flows["path"][0][1:3]), 0)
    after = checked_plan(fabric, wanted, previous=before)
    assert after.seconds.planned == 0.02 and after.moved <= 8


def test_a_replan_leaves_a_very_slow_link():
    fabric = clos(leaves=2, spines=4, nodes_per_leaf=4)
    wanted = demand([0, 1, 2], [4, 5, 6], 10**9)
    before = checked_plan(fabric, wanted)
    fabric.set_speed(">".join(before.flows["path"][0][1:3]), 0.1)
    after = checked_plan(fabric, wanted, previous=before)
    assert (after.moved, after.seconds.planned) == (1, 0.02)


def test_a_pair_shifts_its_bytes_away_from_a_slow_link_and_others_keep_theirs():
    fabric = clos(leaves=4, spines=2, nodes_per_leaf=1, uplink_gbps=200)
    wanted = demand([0, 0, 2, 2], [1, 1, 3, 3], [10**9, 10**9, 10**8, 10**8])
    before = checked_plan(fabric, wanted)
    fabric.set_speed(">".join(before.flows["path"][0][1:3]), 0.6)
    after = checked_plan(fabric, wanted, previous=before)
    assert after.moved == 0 and after.flows["weight"].to_list() == pytest.approx([0.75, 1.25, 1, 1])
    assert after.seconds.planned == after.seconds.lower_bound == pytest.approx(0.05)


@pytest.mark.parametrize("topology", ["hyperx", "torus", "dragonfly"])
def test_on_railx_it_chooses_among_rails(topology):
    fabric = build_fabric(RailXSettings(mesh=2, ports=2, topology=topology, size=5, failed=["node0>node1"]))
    wanted = permutation(fabric)
    plan = checked_plan(fabric, wanted)
    assert plan.seconds.planned < plan.seconds.ecmp / 1.3
    fabric.set_speed(plan.links.filter(tier="rail").sort("planned_bytes")["link"][-1], 0)
    assert 0 < checked_plan(fabric, wanted, previous=plan).moved < 20


def slowest_pair(emulation):
    """Its bus bandwidth over the line rate."""
    by_pair = emulation.connections().group_by("src", "src_nic", "dst")
    pairs = by_pair.agg(pl.sum("bytes"), pl.max("seconds"))
    return (pairs["bytes"] / pairs["seconds"]).min() / LINE_RATE


@pytest.mark.parametrize("connections", [1, 2, 4])
def test_eight_jobs_in_the_emulator_reach_line_rate_and_recover_from_a_dead_uplink(connections):
    assert np.mean([slowest_pair(eight_training_jobs(4, connections, hash_seed=s)) for s in range(3)]) < 0.8
    healthy, damaged = (eight_training_jobs(4, connections, failed=down) for down in ([], ["leaf0>spine0"]))
    plan_and_apply(damaged, previous=plan_and_apply(healthy))
    assert slowest_pair(healthy) >= 0.95
    assert 0.9 <= slowest_pair(damaged) / (7 / 8) <= 1.0001
