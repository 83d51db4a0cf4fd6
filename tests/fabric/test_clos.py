from itertools import pairwise

import numpy as np
import pytest

from laggard.fabric import ClosSettings, build_fabric, collectives, finish_times
from laggard.fabric.build import expand_hosts
from laggard.schema.errors import LaggardError
from laggard.schema.settings import parse_settings

SMALL = {"leaves": 4, "spines": 4, "nodes_per_leaf": 2}
SHAPES = {
    "two tiers": SMALL,
    "three tiers": SMALL | {"pods": 3, "cores": 8},
    "dual ports": SMALL | {"ports_per_nic": 2, "nics_per_node": 2},
    "rails": SMALL | {"nics_per_node": 2, "ports_per_nic": 2, "rail_optimised": True, "pods": 2, "cores": 4},
}


def clos(**keys):
    return build_fabric(parse_settings(ClosSettings, SMALL | keys, "fabric.toml"))


@pytest.mark.parametrize("shape", SHAPES)
def test_a_failure_moves_only_the_connections_that_it_cuts(shape):
    fabric = clos(**SHAPES[shape])
    src, dst = np.random.default_rng(0).integers(len(fabric.nodes) * fabric.nics_per_node, size=(2, 400))
    before = fabric.route(src, dst, np.arange(400)).links
    for link in ("leaf0>spine1", "spine2>leaf1", *(["spine0>core0"] if fabric.cores else [])):
        fabric.set_speed(link, 0)
    after = fabric.route(src, dst, np.arange(400))
    assert after.reachable.all() and fabric.alive(after.links).all()
    assert ((before != after.links).any(axis=1) == ~fabric.alive(before)).all()
    assert not fabric.alive(before).all()
    for first, last, row in zip(src, dst, after.links, strict=True):
        links = row[row >= 0].tolist()
        assert fabric.pin(first, last, fabric.switch_path(links)) == links
        assert all(a.split(">")[1] == b.split(">")[0] for a, b in pairwise(map(fabric.link_name, links)))


def test_the_hash_spreads_source_ports_over_every_core():
    fabric = clos(pods=2, cores=8)
    cores = [fabric.switch_path(row)[2] for row in fabric.route(0, 15, np.arange(4000)).links]
    counts = np.unique(cores, return_counts=True)[1]
    assert len(counts) == 8 and counts.min() > 420


def test_a_cut_off_node_stalls_and_does_not_vanish():
    fabric = clos(failed=["node0>leaf0"])
    routes = fabric.route([0, 1], [5, 5])
    assert routes.reachable.tolist() == [False, True]
    assert finish_times(routes.links, fabric.capacity, np.full(2, 50e9)).tolist() == [np.inf, 1]


def test_a_dual_port_nic_survives_one_port():
    fabric = clos(ports_per_nic=2, failed=["node0>leaf0"])
    assert {fabric.switch_path(row)[0] for row in fabric.route(0, 3, np.arange(50)).links} == {"leaf1"}


def test_like_nics_meet_on_their_rails_leaf():
    fabric = clos(nics_per_node=4, rail_optimised=True)
    paths = [fabric.switch_path(row) for row in fabric.route([2, 2], [6, 7]).links]
    assert paths[0] == ["leaf2"] and paths[1][::2] == ["leaf2", "leaf3"]


def test_oversubscription_and_slow_links_set_the_capacities():
    fabric = clos(nodes_per_leaf=8, oversubscription=4, slow={"leaf1>spine0": 0.5})
    assert fabric.capacity[fabric.find_links("leaf0>spine0")] == 25e9
    assert fabric.capacity[fabric.find_links("spine0>leaf1")] == 12.5e9


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"leafs": 3}, "did you mean 'leaves'"),
        ({"pods": 2}, "needs cores"),
        ({"nics_per_node": 8, "rail_optimised": True}, "multiple of 8"),
        ({"failed": ["leaf9>spine0"]}, "no link 'leaf9>spine0'"),
        ({"hosts": "gpu[1-3]"}, "names 3 nodes, and the fabric has 8"),
        ({"hosts": "gpu[1-7],gpu2"}, "'gpu2' twice"),
        ({"hosts": "gpu[1-99999999999]"}, "more than"),
        ({"hosts": "gpu[3-"}, "not a node set"),
        ({"leaves": 100_000, "spines": 100_000}, "too large"),
    ],
)
def test_an_impossible_fabric_is_refused_by_name(keys, said):
    with pytest.raises(LaggardError, match=said):
        clos(**keys)


def test_a_node_set_keeps_its_order_and_its_zeros():
    assert expand_hosts("b[09-10],a[1,3]") == ["b09", "b10", "a1", "a3"]


@pytest.mark.parametrize(("op", "sent"), [("all_reduce", 150), ("all_gather", 75), ("reduce_scatter", 75)])
def test_each_rank_of_a_ring_sends_its_share(op, sent):
    flows = collectives.ring(op, np.array([[4, 5, 6, 7]]), 100)
    assert (flows.dst.tolist(), flows.bytes.tolist()) == ([5, 6, 7, 4], [sent] * 4)


def test_nobody_sends_to_itself():
    assert collectives.all_to_all(np.arange(4)[None], 100).bytes.tolist() == [25] * 12
    assert collectives.ring("all_reduce", np.array([[3]]), 100).src.size == 0


def test_only_a_shard_crosses_between_nodes():
    flows = collectives.as_nccl_does("all_reduce", np.arange(16)[None], 800, gpus_per_node=8)
    crossing = flows.src // 8 != flows.dst // 8
    assert flows.bytes[crossing].tolist() == [100] * 16
