from pathlib import Path

import numpy as np
import polars as pl
import pytest

import laggard
from laggard.api.plan import place, plan
from laggard.planner.topology import load_fabric
from laggard.schema.errors import LaggardError
from laggard.schema.findings import Finding, JobSummary
from laggard.schema.results import RESULT_TABLES, Results
from laggard.store import Store
from tests.fabric.subnet import DGX, cables, ibnetdiscover

YAML = """---
- topology: racks
  block:
    block_sizes: [2, 4]
    blocks:
      - {block: b1, nodes: "n[1-2]"}
      - {block: b2, nodes: "n[3-4]"}
      - block: b3
        nodes: n[5-6]
      - block: b4
- topology: switches
  cluster_default: true
  tree:
    switches:
      - switch: root
        children: no,010
      - switch: no
        nodes: n[1-2]
      - switch: 010
        nodes: n[3-6]
- topology: none
  flat: true
"""
RAILS = {"leaves": 16, "spines": 4, "nodes_per_leaf": 4, "nics_per_node": 8, "rail_optimised": True}


def flows(*rows):
    columns = ["src", "src_nic", "dst", "dst_nic"]
    return pl.DataFrame(list(rows), columns, orient="row").with_columns(bytes=10**9)


def path(fabric, src, dst):
    return ">".join(plan(fabric, flows((src, 0, dst, 0))).flows["path"][0][1:-1])


def subnet(write, wiring):
    return write("subnet.txt", ibnetdiscover(wiring))


def test_ibnetdiscover_gives_tiers_rails_and_speeds(write):
    others = [
        ("Mellanox Technologies Aggregation Node", "leaf0", "4xNDR"),
        ("ufm mlx5_0", "spine0", "4xHDR"),
        ("login mlx5_0", "leaf0", "4xNDR"),
    ]
    fabric = load_fabric(Path(subnet(write, cables(hosts=12) + others)))
    assert fabric.nodes == [*(f"gpu{n}" for n in range(1, 13)), "login"]
    assert (fabric.leaves, fabric.spines) == ([f"leaf{n}" for n in range(6)], ["spine0", "spine1"])
    assert set(fabric.capacity) == {50e9}
    made = plan("subnet.txt", flows(("gpu1", "mlx5_3", "gpu2", "mlx5_3")))
    assert made.flows["path"][0].to_list() == ["gpu1", "leaf1", "gpu2"]
    assert place("subnet.txt", 12).skipped == ["login"]
    with pytest.raises(LaggardError, match="gpu1 has no NIC 'mlx5_1': the fabric gives it mlx5_0, mlx5_3"):
        plan("subnet.txt", flows(("gpu1", "mlx5_1", "gpu2", "mlx5_3")))


def test_a_subnet_of_three_tiers_is_routed_over_its_cores(write):
    hosts = [(f"h{n} HCA-1", f"leaf{n // 2}", "4xEDR") for n in range(4)]
    switches = [(f"{low}{n}", high.format(n), "4xEDR") for n in (0, 1) for low, high in
                (("leaf", "spine{}"), ("spine", "core"), ("spine", "core"))]  # fmt: skip
    assert path(subnet(write, hosts + switches), "h0", "h3").replace("#3", "#2") == (
        "leaf0>spine0>core#2>spine1#2>leaf1"
    )


def test_a_cable_that_trained_low_is_slow_and_a_missing_one_keeps_the_other_rails(write):
    wiring = [cable for cable in cables() if cable[0] != "gpu2 mlx5_0"]
    wiring[0] = (*wiring[0][:2], "2xNDR")
    fabric = load_fabric(Path(subnet(write, wiring)))
    assert fabric.capacity[fabric.find_links("gpu1/mlx5_0>leaf0")] == 25e9
    assert plan("subnet.txt", flows(("gpu2", "mlx5_3", "gpu3", "mlx5_3"))).flows["path"][0][1] == "leaf1"
    assert place("subnet.txt", 4).skipped == ["gpu1", "gpu2"]


def test_parallel_cables_collide_under_ecmp_and_are_planned_apart(write):
    fabric = subnet(write, cables(spines=1, parallel=4))
    across = flows(*((f"gpu{n}", 0, f"gpu{n + 4}", 0) for n in range(1, 5)))
    made = plan(fabric, across, emulate_probes=True)
    assert made.seconds.planned == 0.02 and made.seconds.ecmp > 0.035
    assert sorted(hops[2] for hops in made.flows["path"]) == [f"spine0#{port}" for port in (5, 6, 7, 8)]
    assert made.flows["source_port"].null_count() == 0
    again = plan(fabric, previous=made, avoid=["leaf0>spine0#6"])
    assert (again.moved, again.seconds.planned) == (1, 0.04)
    assert again.links.filter(gbps=0)["link"].to_list() == ["leaf0>spine0#6", "spine0>leaf0#6"]


def test_ecmp_weighs_a_spine_by_its_live_cables():
    shape = {"leaves": 2, "spines": 2, "nodes_per_leaf": 1, "uplink_cables": 2, "failed": ["leaf0>spine0#1"]}
    fabric = load_fabric(shape)
    routes = fabric.route(0, 1, np.arange(3000))
    names, counts = np.unique([fabric.switch_path(row)[1] for row in routes.links], return_counts=True)
    assert names.tolist() == ["spine0#0", "spine1#0", "spine1#1"]
    assert counts == pytest.approx([1000] * 3, rel=0.1) and fabric.alive(routes.links).all()


def test_the_emulator_runs_on_a_listing_beside_its_scenario(write, tmp_path):
    (tmp_path / "site").mkdir()
    write("site/subnet.txt", ibnetdiscover(cables(nics=DGX)))
    fault = ("[[faults]]", 'kind = "link"', "factor = 4")
    scenario = ("steps = 50", "cluster.nodes = 8", "[fabric]", 'kind = "file"', 'path = "subnet.txt"', *fault)
    recording = laggard.simulate(write("site/scenario.toml", *scenario), "recording")
    named = set(laggard.replay(recording, db="laggard.duckdb").findings["links"].explode())
    assert "#" in recording.truth[0].links[0] and named & set(recording.truth[0].links)
    assert plan("site/subnet.txt", db="laggard.duckdb").seconds.planned > 0


def test_slurms_blocks_are_leaves_and_larger_blocks_are_pods(write):
    blocks = [f"BlockName=b{n} Nodes=n[{2 * n - 1}-{2 * n}]" for n in (1, 2, 3)]
    conf = write("topology.conf", *blocks, "BlockName=b4", "BlockSizes=2,4")
    chosen = write("f.toml", "[fabric]", 'kind = "file"', 'path = "topology.yaml"', 'topology = "racks"')
    write("topology.yaml", YAML)
    for fabric in (conf, chosen):
        assert path(fabric, "n1", "n3") == "b1>b1..b2>b2"
        assert path(fabric, "n1", "n5") == "b1>b1..b2>top>b3..b4>b3"
        assert place(fabric, 4).nodes == ["n1", "n2", "n3", "n4"]
    assert path(write("flat.conf", *blocks), "n1", "n5") == "b1>top>b3"


def test_topology_yaml_gives_its_default_topology(write):
    assert path(write("topology.yaml", YAML), "n1", "n3") == "no>root>010"


SUBNET = ibnetdiscover(cables())


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (SUBNET[: SUBNET.rindex("\nCa")], r"listing, line \d+: port \d leads to .* cut short"),
        (SUBNET[: SUBNET.index("[2]") + 9], "listing, line 9: not a whole line"),
        (SUBNET.replace("[2]", "[x]", 1), "listing, line 9: not a whole line"),
        (SUBNET.replace("4xNDR", "4xZDR"), "listing, line 8: the speed ZDR is not one of"),
        (SUBNET.replace("gpu2 ", "gpu1 "), r"line \d+: two adapters are described as 'gpu1 mlx5_0'"),
        (SUBNET.replace('"gpu', '"Mellanox '), "listing: no adapter .* rdma-ndd"),
        (ibnetdiscover([*cables(spines=0), ("leaf0", "leaf1", "4xNDR")]), r"line \d+: .* joins two leaves"),
        ("BlockName=a Nodes=n1\nBlockName=b Nodes=n[1-2]", "line 2: n1 is already in block 'a'"),
        ("BlockName=a Nodes=n1,\\\nn2\nBlockSizes=4,x", "line 3: block sizes are '4,x'"),
        ("BlockName=a Nodes=n1\nSwitchName=b Nodes=n2", "line 2: .* switches or blocks, not both"),
        (YAML.replace("n[3-6]", "n[6-3]"), r"line 20: 'n\[6-3\]' is not a node set"),
        (YAML.replace("no,010", "yes"), "line 15: switch 'root' lists 'yes', which is not defined"),
        (YAML.replace("- switch: no", "- name: no"), "line 17: 'switch' is missing"),
        (YAML.replace("  tree:", "\ttree:"), "line 13: not valid YAML"),
        (YAML.replace("  tree:", "  ring:"), "line 11: topology 'switches' is neither a tree nor blocks"),
        ("BlockName=a Node=n1", "line 1: 'node' is not one of Slurm's keys"),
        ("BlockName=a Nodes=n1, n2", "line 1: 'n2' is not one of Slurm's keys"),
        ("topology: one", "line 1: expected a list"),
    ],
    ids=range(18),
)
def test_a_bad_listing_is_refused_with_its_file_line_and_cause(write, text, said):
    with pytest.raises(LaggardError, match=said):
        load_fabric(Path(write("listing", text)))


@pytest.mark.parametrize("names", [DGX, [f"ibp{bus}s0" for bus in (24, 64, 79, 94, 154, 192, 206, 220)]])
def test_nic_names_map_to_rails_in_a_flows_file_and_in_the_store(write, names):
    named = flows(*(("node0", name, "node4", name) for name in reversed(names)))
    traffic = named.with_columns(job=pl.lit("a"), src_rank=pl.int_range(8), dst_rank=8, connection=pl.lit(""))
    store(traffic=traffic)
    for made in (plan(RAILS, named), plan(RAILS, db="laggard.duckdb")):
        assert made.flows["src_nic"].to_list() == [7, 6, 5, 4, 3, 2, 1, 0]
        assert made.seconds.planned == 0.02


def test_some_of_the_nics_are_mapped_by_the_fabrics_names_or_as_on_a_dgx():
    assert plan(RAILS, flows(("node0", "mlx5_9", "node4", "mlx5_3"))).flows["src_nic", "dst_nic"].row(0) == (
        5,
        1,
    )
    odd = flows(("node0", "mlx5_12", "node4", "mlx5_12"))
    with pytest.raises(LaggardError, match=r"no NIC 'mlx5_12'.*`nics`"):
        plan(RAILS, odd)
    assert plan(RAILS | {"nics": ["mlx5_12", *DGX[1:]]}, odd).flows["src_nic"][0] == 0


def store(*findings, ended=False, **tables):
    job = JobSummary(job="a", attempt=0, verdict="healthy", ranks=8, nodes=2, steps=9, ended=ended)
    frames = [(name, RESULT_TABLES[name].frame(rows)) for name, rows in tables.items()]
    with Store.open("laggard.duckdb") as opened:
        opened.write(Results([job], list(findings), frames))


def slow(**fields):
    return Finding(id="f", job="a", kind="network_slow", factor=3, summary="", **fields)


def test_a_slow_switch_is_slow_on_all_its_ports(write):
    store(slow(devices=["leaf0"], links=["leaf0>spine0", "leaf0>spine1"]))
    made = plan("fabric.toml", "flows.csv", db="laggard.duckdb")
    assert made.seconds.planned == pytest.approx(0.06)
    assert made.links.filter(start="leaf0")["gbps"].to_list() == pytest.approx([400 / 3] * 8)


def chosen(count, fabric="fabric.toml"):
    placed = place(fabric, count, db="laggard.duckdb")
    return sorted(int(name[4:]) for name in placed.nodes), placed.notes


def test_place_uses_a_blamed_leaf_only_when_it_must(write):
    store(slow(devices=["leaf0"], links=["leaf0>spine0"]), ended=True)
    assert chosen(12) == (list(range(4, 16)), [])
    nodes, (note,) = chosen(13)
    assert nodes == [0, *range(4, 16)] and "leaf that is slow" in note


def test_place_avoids_leaves_that_have_lost_uplinks(write):
    dead = ", ".join(f'"leaf0>spine{n}"' for n in range(3))
    fabric = write("f.toml", Path("fabric.toml").read_text(), f'failed = [{dead}, "leaf1>spine0"]')
    assert chosen(8, fabric)[0] == list(range(8, 16))
    assert chosen(12, fabric)[0] == list(range(4, 16))
    wiring = cables()
    for _ in range(2):
        wiring.remove(("leaf1", "spine0", "4xNDR"))
    assert place(subnet(write, wiring), 4).nodes == ["gpu5", "gpu6", "gpu7", "gpu8"]


def test_place_keeps_away_from_suspects_and_running_jobs(write):
    store(slow(suspects=["node5"]), placements={"job": "a", "rank": [0, 1], "node": ["node0", "node1"]})
    assert chosen(2)[0] == [4, 6]
    assert chosen(13) == ([2, 3, 4, *range(6, 16)], [])
    assert "suspects of an open finding: node5" in chosen(14)[1][0]
    assert "in a running job: node0." in chosen(15)[1][1]
