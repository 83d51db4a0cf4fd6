import json
from pathlib import Path

import polars as pl
import pytest

import laggard
from laggard.api.plan import ecmp_against_planned, plan
from laggard.planner.topology import load_fabric
from laggard.service.context import Service
from laggard.service.server import run
from laggard.store import Store
from laggard.store.plans import read_plan
from laggard.store.views import plan_list

PLAN = ("plan", "fabric.toml", "--flows", "flows.csv")
JOBS = ("[[jobs]]", 'name = "a"', "tp = 8", "dp = 2", "pp = 2")


def add_to_fabric(*lines):
    with Path("fabric.toml").open("a") as file:
        file.write("\n".join(lines))


def test_flows_come_back_in_order_and_the_plan_is_stored(cli, write):
    add_to_fabric('failed = ["leaf3>spine1"]')
    printed = cli(*PLAN, "--json").json
    assert [flow["src"] for flow in printed["flows"]] == [f"node{n}" for n in range(16)]
    assert printed["flows"][0]["path"][:2] == ["node0", "leaf0"] and "source_port" not in printed["flows"][0]
    assert not any({"leaf3", "spine1"} <= set(flow["path"]) for flow in printed["flows"])
    assert (
        printed["seconds"]["planned"]
        == printed["seconds"]["lower_bound"]
        == 0.04
        < printed["seconds"]["ecmp"]
    )
    with Store.open("laggard.duckdb", read_only=True) as store:
        stored = read_plan(store)
    assert stored.document() == printed
    assert stored.links.filter(gbps=0)["link"].to_list() == ["leaf3>spine1", "spine1>leaf3"]
    assert stored.links.filter(tier="leaf-spine").select("ecmp_bytes", "planned_bytes").sum().row(0) == (
        32e9,
        32e9,
    )


def test_replanning_starts_from_the_stored_plan_or_from_a_file(cli, write):
    write("first.json", cli(*PLAN, "--json").out)
    assert "2 connections moved" in cli("plan", "fabric.toml", "--replan", "--avoid", "leaf0>spine0").out
    assert cli(*PLAN, "--previous", "first.json", "--json").json["moved"] == 0
    with Store.open("laggard.duckdb", read_only=True) as store:
        assert [each["planned_seconds"] for each in plan_list(store, 10)] == [0.02, 0.04, 0.02]


def test_a_link_that_the_detectors_find_slow_is_relieved(cli, write):
    job = (
        "[[jobs]]",
        "tp = 2",
        "pp = 2",
        "[[faults]]",
        'kind = "link"',
        'link = "leaf0>spine1"',
        "factor = 8",
    )
    shape = ("leaves = 16", "spines = 4", "nodes_per_leaf = 1", "nics_per_node = 8")
    laggard.simulate(write("scenario.toml", "steps = 100", "[fabric]", *shape, *job), "recording")
    found = cli("replay", "recording", "--db", "laggard.duckdb", "--json").json["findings"]
    assert any({"leaf0>spine1", "spine1>leaf0"} & set(finding["links"]) for finding in found)
    made = plan("scenario.toml", db="laggard.duckdb")
    assert any("is taken as 1" in note for note in made.notes)
    load = dict(made.links.select("link", "planned_bytes").iter_rows())
    assert load["leaf0>spine1"] < load["leaf0>spine0"] / 2


def test_a_server_gives_the_demand_and_keeps_the_plan(cli, write, monkeypatch):
    with (
        Store.open("served.duckdb") as store,
        run.listen("127.0.0.1", 0) as port,
        run.answering(service := Service(store), port) as url,
    ):
        monkeypatch.delenv("LAGGARD_TOKEN", raising=False)
        assert "was not stored" in cli(*PLAN, "--url", url).out
        assert "no traffic is stored" in cli("plan", "fabric.toml", "--url", url).err
        service.token = "a-token"
        monkeypatch.setenv("LAGGARD_TOKEN", "a-token")
        cli(*PLAN, "--url", url)
        printed = cli(
            "plan", "fabric.toml", "--url", url, "--replan", "--avoid", "leaf0>spine0", "--json"
        ).json
        assert printed["moved"] == 2 and read_plan(store).document() == printed
        assert not read_plan(store).links.is_empty()


def test_probes_give_the_ports_and_expose_a_link_that_drops_packets(cli, write):
    lines = [
        f"node{n},node{n + 4},{50000 + 10 * n + s},leaf0>spine{s}>leaf1,{s != 2}"
        for n in range(3)
        for s in range(4)
    ]
    write("probes.csv", "src,dst,source_port,path,ok", *lines, "node8,node4,50100,leaf2>spine2>leaf1,true")
    write("flows.csv", "src,dst,bytes", "node0,node4,9", "node1,node5,9", "node2,node6,9", "node9,node12,9")
    printed = cli(*PLAN, "--probes", "probes.csv", "--json").json
    spines = [int(flow["path"][2][-1]) for flow in printed["flows"][:3]]
    assert sorted(spines) == [0, 1, 3]
    assert [flow.get("source_port") for flow in printed["flows"]] == [
        *(50000 + 10 * n + s for n, s in enumerate(spines)),
        None,
    ]
    assert printed["notes"][0].endswith("there: leaf0>spine2.") and "1 connection" in printed["notes"][1]


def test_only_probed_paths_are_used_even_if_others_are_better(cli, write):
    write(
        "probes.csv",
        "src,dst,source_port,path",
        *(f"node{n},node{n + 4},5,leaf0>spine3>leaf1" for n in (0, 1)),
    )
    printed = cli(*PLAN, "--probes", "probes.csv", "--json").json
    assert [flow["path"][2] for flow in printed["flows"][:2]] == ["spine3"] * 2
    assert printed["seconds"]["planned"] == 0.04


def test_emulated_source_ports_hash_to_the_planned_paths(write):
    add_to_fabric("pods = 2", "cores = 8", 'failed = ["spine0>core0"]')
    flows = pl.DataFrame(
        {"src": [f"node{n}" for n in range(16)], "dst": [f"node{n + 16}" for n in range(16)], "bytes": 5}
    )
    made, fabric = plan("fabric.toml", flows, emulate_probes=True), load_fabric(Path("fabric.toml"))
    routes = fabric.route(range(16), range(16, 32), made.flows["source_port"].to_numpy())
    assert [fabric.switch_path(row) for row in routes.links] == [
        path[1:-1] for path in made.flows["path"].to_list()
    ]
    assert not Path("laggard.duckdb").exists()


def test_layouts_become_connections_and_jobs_without_hosts_are_placed(cli, write):
    add_to_fabric("nics_per_node = 8")
    write(
        "jobs.toml",
        *JOBS,
        "connections = 2",
        'hosts = "node[0,4,8,12]"',
        "[[jobs]]",
        'name = "b"',
        "tp = 8",
        "dp = 3",
    )
    printed = cli("plan", "fabric.toml", "--jobs", "jobs.toml", "--json").json
    flows = pl.DataFrame(printed["flows"])
    assert flows.filter(job="a", src="node0")["dst"].value_counts(sort=True).sort("dst").rows() == [
        ("node4", 16),
        ("node8", 16),
    ]
    assert (flows["src_nic"] == flows["dst_nic"]).all()
    assert flows.filter(job="a", src="node0", dst="node4")["bytes"].sum() == 2 * 12 * 8192**2 * 40
    assert printed["notes"] == ["Job 'b' is placed on node1, node2, node3."]


def test_flows_that_use_no_link_are_planned_too(cli, write):
    write("flows.csv", "src,dst,bytes", "node1,node1,5", "node1,node9,0")
    assert "none puts a byte" in cli(*PLAN).out


def test_the_demos_case_shows_a_gain():
    seconds = ecmp_against_planned().seconds
    assert seconds.lower_bound == seconds.planned < seconds.ecmp / 1.5


@pytest.mark.parametrize(
    ("name", "lines", "said"),
    [
        (
            "flows.csv",
            ["src,dst,bytes", "node0,node1,5", "", "node0,nod99,5"],
            "flows.csv, line 4: host 'nod99'",
        ),
        ("flows.csv", ["src,dst,bytes", "node0,node1,-5"], "line 2: bytes is '-5'"),
        ("flows.csv", ["src,dst,bytes", "node0,node1,nan"], "bytes is 'nan'"),
        ("flows.csv", ["src,dst,bytes", "node0,node1"], "2 values for 3 columns"),
        ("flows.csv", ["src,dst,bytes,src_nic", "node0,node1,1,mlx5_3"], "node0 has no NIC 'mlx5_3'"),
        ("flows.csv", ["from,dst,bytes"], "no column 'src'"),
        ("flows.csv", ["src,dst,bytes"], "no rows"),
        ("flows.csv", ["src;dst;bytes", "node0;node1;1.500"], "line 2: bytes is '1.500', which may hold"),
        ("fabric.toml", ["[fabric]", "leafs = 4"], "did you mean 'leaves'"),
        ("fabric.toml", ["[fabric]", 'kind = "tree"'], "'clos', 'railx', 'file'"),
        ("probes.csv", ["src,dst,source_port,path", "node0,node4,1,leaf2"], "no path node0>leaf2>node4"),
        ("probes.csv", ["src,dst,source_port,path", "node0,node1,70000,leaf0"], "source_port is '70000'"),
        ("previous.json", ["[1]"], "not a plan"),
        ("previous.json", [json.dumps({"format": 2})], "upgrade Laggard"),
        (
            "jobs.toml",
            [*JOBS, 'hosts = "node[0-2]"'],
            "job 'a': tp 8 x cp 1 x ep 1 x dp 2 x pp 2 needs 4 nodes",
        ),
        ("jobs.toml", [*JOBS, 'hosts = "node[0-2],node0"'], "node0 is already in job 'a'"),
        ("jobs.toml", [*JOBS, "cp = 8"], "32 nodes are wanted, and 16 are free"),
    ],
)
def test_bad_input_is_exit_2_with_the_place_and_the_names(cli, write, name, lines, said):
    option = f"--{Path(write(name, *lines)).stem}"
    arguments = {"--jobs": (*PLAN[:2], option, name), "--fabric": PLAN}.get(option, (*PLAN, option, name))
    ran = cli(*arguments)
    assert ran.status == 2 and said in ran.err and not Path("laggard.duckdb").exists()


def test_a_partition_names_the_dead_links_and_the_hosts_cut_off(cli, write):
    add_to_fabric('failed = ["leaf0>spine0", "leaf0>spine1", "leaf1>spine2", "leaf1>spine3"]')
    ran = cli(*PLAN)
    assert ran.status == 2 and "partitioned" in ran.err
    assert "leaf1>spine3" in ran.err and "node0 to node4" in ran.err and "node8" not in ran.err


def test_with_nothing_to_plan_it_says_what_to_give(cli, write):
    assert "give --flows or --jobs" in cli("plan", "fabric.toml").err


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("src;dst;bytes\r\nnode0;node4;1.500.000\r\n", "utf-8-sig"),
        ("Flows, week 3\n\nSrc\tDst\tBytes\tNote\nnode0\tnode4\t1,5E+06\tcafé\n\t\t\t\n", "utf-16"),
        ('src, dst, bytes\nnode0, "node4", "1,500,000"', "cp1252"),
    ],
)
def test_flows_read_the_same_however_they_were_saved(write, text, encoding):
    Path("flows.csv").write_bytes(text.encode(encoding))
    flows = plan("fabric.toml", "flows.csv").flows
    assert flows.select("src", "dst", "bytes").rows() == [("node0", "node4", 1_500_000)]
