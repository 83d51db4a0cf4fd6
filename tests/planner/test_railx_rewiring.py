"""Circuits that bypass failed nodes, and jobs that run on them."""

import json
from collections import defaultdict
from itertools import combinations
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import laggard
from benchmarks.railx_agreement import SPLITS, compare, spread
from laggard.fabric import RailXSettings, build_fabric
from laggard.planner.railx.allocation import Timing, allocate
from laggard.planner.railx.rewiring import bypass, port_maps
from laggard.planner.workload import Workload
from laggard.schema.errors import LaggardError
from laggard.sim import Emulation, load_scenario
from tests.sim.helper import QUIET, emulation, tables

SMALL = "railx allocate --tp 4 --cp 2 --ep 3 --dp 2 --pp 1 --mesh 2 --ports 2"


def circuits(maps, key="ports"):
    """By switch and turn."""
    found = defaultdict(set)
    for one in maps:
        for line in one["lines"]:
            found[one["axis"], line, one["rail"], one["turn"]] |= set(map(tuple, one[key]))
    return found


def assert_valid(wiring, failed):
    """From the port maps alone: each switch joins the wired nodes, and no others, in rings of their size."""
    sizes = {each.name: each.size for each in (*wiring.x, *wiring.y)}
    maps = port_maps(wiring)
    assert len(circuits(maps)) == sum(len(one["lines"]) for one in maps)
    for axis, lines, positions in (("x", wiring.rows, wiring.columns), ("y", wiring.columns, wiring.rows)):
        own = [one for one in maps if one["axis"] == axis]
        assert len(own) == sum(each.rails for each in getattr(wiring, axis))
        for one in own:
            plus, minus = zip(*one["ports"], strict=True)
            assert sorted(plus) == sorted(2 * at for at in positions) and max(minus) < wiring.radix
            assert sorted(minus) == sorted(2 * at + 1 for at in positions)
            assert one["lines"] == sorted(lines) and one["rail"] < wiring.rails
            touched = {(line, port // 2)[:: 1 if axis == "x" else -1] for line in lines for port in plus}
            assert touched.isdisjoint(failed)
            following = {leaving // 2: entering // 2 for leaving, entering in one["ports"]}
            for start in following:
                ring = [start]
                while following[ring[-1]] != start:
                    ring.append(following[ring[-1]])
                assert len(ring) == sizes[one["dimension"]]


def has_room(grid, shape, failed):
    return any(
        grid[1] - len({column for row, column in failed if row in rows}) >= shape[1]
        for rows in combinations(range(grid[0]), shape[0])
    )


@settings(max_examples=60)
@given(st.integers(0, 10**6))
def test_every_port_map_is_a_valid_set_of_circuits_that_avoids_the_failed_nodes(seed):
    rng = np.random.default_rng(seed)
    degrees = {
        "cp": rng.integers(1, 3),
        "ep": rng.choice([2, 3, 5]),
        "dp": rng.integers(1, 4),
        "pp": rng.integers(1, 3),
    }
    job = Workload(tp=4, **{kind: int(degree) for kind, degree in degrees.items()})
    split = allocate(
        RailXSettings(mesh=2, ports=3, radix=32), job, Timing(), job.cp > 1 and seed % 2
    ).settings
    shape = build_fabric(split).wired.shape
    grid = tuple(int(min(size + rng.integers(3), 16)) for size in shape)
    fabric, failed = build_fabric(split.model_copy(update={"grid": grid})), set()
    for _ in range(6):
        if failed and rng.random() < 0.2:
            failed.remove(min(failed))
        failed.add((int(rng.integers(grid[0])), int(rng.integers(grid[1]))))
        names = [f"node{row * grid[1] + column}" for row, column in failed]
        if not has_room(grid, shape, failed):
            with pytest.raises(LaggardError, match="costs its row or its column"):
                bypass(fabric, names)
            return
        found = bypass(fabric, names)
        assert_valid(found.settings, failed)

        switches = circuits(port_maps(fabric.settings))
        for switch, ports in circuits(found.changes, "disconnect").items():
            assert ports <= switches[switch]
            switches[switch] -= ports
        for switch, ports in circuits(found.changes, "connect").items():
            switches[switch] |= ports
        assert {switch: ports for switch, ports in switches.items() if ports} == circuits(
            port_maps(found.settings)
        )

        before = [fabric.nodes[node] for node in fabric.rank_order()]
        fabric = build_fabric(found.settings)
        assert [found.moves.get(name, name) for name in before] == [
            fabric.nodes[n] for n in fabric.rank_order()
        ]
        assert bool(found.changes) == bool(set(before) & set(names))


@pytest.mark.parametrize(
    "options",
    [
        SPLITS[0],
        "--tp 4 --cp 2 --ep 3 --dp 2 --pp 2 --mesh 2 --ports 3 --split reconfigured",
        "--tp 16 --cp 1 --ep 1 --dp 7 --pp 1",
        "--tp 4 --cp 2 --ep 5 --dp 1 --pp 1 --experts 20 --mesh 2 --ports 4",
        "--tp 4 --cp 4 --ep 1 --dp 2 --pp 3 --sequence-length 131072 --ports 2",
        "--tp 2 --cp 1 --ep 16 --dp 3 --pp 1 --sequence-length 4096 --ports 2",
        "--tp 8 --cp 1 --ep 1 --dp 3 --pp 2 --mesh 2 --ports 4",
        "--tp 9 --cp 1 --ep 6 --dp 1 --pp 1 --mesh 3 --ports 2",
        "--tp 2 --cp 2 --ep 1 --dp 16 --pp 2 --mesh-speedup 4 --ports 3",
        SPLITS[-1],
    ],
)
def test_allocate_plan_and_the_emulator_agree_on_every_kind_of_traffic(cli, write, options):
    printed = cli("railx", "allocate", *options.split(), "--failed", "0,1", "--out", "w", "--json").json
    for kind, seconds in compare(printed, Path("w"), options).items():
        assert spread(seconds) < 0.15, (kind, seconds)


def test_failures_add_up_in_a_folder_and_changes_count_from_its_wiring(cli, write):
    def wire(*more):
        printed = cli(*SMALL.split(), "--split", "static", "--out", "w", "--json", *more).json["static"]
        assert Path("w/hosts").read_text().split() == printed["hosts"]
        assert json.loads(Path("w/switches.json").read_text())["changes"] == printed["changes"]
        return printed

    whole = wire("--grid", "6x6", "--hosts", "n[01-36]")
    first = wire("--failed", "n01")
    second = wire("--failed", first["hosts"][-1])
    assert not whole["changes"] and second["failed_nodes"] == ["n01", first["hosts"][-1]]
    assert [second["moves"].get(host, host) for host in first["hosts"]] == second["hosts"]
    assert not {*second["failed_nodes"]} & {*second["hosts"]}
    mended = wire("--repaired", "0,0")
    assert (mended["failed_nodes"], mended["changes"]) == (second["failed_nodes"][1:], [])
    assert wire("--failed", "n[35-36],n30")["failed_nodes"][-3:] == ["n30", "n35", "n36"]
    assert "6 x 6 grid" in cli(*SMALL.split(), "--previous", "w").out
    assert cli("place", "w/fabric.toml", "--nodes", 12).out.split() == mended["hosts"]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("--failed node99", "give a node from node0 to"),
        ("--failed 1;2", "ROW,COLUMN"),
        ("--failed 70,0", "to 63,"),
        ("--grid 3x3", "no more nodes than the healthy grid"),
        ("--grid 3x4 --failed 0,0", "no more nodes than the healthy grid"),
        ("--grid 99x3", "from 1 to 64"),
        ("--hosts n[1-9]", "needs --grid"),
        ("--grid 4x4 --hosts n[1-9]", "names 9 nodes, and the fabric has 16"),
        ("--repaired 0,0", "--previous or --out"),
        ("--previous fabric.toml", "not a RailX"),
        ("--out .", "not a RailX"),
        ("--out flows.csv", "cannot be written"),
        ("--cp 1 --split reconfigured", "only where both CP and EP cross nodes"),
        ("--tp 2 --cp 1 --out w", "straddle nodes"),
        ("--cp 1 --ep 1 --dp 1 --out w", "fits one node"),
    ],
)
def test_a_wiring_that_cannot_be_made_is_refused_and_nothing_is_written(cli, write, arguments, said):
    before = {path: path.read_text() for path in Path().iterdir()}
    ran = cli(*SMALL.split(), *arguments.split())
    assert ran.status == 2 and said in ran.err
    assert {path: path.read_text() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"failed_nodes": ["node0"]}, "its row and its column are wired"),
        ({"rows": [0, 0, 1]}, "3 different numbers from 0 to 3"),
        ({"grid": [2, 4]}, "needs 3 rows"),
        ({"grid": None, "rows": [0, 1, 2]}, "need grid"),
        ({"topology": "split", "x": [{"size": 2, "rails": 1, "in_turn": True}]}, "must follow one without"),
    ],
)
def test_a_fabric_file_with_impossible_circuits_is_refused(keys, said):
    with pytest.raises(LaggardError, match=said):
        build_fabric(RailXSettings(**{"mesh": 1, "ports": 2, "grid": [4, 4]} | keys))


def test_a_job_whose_node_died_gets_its_pace_back_on_new_circuits_and_keeps_its_other_faults():
    scenario = load_scenario("railx-dead-node", steps=30).model_dump(exclude_defaults=True)
    slow_rail = {"kind": "link", "link": "node0/east0>node1/west0", "factor": 2, "start": 25}
    running = Emulation(
        load_scenario(
            scenario
            | {"fabric": scenario["fabric"] | {"kind": "railx"}, "faults": [*scenario["faults"], slow_rail]}
        )
    )
    healthy_s = tables(running.batches())["steps"]["duration_ns"].median()
    found = bypass(running.fabric, ["node6"])
    running.rewire(found.settings)
    running.restart("train", nodes=[found.moves.get(node, node) for node in running.nodes_of("train")])
    again = tables(running.batches())
    assert again["steps"]["step"].max() == 29 and not again["transfers"]["path"].str.contains("node6/").any()
    assert again["steps"].filter(pl.col("step") < 10)["duration_ns"].median() == pytest.approx(
        healthy_s, rel=0.05
    )
    assert "node0/east0>node4/west0" in running.truth()[-1].links


@pytest.mark.parametrize(("topology", "size"), [("torus", 4), ("hyperx", 5)])
def test_an_all_reduce_over_a_whole_grid_loads_every_rail_alike(topology, size):
    fabric = {"kind": "railx", "mesh": 2, "ports": 2, "topology": topology, "size": size}
    cluster = {"nodes": size**2, "gpus_per_node": 4}
    running = emulation(fabric=fabric, cluster=cluster, job={"pp": 1}, steps=1)
    load = tables(running.batches())["transfers"].group_by("path").agg(pl.col("bytes").sum())["bytes"]
    assert len(load) == 16 * size**2 and load.max() <= 1.001 * load.min()
    # The least that an all-reduce can send from a node is twice its gradients.
    assert load.sum() / size**2 == pytest.approx(2 * 16e9 * 2 * (1 - 1 / size**2), rel=1e-3)


def test_a_dead_rail_leaves_its_share_to_the_others_and_a_plan_relieves_a_slow_one(cli, write):
    cli(*SMALL.split(), "--dp", 1, "--cp", 1, "--out", "w")
    rail = laggard.plan("w/fabric.toml", jobs="w/jobs.toml").links.filter(tier="rail")["link"][0]
    fabric = load_scenario("w/scenario.toml").fabric.model_dump()
    whole, dead, slow = (
        laggard.plan(fabric | damage, jobs="w/jobs.toml").phases["ep.rails"]
        for damage in ({}, {"failed": [rail]}, {"slow": {rail: 0.1}})
    )
    assert whole < dead <= 2 * whole and whole < slow <= 2 * whole


def test_ranks_wait_for_what_compute_does_not_hide_of_a_change_of_circuits():
    def step_s(reconfigure_ms, in_turn=True, tflops=500):
        x = [{"name": "cp", "size": 2, "rails": 2}, {"name": "ep", "size": 2, "rails": 2, "in_turn": in_turn}]
        fabric = {"kind": "railx", "mesh": 1, "ports": 4, "topology": "split", "x": x}
        job = {"tp": 1, "cp": 2, "ep": 2, "layers": 10, "microbatches": 5, "hidden": 4096, "parameters_b": 2}
        cluster = {"nodes": 4, "gpus_per_node": 1, "gpu_tflops": tflops}
        scenario = {"steps": 1, "noise": QUIET, "cluster": cluster, "jobs": [job]}
        running = Emulation(load_scenario(scenario | {"fabric": fabric | {"reconfigure_ms": reconfigure_ms}}))
        return tables(running.batches())["steps"]["duration_ns"].mean() / 1e9

    projection_s = 2 * 2048 * 4096**2 / 500e12
    assert step_s(5) - step_s(0) == pytest.approx(50 * (4 * 0.005 - 6 * projection_s), rel=0.02)
    assert step_s(5, in_turn=False) == step_s(0, in_turn=False)
    assert step_s(5, tflops=10) == step_s(0, tflops=10)


def test_rails_that_are_shared_by_design_raise_no_alarm_and_a_slow_one_is_named(tmp_path):
    # DP's connections are as large as EP's here, and four times as many share a rail.
    x, y = [{"name": "dp", "size": 3, "rails": 1}], [{"name": "ep", "size": 3, "rails": 15}]
    scenario = {
        "steps": 24,
        "fabric": {"kind": "railx", "mesh": 2, "ports": 8, "topology": "split", "x": x, "y": y},
        "cluster": {"nodes": 9, "gpus_per_node": 4},
        "jobs": [{"ep": 3, "microbatches": 128}],
        "faults": [{"kind": "link", "factor": 4, "start": 12}],
    }
    run = laggard.simulate(scenario, tmp_path / "run")
    named = {link for links in laggard.replay(run).findings["links"] for link in links}
    assert named and named <= set(run.truth[0].links)


def test_named_dimensions_give_the_rank_order_and_without_them_the_plan_says_what_is_wrong(write):
    def planned(**names):
        x, y = (
            {"size": 4, "rails": 4, "name": names.get("x")},
            {"size": 3, "rails": 4, "name": names.get("y")},
        )
        fabric = {"kind": "railx", "mesh": 2, "ports": 2, "topology": "split", "x": [x], "y": [y]}
        return laggard.plan(
            fabric, jobs=write("jobs.toml", "[[jobs]]", 'name = "a"', "tp = 4", "ep = 3", "dp = 4")
        )

    named, unnamed = planned(x="dp", y="ep"), planned()
    assert named.phases["ep.rails"] < unnamed.phases["ep.rails"]
    assert ["may not match" in " ".join(plan.notes) for plan in (named, unnamed)] == [False, True]
