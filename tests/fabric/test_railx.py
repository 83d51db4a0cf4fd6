from graphlib import CycleError, TopologicalSorter

import numpy as np
import pytest
from scipy.sparse import coo_array
from scipy.sparse.csgraph import shortest_path

from laggard.fabric import RailXSettings, build_fabric, finish_times, railx_traffic
from laggard.fabric.rings import rail_rings
from laggard.schema.errors import LaggardError

SPLIT = {
    "topology": "split",
    "x": [{"size": 3, "rails": 2, "shape": "all_to_all"}, {"size": 2, "rails": 2}],
    "y": [{"size": 4, "rails": 3}],
}
SHAPES = {
    "torus": {"topology": "torus", "size": 4},
    "hyperx": {"topology": "hyperx"},
    "dragonfly": {"topology": "dragonfly", "ports": 1},
    "split": SPLIT,
    "wide mesh": {"mesh": 3, "size": 3},
}


def railx(**keys):
    return build_fabric(RailXSettings.model_validate({"mesh": 2, "ports": 2} | keys))


def all_pairs(fabric):
    chips = np.arange(len(fabric.nodes) * fabric.nics_per_node)
    return np.repeat(chips, len(chips)), np.tile(chips, len(chips))


def rail_hops(fabric):
    """Between all nodes, by SciPy's search of the live links."""
    live = np.flatnonzero(fabric.capacity > 0)
    ends = (
        fabric.link_start[live] // fabric.nics_per_node,
        fabric.link_start[live ^ 1] // fabric.nics_per_node,
    )
    return shortest_path(coo_array((np.ones(len(live)), ends)).tocsr(), unweighted=True)


def assert_connected(fabric, src, dst, links):
    at = src.copy()
    for hop in links.T:
        moving = hop >= 0
        assert (fabric.link_start[hop[moving]] == at[moving]).all()
        at[moving] = fabric.link_start[hop[moving] ^ 1]
    assert (at == dst).all()


def test_rings_use_every_ordered_pair_once_for_every_feasible_size():
    for nodes in (count for count in range(2, 130) if count not in (4, 6)):
        rings = np.array(rail_rings(nodes))
        assert rings.shape == (nodes - 1, nodes) and (np.sort(rings) == np.arange(nodes)).all()
        assert len(np.unique(rings * nodes + np.roll(rings, 1, axis=1))) == nodes * (nodes - 1)


def test_the_rings_command_prints_them_or_says_why_not(cli):
    assert len(cli("railx", "rings", 8, "--json").json["rings"]) == 7
    assert cli("railx", "rings", 3).out.count("0 > ") == 2
    for nodes, said in ((4, "Hamiltonian"), (6, "Use 5 or 7"), (1, "2 to 129"), (500, "2 to 129")):
        ran = cli("railx", "rings", nodes)
        assert ran.status == 2 and said in ran.err


@pytest.mark.parametrize(("m", "n", "radix"), [(2, 1, 14), (2, 2, 32), (4, 1, 40)])
def test_chip_counts_and_diameters_match_the_papers_table(m, n, radix):
    r, half = m * n, radix // 2
    table = {
        "torus": (half**2 * m**2, half // 2 * 2),
        "hyperx": ((r + 1) ** 2 * m**2, 2),
        "dragonfly": ((r + 1) * half * m**2, 3),
    }
    for topology, expected in table.items():
        fabric = railx(topology=topology, mesh=m, ports=n, radix=radix)
        assert (len(np.unique(fabric.link_start)), rail_hops(fabric).max()) == expected


def has_cycle(channels):
    pairs = np.stack([channels[:, :-1].ravel(), channels[:, 1:].ravel()], axis=1)
    graph = TopologicalSorter()
    for held, wanted in np.unique(pairs[(pairs >= 0).all(axis=1)], axis=0).tolist():
        graph.add(wanted, held)
    try:
        graph.prepare()
    except CycleError:
        return True
    return False


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("routing", "extra"), [("minimal", 1), ("adaptive", 2)])
def test_routes_cannot_deadlock_with_the_stated_virtual_channels(shape, routing, extra):
    fabric = railx(**SHAPES[shape], routing=routing)
    src, dst = all_pairs(fabric)
    links = fabric.route(src, dst).links
    assert_connected(fabric, src, dst, links)
    channel = fabric.virtual_channels(links)
    assert channel.max() + 1 <= rail_hops(fabric).max() + extra
    assert not has_cycle(np.where(links >= 0, links * 100 + channel, -1))
    assert has_cycle(links), "with one channel there must be a cycle, or this test shows nothing"


@pytest.mark.parametrize("shape", SHAPES)
def test_routes_stay_minimal_around_dead_rails_and_mesh_links(shape):
    fabric = railx(**SHAPES[shape], failed=["node0/chip0>node0/chip1"])
    rails = np.arange(fabric.mesh_links, len(fabric.capacity), 2)
    fabric.set_speed(np.random.default_rng(1).choice(rails, len(rails) // 8), 0)
    src, dst = all_pairs(fabric)
    routes = fabric.route(src, dst)
    assert routes.reachable.all() and fabric.alive(routes.links).all()
    assert_connected(fabric, src, dst, routes.links)
    shortest = rail_hops(fabric)[src // fabric.nics_per_node, dst // fabric.nics_per_node]
    assert ((routes.links >= fabric.mesh_links).sum(axis=1) == shortest).all()
    for row in range(0, len(src), 97):
        links = routes.links[row][routes.links[row] >= 0].tolist()
        assert fabric.pin(src[row], dst[row], fabric.switch_path(links)) == links
        assert [int(fabric.find_links(fabric.link_name(link))[0]) for link in links] == links


def test_a_cut_off_chip_stalls():
    fabric = railx()
    fabric.set_speed(fabric.nic_links(0), 0)
    routes = fabric.route([0, 1, 50], [50, 50, 0])
    assert routes.reachable.tolist() == [False, True, False]
    assert np.isinf(finish_times(routes.links, fabric.capacity, np.ones(3))).tolist() == [True, False, True]


def test_adaptive_routing_relieves_two_nodes_that_talk_only_to_each_other():
    seconds = {}
    for routing in ("minimal", "adaptive"):
        fabric = railx(mesh=4, routing=routing)
        links = fabric.route(np.arange(16), 16 + np.arange(16)).links
        seconds[routing] = finish_times(links, fabric.capacity, np.full(16, 1e9)).max()
    assert seconds["adaptive"] < seconds["minimal"] / 2


@pytest.mark.parametrize("size_bytes", [1e9, 16e9])
@pytest.mark.parametrize(("m", "p"), [(4, 2), (2, 4), (1, 8), (4, 6), (7, 2), (7, 5)])
def test_all_reduce_on_a_torus_is_within_5_percent_of_the_formulas(m, p, size_bytes):
    n, k, hop_s = 3, 2, railx_traffic.HOP_LATENCY_S
    fabric = railx(topology="torus", mesh=m, ports=n, size=p, mesh_speedup=k)
    ring_s = size_bytes / (2 * n * 50e9)

    def measured(algorithm):
        return sum(railx_traffic.collective_seconds(fabric, algorithm(fabric, size_bytes)))

    assert measured(railx_traffic.ring_2d_all_reduce) == pytest.approx(4 * m * p * hop_s + ring_s, rel=0.05)
    if m == 7:
        expected = 4 * p * hop_s + (2 / k + 1 / m) * ring_s
        assert measured(railx_traffic.mesh_first_all_reduce) == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"size": 7}, "needs 6 rails, and a node has 4"),
        ({"mesh": 3, "ports": 1}, "4 nodes cannot be made all-to-all"),
        ({"topology": "torus", "size": 65}, "radix 128 serves 64"),
        ({"topology": "split", "x": [{"size": 3, "rails": 3, "shape": "all_to_all"}]}, "multiple of 2 rails"),
        ({"topology": "split"}, "at least two nodes"),
        ({"topology": "dragonfly", "size": 30}, "too large for 20 rails"),
        ({"x": [{"size": 3, "rails": 2}]}, 'for topology = "split"'),
        ({"topology": "torus", "radix": 2048}, "too large"),
    ],
)
def test_an_impossible_wiring_is_refused_by_name(keys, said):
    with pytest.raises(LaggardError, match=said):
        railx(**keys)
