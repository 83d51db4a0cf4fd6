import csv
from pathlib import Path

import polars as pl
import pytest

from laggard.api.plan import place, plan
from laggard.planner.topology import load_fabric
from laggard.schema.errors import LaggardError

SLURM = (
    "# Two pods, and one rack on the core",
    "SwitchName=r1 Nodes=gpu[01-04]  # first",
    "switchname=r2 nodes=gpu[05-06] LinkSpeed=1800",
    "SwitchName=r3 Nodes=gpu[07-09],\\",
    "big1",
    "SwitchName=r4 Nodes=login",
    "SwitchName=a1 Switches=r[1-2]",
    "SwitchName=a2 Switches=r3",
    "SwitchName=top Switches=a[1-2],r4",
)


def paths(fabric, *pairs):
    flows = pl.DataFrame([(*pair, 10**9) for pair in pairs], ["src", "dst", "bytes"], orient="row")
    return [">".join(path[1:-1]) for path in plan(fabric, flows).flows["path"].to_list()]


def test_slurms_tree_is_read_with_its_tiers(write):
    found = paths(
        write("topology.conf", *SLURM), *(("gpu01", dst) for dst in ("gpu02", "gpu05", "big1", "login"))
    )
    assert found == ["r1", "r1>a1>r2", "r1>a1>top>a2>r3", "r1>a1>top>top/down>r4"]


def test_a_toml_file_adds_what_a_listing_lacks(write):
    write("topology.conf", *SLURM)
    keys = ('kind = "file"', 'path = "topology.conf"', "spines_per_entry = 2", "oversubscription = 2")
    fabric = write("real.toml", "[fabric]", *keys, 'failed = ["r1>a1.0"]')
    assert paths(fabric, ("gpu01", "gpu05")) == ["r1>a1.1>r2"]
    network = load_fabric(Path(fabric))
    assert network.capacity[network.find_links("r1>a1.1")] == 50e9


def test_a_host_on_two_leaves_has_a_nic_on_each(write):
    fabric = load_fabric(Path(write("hosts.csv", "host,spine,leaf", "a,s,l0", "a,s,l1", "b,s,l0", "b,s,l1")))
    assert fabric.switch_path(fabric.route(1, 2).links[0]) == ["l1", "s", "l0"]


def test_a_listing_may_have_semicolons_a_title_and_its_hosts_last(write):
    fabric = load_fabric(Path(write("hosts.csv", "Cabling", "Spine;Leaf;Host", "s;l0;a", "s;l1;b")))
    assert (list(fabric.nodes), list(fabric.leaves)) == (["a", "b"], ["l0", "l1"])


def test_a_real_clusters_racks_are_told_apart_by_their_pod(real_data):
    source = real_data / "clos-topology" / "topo.csv"
    with source.open() as file:
        racks = {row["ip"]: (row["PSW"], row["ASW"]) for row in csv.DictReader(file)}
    fabric = load_fabric(source)
    assert (len(fabric.nodes), len(fabric.leaves)) == (847, len(set(racks.values())))
    first, second = next(
        (a, b) for a in racks for b in racks if racks[a] != racks[b] and racks[a][1] == racks[b][1]
    )
    assert paths(source, (first, second))[0].count(">") == 4
    placed = place(source, 64)
    assert (placed.pods, placed.leaves) == (1, 8) and len({racks[node] for node in placed.nodes}) == 8


@pytest.mark.parametrize(
    ("lines", "said"),
    [
        (["SwitchName=a Nodes=n1", "SwitchName=a Nodes=n2"], "line 2: switch 'a' is defined twice"),
        (["SwitchName=a Nodes=n1", "SwitchName=b Switches=c"], "'b' lists 'c'"),
        (["RingName=r1 Nodes=n[1-4]"], "line 1: expected SwitchName="),
        ([*SLURM, "SwitchName=higher Switches=top"], "a fourth tier"),
        (["SwitchName=a Nodes=a"], "'a' names two different things"),
        (["SwitchName=a Nodes=n1", "SwitchName=b Nodes=n2"], "partitioned.*n1 to n2"),
        (["host,leaf", "n1,a", "n2,"], "line 3: 'leaf' is empty"),
        (["just", "words"], "not a fabric"),
    ],
)
def test_a_bad_listing_is_refused_by_name(write, lines, said):
    with pytest.raises(LaggardError, match=said):
        paths(write("listing", *lines), ("n1", "n2"))


@pytest.mark.parametrize(
    ("options", "hosts"),
    [
        (["--nodes", 2], "gpu05 gpu06"),
        (["--nodes", 6], "gpu01 gpu02 gpu03 gpu04 gpu05 gpu06"),
        (["--nodes", 4, "--exclude", "gpu02"], "big1 gpu07 gpu08 gpu09"),
        (["--nodes", 2, "--among", "gpu[01,05,07-08]", "--tasks-per-node", 2], "gpu07 gpu07 gpu08 gpu08"),
    ],
)
def test_a_job_goes_under_the_fewest_switches_that_hold_it(cli, write, options, hosts):
    assert sorted(cli("place", write("topology.conf", *SLURM), *options).out.split()) == hosts.split()


def test_a_ring_enters_each_leaf_once_even_if_names_alternate(write):
    write("hosts.csv", "host,leaf,spine", *(f"n{n},l{n % 3},s" for n in range(9)))
    assert [int(name[1]) % 3 for name in place("hosts.csv", 8).nodes] == [0, 0, 0, 1, 1, 1, 2, 2]


def test_quarantined_nodes_and_nodes_with_a_bad_link_are_skipped(cli, write):
    write("slow.toml", Path("fabric.toml").read_text(), 'slow = {"node5>leaf1" = 0.5}')
    assert cli("node", "quarantine", "node2", "--db", "laggard.duckdb").status == 0
    placed = cli("place", "slow.toml", "--nodes", 14, "--json").json
    assert placed["skipped"] == ["node2", "node5"] and not {"node2", "node5"} & set(placed["nodes"])
    ran = cli("place", "slow.toml", "--nodes", 15)
    assert ran.status == 2 and "left out: node2, node5" in ran.err
